"""The front end: it turns HTTP and gRPC requests into jobs, and the jobs' tokens into replies."""
