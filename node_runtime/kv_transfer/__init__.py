"""Moves KV blocks between nodes: connector, sender and receiver, link, block reader, then a transport."""
