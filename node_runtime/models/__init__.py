"""The fused decoder that Llama, Mistral, Qwen2 and Qwen3 share, and how its weights are loaded."""
