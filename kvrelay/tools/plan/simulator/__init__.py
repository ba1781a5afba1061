"""The product's router, schedulers, leases and block pools on a virtual clock."""
