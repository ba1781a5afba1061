"""Grouped-query self-attention with rope."""

from __future__ import annotations

from typing import TYPE_CHECKING

from node_runtime.models.base import AttentionLayer, ForwardContext
from node_runtime.models.config import ModelConfig
from node_runtime.models.layers.base import Layer
from node_runtime.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.shard import Shard, VectorPart

if TYPE_CHECKING:
    from torch import Tensor

    from node_runtime.models.loader import WeightLoader


class SelfAttention(Layer):
    def __init__(
        self,
        config: ModelConfig,
        shard: Shard,
        index: int,
        name: str,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
    ) -> None:
        """With `qk_norm`, each query and key head gets an RMS norm before rope."""
        hidden, head_dim = config.hidden_size, config.head_dim

        def features(heads: int, own: range) -> tuple[int, range]:
            return heads * head_dim, range(own.start * head_dim, own.stop * head_dim)

        query, kv = features(config.query_heads, shard.query_heads), features(config.kv_heads, shard.kv_heads)
        self.name = name
        self.qk_norm_parts = [
            VectorPart.whole(f"{name}.{kind}_norm.weight", head_dim) for kind in "qk" if qk_norm
        ]
        self.qkv_proj = ColumnParallelLinear(
            hidden, {f"{name}.q_proj": query, f"{name}.k_proj": kv, f"{name}.v_proj": kv}, bias=qkv_bias
        )
        self.o_proj = RowParallelLinear(
            shard, f"{name}.o_proj", (hidden, query[0]), query[1], bias=output_bias
        )
        self.layer = AttentionLayer(
            index=index, kv_heads=len(shard.kv_heads), head_dim=head_dim, window=config.windows[index]
        )

    def load(self, loader: WeightLoader) -> None:
        if self.qk_norm_parts:
            self.layer.qk_norm = loader.read_vector(self.qk_norm_parts).view(2, -1)
        super().load(loader)

    def __call__(
        self, norm: RMSNorm, update: Tensor | None, residual: Tensor, context: ForwardContext
    ) -> Tensor | None:
        qkv = self.qkv_proj.after_norm(norm, update, residual)
        return self.o_proj(context.attention(self.layer, qkv), residual)
