"""Who computes what, and in which blocks. No tensors, no I/O, and the clock is given."""
