"""LoRA in the forward pass: which linears take adapters, where those lie, and the plain torch form."""
