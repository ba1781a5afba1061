"""Describes latent attention and its indexer: their sizes, and what a back end needs of each layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvrelay_proto.layout import FP8_DTYPE
from node_runtime.kv_cache.spec import CacheSpec, IndexerSpec, LatentSpec
from node_runtime.models.config import (
    ConfigValues,
    ModelConfig,
    MoEConfig,
    decoder_config,
    equal_windows,
    read_size,
    require_values,
)
from node_runtime.models.rope import rope_parameters, yarn_magnitude

if TYPE_CHECKING:
    from torch import Tensor

# The norms inside the layer have this epsilon whatever rms_norm_eps says, as in transformers.
INNER_EPSILON = 1e-6


@dataclass(frozen=True, slots=True)
class IndexerConfig:
    heads: int
    head_dim: int  # its first features turn as those of latent attention do
    top_k: int  # how many tokens a query attends to
    interleaved_rope: bool
    layers: tuple[int, ...]  # each of the others reuses the choice of the last of these before it


@dataclass(frozen=True, slots=True, kw_only=True)
class LatentConfig(ModelConfig):
    """All heads share one cached vector, so `kv_heads` is 1. `head_dim` counts a head's rotated features."""

    query_rank: int  # 0 if the queries are not compressed
    kv_rank: int
    nope_dim: int  # the features of a query or key that do not rotate
    value_dim: int
    attention_scale: float
    interleaved_rope: bool  # whether rope pairs neighbours, instead of a head's two halves
    indexer: IndexerConfig | None = None

    def stage_starts(self) -> Sequence[int]:
        return self.indexer.layers if self.indexer else range(self.layers)


@dataclass(slots=True, eq=False)
class LatentLayer:
    """All that a back end and the KV cache need to know about one layer of latent attention."""

    config: LatentConfig
    index: int = 0
    kv_norm: Tensor = field(init=False)  # the weight of the latent's RMS norm
    kv_up: Tensor = field(init=False)  # kv_b_proj: [head, key's features and then value's, kv_rank]
    rope_table: Tensor = field(init=False)
    # Set if the cache is in FP8, divided by these scales: float32 [rotated key or latent, 1].
    kv_scales: Tensor | None = None

    def cache_specs(self, compute_dtype: str) -> tuple[CacheSpec, ...]:
        dtype = compute_dtype if self.kv_scales is None else FP8_DTYPE
        top_k = self.config.indexer.top_k if self.config.indexer else 0
        return (LatentSpec(self.config.kv_rank + self.config.head_dim, dtype, top_k=top_k),)


@dataclass(slots=True, eq=False)
class IndexerLayer:
    """All that a back end and the KV cache need to know about one layer's indexer."""

    config: IndexerConfig
    index: int = 0
    key_norm: Tensor = field(init=False)  # the weight and the bias of the keys' layer norm
    rope_table: Tensor = field(init=False)

    def cache_specs(self, compute_dtype: str) -> tuple[CacheSpec, ...]:
        return (IndexerSpec(self.config.head_dim, compute_dtype),)


def latent_config(values: ConfigValues, moe: MoEConfig | None, *, interleaved_rope: bool) -> LatentConfig:
    require_values(values, hidden_act="silu", is_causal=True, per_layer_config={})
    nope_dim, rope_dim = read_size(values, "qk_nope_head_dim"), read_size(values, "qk_rope_head_dim")
    config = decoder_config(
        values | {"head_dim": rope_dim, "num_key_value_heads": 1},
        windows=equal_windows(values, slides=False),
        attention_bias=bool(values["attention_bias"]),
        mlp_bias=bool(values.get("mlp_bias")),
        moe=moe,
    )
    scale = (nope_dim + rope_dim) ** -0.5
    # YaRN's amplitude reaches only the rotated features, so these models put it into the scale instead.
    if config.rope.kind != "default" and (weight := rope_parameters(values).get("mscale_all_dim")):
        scale *= yarn_magnitude(config.rope.factor, weight) ** 2
    return config.extended(
        LatentConfig,
        query_rank=0 if values["q_lora_rank"] is None else read_size(values, "q_lora_rank"),
        kv_rank=read_size(values, "kv_lora_rank"),
        nope_dim=nope_dim,
        value_dim=read_size(values, "v_head_dim"),
        attention_scale=scale,
        interleaved_rope=interleaved_rope,
    )


def indexer_config(values: ConfigValues, layers: tuple[int, ...], *, interleaved_rope: bool) -> IndexerConfig:
    read_size(values, "q_lora_rank")  # the indexer reads the compressed queries
    heads, head_dim, top_k = (read_size(values, f"index_{key}") for key in ("n_heads", "head_dim", "topk"))
    if head_dim < values["qk_rope_head_dim"]:
        raise ValueError(f"index_head_dim is {head_dim}, which is less than qk_rope_head_dim")
    if 0 not in layers:
        raise ValueError("the first layer has no indexer, and no earlier choice to reuse")
    return IndexerConfig(heads, head_dim, top_k, interleaved_rope, layers)
