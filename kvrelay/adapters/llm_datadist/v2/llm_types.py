"""The types that a program passes to a CacheManager, and those that it gets back."""

from __future__ import annotations

import abc
import enum
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import torch

from kvrelay.adapters.llm_datadist import memory
from kvrelay.adapters.llm_datadist.arguments import INT32_MAX, UINT64_MAX, check_type, integer, invalid
from kvrelay.adapters.llm_datadist.memory import CacheDesc, Placement, Storage
from kvrelay.adapters.llm_datadist.status import LLMStatusCode, first_failure

NO_ID = UINT64_MAX
UNREGISTERED = -1


@dataclass(init=False, unsafe_hash=True)
class BlocksCacheKey:
    """Names a model's whole pool of blocks. `cluster_id` says where it is, and is ignored locally."""

    cluster_id: int
    model_id: int

    def __init__(
        self, cluster_id: int | None = None, model_id: int = 0, *, prompt_cluster_id: int | None = None
    ) -> None:
        self.cluster_id = integer("cluster_id", prompt_cluster_id if cluster_id is None else cluster_id)
        self.model_id = integer("model_id", model_id)

    @property
    def prompt_cluster_id(self) -> int:
        return self.cluster_id


@dataclass(init=False, unsafe_hash=True)
class CacheKey:
    """Names the batch entry that holds a request or a prefix. With neither id, it marks an idle entry."""

    cluster_id: int
    req_id: int
    model_id: int
    prefix_id: int

    def __init__(
        self,
        cluster_id: int | None = None,
        req_id: int = NO_ID,
        model_id: int = 0,
        prefix_id: int = NO_ID,
        *,
        prompt_cluster_id: int | None = None,
    ) -> None:
        self.cluster_id = integer("cluster_id", prompt_cluster_id if cluster_id is None else cluster_id)
        self.req_id = integer("req_id", req_id)
        self.model_id = integer("model_id", model_id)
        self.prefix_id = integer("prefix_id", prefix_id)

    @property
    def prompt_cluster_id(self) -> int:
        return self.cluster_id


@dataclass(frozen=True)
class CacheKeyByIdAndIndex:
    """Names a batch entry by the `cache_id` that its owner was given."""

    cluster_id: int
    cache_id: int
    batch_index: int = 0

    def __post_init__(self) -> None:
        for name, high in (("cluster_id", UINT64_MAX), ("cache_id", UINT64_MAX), ("batch_index", INT32_MAX)):
            object.__setattr__(self, name, integer(name, getattr(self, name), 0, high))


AnyCacheKey = CacheKey | BlocksCacheKey | CacheKeyByIdAndIndex


class Cache:
    """Made by a CacheManager. `tensors` are views of the cache's memory, and empty once it is released."""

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
        region = memory.wrap(cache_desc, addrs, memory.CPU)
        return cls(Storage(UNREGISTERED, cache_desc.copy(), True, region))

    @property
    def tensors(self) -> list[torch.Tensor]:
        return memory.typed_views(self.storage.desc, self.storage.region) if self.storage else []

    @property
    def tensor_addrs(self) -> list[int]:
        return [tensor.data_ptr() for tensor in self.tensors]

    def __repr__(self) -> str:
        name = type(self).__name__
        return f"{name}({self.cache_id}, {self.cache_desc}, is_blocks_cache={self.is_blocks_cache})"


class KvCache(Cache):
    """The original's older form of a cache, with a list of addresses for each device."""

    @classmethod
    def create_cpu_cache(
        cls, cache_desc: CacheDesc, addrs: memory.Addresses | Sequence[memory.Addresses]
    ) -> Cache:
        check_type("addrs", addrs, list, tuple)
        per_device = [each for each in addrs if isinstance(each, list | tuple)]
        if per_device and len(addrs) > 1:
            raise invalid("addrs names several devices. Make one cache for each")
        return super().create_cpu_cache(cache_desc, cast(memory.Addresses, addrs[0] if per_device else addrs))

    @property
    def per_device_tensor_addrs(self) -> list[list[int]]:
        return [self.tensor_addrs]


class RegisterMemStatus(enum.Enum):
    OK = 0
    PREPARING = 1
    FAILED = 2


class Memtype(enum.Enum):
    MEM_TYPE_DEVICE = 0
    MEM_TYPE_HOST = 1


@dataclass(frozen=True)
class MemInfo:
    """A range of memory, as `remap_registered_memory` takes it."""

    mem_type: Memtype
    addr: int
    size: int

    def __post_init__(self) -> None:
        check_type("mem_type", self.mem_type, Memtype)
        integer("addr", self.addr)
        integer("size", self.size)


class LayerSynchronizer(abc.ABC):
    @abc.abstractmethod
    def synchronize_layer(self, layer_index: int, timeout_in_millis: int | None) -> bool:
        """Blocks until the layer has been written, on the device too. False gives up the transfer."""


@dataclass
class TransferConfig:
    """A destination given by addresses in the peer's process: two for each layer that is sent."""

    dst_cluster_id: int
    dst_addrs: Sequence[int]
    src_layer_range: range | None = None
    src_batch_index: int = 0

    @property
    def dst_layer_range(self) -> None:
        """The addresses choose the target's layers."""


@dataclass
class TransferWithCacheKeyConfig:
    """A destination given by its key."""

    cache_key: BlocksCacheKey | CacheKeyByIdAndIndex
    src_layer_range: range | None = None
    dst_layer_range: range | None = None
    src_batch_index: int = 0

    @property
    def dst_cluster_id(self) -> int:
        return self.cache_key.cluster_id


class CacheTask:
    """A transfer that runs in the background. `run` returns a status for each of the destinations."""

    def __init__(self, run: Callable[[], list[LLMStatusCode]], destinations: int) -> None:
        self._results = [LLMStatusCode.LLM_TIMEOUT] * destinations
        self._thread = threading.Thread(target=self._run, args=(run,), name="datadist", daemon=True)
        self._thread.start()

    def _run(self, run: Callable[[], list[LLMStatusCode]]) -> None:
        self._results = run()

    def get_results(self, timeout_in_millis: int | None = None) -> list[LLMStatusCode]:
        """A status for each config. LLM_TIMEOUT from a wait that ran out leaves the transfer running."""
        if timeout_in_millis is None:
            self._thread.join()
        else:
            self._thread.join(integer("timeout_in_millis", timeout_in_millis, 0, 2**32 - 1) / 1000)
        return list(self._results)

    def synchronize(self, timeout_in_millis: int | None = None) -> LLMStatusCode:
        return first_failure(self.get_results(timeout_in_millis))
