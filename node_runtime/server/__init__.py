"""A node's gRPC server, and its membership of a cluster."""
