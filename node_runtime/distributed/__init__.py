"""Tensor parallelism within a node. Rank 0 schedules and samples, and the workers run its steps."""
