"""The real router, schedulers, leases and block pools on a virtual clock."""
