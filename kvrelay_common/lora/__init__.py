"""LoRA adapters as files and as images. Nothing here needs torch."""
