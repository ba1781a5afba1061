"""The fused decoder that the Llama, Mistral and Qwen families share, and how its weights are loaded."""
