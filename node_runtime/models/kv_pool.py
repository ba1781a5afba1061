"""The pool as tensors, and what one step's layers read and write in it.

kv_cache/groups.py decides where each layer's pages or state lie.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from node_runtime.kv_cache.groups import CacheEntry, PoolPlan
from node_runtime.kv_cache.spec import AttentionSpec, CacheLayer, StateSpec
from node_runtime.models.forward_batch import ForwardBatch, SlotTables

# Some of a batch's rows, as an index into its arrays.
Rows = slice | np.ndarray


class HeadLayout(NamedTuple):
    """Where an attention layer's keys and values lie, if its pages are seen as one array of vectors."""

    group: int
    kv_heads: int
    head_dim: int
    block_size: int
    block_stride: int  # in vectors

    def indices(self, tables: np.ndarray, slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Takes positions of [row, n]. Returns indices of [key or value, row, head, n]."""
        blocks = tables[self.group][slots, positions // self.block_size].astype(np.int64)
        heads = np.arange(2 * self.kv_heads).reshape(2, 1, -1, 1)
        first = blocks * self.block_stride + positions % self.block_size
        return first[:, None] + heads * self.block_size


class KVPool:
    """Views of the pool's memory in the default page order. A layer is named by its `index`."""

    def __init__(self, memory: Tensor, plan: PoolPlan) -> None:
        """`memory` is flat uint8."""
        self.plan = plan
        self.block_size = plan.block_size
        self.bytes = memory.view(plan.planes, -1, plan.page_bytes)
        # The same in the first cache's dtype. Copies of wider numbers are quicker than those of bytes.
        self.numbers = self.bytes.view(getattr(torch, plan.entries[0].spec.dtype))
        self.blocks = self.bytes.shape[1]
        self.has_states = bool(plan.groups[-1].state_blocks)
        self.entries: dict[int, list[CacheEntry]] = {}
        for entry in plan.entries:
            self.entries.setdefault(entry.layer, []).append(entry)

    def group(self, layer: int) -> int:
        return self.entries[layer][0].group

    def pages(self, layer: int) -> Tensor:
        """[block, *page shape]. A page is contiguous, but other layers' pages may lie between two blocks."""
        ((_, spec, _, plane, offset),) = self.entries[layer]
        assert not isinstance(spec, StateSpec)
        pages = self.bytes[plane, :, offset : offset + spec.page_bytes(self.block_size)]
        return pages.view(getattr(torch, spec.dtype)).unflatten(1, spec.page_shape(self.block_size))

    def head_vectors(self) -> dict[int, tuple[Tensor, HeadLayout]]:
        """For each attention layer, its pages as one contiguous array of [vector, feature]."""
        arrays = {}
        for layer, spec, group, _, _ in self.plan.entries:
            if isinstance(spec, AttentionSpec):
                pages, size = self.pages(layer), spec.head_dim
                stride, rest = divmod(self.plan.page_bytes, size * pages.itemsize)
                assert not rest
                count = (self.blocks - 1) * stride + 2 * spec.kv_heads * self.block_size
                layout = HeadLayout(group, spec.kv_heads, size, self.block_size, stride)
                arrays[layer] = pages.as_strided((count, size), (size, 1)), layout
        return arrays


class StepCache:
    """The pool, as one step's batch sees it. Plain torch back ends are built on this."""

    # Decoding rows advance together. The copy of their states should stay in a CPU's cache.
    state_bytes_at_once = 8 << 20

    def __init__(
        self, pool: KVPool, tables: SlotTables, batch: ForwardBatch, upload: Callable[[np.ndarray], Tensor]
    ) -> None:
        self.pool = pool
        self.tables = tables
        self.batch = batch
        self.block_size = pool.block_size
        self.upload = upload
        self._written: dict[int, tuple[Tensor, Tensor]] = {}  # by group
        # Each advances one layer's state in one of the batch's `draft_rows`, which it gives the number of.
        self.held_back: list[tuple[int, Callable[[Tensor], None]]] = []

    def advance_states(self, accepted: Tensor) -> None:
        """As in ForwardPass."""
        for number, advance in self.held_back:
            advance(accepted[number : number + 1].long() + 1)
        self.held_back.clear()

    def pages(self, layer: CacheLayer) -> Tensor:
        return self.pool.pages(layer.index)

    def host_table(self, layer: CacheLayer) -> np.ndarray:
        """[slot, position // block size]."""
        return self.tables.host_blocks[self.pool.group(layer.index)]

    def write(self, layer: CacheLayer, vectors: Tensor) -> None:
        """Stores a vector for each of the step's tokens, in a layer that keeps one vector a token."""
        if (group := self.pool.group(layer.index)) not in self._written:
            indices, offsets = np.divmod(self.batch.positions, self.block_size)
            blocks = self.host_table(layer)[self.batch.token_slots, indices].astype(np.int64)
            self._written[group] = self.upload(blocks), self.upload(offsets)
        pages = self.pages(layer)
        _indexable(pages).index_put_(self._written[group], _indexable(vectors.to(pages.dtype)))

    def read(self, layer: CacheLayer, row: int) -> Tensor:
        """A copy of such a layer's vectors for one row, up to its last token: [position, feature]."""
        end, pages = int(self.batch.ends[row]), self.pages(layer)
        blocks = self.host_table(layer)[self.batch.slots[row], : -(-end // self.block_size)]
        gathered = _indexable(pages).index_select(0, self.upload(blocks.astype(np.int64)))
        return gathered.flatten(0, 1)[:end].view(pages.dtype)

    def read_state(self, layer: CacheLayer, rows: Rows) -> list[Tensor]:
        """Copies of a layer's state: [row, *shape] for each of its specs. A new sequence's is zero."""
        count, states = len(self.batch.slots[rows]), []
        for entry in self.pool.entries[layer.index]:
            spec = entry.spec
            assert isinstance(spec, StateSpec)
            pages, places = self._state_pages(entry, spec, rows)
            state = pages.index_select(0, places).view(count, -1)[:, : math.prod(spec.shape)]
            self._clear_new(state, rows)
            states.append(state.unflatten(1, spec.shape))
        return states

    def write_state(self, layer: CacheLayer, rows: Rows, states: Sequence[Tensor]) -> None:
        """Takes tensors like those of `read_state`."""
        for entry, state in zip(self.pool.entries[layer.index], states, strict=True):
            assert isinstance(entry.spec, StateSpec)
            pages, places = self._state_pages(entry, entry.spec, rows)
            numbers = state.to(pages.dtype).flatten(1)
            if unused := -numbers.shape[1] % pages.shape[1]:
                numbers = functional.pad(numbers, (0, unused))
            pages.index_copy_(0, places, numbers.reshape(-1, pages.shape[1]))

    def _clear_new(self, state: Tensor, rows: Rows) -> None:
        if (is_new := self.batch.starts[rows] == 0).any():
            state.index_fill_(0, self.upload(np.flatnonzero(is_new)), 0)

    def _state_pages(self, entry: CacheEntry, spec: StateSpec, rows: Rows) -> tuple[Tensor, Tensor]:
        """All of the pool's pages, and the indices of those that hold the rows' states."""
        pool = self.pool
        indices, planes = np.divmod(entry.page + np.arange(pool.plan.state_pages(spec)), pool.plan.planes)
        blocks = self.tables.host_blocks[entry.group][self.batch.slots[rows, None], indices]
        pages = pool.bytes.flatten(0, 1).view(getattr(torch, spec.dtype))
        return pages, self.upload((planes * pool.blocks + blocks).ravel())


def _indexable(tensor: Tensor) -> Tensor:
    """Torch cannot index FP8 numbers, only their bytes."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
