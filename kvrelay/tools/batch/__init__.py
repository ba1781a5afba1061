"""Runs OpenAI's batch files."""
