"""Measures a cost profile on a real node."""
