"""The HTTP front: OpenAI's API, with vLLM's extensions."""
