"""A GEMM over matrices that a checkpoint has in different formats, each of which stays in its own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from node_runtime.models.base import Linear
from node_runtime.models.quantization.base import QuantMethod
from node_runtime.models.quantization.schemes import Scheme
from node_runtime.models.shard import ExpertParts, MatrixPart

# Each run of neighbouring rows that share a scheme: its method, its weight, and its number of rows.
_Runs = list[tuple[QuantMethod[Any], Any, int]]


class MixedMethod(QuantMethod[Any]):
    """Each run has its own GEMM, with the platform's kernel. Experts run one by one, outside graphs."""

    name = "mixed"

    def __init__(self, plain: QuantMethod[Any], method_of: Callable[[MatrixPart], QuantMethod[Any]]) -> None:
        super().__init__(plain.checkpoint, plain.kernels, plain.dtype, plain.device, Scheme(self.name))
        self._method_of = method_of

    def weight_bytes(self, parts: Sequence[MatrixPart]) -> int:
        return sum(method.weight_bytes(run) for method, run in self._runs(parts))

    def kind(self, parts: Sequence[MatrixPart]) -> tuple[object, ...]:
        return tuple(dict.fromkeys((method.kind(run), len(run)) for method, run in self._runs(parts)))

    def read(self, parts: Sequence[MatrixPart]) -> _Runs:
        return [
            (method, method.read(run), sum(len(part.rows) for part in run))
            for method, run in self._runs(parts)
        ]

    def read_experts(self, experts: Sequence[ExpertParts]) -> tuple[list[_Runs], list[_Runs]]:
        return [self.read(each.gate_and_up) for each in experts], [self.read([each.down]) for each in experts]

    def unbind(self, stacked: list[_Runs]) -> Iterable[_Runs]:
        return stacked

    def torch_linear(self, weight: _Runs, bias: Tensor | None) -> Linear:
        sizes = [rows for _, _, rows in weight]
        biases = [None] * len(sizes) if bias is None else bias.split(sizes)
        gemms = [method.linear(own, each) for (method, own, _), each in zip(weight, biases, strict=True)]
        return gemms[0] if len(gemms) == 1 else lambda states: torch.cat([gemm(states) for gemm in gemms], 1)

    def _runs(self, parts: Sequence[MatrixPart]) -> Iterator[tuple[QuantMethod[Any], list[MatrixPart]]]:
        return ((method, list(run)) for method, run in itertools.groupby(parts, self._method_of))
