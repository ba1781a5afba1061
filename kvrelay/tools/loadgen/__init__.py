"""Loads any OpenAI-compatible server, so that kvrelay and its peers are measured by the same client."""
