"""Turns logits into tokens and log probabilities, with each request's own settings."""
