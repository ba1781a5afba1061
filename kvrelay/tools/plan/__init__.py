"""Sizes the pools, by simulating them."""
