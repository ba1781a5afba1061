"""Chooses a request's nodes and its split. It does no I/O and reads no clock."""
