"""Holds the simulator against a real cluster."""
