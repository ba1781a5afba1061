"""What the coordinator, the nodes and the clients share: gRPC, secrets, model files and the cost model."""
