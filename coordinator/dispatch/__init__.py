"""Chooses the nodes for each request, and drives it through them."""
