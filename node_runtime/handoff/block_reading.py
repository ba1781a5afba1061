"""Reads blocks of a peer's pool into this node's, and converts them if the two differ in page order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from kvrelay_proto.layout import DTYPE_BYTES, POOL_AXES, block_bytes, pool_shape
from kvrelay_proto.v1.node_pb2 import KvLayout
from node_runtime import transports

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


class DirectRead:
    """Between pools of one order, pages go straight to their places."""

    def __init__(self, local: LocalPool, peer_layout: KvLayout, peer_blocks: int) -> None:
        self.target = local.region  # what the reader must be connected to
        self._theirs = _Pages(peer_layout, peer_blocks)
        self._ours = _Pages(local.layout, local.array_blocks)

    def read(self, reader: transports.Reader, peer_blocks: Sequence[int], own_blocks: Sequence[int]) -> None:
        reader.read(self._theirs.of(peer_blocks), self._ours.of(own_blocks), self._ours.nbytes)


class ConvertingRead:
    """Blocks arrive in host memory and are reordered there, which asks nothing of either device."""

    def __init__(self, local: LocalPool, peer_layout: KvLayout, peer_blocks: int) -> None:
        self._local = local
        self._peer_layout = peer_layout
        self._theirs = _Pages(peer_layout, peer_blocks)
        self._ours = _Pages(local.layout, local.array_blocks)
        their_axes = POOL_AXES[peer_layout.page_order]
        self._reordering = [their_axes.index(axis) for axis in POOL_AXES[local.layout.page_order]]
        self._batch = max(1, _BATCH_BYTES // block_bytes(local.layout))
        size, device = self._batch * block_bytes(local.layout), local.region.device
        self.target = transports.Region([torch.empty(size, dtype=torch.uint8)])
        try:
            local.region.settle()  # which gives this thread an NPU's context
            memory = torch.empty(size, dtype=torch.uint8, pin_memory=device.type != "cpu")
        except RuntimeError as error:
            raise transports.TransportError(f"cannot pin host memory: {error}") from None
        self._converted = transports.Region([memory])
        self._copier = transports.LocalCopier(device)

    def read(self, reader: transports.Reader, peer_blocks: Sequence[int], own_blocks: Sequence[int]) -> None:
        for first in range(0, len(own_blocks), self._batch):
            batch = slice(first, first + self._batch)
            sources = self._theirs.of(peer_blocks[batch])
            # Laid end to end, the pages make a small pool in the peer's order.
            reader.read(sources, np.arange(len(sources)), self._theirs.nbytes)
            self._store(own_blocks[batch])

    def _store(self, blocks: Sequence[int]) -> None:
        arrived = _as_pool(self.target, self._peer_layout, len(blocks))
        _as_pool(self._converted, self._local.layout, len(blocks))[...] = arrived.transpose(self._reordering)
        targets, size = self._ours.of(blocks), self._ours.nbytes
        spans = transports.Spans(np.arange(len(targets)) * size, targets * size, np.full(len(targets), size))
        try:
            self._copier.copy(spans, self._converted, self._local.region)
        except RuntimeError as error:
            raise transports.TransportError(f"a copy to the device failed: {error}") from error


def _as_pool(region: transports.Region, layout: KvLayout, blocks: int) -> np.ndarray:
    """Of integers, because NumPy has no bfloat16."""
    memory = region.bytes.numpy()[: blocks * block_bytes(layout)]
    return memory.view(f"i{DTYPE_BYTES[layout.dtype]}").reshape(pool_shape(layout, blocks))


BlockRead = DirectRead | ConvertingRead


def block_read(local: LocalPool, peer_layout: KvLayout, peer_blocks: int) -> BlockRead:
    kind = DirectRead if peer_layout.page_order == local.layout.page_order else ConvertingRead
    return kind(local, peer_layout, peer_blocks)
