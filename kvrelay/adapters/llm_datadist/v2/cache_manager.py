"""The calls that make, move and release caches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NoReturn

from kvrelay.adapters.ascend_status import LLMException, LLMStatusCode
from kvrelay.adapters.llm_datadist import memory
from kvrelay.adapters.llm_datadist.arguments import (
    check_items,
    check_type,
    integer,
    integers,
    invalid,
    tensors_of_layers,
)
from kvrelay.adapters.llm_datadist.configs import Settings
from kvrelay.adapters.llm_datadist.memory import CacheDesc
from kvrelay.adapters.llm_datadist.v2.cache_table import CacheTable, lookup_of
from kvrelay.adapters.llm_datadist.v2.layerwise import TENSORS_PER_LAYER, Destination, send_layers
from kvrelay.adapters.llm_datadist.v2.link_manager import LinkManager
from kvrelay.adapters.llm_datadist.v2.llm_types import (
    NO_ID,
    UNREGISTERED,
    AnyCacheKey,
    BlocksCacheKey,
    Cache,
    CacheKey,
    CacheKeyByIdAndIndex,
    CacheTask,
    LayerSynchronizer,
    MemInfo,
    TransferConfig,
    TransferWithCacheKeyConfig,
)
from kvrelay.adapters.llm_datadist.v2.planning import CacheView, plan
from kvrelay_proto.v1.datadist_pb2 import CacheLookup, CacheSelection
from node_runtime.kv_transfer.transports import LocalCopier, TransportError

Blocks = Sequence[int] | None


class CacheManager:
    """Got from `LLMDataDist.cache_manager`. Any thread may call it. Failures are LLMException."""

    def __init__(self, links: LinkManager, settings: Settings) -> None:
        self._links = links
        self._device = settings.device
        try:
            self._copier = LocalCopier(settings.device)
        except TransportError as error:
            raise LLMException(str(error)) from None

    @property
    def _caches(self) -> CacheTable:
        if self._links.closed:
            raise finalized()
        return self._links.caches

    @staticmethod
    def check_cache_key(cache_key: CacheKey) -> None:
        check_type("cache_key", cache_key, CacheKey)
        if (cache_key.req_id == NO_ID) == (cache_key.prefix_id == NO_ID):
            raise invalid("the CacheKey needs either a req_id or a prefix_id")

    def allocate_cache(self, cache_desc: CacheDesc, cache_keys: Sequence[CacheKey] = ()) -> Cache:
        """Zeroed memory, which lasts until it is deallocated and each key is pulled or removed."""
        return self._allocate(cache_desc, _keys_by_row(cache_desc, cache_keys), is_blocks=False)

    def allocate_blocks_cache(
        self, cache_desc: CacheDesc, blocks_cache_key: BlocksCacheKey | None = None
    ) -> Cache:
        return self._allocate(cache_desc, _pool_key(cache_desc, blocks_cache_key), is_blocks=True)

    def register_cache(
        self,
        cache_desc: CacheDesc,
        addrs: memory.Addresses,
        cache_keys: Sequence[CacheKey] = (),
        remote_accessible: bool | None = None,
    ) -> Cache:
        """`addrs` are tensors, or their addresses. Memory given by address must outlive its registration."""
        return self._register(
            cache_desc, addrs, _keys_by_row(cache_desc, cache_keys), False, remote_accessible
        )

    def register_blocks_cache(
        self,
        cache_desc: CacheDesc,
        addrs: memory.Addresses,
        blocks_cache_key: BlocksCacheKey | None = None,
        remote_accessible: bool | None = None,
    ) -> Cache:
        return self._register(
            cache_desc, addrs, _pool_key(cache_desc, blocks_cache_key), True, remote_accessible
        )

    def deallocate_cache(self, cache: Cache) -> None:
        """Doing it again does nothing."""
        check_type("cache", cache, Cache)
        if self._caches.owns(cache):
            self._caches.release(cache.cache_id, allocated=True)
        elif cache.storage:
            raise invalid("the cache was not allocated by this LLMDataDist")

    deallocate_blocks_cache = deallocate_cache

    def unregister_cache(self, cache_id: int) -> None:
        """When this returns, no transfer is writing the memory, and none that reads it will succeed."""
        self._caches.release(integer("cache_id", cache_id), allocated=False)

    def remove_cache_key(self, cache_key: CacheKey) -> None:
        check_type("cache_key", cache_key, CacheKey)
        self._caches.remove_key(lookup_of(cache_key))

    def pull_cache(
        self,
        cache_key: CacheKey | CacheKeyByIdAndIndex,
        cache: Cache,
        batch_index: int = 0,
        size: int = -1,
        *,
        src_layer_range: range | None = None,
        dst_layer_range: range | None = None,
        tensor_num_per_layer: int = TENSORS_PER_LAYER,
    ) -> None:
        """Copies a peer's batch entry, or its first `size` bytes in each tensor."""
        check_type("cache_key", cache_key, CacheKey, CacheKeyByIdAndIndex)
        selection = _select(src_layer_range, dst_layer_range, tensor_num_per_layer, size=size)
        self._pull(cache_key, cache, integer("batch_index", batch_index), selection)

    def pull_blocks(
        self,
        src_cache_key: AnyCacheKey,
        dst_cache: Cache,
        src_blocks: Blocks = (),
        dst_blocks: Blocks = (),
        *,
        src_layer_range: range | None = None,
        dst_layer_range: range | None = None,
        tensor_num_per_layer: int = TENSORS_PER_LAYER,
    ) -> None:
        """With no `src_blocks`, a contiguous batch entry is cut into `dst_blocks`."""
        check_type("src_cache_key", src_cache_key, BlocksCacheKey, CacheKey, CacheKeyByIdAndIndex)
        selection = _select(src_layer_range, dst_layer_range, tensor_num_per_layer)
        self._pull(src_cache_key, dst_cache, 0, _with_blocks(selection, src_blocks, dst_blocks))

    def push_cache(
        self,
        dst_cache_key: CacheKeyByIdAndIndex,
        src_cache: Cache,
        src_batch_index: int = 0,
        src_layer_range: range | None = None,
        dst_layer_range: range | None = None,
        size: int = -1,
        tensor_num_per_layer: int = TENSORS_PER_LAYER,
    ) -> None:
        check_type("dst_cache_key", dst_cache_key, CacheKeyByIdAndIndex)
        selection = _select(src_layer_range, dst_layer_range, tensor_num_per_layer, size=size)
        self._push(dst_cache_key, src_cache, integer("src_batch_index", src_batch_index), selection)

    def push_blocks(
        self,
        dst_cache_key: BlocksCacheKey | CacheKeyByIdAndIndex,
        src_cache: Cache,
        src_blocks: Blocks = (),
        dst_blocks: Blocks = (),
        src_layer_range: range | None = None,
        dst_layer_range: range | None = None,
        tensor_num_per_layer: int = TENSORS_PER_LAYER,
    ) -> None:
        check_type("dst_cache_key", dst_cache_key, BlocksCacheKey, CacheKeyByIdAndIndex)
        selection = _select(src_layer_range, dst_layer_range, tensor_num_per_layer)
        self._push(dst_cache_key, src_cache, 0, _with_blocks(selection, src_blocks, dst_blocks))

    def transfer_cache_async(
        self,
        src_cache: Cache,
        layer_synchronizer: LayerSynchronizer,
        transfer_configs: Sequence[TransferConfig | TransferWithCacheKeyConfig],
        src_block_indices: Blocks = None,
        dst_block_indices: Blocks = None,
        dst_block_memory_size: int | None = None,
    ) -> CacheTask:
        """Pushes each layer, in order, once `layer_synchronizer` says that it is ready."""
        check_type("layer_synchronizer", layer_synchronizer, LayerSynchronizer)
        check_items("transfer_configs", transfer_configs, TransferConfig, TransferWithCacheKeyConfig)
        selection = CacheSelection(
            source_blocks=integers("src_block_indices", src_block_indices),
            target_blocks=integers("dst_block_indices", dst_block_indices),
            target_block_bytes=integer("dst_block_memory_size", dst_block_memory_size or 0),
        )
        if not selection.target_blocks and (selection.source_blocks or selection.target_block_bytes):
            raise invalid("src_block_indices and dst_block_memory_size each need dst_block_indices")
        with self._caches.using("src_cache", src_cache) as storage:
            source = CacheView.local(storage)
        if source.num_tensors % TENSORS_PER_LAYER:
            raise invalid(f"a layer is a K and a V tensor, but the cache has {source.num_tensors} tensors")
        _check_registered(src_cache)
        destinations = [
            Destination(config, src_cache, source, selection, self._links) for config in transfer_configs
        ]
        return CacheTask(lambda: send_layers(destinations, layer_synchronizer), len(destinations))

    def copy_blocks(self, cache: Cache, copy_block_info: Mapping[int, Sequence[int]]) -> None:
        """Copies each block to the blocks that it maps to, in the same cache."""
        check_type("copy_block_info", copy_block_info, Mapping)
        pairs = [
            (source, target)
            for source, targets in copy_block_info.items()
            for target in integers(f"copy_block_info[{source!r}]", targets)
        ]
        self._copy_blocks(cache, cache, pairs)

    def swap_blocks(self, src_cache: Cache, dst_cache: Cache, src_to_dst: Mapping[int, int]) -> None:
        """Copies blocks from one cache to another, usually between host and device."""
        check_type("src_to_dst", src_to_dst, Mapping)
        self._copy_blocks(src_cache, dst_cache, list(src_to_dst.items()))

    def copy_cache(
        self,
        dst: Cache,
        src: Cache,
        dst_batch_index: int = 0,
        src_batch_index: int = 0,
        offset: int = 0,
        size: int = -1,
        req_id: int | None = None,
    ) -> None:
        """Copies a batch entry, or `size` bytes of it from `offset`. `req_id` has no effect."""
        rows = integer("src_batch_index", src_batch_index), integer("dst_batch_index", dst_batch_index)
        self._copy(src, dst, CacheSelection(offset=integer("offset", offset), nbytes=_nbytes(size)), *rows)

    def remap_registered_memory(self, mem_infos: MemInfo | list[MemInfo]) -> NoReturn:
        raise LLMException(
            "remapping faulty memory needs Ascend's driver. Unregister the cache and register new memory",
            LLMStatusCode.LLM_FEATURE_NOT_ENABLED,
        )

    def _allocate(self, desc: CacheDesc, keys: dict[int, CacheLookup], is_blocks: bool) -> Cache:
        return self._caches.add(
            desc, lambda: memory.allocate(desc, self._device), keys, is_blocks=is_blocks, allocated=True
        )

    def _register(
        self,
        desc: CacheDesc,
        addrs: memory.Addresses,
        keys: dict[int, CacheLookup],
        is_blocks: bool,
        remote_accessible: bool | None,
    ) -> Cache:
        return self._caches.add(
            desc,
            lambda: memory.wrap(desc, addrs, self._device),
            keys,
            is_blocks=is_blocks,
            allocated=False,
            reachable=remote_accessible is None or bool(remote_accessible),
        )

    def _pull(self, key: AnyCacheKey, cache: Cache, row: int, selection: CacheSelection) -> None:
        with self._caches.using("the target cache", cache) as target:
            target.region.synchronize()
            self._links.to(key.cluster_id).pull(lookup_of(key), target, row, selection)

    def _push(self, key: AnyCacheKey, cache: Cache, row: int, selection: CacheSelection) -> None:
        with self._caches.using("src_cache", cache) as source:
            source.region.synchronize()
        _check_registered(cache)
        self._links.to(key.cluster_id).push(cache, row, lookup_of(key), selection)

    def _copy_blocks(self, source: Cache, target: Cache, pairs: list[tuple[int, int]]) -> None:
        sources = integers("the source blocks", [pair[0] for pair in pairs])
        targets = integers("the target blocks", [pair[1] for pair in pairs])
        overwritten = {end for start, end in zip(sources, targets, strict=True) if start != end}
        if source is target and (both := overwritten.intersection(sources)):
            raise invalid(f"block {min(both)} is both read and overwritten. Copy in two calls")
        if pairs:
            self._copy(source, target, CacheSelection(source_blocks=sources, target_blocks=targets))

    def _copy(
        self, src: Cache, dst: Cache, selection: CacheSelection, source_row: int = 0, target_row: int = 0
    ) -> None:
        with self._caches.using("the source", src) as source, self._caches.using("the target", dst) as target:
            spans = plan(CacheView.local(source, source_row), CacheView.local(target, target_row), selection)
            if source is target:
                spans = spans[spans.sources != spans.targets]
            try:
                self._copier.copy(spans, source.region, target.region)
            except (TransportError, RuntimeError) as error:
                raise LLMException(f"the copy failed: {error}") from error


def finalized() -> LLMException:
    return LLMException("this LLMDataDist has been finalized", LLMStatusCode.LLM_ENGINE_FINALIZED)


def _check_registered(cache: Cache) -> None:
    if cache.cache_id == UNREGISTERED:
        raise invalid("a cache from create_cpu_cache cannot be sent. Use register_blocks_cache")


def _keys_by_row(desc: CacheDesc, keys: Sequence[CacheKey]) -> dict[int, CacheLookup]:
    check_type("cache_desc", desc, CacheDesc)
    check_items("cache_keys", keys, CacheKey)
    if len(keys) > desc.batch_size:
        raise invalid(f"there are {len(keys)} cache keys for a batch of {desc.batch_size}")
    return {
        row: lookup_of(key) for row, key in enumerate(keys) if (key.req_id, key.prefix_id) != (NO_ID, NO_ID)
    }


def _pool_key(desc: CacheDesc, key: BlocksCacheKey | None) -> dict[int, CacheLookup]:
    check_type("cache_desc", desc, CacheDesc)
    if key is None:
        return {}
    check_type("blocks_cache_key", key, BlocksCacheKey)
    return {0: lookup_of(key)}


def _nbytes(size: int) -> int:
    return 0 if size == -1 else integer("size, unless it is -1,", size, 1)


def _select(
    source_layers: range | None, target_layers: range | None, tensors_per_layer: int, size: int = -1
) -> CacheSelection:
    return CacheSelection(
        source_tensors=tensors_of_layers("src_layer_range", source_layers, tensors_per_layer),
        target_tensors=tensors_of_layers("dst_layer_range", target_layers, tensors_per_layer),
        nbytes=_nbytes(size),
    )


def _with_blocks(selection: CacheSelection, sources: Blocks, targets: Blocks) -> CacheSelection:
    if not (target_blocks := integers("dst_blocks", targets)):
        raise invalid("dst_blocks is empty")
    selection.source_blocks.extend(integers("src_blocks", sources))
    selection.target_blocks.extend(target_blocks)
    return selection
