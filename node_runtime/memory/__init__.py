"""Memory that other processes can read: the KV pool is allocated here, and the transports export it."""
