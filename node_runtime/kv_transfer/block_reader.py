"""Copies one rank's KV heads out of a peer's blocks, over a transport.

The two nodes may differ in tensor-parallel size and in page order.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from kvrelay_common.tls import MutualTls
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.layout import ASCEND_ORDER, DTYPE_BYTES, POOL_AXES, block_bytes, pool_shape
from kvrelay_proto.v1.node_pb2 import ExportedPool, KvLayout
from node_runtime.engine.backend import unreachable_error
from node_runtime.kv_transfer import transports
from node_runtime.profiling.marks import Marks

# Blocks are converted in batches of about this size, so a link holds twice as much host memory.
_BATCH_BYTES = 32 << 20
# A copy this short may run on the event loop, over the one transport that never waits for the peer or
# for a page fault.
_INLINE_SECONDS = 0.003
_INLINE_TRANSPORT = "cuda-ipc"


@dataclass(frozen=True, slots=True)
class LocalPool:
    """A rank's KV pool, and the settings with which it reads other pools."""

    layout: KvLayout
    array_blocks: int
    region: transports.Region
    transport: str
    silence_seconds: float
    tls: MutualTls | None
    marks: Marks


@dataclass(frozen=True, slots=True)
class HeadSource:
    pool: ExportedPool
    heads: range  # the heads to read from it, numbered across the whole model


def heads_of(layout: KvLayout) -> range:
    return range(layout.first_head, layout.first_head + layout.head_count)


def head_sources(own: KvLayout, peer: ExportedPool) -> list[HeadSource]:
    """Picks the peer rank to read each head from. Readers spread over the ranks that replicate a head."""
    pools = [peer, *peer.other_ranks]

    def holder(head: int) -> int:
        holders = [rank for rank, pool in enumerate(pools) if head in heads_of(pool.layout)]
        if not holders:
            raise RelayError(Reason.INCOMPATIBLE, f"none of the source's ranks holds KV head {head}.")
        return holders[own.rank % len(holders)]

    runs = [(rank, list(heads)) for rank, heads in itertools.groupby(heads_of(own), holder)]
    return [HeadSource(pools[rank], range(heads[0], heads[-1] + 1)) for rank, heads in runs]


class _Pages:
    """Maps blocks to pages. A block has one contiguous page for each index of the pool's outer axes."""

    def __init__(self, layout: KvLayout, array_blocks: int) -> None:
        outer_axes = POOL_AXES[layout.page_order].index("block")
        runs = math.prod(pool_shape(layout, array_blocks)[:outer_axes])
        self.nbytes = block_bytes(layout) // runs
        self._starts = np.arange(runs, dtype=np.int64)[:, None] * array_blocks

    def of(self, blocks: Sequence[int]) -> np.ndarray:
        return (self._starts + np.array(blocks, dtype=np.int64)).ravel()


class _HeadPages(_Pages):
    """Pages for some of a pool's heads, in the default order. Each has the keys or values of `unit` heads."""

    def __init__(self, layout: KvLayout, array_blocks: int, heads: range, unit: int) -> None:
        super().__init__(layout, array_blocks)
        self._parts = 2 * layout.head_count // unit
        self.nbytes //= self._parts
        keys = (np.array(heads[::unit], dtype=np.int64) - layout.first_head) // unit
        self._wanted = np.concatenate((keys, keys + self._parts // 2))

    def of(self, blocks: Sequence[int]) -> np.ndarray:
        return (super().of(blocks)[:, None] * self._parts + self._wanted).ravel()


def _pages(heads: range, *pools: tuple[KvLayout, int]) -> list[_Pages]:
    """The largest page size that can address `heads` in all of the pools."""
    if all(heads == heads_of(layout) for layout, _ in pools):
        return [_Pages(*pool) for pool in pools]
    edges = [edge for layout, _ in pools for edge in (layout.head_count, heads.start - layout.first_head)]
    return [_HeadPages(*pool, heads, math.gcd(len(heads), *edges)) for pool in pools]


class BlockReader:
    """One rank's part of a link. It copies pages straight into place, so both pools must have one order."""

    def __init__(self, local: LocalPool, sources: Sequence[HeadSource], address: str) -> None:
        """Blocks while it connects to each source."""
        self._local = local
        self.block_bytes = 0  # the bytes that reading one block moves
        self.readers: list[transports.Reader] = []
        host = address.rpartition(":")[0].strip("[]")
        try:
            target = self._prepare(sources)
            for source in sources:
                endpoints = dict(source.pool.endpoints)
                self.readers.append(
                    transports.connect(
                        endpoints, host, target, local.transport, local.silence_seconds, local.tls
                    )
                )
        except Exception as error:
            self._close_readers()
            if isinstance(error, transports.TransportError):
                raise unreachable_error(address, str(error)) from None
            raise
        self.transports = [reader.name for reader in self.readers]
        self._name = transport_name(self.transports)
        # Each link has its own thread, so that neither the steps nor other links wait for a slow peer.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="kvrelay-link")
        self._latest: asyncio.Future[None] | None = None
        self._best_block_seconds = math.inf

    def copy(
        self, peer_blocks: Sequence[int], own_blocks: Sequence[int], is_idle: bool = False
    ) -> asyncio.Future[None]:
        """An idle node does a short copy on the event loop, because waking two threads takes as long."""
        loop = asyncio.get_running_loop()
        is_short = (
            self._name == _INLINE_TRANSPORT and len(own_blocks) * self._best_block_seconds <= _INLINE_SECONDS
        )
        if not (is_idle and is_short and (self._latest is None or self._latest.done())):
            self._latest = loop.run_in_executor(self._thread, self._copy, peer_blocks, own_blocks)
            return self._latest
        copied: asyncio.Future[None] = loop.create_future()
        try:
            self._copy(peer_blocks, own_blocks)
            copied.set_result(None)
        except Exception as error:
            copied.set_exception(error)
        return copied

    async def close(self) -> None:
        self._thread.shutdown(wait=False)
        await asyncio.to_thread(self._close_readers)

    def _close_readers(self) -> None:
        for reader in self.readers:
            reader.close()

    def _copy(self, peer_blocks: Sequence[int], own_blocks: Sequence[int]) -> None:
        began = time.perf_counter()
        try:
            with self._local.marks.span(
                "pull", transport=self._name, bytes=len(own_blocks) * self.block_bytes
            ):
                self._read(peer_blocks, own_blocks)
        except transports.TransportError as error:
            raise RelayError(Reason.LINK_FAILED, f"the {self._name} transfer failed: {error}") from None
        block_seconds = (time.perf_counter() - began) / max(1, len(own_blocks))
        self._best_block_seconds = min(self._best_block_seconds, block_seconds)

    def _prepare(self, sources: Sequence[HeadSource]) -> transports.Region:
        """Works out the pages to copy, and returns the memory that the transports write to."""
        local = self._local
        self.block_bytes = block_bytes(local.layout)
        self._pages = [
            _pages(each.heads, (each.pool.layout, each.pool.array_blocks), (local.layout, local.array_blocks))
            for each in sources
        ]
        return local.region

    def _read(self, peer_blocks: Sequence[int], own_blocks: Sequence[int]) -> None:
        for reader, (theirs, ours) in zip(self.readers, self._pages, strict=True):
            reader.read(theirs.of(peer_blocks), ours.of(own_blocks), ours.nbytes)


class _SourcePages:
    """The pages to read from one source. Packed together, they form a small pool in the source's order."""

    def __init__(self, source: HeadSource) -> None:
        theirs, self.heads = source.pool.layout, source.heads
        # Ascend's order interleaves the heads by token, so reading all of them is cheaper than some.
        read = heads_of(theirs) if theirs.page_order == ASCEND_ORDER else source.heads
        (self.pages,) = _pages(read, (theirs, source.pool.array_blocks))
        self.layout = KvLayout()
        self.layout.CopyFrom(theirs)
        self.layout.first_head, self.layout.head_count = read.start, len(read)


class ConvertingBlockReader(BlockReader):
    """Reads into host memory and reorders the pages there, so neither device needs a kernel for it."""

    def _prepare(self, sources: Sequence[HeadSource]) -> transports.Region:
        local = self._local
        self._sources = [_SourcePages(source) for source in sources]
        self._ours = _Pages(local.layout, local.array_blocks)
        self.block_bytes = sum(block_bytes(each.layout) for each in self._sources)
        self._batch = max(1, _BATCH_BYTES // self.block_bytes)
        self._received = transports.Region([torch.empty(self._batch * self.block_bytes, dtype=torch.uint8)])
        size, device = self._batch * block_bytes(local.layout), local.region.device
        try:
            local.region.synchronize()  # this gives the thread an NPU's context
            memory = torch.empty(size, dtype=torch.uint8, pin_memory=device.type != "cpu")
        except RuntimeError as error:
            raise transports.TransportError(f"cannot pin host memory: {error}") from None
        self._converted = transports.Region([memory])
        self._copier = transports.LocalCopier(device)
        return self._received

    def _read(self, peer_blocks: Sequence[int], own_blocks: Sequence[int]) -> None:
        for first in range(0, len(own_blocks), self._batch):
            batch = slice(first, first + self._batch)
            count = len(own_blocks[batch])
            for reader, source in zip(self.readers, self._sources, strict=True):
                pages = source.pages.of(peer_blocks[batch])
                reader.read(pages, np.arange(len(pages)), source.pages.nbytes)
                arrived = _heads_in(self._received, source.layout, count, source.heads)
                _heads_in(self._converted, self._local.layout, count, source.heads)[...] = arrived
            self._store(own_blocks[batch])

    def _store(self, blocks: Sequence[int]) -> None:
        targets, size = self._ours.of(blocks), self._ours.nbytes
        spans = transports.Spans(np.arange(len(targets)) * size, targets * size, np.full(len(targets), size))
        try:
            self._copier.copy(spans, self._converted, self._local.region)
        except RuntimeError as error:
            raise transports.TransportError(f"a copy to the device failed: {error}") from error


def _heads_in(region: transports.Region, layout: KvLayout, blocks: int, heads: range) -> np.ndarray:
    """A view with the axes in the default order. It holds integers, because NumPy has no bfloat16."""
    memory = region.bytes.numpy()[: blocks * block_bytes(layout)]
    pool = memory.view(f"i{DTYPE_BYTES[layout.dtype]}").reshape(pool_shape(layout, blocks))
    usual = pool.transpose([POOL_AXES[layout.page_order].index(axis) for axis in POOL_AXES[""]])
    return usual[:, :, :, heads.start - layout.first_head : heads.stop - layout.first_head]


async def open_block_reader(local: LocalPool, peer: ExportedPool, address: str) -> BlockReader:
    sources, order = head_sources(local.layout, peer), local.layout.page_order
    is_direct = all(
        each.pool.layout.page_order == order
        and (order != ASCEND_ORDER or heads_of(each.pool.layout) == heads_of(local.layout))
        for each in sources
    )
    reader_type = BlockReader if is_direct else ConvertingBlockReader
    connecting = asyncio.ensure_future(asyncio.to_thread(reader_type, local, sources, address))
    try:
        return await asyncio.shield(connecting)
    except asyncio.CancelledError:
        # The thread cannot be stopped, and what it maps would keep the peer's memory allocated.
        with contextlib.suppress(RelayError):
            await (await connecting).close()
        raise


def transport_name(transports_used: Sequence[str]) -> str:
    """Such as "cuda-ipc+tcp", if some pairs of cards have no peer access."""
    return "+".join(sorted(set(transports_used)))
