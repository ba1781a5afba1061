"""The pool in Ascend's order, in which every array that an operator takes is contiguous."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvrelay_proto.layout import array_spans, groups_of, plane_edges
from kvrelay_proto.v1.node_pb2 import KvLayout, TensorLayout
from node_runtime.kv_cache.groups import CacheEntry, PoolPlan
from node_runtime.kv_cache.spec import StateSpec
from node_runtime.models.forward_batch import ForwardBatch, SlotTables
from node_runtime.models.kv_pool import KVPool, Rows, StepCache

# An operator counts an array's 16-bit numbers in 32 bits.
_MOST_ARRAY_BYTES = 2 * (2**31 - 1)


class PagedArrays(NamedTuple):
    """One layer's keys and values, its latents and their rotated features, or its indexer's keys."""

    arrays: list[Tensor]  # [page, token, head, feature]
    group: int
    # Block b is page `b * stride`. The pages between belong to other layers with which it shares a plane.
    stride: int


class AscendPool(KVPool):
    """Of the base class's views, only the sizes hold in this order."""

    def __init__(self, memory: Tensor, plan: PoolPlan, layout: KvLayout) -> None:
        super().__init__(memory, plan)
        self.memory, self._layout, self._edges = memory, layout, plane_edges(layout)
        self.planes = [  # [block, byte]
            memory[start * self.blocks : end * self.blocks].view(self.blocks, -1)
            for start, end in itertools.pairwise(self._edges)
        ]
        self.paged = {  # by layer
            tensor.layer: self._arrays(number, tensor)
            for number, group in enumerate(groups_of(layout))
            if not group.state_blocks
            for tensor in group.tensors
        }

    def most_bytes(self) -> float:
        """The size of the largest pool of this layout that the operators can address."""
        widest = max(plane.shape[1] for plane in self.planes)
        return _MOST_ARRAY_BYTES // widest * self.plan.block_bytes if self.paged else math.inf

    def _arrays(self, group: int, tensor: TensorLayout) -> PagedArrays:
        arrays, strides = [], set()
        for span in array_spans(self._layout, tensor):
            number = bisect.bisect_right(self._edges, span.start) - 1
            plane = self.planes[number]
            stride = plane.shape[1] // len(span)
            pages = (self.blocks - 1) * stride + 1
            own = plane.view(-1)[span.start - self._edges[number] :][: pages * len(span)]
            arrays.append(
                own.view(getattr(torch, tensor.dtype)).view(pages, self.block_size, len(tensor.rows), -1)
            )
            strides.add(plane.shape[1] / len(span))
        assert strides == {stride}  # check_npu_model refuses other sizes
        return PagedArrays(arrays, group, stride)


class NpuStepCache(StepCache):
    """Finds recurrent states by tables on the device, so that a graph can capture the plain torch forms."""

    pool: AscendPool
    # Many rows at once save launches, and this much still fits the allowance for graphs.
    state_bytes_at_once = 128 << 20

    def __init__(
        self,
        pool: AscendPool,
        tables: SlotTables,
        batch: ForwardBatch,
        upload: Callable[[np.ndarray], Tensor],
        state_blocks: Tensor,
        is_new: Tensor,
    ) -> None:
        """`state_blocks` is [row, index], and `is_new` marks the rows that begin at position 0."""
        super().__init__(pool, tables, batch, upload)
        self._is_new = is_new
        planes = torch.arange(len(pool.planes), device=is_new.device) * pool.blocks
        # A model with states has planes of one size, so the pool is one array of pieces.
        self._pieces = pool.memory.view(len(planes) * pool.blocks, -1)
        self._places = (state_blocks.long()[:, :, None] + planes).flatten(1)

    def _clear_new(self, state: Tensor, rows: Rows) -> None:
        state.masked_fill_(self._is_new[rows, None], 0)

    def _state_pages(self, entry: CacheEntry, spec: StateSpec, rows: Rows) -> tuple[Tensor, Tensor]:
        size = self._pieces.shape[1]
        first = entry.page * self.pool.plan.page_bytes // size
        places = self._places[rows, first : first + -(-spec.nbytes // size)]
        return self._pieces.view(getattr(torch, spec.dtype)), places.flatten()
