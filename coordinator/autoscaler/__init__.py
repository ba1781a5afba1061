"""Keeps the pools sized for the latency targets."""
