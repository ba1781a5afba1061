"""Sizes a node's tiers, and makes the copies that its cache asks for, on every rank and beside the steps."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from kvrelay_proto.errors import StartupError
from kvrelay_proto.v1 import node_pb2
from kvrelay_proto.v1.common_pb2 import TierUse
from node_runtime.distributed.workers import Workers, gather_all
from node_runtime.engine.core import Engine
from node_runtime.hardware.host_limits import accelerator_count, available_host_memory, host_memory_limit
from node_runtime.kv_cache.block_pool import Entry
from node_runtime.kv_cache.sequence_kv import ON_DISK, ON_HOST
from node_runtime.kv_cache.tiers import CacheTiers, TierCopy
from node_runtime.kv_transfer.block_reader import LocalPool
from node_runtime.kv_transfer.tiers import disk_files
from node_runtime.kv_transfer.tiers.disk_index import DiskIndex, counted_bytes
from node_runtime.kv_transfer.tiers.rank_tiers import DiskItem, RankTiers
from node_runtime.settings import HostSettings

log = logging.getLogger(__name__)

# By default, a host's nodes together take this share of its memory.
_DEFAULT_SHARE = 0.25
_DEFAULT_DISK_GIB = 100.0
# The host tier grows by at most this much at a time, so that its first part is soon of use.
_GROWTH_BYTES = 1 << 30
_DISK_BATCH_BYTES = 64 << 20
_DISK_POLL_SECONDS = 0.05
# A node that stops writes for at most this long what it has not saved to the disk.
_FLUSH_SECONDS = 5.0
_WARNING_SECONDS = 60.0

_Result = TypeVar("_Result")


@contextlib.asynccontextmanager
async def open_tiers(
    engine: Engine, local: LocalPool, workers: Workers | None, settings: HostSettings
) -> AsyncIterator[TierConnector]:
    connector = TierConnector(engine, local, workers)
    try:
        await connector.start(settings)
        yield connector
        await connector.flush()
    finally:
        await connector.close()


class TierConnector:
    """Everything here runs on the event loop. A fault of the disk costs hits, and any other ends the node."""

    _tiers: CacheTiers

    def __init__(self, engine: Engine, local: LocalPool, workers: Workers | None) -> None:
        self.rank = RankTiers(local)
        self._engine = engine
        self._device = local.region.device.type
        self._workers = workers
        self._tasks: set[asyncio.Task[None]] = set()
        self._rank_block_bytes: Sequence[int] = ()
        self._host_capacity = 0  # blocks
        self._can_grow = False
        self._index: DiskIndex | None = None
        self._index_thread = ThreadPoolExecutor(1, thread_name_prefix="kvrelay-tier-index")
        self._disk_batch_blocks = 0
        self._warned_at = -_WARNING_SECONDS

    async def start(self, settings: HostSettings) -> None:
        """An accelerator's node pins no memory yet."""
        kv_cache = self._engine.kv_cache
        self._rank_block_bytes, digests = zip(*await self._on_ranks("describe"), strict=True)
        self._host_capacity = self._host_bytes(settings.host_cache_gib) // sum(self._rank_block_bytes)
        if settings.disk_cache_dir:
            await self._open_disk(settings, disk_files.node_digest(digests))
        if not (self._host_capacity or self._index):
            return
        self._tiers = tiers = kv_cache.add_tiers(self._host_capacity > 0, self._disk_batch_blocks)
        self._can_grow = tiers.host is not None
        self._engine.steps.on_scheduled, self._engine.describe_tiers = self._start_copies, self._describe
        if self._can_grow and self._device == "cpu":  # nothing is pinned, so its first part is quick to take
            await self._grow_host(2 * kv_cache.pool.total)
        if self._index:
            await self._use_index(self._index.update)
            self._spawn(self._follow_disk(self._index))

    async def flush(self) -> None:
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self._index and self._tiers.has_unwritten and time.monotonic() < deadline:
            self._start_copies()
            await asyncio.sleep(0.005)

    async def close(self) -> None:
        self._engine.steps.on_scheduled = None
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.rank.close()
        if self._index:
            self._index_thread.submit(self._index.close)
        self._index_thread.shutdown(wait=False)

    def _start_copies(self) -> None:
        tiers = self._tiers
        for copy in tiers.take_copies():
            if copy.tier == ON_HOST:
                self._spawn(self._copy_host(copy))
            else:
                self._spawn(self._read_disk(copy) if copy.kv else self._write_disk(copy))
        if self._can_grow and tiers.host and (wanted := tiers.host_blocks_wanted) > tiers.host.total:
            self._can_grow = False
            self._spawn(self._grow_host(wanted))

    def _describe(self, load: node_pb2.NodeLoad) -> None:
        tiers, size = self._tiers, sum(self._rank_block_bytes)

        def describe(use: TierUse, tier: int, total: int, used: int) -> None:
            stats = tiers.stats[tier]
            use.total_bytes, use.used_bytes, use.hit_tokens = total, used, stats.hit_tokens
            use.saved_bytes, use.loaded_bytes = stats.saved_blocks * size, stats.loaded_blocks * size
            use.failed_blocks = stats.failed_blocks
            use.load_bytes_per_second = stats.load_seconds and size / stats.load_seconds

        if host := tiers.host:
            describe(load.host_cache, ON_HOST, self._host_capacity * size, (host.total - host.free) * size)
            load.host_cache.allocated_bytes = host.total * size
        if index := self._index:
            describe(load.disk_cache, ON_DISK, index.limit, index.used)

    # The host tier

    def _host_bytes(self, gib: float | None) -> int:
        if gib is None:
            if self._device == "cpu":
                return 0
            # Nodes that share a card share its part of the host's memory too.
            memory, cards = self._engine.runner.memory_use(), len(self._rank_block_bytes)
            share = _DEFAULT_SHARE * min(1.0, cards / accelerator_count()) * memory.held / memory.total
            return int(share * host_memory_limit())
        if gib * 2**30 > (available := available_host_memory()):
            raise StartupError(
                f"--host-cache-gib {gib:g} is more than the {available / 2**30:.1f} GiB of host memory that "
                "this node may still take. Lower it, or raise the container's limit."
            )
        if 0 < gib * 2**30 < (least := sum(self._rank_block_bytes)):
            raise StartupError(
                f"--host-cache-gib {gib:g} is less than one KV block, of {least / 2**20:.2g} MiB. "
                "Raise it, or give 0 for no host cache."
            )
        return int(gib * 2**30)

    async def _grow_host(self, wanted: int) -> None:
        assert self._tiers.host
        wanted = min(wanted, self._tiers.host.total + max(1, _GROWTH_BYTES // max(self._rank_block_bytes)))
        blocks = min(await self._on_ranks("grow_host", wanted, self._host_capacity))
        self._tiers.host.grow(blocks)
        self._can_grow = blocks >= wanted
        self._engine.steps.wake()

    async def _copy_host(self, copy: TierCopy) -> None:
        seconds = await self._on_ranks("copy_host", bool(copy.kv), copy.blocks, copy.host_blocks)
        self._engine.finish_copy(copy, max(seconds))

    # The disk tier

    async def _open_disk(self, settings: HostSettings, digest: bytes) -> None:
        assert settings.disk_cache_dir
        limit = int((settings.disk_cache_gib or _DEFAULT_DISK_GIB) * 2**30)
        kv_cache = self._engine.kv_cache
        if limit < (least := counted_bytes(self._bytes_on_disk(kv_cache.sizes.state_blocks or 1))):
            raise StartupError(
                f"--disk-cache-gib {settings.disk_cache_gib:g} is less than one KV entry, of "
                f"{least / 2**20:.2g} MiB. Raise it, or leave --disk-cache-dir out."
            )
        try:
            self._index = DiskIndex(Path(settings.disk_cache_dir), digest, limit)
        except OSError as error:
            raise StartupError(
                f"--disk-cache-dir {settings.disk_cache_dir} cannot be used: {error}. "
                "Name a folder that this user may write to."
            ) from None
        blocks = min(_DISK_BATCH_BYTES // max(self._rank_block_bytes), kv_cache.pool.total)
        self._disk_batch_blocks = max(1, blocks, kv_cache.sizes.state_blocks)
        await self._on_ranks("open_disk", str(self._index.node_folder), self._disk_batch_blocks)

    async def _follow_disk(self, index: DiskIndex) -> None:
        while True:
            await asyncio.sleep(_DISK_POLL_SECONDS)
            await self._use_index(index.update, *self._tiers.take_disk_notes())

    async def _read_disk(self, copy: TierCopy) -> None:
        began, batches, room = time.perf_counter(), list[list[DiskItem]](), 0
        for entry, (blocks,) in zip(copy.entries, self._tiers.parts(copy.entries, copy.blocks), strict=True):
            if len(blocks) > room:
                batches.append([])
                room = self._disk_batch_blocks
            batches[-1].append((*entry, blocks))
            room -= len(blocks)
        failed = await gather_all([self._failures_of("read", batch) for batch in batches])
        self._engine.finish_copy(copy, time.perf_counter() - began, set().union(*failed))

    async def _write_disk(self, copy: TierCopy) -> None:
        """A file is written only once its bytes are known to be the entry's."""
        tiers, index, began = self._tiers, self._index, time.perf_counter()
        assert index
        if fault := max(await self._on_ranks("stage", copy.blocks)):
            self._warn(fault)
            self._engine.finish_copy(copy, time.perf_counter() - began, copy.entries)
            return
        places = tiers.parts(copy.entries, list(range(len(copy.blocks))))
        staged = [(*entry, blocks) for entry, (blocks,) in zip(copy.entries, places, strict=True)]
        items = list(itertools.compress(staged, tiers.unchanged(copy)))
        sizes = [self._bytes_on_disk(len(blocks)) for _, _, blocks in items]
        await self._use_index(index.update, *tiers.take_disk_notes())  # a damaged entry must be dropped first
        reserved = await self._use_index(index.reserve, [item[:2] for item in items], sizes)
        failed: set[Entry] = set()
        if items := list(itertools.compress(items, reserved or ())):
            failed = await self._failures_of("write", items)
            written = [item[:2] for item in items if item[:2] not in failed]
            await self._use_index(index.commit, written, list(failed))
        copy.skipped_blocks = len(copy.blocks) - sum(len(blocks) for _, _, blocks in items)
        self._engine.finish_copy(copy, time.perf_counter() - began, failed)

    def _bytes_on_disk(self, blocks: int) -> int:
        files = (disk_files.file_bytes(blocks * each) for each in self._rank_block_bytes)
        return sum(map(disk_files.bytes_on_disk, files))

    async def _failures_of(self, method: str, items: Sequence[DiskItem]) -> set[Entry]:
        """An entry counts only if every rank has read or written its file."""
        failed = set()
        for (group, key, _), *faults in zip(items, *await self._on_ranks(method, items), strict=True):
            if fault := max(faults):
                failed.add((group, key))
                self._warn(fault)
        return failed

    async def _use_index(self, action: Callable[..., _Result], *arguments: Any) -> _Result | None:
        index, loop, result = self._index, asyncio.get_running_loop(), None
        assert index

        def act() -> dict[Entry, bool]:
            nonlocal result
            try:
                result = action(*arguments)
            except OSError as error:
                self._warn(str(error))
            return index.take_changes()

        self._tiers.update_disk((await loop.run_in_executor(self._index_thread, act)).items())
        return result

    def _warn(self, fault: str) -> None:
        if time.monotonic() >= self._warned_at + _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("the disk cache failed, so some KV will be computed again: %s", fault)

    # Both

    async def _on_ranks(self, method: str, *arguments: Any) -> list[Any]:
        others = self._workers.call_all("tiers", method, *arguments) if self._workers else []
        own = getattr(self.rank, method)(*arguments)
        return await gather_all([own, *others]) if others else [await own]

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._on_done)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        failure = self._engine.steps.failure
        if not task.cancelled() and (error := task.exception()) and not failure.done():
            failure.set_result(error)
