"""One cluster's caches, the keys that name them, and how long each lives."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from kvrelay.adapters.ascend_status import LLMException, LLMStatusCode
from kvrelay.adapters.llm_datadist.arguments import check_type, invalid
from kvrelay.adapters.llm_datadist.memory import CacheDesc, Placement, Storage
from kvrelay.adapters.llm_datadist.v2.llm_types import (
    NO_ID,
    UNREGISTERED,
    AnyCacheKey,
    BlocksCacheKey,
    Cache,
    CacheKeyByIdAndIndex,
)
from kvrelay_proto.v1.datadist_pb2 import CacheLookup
from node_runtime.kv_transfer.transports import Region

_KeyName = tuple[int, int, int]


class Found(NamedTuple):
    storage: Storage
    row: int = 0
    # Only a lookup by address chooses tensors.
    tensors: tuple[int, ...] = ()


@dataclass
class _Key:
    cache_id: int
    row: int
    # For a key that pulls use up: the tensors that have yet to be pulled.
    unpulled: set[int] | None


@dataclass
class _Entry:
    storage: Storage
    allocated: bool
    reachable: bool
    # None once the caller has released the cache, after which only its keys keep it.
    handle: Cache | None
    keys: set[_KeyName] = field(default_factory=set)
    users: int = 0


def lookup_of(key: AnyCacheKey) -> CacheLookup:
    if isinstance(key, BlocksCacheKey):
        return CacheLookup(by=CacheLookup.BY_MODEL, model_id=key.model_id)
    if isinstance(key, CacheKeyByIdAndIndex):
        return CacheLookup(by=CacheLookup.BY_CACHE, id=key.cache_id, row=key.batch_index)
    if key.prefix_id != NO_ID:
        return CacheLookup(by=CacheLookup.BY_PREFIX, id=key.prefix_id, model_id=key.model_id)
    if key.req_id == NO_ID:
        raise invalid("the CacheKey needs a req_id or a prefix_id")
    return CacheLookup(by=CacheLookup.BY_REQUEST, id=key.req_id, model_id=key.model_id)


def _describe(lookup: CacheLookup) -> str:
    if lookup.by == CacheLookup.BY_MODEL:
        return f"the blocks of model {lookup.model_id}"
    if lookup.by == CacheLookup.BY_CACHE:
        return f"cache {lookup.id}"
    kind = "prefix" if lookup.by == CacheLookup.BY_PREFIX else "request"
    return f"{kind} {lookup.id} of model {lookup.model_id}"


def _name(lookup: CacheLookup) -> _KeyName:
    return lookup.by, lookup.id, lookup.model_id


def _missing(message: str) -> LLMException:
    return LLMException(message, LLMStatusCode.LLM_KV_CACHE_NOT_EXIST)


class CacheTable:
    """Safe in any thread. `withdraw` is called for each cache just before its memory is freed."""

    def __init__(self, pool_bytes: Mapping[Placement, int], withdraw: Callable[[int], None]) -> None:
        self._pool_bytes = pool_bytes
        self._withdraw = withdraw
        self._entries: dict[int, _Entry] = {}
        self._keys: dict[_KeyName, _Key] = {}
        self._ids = itertools.count(1)
        self._changed = threading.Condition()
        # Held while memory is obtained, which is slow and must not hold up transfers.
        self._adding = threading.Lock()

    def add(
        self,
        desc: CacheDesc,
        obtain: Callable[[], Region],
        keys: Mapping[int, CacheLookup],
        *,
        is_blocks: bool,
        allocated: bool,
        reachable: bool = True,
    ) -> Cache:
        """`keys` are by row."""
        with self._adding:
            with self._changed:
                self._check_keys(keys)
                if allocated:
                    self._check_pool(desc)
            region = obtain()
            stream = torch.cuda.current_stream(region.device) if region.device.type == "cuda" else None
            storage = Storage(next(self._ids), desc.copy(), is_blocks, region, stream)
            cache = Cache(storage)
            with self._changed:
                entry = self._entries[cache.cache_id] = _Entry(storage, allocated, reachable, cache)
                for row, lookup in keys.items():
                    unpulled = (
                        set(range(desc.num_tensors))
                        if allocated and lookup.by == CacheLookup.BY_REQUEST
                        else None
                    )
                    self._keys[_name(lookup)] = _Key(cache.cache_id, row, unpulled)
                    entry.keys.add(_name(lookup))
        return cache

    def _check_keys(self, keys: Mapping[int, CacheLookup]) -> None:
        if len({_name(lookup) for lookup in keys.values()}) < len(keys):
            raise invalid("a cache key is given twice")
        for lookup in keys.values():
            if key := self._keys.get(_name(lookup)):
                raise invalid(
                    f"the key for {_describe(lookup)} already names cache {key.cache_id}. Release that first"
                )

    def _check_pool(self, desc: CacheDesc) -> None:
        if (limit := self._pool_bytes.get(desc.placement)) is None:
            return
        used = sum(
            entry.storage.region.nbytes
            for entry in self._entries.values()
            if entry.allocated and entry.storage.desc.placement is desc.placement
        )
        if used + (wanted := desc.num_tensors * desc.size) > limit:
            raise LLMException(
                f"the {desc.placement.name} pool has {limit - used:,} of {limit:,} bytes free, but the cache "
                f"needs {wanted:,}. Raise memory_size, or free caches and remove their keys",
                LLMStatusCode.LLM_OUT_OF_MEMORY,
            )

    def release(self, cache_id: int, allocated: bool) -> None:
        """An allocated cache lasts until its request and prefix keys have gone too."""
        with self._changed:
            if not (entry := self._entries.get(cache_id)) or not entry.handle:
                return
            if entry.allocated != allocated:
                how = "allocated, so deallocate" if entry.allocated else "registered, so unregister"
                raise invalid(f"cache {cache_id} was {how} it")
            entry.handle.storage = None
            entry.handle = None
            for name in [name for name in entry.keys if not allocated or name[0] == CacheLookup.BY_MODEL]:
                self._drop_key(name)
            # The caller may free the memory next, so whatever writes it must have stopped.
            self._changed.wait_for(lambda: not entry.users)
        self._free_if_unused(entry)

    def remove_key(self, lookup: CacheLookup) -> None:
        with self._changed:
            if _name(lookup) not in self._keys:
                return
            entry = self._drop_key(_name(lookup))
        self._free_if_unused(entry)

    def confirm_read(self, lookup: CacheLookup, cache_id: int, tensors: list[int]) -> None:
        """Fails unless `lookup` still names the cache. A request's key goes once every tensor is read."""
        with self._changed:
            found = self._find(lookup)
            if found.storage.cache_id != cache_id:
                raise _missing(f"{_describe(lookup)} was replaced while it was being read")
            entry = self._entries[cache_id]
            if entry.handle and entry.storage.is_blocks:
                return  # no key of it is used up
            for name in list(entry.keys):
                key = self._keys[name]
                if key.row == found.row and key.unpulled is not None:
                    key.unpulled.difference_update(tensors)
                    if not key.unpulled:
                        self._drop_key(name)
        self._free_if_unused(entry)

    def clear(self) -> None:
        with self._adding, self._changed:
            entries = list(self._entries.values())
            self._entries.clear()
            self._keys.clear()
            self._changed.wait_for(lambda: not any(entry.users for entry in entries))
        for entry in entries:
            if entry.handle:
                entry.handle.storage = None

    def _drop_key(self, name: _KeyName) -> _Entry:
        entry = self._entries[self._keys.pop(name).cache_id]
        entry.keys.remove(name)
        return entry

    def _free_if_unused(self, entry: _Entry) -> None:
        with self._changed:
            if entry.handle or entry.keys or not self._entries.pop(entry.storage.cache_id, None):
                return
            # A user may be exporting the cache, and `withdraw` must close that export too.
            self._changed.wait_for(lambda: not entry.users)
        self._withdraw(entry.storage.cache_id)

    def owns(self, cache: Cache) -> bool:
        with self._changed:
            entry = self._entries.get(cache.cache_id)
            return entry is not None and entry.handle is cache

    @contextlib.contextmanager
    def using(self, name: str, cache: Cache) -> Iterator[Storage]:
        """Keeps one of the caller's own caches from being freed."""
        check_type(name, cache, Cache)
        if cache.cache_id == UNREGISTERED and cache.storage:
            yield cache.storage
            return
        with self._changed:
            if not self.owns(cache):
                raise _missing(f"{name} has been released, or belongs to another LLMDataDist")
            entry = self._entries[cache.cache_id]
            entry.users += 1
        try:
            yield entry.storage
        finally:
            self._done_with(entry)

    @contextlib.contextmanager
    def finding(self, lookup: CacheLookup, to_write: bool = False) -> Iterator[Found]:
        """Keeps a cache that a peer names from being freed."""
        with self._changed:
            found = self._find(lookup)
            entry = self._entries[found.storage.cache_id]
            if to_write and not entry.handle:
                raise _missing(f"cache {found.storage.cache_id} has been released")
            entry.users += 1
        try:
            yield found
        finally:
            self._done_with(entry)

    def _done_with(self, entry: _Entry) -> None:
        with self._changed:
            entry.users -= 1
            self._changed.notify_all()

    def _find(self, lookup: CacheLookup) -> Found:
        if lookup.by == CacheLookup.BY_ADDRESS:
            return self._find_addresses(list(lookup.addresses))
        key = (
            _Key(lookup.id, lookup.row, None)
            if lookup.by == CacheLookup.BY_CACHE
            else self._keys.get(_name(lookup))
        )
        if not key or not (entry := self._entries.get(key.cache_id)):
            raise _missing(
                f"no cache holds {_describe(lookup)}: it was never made, was released, or was already pulled"
            )
        if not entry.reachable:
            raise invalid(f"cache {key.cache_id} was registered with remote_accessible=False")
        return Found(entry.storage, key.row)

    def _find_addresses(self, addresses: list[int]) -> Found:
        for entry in self._entries.values():
            if entry.reachable and entry.handle and addresses:
                desc, starts = entry.storage.desc, entry.handle.tensor_addrs
                within = next((addresses[0] - at for at in starts if 0 <= addresses[0] - at < desc.size), -1)
                places = {start + within: index for index, start in enumerate(starts)}
                tensors = tuple(places.pop(address, -1) for address in addresses)
                if within >= 0 and within % desc.row_bytes == 0 and -1 not in tensors:
                    return Found(entry.storage, within // desc.row_bytes, tensors)
        raise invalid("dst_addrs must be one batch entry's start in different tensors of one reachable cache")
