"""The load generator: a gRPC client for kvrelay, and an HTTP client for any OpenAI-compatible server."""
