"""A pre-norm decoder layer: x += attention(norm(x)), and then x += mlp(norm(x))."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from node_runtime.models.base import ForwardContext
from node_runtime.models.layers.attention import SelfAttention
from node_runtime.models.layers.base import Layer
from node_runtime.models.layers.mlp import GatedMLP
from node_runtime.models.layers.moe import FusedMoE
from node_runtime.models.layers.norm import RMSNorm

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class DecoderLayer(Layer):
    attention_norm: RMSNorm
    attention: SelfAttention
    mlp_norm: RMSNorm
    mlp: GatedMLP | FusedMoE

    def __call__(self, update: Tensor | None, residual: Tensor, context: ForwardContext) -> Tensor | None:
        # Each block applies its own norm, because its first GEMM may be fused with it.
        update = self.attention(self.attention_norm, update, residual, context)
        return self.mlp(self.mlp_norm, update, residual, context)
