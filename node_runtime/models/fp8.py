"""FP8's arithmetic, which is the same on every device: e4m3 numbers, and a float32 scale for each row."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
# Gives a row of zeros a scale whose inverse is finite.
MIN_AMAX = 1e-20
_PIECE_ELEMENTS = 1 << 21


class Fp8Tensor(NamedTuple):
    """A matrix whose rows are `numbers` times `scales`. A row is a token, or a weight's output channel."""

    numbers: Tensor
    scales: Tensor


def quantize(rows: Tensor) -> Fp8Tensor:
    """Each row's largest magnitude becomes FP8's largest."""
    exact = rows.float()
    scales = exact.abs().amax(-1).clamp_(min=MIN_AMAX).mul_(1 / FP8_MAX)
    return Fp8Tensor((exact * scales.reciprocal()[:, None]).to(FP8), scales)


def row_pieces(rows: range, columns: int) -> Iterator[slice]:
    """Runs of rows that take little memory in float32."""
    step = max(1, _PIECE_ELEMENTS // columns)
    return (slice(first, min(first + step, rows.stop)) for first in rows[::step])


class FusingLinear(ABC):
    """A product that does the operation before it too, and so has its input quantised on the way."""

    @abstractmethod
    def __call__(self, states: Tensor) -> Tensor: ...

    @abstractmethod
    def after_add_norm(
        self, update: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float
    ) -> Tensor: ...

    @abstractmethod
    def after_gated_silu(self, gate_and_up: Tensor) -> Tensor: ...
