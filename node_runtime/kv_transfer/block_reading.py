"""Reads this rank's heads out of a peer's blocks, and converts them if the pools differ in page order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from kvrelay_proto.layout import ASCEND_ORDER, DTYPE_BYTES, POOL_AXES, block_bytes, pool_shape
from kvrelay_proto.v1.node_pb2 import KvLayout
from node_runtime.kv_transfer import transports
from node_runtime.kv_transfer.head_sources import HeadSource, heads_of

# Blocks are converted in batches of about this size, so a link holds twice as much host memory.
_BATCH_BYTES = 32 << 20


@dataclass(frozen=True, slots=True)
class LocalPool:
    layout: KvLayout
    array_blocks: int
    region: transports.Region


class _Pages:
    """Where a pool keeps its blocks. Each is one run of bytes for every index of the axes before its own."""

    def __init__(self, layout: KvLayout, array_blocks: int) -> None:
        outer_axes = POOL_AXES[layout.page_order].index("block")
        runs = math.prod(pool_shape(layout, array_blocks)[:outer_axes])
        self.nbytes = block_bytes(layout) // runs
        self._starts = np.arange(runs, dtype=np.int64)[:, None] * array_blocks

    def of(self, blocks: Sequence[int]) -> np.ndarray:
        return (self._starts + np.array(blocks, dtype=np.int64)).ravel()


class _HeadPages(_Pages):
    """Some of the heads of a pool in the usual order, in pages of the keys or the values of `unit` heads."""

    def __init__(self, layout: KvLayout, array_blocks: int, heads: range, unit: int) -> None:
        super().__init__(layout, array_blocks)
        self._parts = 2 * layout.head_count // unit
        self.nbytes //= self._parts
        keys = (np.array(heads[::unit], dtype=np.int64) - layout.first_head) // unit
        self._wanted = np.concatenate((keys, keys + self._parts // 2))

    def of(self, blocks: Sequence[int]) -> np.ndarray:
        return (super().of(blocks)[:, None] * self._parts + self._wanted).ravel()


def _pages(heads: range, *pools: tuple[KvLayout, int]) -> list[_Pages]:
    """The largest pages that cut `heads` out of each of the pools alike."""
    if all(heads == heads_of(layout) for layout, _ in pools):
        return [_Pages(*pool) for pool in pools]
    edges = [edge for layout, _ in pools for edge in (layout.head_count, heads.start - layout.first_head)]
    return [_HeadPages(*pool, heads, math.gcd(len(heads), *edges)) for pool in pools]


class DirectRead:
    """Between pools of one order, pages go straight to their places."""

    def __init__(self, local: LocalPool, sources: Sequence[HeadSource]) -> None:
        self.target = local.region  # what the readers must be connected to
        self.block_bytes = block_bytes(local.layout)  # what reading one block moves
        self._pages = [
            _pages(each.heads, (each.pool.layout, each.pool.array_blocks), (local.layout, local.array_blocks))
            for each in sources
        ]

    def read(
        self, readers: Sequence[transports.Reader], peer_blocks: Sequence[int], own_blocks: Sequence[int]
    ) -> None:
        """There is one reader for each source."""
        for reader, (theirs, ours) in zip(readers, self._pages, strict=True):
            reader.read(theirs.of(peer_blocks), ours.of(own_blocks), ours.nbytes)


class _Arrival:
    """One source's pages. Laid end to end, they make a small pool in its order."""

    def __init__(self, source: HeadSource) -> None:
        theirs, self.heads = source.pool.layout, source.heads
        # Ascend's order spreads a head over its page. A copy a token would cost more than all heads do.
        read = heads_of(theirs) if theirs.page_order == ASCEND_ORDER else source.heads
        (self.pages,) = _pages(read, (theirs, source.pool.array_blocks))
        self.layout = KvLayout()
        self.layout.CopyFrom(theirs)
        self.layout.first_head, self.layout.head_count = read.start, len(read)


class ConvertingRead:
    """Blocks arrive in host memory and are reordered there, which asks nothing of either device."""

    def __init__(self, local: LocalPool, sources: Sequence[HeadSource]) -> None:
        self._local = local
        self._arrivals = [_Arrival(source) for source in sources]
        self._ours = _Pages(local.layout, local.array_blocks)
        self.block_bytes = sum(block_bytes(each.layout) for each in self._arrivals)
        self._batch = max(1, _BATCH_BYTES // self.block_bytes)
        self.target = transports.Region([torch.empty(self._batch * self.block_bytes, dtype=torch.uint8)])
        size, device = self._batch * block_bytes(local.layout), local.region.device
        try:
            local.region.settle()  # which gives this thread an NPU's context
            memory = torch.empty(size, dtype=torch.uint8, pin_memory=device.type != "cpu")
        except RuntimeError as error:
            raise transports.TransportError(f"cannot pin host memory: {error}") from None
        self._converted = transports.Region([memory])
        self._copier = transports.LocalCopier(device)

    def read(
        self, readers: Sequence[transports.Reader], peer_blocks: Sequence[int], own_blocks: Sequence[int]
    ) -> None:
        for first in range(0, len(own_blocks), self._batch):
            batch = slice(first, first + self._batch)
            count = len(own_blocks[batch])
            for reader, arrival in zip(readers, self._arrivals, strict=True):
                sources = arrival.pages.of(peer_blocks[batch])
                reader.read(sources, np.arange(len(sources)), arrival.pages.nbytes)
                arrived = _heads_in(self.target, arrival.layout, count, arrival.heads)
                _heads_in(self._converted, self._local.layout, count, arrival.heads)[...] = arrived
            self._store(own_blocks[batch])

    def _store(self, blocks: Sequence[int]) -> None:
        targets, size = self._ours.of(blocks), self._ours.nbytes
        spans = transports.Spans(np.arange(len(targets)) * size, targets * size, np.full(len(targets), size))
        try:
            self._copier.copy(spans, self._converted, self._local.region)
        except RuntimeError as error:
            raise transports.TransportError(f"a copy to the device failed: {error}") from error


def _heads_in(region: transports.Region, layout: KvLayout, blocks: int, heads: range) -> np.ndarray:
    """A view with the axes in the usual order. It is of integers, because NumPy has no bfloat16."""
    memory = region.bytes.numpy()[: blocks * block_bytes(layout)]
    pool = memory.view(f"i{DTYPE_BYTES[layout.dtype]}").reshape(pool_shape(layout, blocks))
    usual = pool.transpose([POOL_AXES[layout.page_order].index(axis) for axis in POOL_AXES[""]])
    return usual[:, :, :, heads.start - layout.first_head : heads.stop - layout.first_head]


BlockRead = DirectRead | ConvertingRead


def block_read(local: LocalPool, sources: Sequence[HeadSource]) -> BlockRead:
    order = local.layout.page_order
    is_direct = all(
        each.pool.layout.page_order == order
        and (order != ASCEND_ORDER or heads_of(each.pool.layout) == heads_of(local.layout))
        for each in sources
    )
    return (DirectRead if is_direct else ConvertingRead)(local, sources)
