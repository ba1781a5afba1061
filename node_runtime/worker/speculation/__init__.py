"""Speculative decoding on the device: the proposers that have weights, and the verifier."""
