"""Moves pages of registered memory between processes. Nothing here knows a model or a pool."""

from node_runtime.transports.region import Region, allocate_region

__all__ = ["Region", "allocate_region"]
