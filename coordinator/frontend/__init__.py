"""The one path from a request to its answers, which HTTP and gRPC share."""
