"""Grouped-query self-attention with rope."""

from __future__ import annotations

from typing import TYPE_CHECKING

from node_runtime.models.base import AttentionLayer, ForwardContext
from node_runtime.models.config import ModelConfig
from node_runtime.models.layers.decoder_layer import ResidualBranch
from node_runtime.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.rope import Rope
from node_runtime.models.shard import Shard, VectorPart, features_of

if TYPE_CHECKING:
    from torch import Tensor

    from node_runtime.kv_cache.spec import CacheLayer
    from node_runtime.models.loader import WeightLoader


class SelfAttention(ResidualBranch):
    """A family may set more of `layer`, such as its `scale`, or `rotates` for a model without rope."""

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
        output_gate: bool = False,
        rope: Rope | None = None,
        sinks: bool = False,
        value_proj: str = "v_proj",
        shares_kv: bool = False,
    ) -> None:
        """With `qk_norm`, each query and key head gets an RMS norm before rope.

        With `output_gate`, each query in q_proj is followed by a gate, whose sigmoid scales that head's
        output. `rope` replaces the model's. With `shares_kv` it computes only queries, and the family gives
        `layer` the index of the layer whose KV it reads.
        """
        hidden, head_dim = config.hidden_size, config.head_dim
        queries, own_queries = config.query_heads * head_dim, features_of(shard.query_heads, head_dim)
        kv = (config.kv_heads * head_dim, features_of(shard.kv_heads, head_dim))
        projections = [(f"{name}.q_proj", queries, own_queries)]
        if not shares_kv:
            projections += [(f"{name}.k_proj", *kv), (f"{name}.{value_proj}", *kv)]
        if output_gate:  # the gates go last, so that the rest is in the usual order
            runs = [features_of(range(run, run + 1), head_dim) for run in features_of(shard.query_heads, 2)]
            halves = [(f"{name}.q_proj", 2 * queries, run) for run in runs]
            projections = [*halves[0::2], *projections[1:], *halves[1::2]]

        self.name, self._norm_offset = name, config.norm_offset
        normed = "q" if shares_kv else "qk"
        self.qk_norm_parts = [
            VectorPart.whole(f"{name}.{kind}_norm.weight", head_dim) for kind in normed if qk_norm
        ]
        self.sinks_part = (
            VectorPart(f"{name}.sinks", config.query_heads, shard.query_heads) if sinks else None
        )
        self.qkv_proj = ColumnParallelLinear(hidden, projections, bias=qkv_bias)
        self.o_proj = RowParallelLinear(
            shard, f"{name}.o_proj", (hidden, queries), own_queries, bias=output_bias
        )
        self.layer = AttentionLayer(
            index=index,
            kv_heads=len(shard.kv_heads),
            first_head=shard.kv_heads.start,
            total_heads=config.kv_heads,
            head_dim=head_dim,
            window=config.windows[index],
            shares_kv=shares_kv,
        )
        self._gates = len(own_queries) if output_gate else 0
        self.own_rope = rope or (config.rope if config.rope.share != 1 else None)

    def cache_layers(self) -> list[CacheLayer]:
        return [] if self.layer.shares_kv else [self.layer]

    def load(self, loader: WeightLoader) -> None:
        if self.qk_norm_parts:
            weights = loader.read_norm(self.qk_norm_parts, self._norm_offset)
            self.layer.qk_norm = weights.view(-1, self.layer.head_dim)
        if self.sinks_part:
            self.layer.sinks = loader.read_float32([self.sinks_part])
        if self.own_rope:
            self.layer.rope_table = loader.rope_table(self.own_rope, self.layer.head_dim)
        self._sigmoid_gate = loader.kernels.sigmoid_gate
        super().load(loader)

    def __call__(
        self, norm: RMSNorm, update: Tensor | None, residual: Tensor, context: ForwardContext
    ) -> Tensor | None:
        qkv = self.qkv_proj.after_norm(norm, update, residual)
        if not self._gates:
            return self.o_proj(context.attention(self.layer, qkv), residual)
        attended = context.attention(self.layer, qkv[:, : -self._gates])
        return self.o_proj(self._sigmoid_gate(attended, qkv[:, -self._gates :]), residual)
