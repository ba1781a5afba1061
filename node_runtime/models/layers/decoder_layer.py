"""A pre-norm decoder layer: x += attention(norm(x)), and then x += mlp(norm(x))."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from node_runtime.models.base import ForwardContext
from node_runtime.models.layers.base import Layer
from node_runtime.models.layers.norm import RMSNorm

if TYPE_CHECKING:
    from torch import Tensor


class ResidualBranch(Layer, ABC):
    """Attention, a recurrent mixer or an MLP: the f of x += f(norm(x))."""

    @abstractmethod
    def __call__(
        self, norm: RMSNorm, update: Tensor | None, residual: Tensor, context: ForwardContext
    ) -> Tensor | None:
        """Adds `update` to `residual`, and returns its own. It applies `norm`, which its GEMM may fuse."""


@dataclass
class DecoderLayer(Layer):
    attention_norm: RMSNorm
    attention: ResidualBranch  # or a recurrent mixer; in a layer of one branch, it may be an MLP
    mlp_norm: RMSNorm | None = None
    mlp: ResidualBranch | None = None

    def __call__(self, update: Tensor | None, residual: Tensor, context: ForwardContext) -> Tensor | None:
        update = self.attention(self.attention_norm, update, residual, context)
        if self.mlp is None or self.mlp_norm is None:
            return update
        return self.mlp(self.mlp_norm, update, residual, context)
