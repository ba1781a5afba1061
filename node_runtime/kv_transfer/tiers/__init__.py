"""Moves blocks between the pool and its tiers. `node_runtime.kv_cache.tiers` decides which."""
