"""What every kind of attention shares in a step: its rows, rope, the scatter, and the fused operator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch_npu
from torch import Tensor

from node_runtime.models.forward_batch import ForwardBatch
from node_runtime.platforms.npu.pool import AscendPool, PagedArrays

# Both modes line a row's last query up with its last key, and take one fixed triangle for any length.
CAUSAL, BAND = 3, 4
MASK_SIDE = 2048
_MOST_ROWS = 4096


class GroupInputs(NamedTuple):
    """One cache group's part of a step. A window's table and lengths begin at its first live block."""

    places: Tensor  # one a token
    block_table: Tensor
    kv_lengths: np.ndarray


class StepInputs(NamedTuple):
    batch: ForwardBatch  # in a graph, only its counts hold
    positions: Tensor
    # One entry a row, for the operators that read lengths on the device.
    query_ends: Tensor
    kv_lengths: Tensor
    groups: Sequence[GroupInputs]  # those that keep pages


def rows_per_call(kv_lengths: np.ndarray, pool: AscendPool) -> Iterator[slice]:
    """Divides rows so that no call names more blocks than the pool has, which the operator refuses.

    Only rows that share a prefix can add up to that many.
    """
    ends = (-(-kv_lengths // pool.block_size)).cumsum()
    first = 0
    while first < len(ends):
        last = int(ends.searchsorted((ends[first - 1] if first else 0) + pool.blocks, side="right"))
        last = min(last, first + _MOST_ROWS)
        yield slice(first, last)
        first = last


class PagedStep:
    def __init__(
        self, pool: AscendPool, inputs: StepInputs, mask: Tensor, amplitudes: dict[int, float]
    ) -> None:
        """`amplitudes` outlives the step. It has YaRN's factor by the id of a rope table."""
        self.pool, self.inputs, self.batch, self.mask = pool, inputs, inputs.batch, mask
        self._amplitudes = amplitudes
        # The group whose lengths each call of the operator took, which a graph must replace.
        self.groups_attended: list[int] = []
        self._rotations: dict[int, list[Tensor]] = {}
        self._strided: dict[tuple[int, int], GroupInputs] = {}

    def rotate(self, heads: Tensor, table: Tensor, interleaved: bool = False) -> Tensor:
        """Turns as many leading features of [token, head, feature] as the table has.

        It leaves each pair in the two halves of those features, as on other devices.
        """
        if id(table) not in self._amplitudes:  # the first step at start-up waits for this
            self._amplitudes[id(table)] = float(table[0, 0, 0])
        amplitude, width = self._amplitudes[id(table)], 2 * table.shape[-1]
        if id(table) not in self._rotations:
            halves = table.index_select(0, self.inputs.positions)
            # The operator is specified for factors within [-1, 1], so the amplitude is applied after it.
            if amplitude != 1:
                halves = (halves / amplitude).clamp(-1, 1)
            self._rotations[id(table)] = [
                torch.cat((half, half), -1).to(heads.dtype).view(1, -1, 1, width) for half in halves.unbind(1)
            ]
        turned = heads[..., :width]
        if interleaved:
            turned = turned.unflatten(2, (-1, 2)).mT.flatten(2)
        turned = torch_npu.npu_rotary_mul(turned.contiguous()[None], *self._rotations[id(table)])[0]
        if amplitude != 1:
            turned = turned * amplitude
        return turned if width == heads.shape[-1] else torch.cat((turned, heads[..., width:]), -1)

    def group(self, cache: PagedArrays) -> GroupInputs:
        """With places and a table that count the pages of these arrays."""
        group = self.inputs.groups[cache.group]
        if cache.stride == 1:
            return group
        if (key := (cache.group, cache.stride)) not in self._strided:
            offsets = group.places % self.pool.block_size
            places = (group.places - offsets) * cache.stride + offsets
            self._strided[key] = GroupInputs(places, group.block_table * cache.stride, group.kv_lengths)
        return self._strided[key]

    def store(self, cache: PagedArrays, first: Tensor, second: Tensor) -> None:
        # The default mode is for the fractal layout.
        torch_npu.npu_scatter_pa_kv_cache(
            first, second, *cache.arrays, self.group(cache).places, cache_mode="Norm"
        )

    def calls(self, cache: PagedArrays, rows: int) -> Iterator[tuple[slice, slice]]:
        """Runs of the first `rows` rows that can attend together, each with its tokens."""
        for some in rows_per_call(self.group(cache).kv_lengths[:rows], self.pool):
            yield some, self.tokens_of(some)

    def tokens_of(self, rows: slice) -> slice:
        first = int(self.batch.first_tokens[rows.start])
        return slice(first, first + int(self.batch.counts[rows].sum()))

    def row_mask(self, queries: int) -> dict[str, Any]:
        """The options for one row in the layout BSND, where a single query's mask has another meaning."""
        return {"atten_mask": self.mask, "sparse_mode": CAUSAL} if queries > 1 else {}

    def attend(
        self, cache: PagedArrays, rows: slice, queries: Tensor, values: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """Takes the rows' queries in the layout TND or BSND. The operator reads the lengths on the host."""
        group, keys = self.group(cache), cache.arrays[0]
        self.groups_attended.append(cache.group)
        if queries.dim() == 3:
            options["actual_seq_qlen"] = self.batch.counts[rows].cumsum().tolist()
        return torch_npu.npu_fused_infer_attention_score_v2(
            queries,
            keys.flatten(2),
            values.flatten(2),
            actual_seq_kvlen=group.kv_lengths[rows].tolist(),
            block_table=group.block_table[rows],
            num_query_heads=queries.shape[-2],
            num_key_value_heads=keys.shape[2],
            input_layout="TND" if queries.dim() == 3 else "BSND",
            block_size=self.pool.block_size,
            **options,
        )


def joined(outputs: Sequence[Tensor]) -> Tensor:
    return outputs[0] if len(outputs) == 1 else torch.cat(tuple(outputs))
