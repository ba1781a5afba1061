"""A caller's handle on a cache."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from kvrelay.adapters.llm_datadist import memory
from kvrelay.adapters.llm_datadist.arguments import check_type, invalid
from kvrelay.adapters.llm_datadist.descriptions import CacheDesc, Placement
from node_runtime.transports import Region

UNREGISTERED = -1


@dataclass(frozen=True, eq=False)
class Storage:
    cache_id: int
    desc: CacheDesc
    is_blocks: bool
    region: Region


class Cache:
    """Made by a CacheManager. `tensors` are views of the cache's memory, and empty once it is let go."""

    def __init__(self, storage: Storage) -> None:
        self.cache_id = storage.cache_id
        self.cache_desc = storage.desc.copy()
        self.is_blocks_cache = storage.is_blocks
        self.storage: Storage | None = storage

    @classmethod
    def create_cpu_cache(cls, cache_desc: CacheDesc, addrs: memory.Addresses) -> Cache:
        """Host blocks to swap with, which no peer can reach."""
        check_type("cache_desc", cache_desc, CacheDesc)
        if cache_desc.placement is not Placement.HOST:
            raise invalid("create_cpu_cache needs a description with Placement.HOST")
        region = memory.adopt(cache_desc, addrs, memory.CPU)
        return cls(Storage(UNREGISTERED, cache_desc.copy(), True, region))

    @property
    def tensors(self) -> list[torch.Tensor]:
        return memory.typed_views(self.storage.desc, self.storage.region) if self.storage else []

    @property
    def tensor_addrs(self) -> list[int]:
        return [tensor.data_ptr() for tensor in self.tensors]

    def __repr__(self) -> str:
        return f"Cache({self.cache_id}, {self.cache_desc}, is_blocks_cache={self.is_blocks_cache})"
