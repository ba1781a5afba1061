"""RMS normalisation, fused with the addition to the residual stream."""

from __future__ import annotations

from typing import TYPE_CHECKING

from node_runtime.models.config import ModelConfig
from node_runtime.models.layers.base import Layer
from node_runtime.models.shard import VectorPart

if TYPE_CHECKING:
    from torch import Tensor

    from node_runtime.models.loader import WeightLoader


class RMSNorm(Layer):
    def __init__(self, config: ModelConfig, name: str) -> None:
        self.part = VectorPart.whole(f"{name}.weight", config.hidden_size)
        self.epsilon = config.norm_epsilon

    def load(self, loader: WeightLoader) -> None:
        self.weight = loader.read_vector([self.part])
        self._add_norm = loader.kernels.add_norm

    def __call__(self, update: Tensor | None, residual: Tensor) -> Tensor:
        return self._add_norm(update, residual, self.weight, self.epsilon)
