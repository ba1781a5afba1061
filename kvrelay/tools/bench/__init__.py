"""Measurements, each taken from a client of real processes."""
