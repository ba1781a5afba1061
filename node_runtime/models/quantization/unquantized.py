"""Weights in the model's own dtype."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from node_runtime.models.base import Linear
from node_runtime.models.checkpoint import read_matrix
from node_runtime.models.quantization.base import QuantMethod
from node_runtime.models.shard import ExpertParts, MatrixPart

# So many numbers of the embeddings are in float32 at a time: to be checked, and to be packed as a head.
_CHECKED_ELEMENTS, _WIDENED_ELEMENTS = 1 << 20, 1 << 23


class UnquantizedMethod(QuantMethod[Tensor]):
    """Each tensor goes from the checkpoint straight to its place in a fused matrix."""

    name = "unquantized"

    def weight_bytes(self, parts: Sequence[MatrixPart]) -> int:
        return sum(len(part.rows) * len(part.columns) for part in parts) * self.dtype.itemsize

    def read(self, parts: Sequence[MatrixPart]) -> Tensor:
        sizes = [len(part.rows) for part in parts]
        fused = self._empty(sum(sizes), len(parts[0].columns))
        for part, target in zip(parts, fused.split(sizes), strict=True):
            read_matrix(self.checkpoint, target, part)
        return fused

    def read_embeddings(self, part: MatrixPart) -> Tensor:
        """A CPU computes in float32, but keeps the table in 16 bits if that changes no number."""
        if self.device.type == "cpu" and self.dtype == torch.float32:
            for dtype in (torch.bfloat16, torch.float16):
                if (table := self._read_exactly(part, dtype)) is not None:
                    return table
        return self.read([part])

    def tied_head(self, table: Tensor) -> Linear:
        """Takes the result of `read_embeddings`. Only a few rows are in float32 before they are packed."""
        if table.dtype == self.dtype:
            return self.linear(table, None)
        pieces = table.split(max(1, _WIDENED_ELEMENTS // table.shape[1]))
        gemms = [self.linear(piece.to(self.dtype), None) for piece in pieces]
        return lambda hidden: torch.cat([gemm(hidden) for gemm in gemms], 1)

    def read_experts(self, experts: Sequence[ExpertParts]) -> tuple[Tensor, Tensor]:
        count, (inner, hidden) = len(experts), map(len, (experts[0].up.rows, experts[0].up.columns))
        halves = len(experts[0].gate_and_up)
        gate_and_up, down = self._empty(count, halves * inner, hidden), self._empty(count, hidden, inner)
        by_projection = zip(*([*expert.gate_and_up, expert.down] for expert in experts), strict=True)
        for target, parts in zip((*gate_and_up.chunk(halves, 1), down), by_projection, strict=True):
            if parts[0].stacked:
                read_matrix(self.checkpoint, target, parts[0])
            else:
                for matrix, part in zip(target, parts, strict=True):
                    read_matrix(self.checkpoint, matrix, part)
        return gate_and_up, down

    def unbind(self, stacked: Tensor) -> Iterable[Tensor]:
        return stacked.unbind()

    def torch_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return lambda states: functional.linear(states, weight, bias)

    def _read_exactly(self, part: MatrixPart, dtype: torch.dtype) -> Tensor | None:
        """None if `dtype` would round a number. Quantisers often save a 16-bit table in float32."""
        table, rows = torch.empty(len(part.rows), len(part.columns), dtype=dtype), part.rows
        for piece in table.split(max(1, _CHECKED_ELEMENTS // table.shape[1])):
            exact, rows = self.read([part._replace(rows=rows[: len(piece)])]), rows[len(piece) :]
            if not torch.equal(piece.copy_(exact).float(), exact):
                return None
        return table

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)
