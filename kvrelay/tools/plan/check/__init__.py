"""Compares the simulator with a real cluster."""
