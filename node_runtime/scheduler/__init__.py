"""Decides which sequences compute which tokens in each step. It has no tensors, no I/O and no clock."""
