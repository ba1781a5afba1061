"""One rank's bytes in the tiers. Rank 0 calls the same methods on every rank, with the same block numbers."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from kvrelay_proto.layout import block_bytes
from node_runtime.hardware.host_limits import available_host_memory, host_memory_limit
from node_runtime.kv_transfer.block_reader import LocalPool
from node_runtime.kv_transfer.tiers.disk_files import RankFiles, rank_digest
from node_runtime.kv_transfer.tiers.host_blocks import BlockCopier, allocate_host, block_copier
from node_runtime.kv_transfer.transports import Region, TransportError

log = logging.getLogger(__name__)

# The host tier is pinned in pieces of about this size, each of which keeps the driver busy for about 10 ms.
_SEGMENT_BYTES = 64 << 20
# It stops growing when only this share of the host's memory is left.
_SPARED_SHARE = 0.1
_READERS = 4
# A read that has no bytes by then fails, so that a stuck drive strands no request.
_READ_SECONDS = 30.0

# An entry's group and key, and its blocks: in the pool for a read, and in the buffer for a write.
DiskItem = tuple[int, bytes, Sequence[int]]
_Result = TypeVar("_Result")


class _Buffer:
    """Host memory between the pool and the files."""

    def __init__(self, local: LocalPool, blocks: int, to_pool: bool) -> None:
        self._block_bytes = block_bytes(local.layout)
        self._region = Region([allocate_host(blocks * self._block_bytes, local.region.device)])
        self._copier = block_copier(local, to_pool)

    def view(self, first: int, count: int) -> memoryview:
        return self._region.bytes.numpy().data[
            first * self._block_bytes : (first + count) * self._block_bytes
        ]

    def copy(self, blocks: Sequence[int]) -> None:
        self._copier.copy(blocks, self._region, range(len(blocks)))


class RankTiers:
    """Its calls take and return only what msgpack can carry."""

    def __init__(self, local: LocalPool) -> None:
        self._local = local
        self._block_bytes = block_bytes(local.layout)
        self._threads = {
            name: ThreadPoolExecutor(_READERS if name == "read" else 1, f"kvrelay-tier-{name}")
            for name in ("grow", "load", "save", "read", "write")
        }
        self._host: Region | None = None
        self._host_copiers: dict[bool, BlockCopier] = {}  # by whether each copies to the pool
        self._disk_batch_blocks = 0
        self._buffers = threading.local()

    def close(self) -> None:
        for threads in self._threads.values():
            threads.shutdown(wait=False, cancel_futures=True)

    async def describe(self) -> tuple[int, bytes]:
        return self._block_bytes, rank_digest(self._local.layout)

    # The host tier

    async def grow_host(self, blocks: int, capacity: int) -> int:
        """Returns the blocks that it has room for. Fewer than `blocks` means that it can grow no more."""
        return await self._run("grow", self._grow, blocks, capacity)

    async def copy_host(self, to_pool: bool, blocks: Sequence[int], host_blocks: Sequence[int]) -> float:
        """Returns the seconds that the copy took."""
        return await self._run("load" if to_pool else "save", self._copy, to_pool, blocks, host_blocks)

    def _grow(self, blocks: int, capacity: int) -> int:
        device, segments = self._local.region.device, list(self._host.parts) if self._host else []
        count = min(capacity, -(-capacity * self._block_bytes // _SEGMENT_BYTES))
        size = capacity // count
        try:
            if not self._host_copiers:
                self._host_copiers = {each: block_copier(self._local, each) for each in (False, True)}
            while len(segments) * size < blocks and len(segments) < count:
                if available_host_memory() - size * self._block_bytes < _SPARED_SHARE * host_memory_limit():
                    raise TransportError("the host's memory is nearly full")
                segments.append(allocate_host(size * self._block_bytes, device))
                self._host = Region(segments)
        except TransportError as error:
            gib = len(segments) * size * self._block_bytes / 2**30
            log.warning("the host cache stays at %.1f GiB a rank: %s.", gib, error)
        return len(segments) * size

    def _copy(self, to_pool: bool, blocks: Sequence[int], host_blocks: Sequence[int]) -> float:
        assert self._host
        began, name = time.perf_counter(), "host load" if to_pool else "host save"
        with self._local.marks.span(name, bytes=len(blocks) * self._block_bytes):
            self._host_copiers[to_pool].copy(blocks, self._host, host_blocks)
        return time.perf_counter() - began

    # The disk tier

    async def open_disk(self, node_folder: str, batch_blocks: int) -> None:
        """No call below may have more than `batch_blocks`."""
        self._files = RankFiles(Path(node_folder), rank_digest(self._local.layout))
        self._disk_batch_blocks = batch_blocks

    async def stage(self, blocks: Sequence[int]) -> str:
        """Copies blocks to the buffer that `write` takes them from. Returns why it failed, or nothing."""
        return await self._run("write", _fault_of, lambda: self._buffer(to_pool=False).copy(blocks))

    async def write(self, items: Sequence[DiskItem]) -> list[str]:
        """Returns for each item why it failed, or nothing."""
        return await self._run("write", self._write, items)

    async def read(self, items: Sequence[DiskItem]) -> list[str]:
        """Like `write`. The pool gets only the entries that pass their checksums."""
        # The reader takes this before it writes to the pool, unless the deadline has taken it first.
        outcome = threading.Lock()
        reading = asyncio.get_running_loop().run_in_executor(
            self._threads["read"], self._read, items, outcome
        )
        await asyncio.wait([reading], timeout=_READ_SECONDS)
        if reading.done() or not outcome.acquire(blocking=False):
            return await reading
        reading.cancel()
        return [f"a read took over {_READ_SECONDS:g} s"] * len(items)

    def _write(self, items: Sequence[DiskItem]) -> list[str]:
        buffer = self._buffer(to_pool=False)
        if fault := _fault_of(self._files.make_folder):
            return [fault] * len(items)
        return [
            _fault_of(self._files.write, (group, key), buffer.view(places[0], len(places)))
            for group, key, places in items
        ]

    def _read(self, items: Sequence[DiskItem], outcome: threading.Lock) -> list[str]:
        if fault := _fault_of(self._buffer, True):
            return [fault] * len(items)
        buffer, faults = self._buffer(to_pool=True), []
        sound: list[int] = []
        for group, key, blocks in items:
            faults.append(_fault_of(self._files.read, (group, key), buffer.view(len(sound), len(blocks))))
            sound += () if faults[-1] else blocks
        if sound and outcome.acquire(blocking=False):
            buffer.copy(sound)
        return faults

    def _buffer(self, to_pool: bool) -> _Buffer:
        """Each thread has its own, from its first use on. Raises OSError if there is no memory for it."""
        if not hasattr(self._buffers, "own"):
            try:
                self._buffers.own = _Buffer(self._local, self._disk_batch_blocks, to_pool)
            except TransportError as error:
                raise OSError(str(error)) from None
        return self._buffers.own

    async def _run(self, threads: str, work: Callable[..., _Result], *arguments: Any) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads[threads], work, *arguments)


def _fault_of(action: Callable[..., object], *arguments: object) -> str:
    try:
        action(*arguments)
    except OSError as error:
        return str(error)
    return ""
