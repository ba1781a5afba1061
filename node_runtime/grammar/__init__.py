"""Token masks for structured output, computed in worker processes. Nothing here imports torch."""
