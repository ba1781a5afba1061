"""Compares the ways of splitting, and of routing, by their simulated goodput."""
