"""Measures what a node's steps cost: at warm-up, and then from every step that it serves."""
