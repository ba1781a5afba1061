"""GEMMs with 4-bit integer weights, by two of torch's own kernels, which read them packed."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from node_runtime.models.base import Linear
from node_runtime.models.quantization.int4 import SYMMETRIC_ZERO, Int4Weight
from node_runtime.models.quantization.packed import (
    in_groups,
    pack_nibbles,
    regroup,
    row_pieces,
    unpack_nibbles,
)
from node_runtime.models.shard import as_slice

# The groups that torch's packed GEMM takes, and the runs of rows that it keeps together.
_PACKED_GROUPS = (32, 64, 128, 256)
_PACKED_ROWS = 64
_LEAST_PACKED_ROWS = 16
# Larger pieces would leave holes in the heap between the weights.
_REPACKED_ELEMENTS = 1 << 16
# For more tokens, widening the weight once is faster than summing its rows for each.
_MOST_SUMMED_TOKENS = 6
_WIDENED_ELEMENTS = 1 << 21


def pack_int4(weight: Int4Weight, bias: Tensor | None, *, exact: bool) -> Linear | None:
    """With `exact`, or with float32 scales, nothing is rounded to 16 bits."""
    outputs, inputs = weight.shape
    group = math.gcd(weight.group, inputs, _PACKED_GROUPS[-1])
    if (
        not exact
        and weight.scales.itemsize == 2
        and group in _PACKED_GROUPS
        and outputs % _LEAST_PACKED_ROWS == 0
    ):
        return _Bfloat16Linear(weight, bias, group)
    return None if outputs % 2 else _Float32Linear(weight, bias)


class _Bfloat16Linear:
    """Sums in float32, on all threads. Its inputs, scales and outputs are bfloat16, as on a GPU."""

    def __init__(self, weight: Int4Weight, bias: Tensor | None, group: int) -> None:
        inputs = weight.shape[1]
        self._values, self._group, self._bias, self._order = weight.values, group, bias, weight.order
        for rows in self._values.split(max(1, _REPACKED_ELEMENTS // (inputs * _PACKED_ROWS)) * _PACKED_ROWS):
            rows.copy_(torch.ops.aten._convert_weight_to_int4pack_for_cpu(unpack_nibbles(rows).int(), 1))
        # It computes (value - 8) * scale + offset.
        scales = weight.scales.float()
        offsets = scales * (0 if weight.zeros is None else SYMMETRIC_ZERO - weight.zeros.float())
        both = regroup(torch.stack([scales, offsets]).bfloat16(), weight.group, range(inputs), group)
        self._scales = both.permute(2, 1, 0).contiguous()

    def __call__(self, states: Tensor) -> Tensor:
        rounded = (
            (states if self._order is None else states.index_select(1, self._order)).bfloat16().contiguous()
        )
        result = torch._weight_int4pack_mm_for_cpu(rounded, self._values, self._group, self._scales).to(
            states.dtype
        )
        return result if self._bias is None else result.add_(self._bias)


class _Float32Linear:
    """The transposed weight is a table of 4-bit embeddings, of which a token takes a weighted sum.

    Each group is one bag, so that its sums can be scaled afterwards. That kernel uses only one thread.
    """

    def __init__(self, weight: Int4Weight, bias: Tensor | None) -> None:
        outputs, inputs = weight.shape
        self._group, self._bias, self._order = weight.group, bias, weight.order
        # Each row ends with a scale and an offset, in float16.
        ends = torch.tensor([1, -SYMMETRIC_ZERO], dtype=torch.float16).view(torch.uint8)
        self._table = torch.empty(inputs, outputs // 2 + len(ends), dtype=torch.uint8)
        self._table[:, outputs // 2 :] = ends
        for rows in row_pieces(range(outputs), inputs, weight.values.device, 2):
            numbers = unpack_nibbles(weight.values[as_slice(rows)])
            self._table[:, rows.start // 2 : rows.stop // 2] = pack_nibbles(numbers.t())
        self._scales = weight.scales.t().contiguous()
        self._shifts = (
            None if weight.zeros is None else (SYMMETRIC_ZERO - weight.zeros.t().char()).contiguous()
        )
        self._bags = _bags(inputs, weight.group)

    def __call__(self, states: Tensor) -> Tensor:
        exact = (states if self._order is None else states.index_select(1, self._order)).float().contiguous()
        result = self._summed(exact) if len(exact) <= _MOST_SUMMED_TOKENS else self._widened(exact)
        return (result if self._bias is None else result.add_(self._bias)).to(states.dtype)

    def _summed(self, states: Tensor) -> Tensor:
        rows, starts = self._bags[len(states)]
        sums = torch.ops.quantized.embedding_bag_4bit_rowwise_offsets.default(
            self._table, rows, starts, per_sample_weights=states.view(-1)
        ).view(len(states), *self._scales.shape)
        if self._shifts is not None:
            sums.addcmul_(in_groups(states, self._group).sum(-1, keepdim=True), self._shifts.float())
        return sums.mul_(self._scales).sum(1)

    def _widened(self, states: Tensor) -> Tensor:
        groups, outputs = self._scales.shape
        result = states.new_zeros(len(states), outputs)
        step = max(1, _WIDENED_ELEMENTS // (outputs * self._group))
        for first in range(0, groups, step):
            inputs = slice(first * self._group, (first + step) * self._group)
            numbers = torch.ops.quantized.embedding_bag_4bit_unpack.default(self._table[inputs])
            for place, rows in enumerate(numbers.split(self._group), first):
                (rows if self._shifts is None else rows.add_(self._shifts[place])).mul_(
                    self._scales[place].float()
                )
            result.addmm_(states[:, inputs], numbers)
        return result


@functools.cache
def _bags(inputs: int, group: int) -> list[tuple[Tensor, Tensor]]:
    """By the number of tokens: the table's rows that all bags take, and where each bag begins."""
    rows = torch.arange(inputs, dtype=torch.int32)
    starts = [rows[::group] + token * inputs for token in range(_MOST_SUMMED_TOKENS)]
    return [(rows.repeat(count), torch.cat([rows[:0], *starts[:count]])) for count in range(len(starts) + 1)]
