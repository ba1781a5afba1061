"""The prompt role: prefill, lend the KV, sample the first token."""
