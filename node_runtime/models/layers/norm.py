"""RMS normalisation, fused with the addition to the residual stream."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from node_runtime.models.config import ModelConfig
from node_runtime.models.layers.base import Layer
from node_runtime.models.shard import VectorPart

if TYPE_CHECKING:
    from torch import Tensor

    from node_runtime.models.kernels import OutputNorms
    from node_runtime.models.loader import WeightLoader


class RMSNorm(Layer):
    def __init__(self, config: ModelConfig, name: str, size: int = 0, epsilon: float | None = None) -> None:
        """By default it has the model's hidden size and epsilon."""
        self.part = VectorPart.whole(f"{name}.weight", size or config.hidden_size)
        self.epsilon = config.norm_epsilon if epsilon is None else epsilon
        self.offset = config.norm_offset

    def load(self, loader: WeightLoader) -> None:
        self.weight = loader.read_norm([self.part], self.offset)
        self._add_norm, self._norm = loader.kernels.add_norm, loader.kernels.norm

    def __call__(self, update: Tensor | None, residual: Tensor) -> Tensor:
        return self._add_norm(update, residual, self.weight, self.epsilon)

    def of(self, states: Tensor) -> Tensor:
        """Norms a tensor other than the residual stream, which may be a view."""
        return self._norm(states, self.weight, self.epsilon)

    def of_output(self, *, terms: Sequence[RMSNorm] = (), before: Sequence[RMSNorm] = ()) -> OutputNorms:
        """As the norm of a branch's output, with the loaded norms that `Kernels.norm_add` fuses with it."""
        from node_runtime.models.kernels import OutputNorms  # it imports torch

        term_weights, next_weights = (tuple(norm.weight for norm in norms) for norms in (terms, before))
        return OutputNorms(self.weight, self.epsilon, term_weights, next_weights)
