"""The decode role: pull KV into staging, merge it into the batch, generate."""
