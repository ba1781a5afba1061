"""Brings matrices to a device in FP8, a few rows at a time, so that none is ever there in a wider dtype."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from node_runtime.models.checkpoint import Checkpoint
from node_runtime.models.decoder import Linear
from node_runtime.models.fp8 import FP8, Fp8Tensor, quantize, row_pieces
from node_runtime.models.fp8_checkpoint import Fp8Checkpoint


class MatrixPart(NamedTuple):
    """What one rank holds of a weight of [output, input]."""

    name: str
    shape: tuple[int, int]
    rows: range
    columns: range
    stacked: tuple[int, int] | None = None  # if the tensor holds several weights: which, and of how many


@dataclass(slots=True)
class Fp8Loader:
    checkpoint: Checkpoint
    device: torch.device
    pack: Callable[[Fp8Tensor, torch.Tensor | None], Linear]
    numbers_loaded: int = 0

    def covers(self, parts: Sequence[MatrixPart]) -> bool:
        """What an FP8 checkpoint leaves unquantised stays so, and so does whatever is fused with it."""
        checkpoint = self.checkpoint
        return not isinstance(checkpoint, Fp8Checkpoint) or all(
            checkpoint.holds_fp8(part.name) and not part.stacked for part in parts
        )

    def linear(self, parts: Sequence[MatrixPart], bias: torch.Tensor | None) -> Linear:
        return self.pack(self.read(parts), bias)

    def read(self, parts: Sequence[MatrixPart]) -> Fp8Tensor:
        """The parts' outputs, one after another. Each keeps its own scales."""
        outputs = sum(len(part.rows) for part in parts)
        fused = Fp8Tensor(
            torch.empty(outputs, len(parts[0].columns), dtype=FP8, device=self.device),
            torch.empty(outputs, dtype=torch.float32, device=self.device),
        )
        filled = 0
        for part in parts:
            for rows in row_pieces(part.rows, part.shape[1]):
                numbers, scales = self._read(part, rows)
                places = slice(filled, filled := filled + len(numbers))
                fused.numbers[places].copy_(numbers[:, part.columns.start : part.columns.stop])
                fused.scales[places].copy_(scales)
        self.numbers_loaded += fused.numbers.numel()
        return fused

    def _read(self, part: MatrixPart, rows: slice) -> Fp8Tensor:
        """Whole rows, so that a weight has the same numbers however many ranks share it."""
        if isinstance(self.checkpoint, Fp8Checkpoint):
            numbers, scales = self.checkpoint.scaled(part.name, part.shape)
            return Fp8Tensor(numbers[rows], scales[rows])
        exact = torch.empty(rows.stop - rows.start, part.shape[1], dtype=torch.float32, device=self.device)
        if part.stacked:
            which, count = part.stacked
            index = (slice(which, which + 1), rows)
            self.checkpoint.read_into(exact[None], part.name, (count, *part.shape), index)
        else:
            self.checkpoint.read_into(exact, part.name, part.shape, (rows,))
        return quantize(exact)
