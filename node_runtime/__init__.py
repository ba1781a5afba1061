"""What every node has: scheduling, the model, the KV pool, transports and the gRPC host."""
