"""Starts coordinators and nodes as processes on this machine."""
