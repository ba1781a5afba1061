"""Back ends: what runs a node's requests. The native one is `node_runtime.engine.core`."""
