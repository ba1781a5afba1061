"""4-bit integers in groups, as compressed-tensors, AWQ and GPTQ have them. Activations are not quantised."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from node_runtime.models.base import Linear
from node_runtime.models.quantization import schemes
from node_runtime.models.quantization.packed import (
    MIN_AMAX,
    PackedMethod,
    PackedWeight,
    in_groups,
    pack_nibbles,
    regroup,
    unpack_nibbles,
    widening_linear,
)
from node_runtime.models.shard import MatrixPart

SYMMETRIC_ZERO = 8
# Kernels take groups that are this small, but few take a partial one.
_LEAST_GROUP = 32


@dataclasses.dataclass(frozen=True)
class Int4Weight(PackedWeight):
    """A weight is (value - zero) * scale. `scales` keep the checkpoint's dtype, and the rest is uint8."""

    zeros: Tensor | None  # shaped like `scales`; None stands for SYMMETRIC_ZERO
    group: int  # the last one may be partial
    # With act-order, columns are sorted by their group, and this int32 has the input that each one takes.
    order: Tensor | None = None

    @classmethod
    def quantize(
        cls, matrix: Tensor, group: int = schemes.INT4.block[1], zero_points: bool = False
    ) -> Int4Weight:
        groups = in_groups(matrix.float(), group)
        low, high = groups.amin(-1).clamp_(max=0), groups.amax(-1).clamp_(min=0)
        span = high - low if zero_points else 2 * torch.maximum(high, -low)
        scales = (span.clamp_(min=MIN_AMAX) / 15).to(torch.bfloat16)
        zeros = (-low / scales).round_().clamp_(0, 15) if zero_points else None
        numbers = (
            (groups / scales[..., None]).round_().add_(SYMMETRIC_ZERO if zeros is None else zeros[..., None])
        )
        values = pack_nibbles(numbers.clamp_(0, 15).to(torch.uint8).flatten(-2)[..., : matrix.shape[-1]])
        return cls(values, scales, None if zeros is None else zeros.to(torch.uint8), group)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Its columns are in `order`."""
        groups = in_groups(unpack_nibbles(self.values).float(), self.group)
        groups.sub_(SYMMETRIC_ZERO if self.zeros is None else self.zeros[..., None].float())
        return groups.mul_(self.scales[..., None].float()).flatten(-2)[..., : self.shape[1]].to(dtype)

    def columns(self, own: range) -> Int4Weight:
        """If a rank's share of a group begins inside it, smaller groups repeat its scale."""
        if self.order is not None:
            return self if len(own) == len(self.order) else self._reordered_columns(own, self.order)
        if self.scales.shape[-1] == 1:
            finer, pick = len(own), lambda tensor: tensor
        else:
            finer = math.gcd(self.group, own.start)
            finer = whole if (whole := math.gcd(finer, len(own))) >= _LEAST_GROUP else finer
            pick = functools.partial(regroup, group=self.group, own=own, finer=finer)
        return self._regrouped(self.values[:, own.start // 2 : own.stop // 2], pick, finer)

    def tensors(self) -> dict[str, Tensor]:
        return {name: each for name, each in super().tensors().items() if name != "order"}

    def to(self, device: torch.device | str) -> Int4Weight:
        return dataclasses.replace(
            super().to(device), order=None if self.order is None else self.order.to(device)
        )

    def _reordered_columns(self, own: range, order: Tensor) -> Int4Weight:
        """A rank has some columns of every group. Columns of zeros fill them up to whole small groups."""
        size = min(_LEAST_GROUP, self.group)
        places = ((order >= own.start) & (order < own.stop)).nonzero()[:, 0]
        groups = places // self.group
        counts = torch.bincount(groups)
        padded = (counts + size - 1) // size * size
        gaps = padded - counts
        targets = torch.arange(len(places)) + (gaps.cumsum(0) - gaps)[groups]
        sources = torch.arange(len(counts)).repeat_interleave(padded)
        zeros = (
            torch.full_like(self.scales, SYMMETRIC_ZERO, dtype=torch.uint8)
            if self.zeros is None
            else self.zeros
        )
        numbers = zeros[:, sources]
        numbers[:, targets] = unpack_nibbles(self.values)[:, places]
        own_order = order.new_zeros(len(sources)).index_copy_(0, targets, order[places] - own.start)
        return self._regrouped(pack_nibbles(numbers), lambda each: each[:, sources[::size]], size, own_order)

    def _regrouped(
        self, values: Tensor, pick: Callable[[Tensor], Tensor], group: int, order: Tensor | None = None
    ) -> Int4Weight:
        return Int4Weight(
            values, pick(self.scales), None if self.zeros is None else pick(self.zeros), group, order
        )


def int4_linear(weight: Int4Weight, bias: Tensor | None, states: Tensor) -> Tensor:
    return widening_linear(
        weight, bias, states if weight.order is None else states.index_select(1, weight.order)
    )


class Int4Method(PackedMethod[Int4Weight]):
    name = schemes.INT4.format

    @property
    def column_multiple(self) -> int:
        return 2

    def weight_bytes(self, parts: Sequence[MatrixPart]) -> int:
        group, group_bytes = self.scheme.block[1], 3 if self.scheme.zero_points else 2
        sizes = ((len(part.rows), len(part.columns)) for part in parts)
        return sum(
            rows * (columns // 2 + -(-columns // (group or columns)) * group_bytes) for rows, columns in sizes
        )

    def quantize(self, matrix: Tensor) -> Int4Weight:
        return Int4Weight.quantize(matrix, self.scheme.block[1] or matrix.shape[1], self.scheme.zero_points)

    def torch_linear(self, weight: Int4Weight, bias: Tensor | None) -> Linear:
        return functools.partial(int4_linear, weight, bias)
