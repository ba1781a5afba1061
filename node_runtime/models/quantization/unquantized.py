"""Weights in the model's own dtype."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from node_runtime.models.base import Linear
from node_runtime.models.quantization.base import QuantMethod
from node_runtime.models.shard import ExpertParts, MatrixPart


class UnquantizedMethod(QuantMethod[Tensor]):
    """Each tensor goes from the checkpoint straight to its place in a fused matrix."""

    name = "unquantized"

    def weight_bytes(self, parts: Sequence[MatrixPart]) -> int:
        return sum(len(part.rows) * len(part.columns) for part in parts) * self.dtype.itemsize

    def read(self, parts: Sequence[MatrixPart]) -> Tensor:
        sizes = [len(part.rows) for part in parts]
        fused = self._empty(sum(sizes), len(parts[0].columns))
        for part, target in zip(parts, fused.split(sizes), strict=True):
            self.checkpoint.read_into(target, part.name, part.shape, part.slices)
        return fused

    def read_experts(self, experts: Sequence[ExpertParts]) -> tuple[Tensor, Tensor]:
        count, inner, hidden = len(experts), len(experts[0].gate.rows), len(experts[0].gate.columns)
        gate_and_up, down = self._empty(count, 2 * inner, hidden), self._empty(count, hidden, inner)
        for target, parts in zip((*gate_and_up.chunk(2, 1), down), zip(*experts, strict=True), strict=True):
            if (first := parts[0]).stacked:
                index = (slice(None), *first.slices)
                self.checkpoint.read_into(target, first.name, (count, *first.shape), index)
            else:
                for matrix, part in zip(target, parts, strict=True):
                    self.checkpoint.read_into(matrix, part.name, part.shape, part.slices)
        return gate_and_up, down

    def unbind(self, stacked: Tensor) -> Iterable[Tensor]:
        return stacked.unbind()

    def torch_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return lambda states: functional.linear(states, weight, bias)

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)
