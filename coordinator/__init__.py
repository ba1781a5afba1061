"""Takes requests from clients and drives them through the nodes. It holds no tensors."""
