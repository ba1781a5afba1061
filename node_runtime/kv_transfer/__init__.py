"""Moving a request's KV between nodes: links, and the two ends of a lease."""
