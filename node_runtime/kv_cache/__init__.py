"""Which blocks of the KV pool hold what. It holds no tensors."""
