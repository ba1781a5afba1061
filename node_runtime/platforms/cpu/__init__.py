"""The CPU device: plain torch operations, on any operating system."""
