"""MiniMax M2: Mixtral's layers with sigmoid routing, partial rope, and norms across all heads."""

from __future__ import annotations

from typing import TYPE_CHECKING

from node_runtime.models.base import ForwardContext
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.config import (
    ConfigValues,
    ModelConfig,
    decoder_config,
    equal_windows,
    moe_config,
    read_size,
    require_values,
)
from node_runtime.models.layers.attention import SelfAttention
from node_runtime.models.layers.decoder_layer import DecoderLayer
from node_runtime.models.layers.moe import FusedMoE, MoENames
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.shard import Shard, VectorPart

if TYPE_CHECKING:
    from torch import Tensor

    from node_runtime.models.loader import WeightLoader


class MiniMaxM2ForCausalLM(CausalLM):
    config_defaults = CausalLM.config_defaults | {
        "vocab_size": 200064,
        "hidden_size": 3072,
        "intermediate_size": 1536,
        "num_hidden_layers": 62,
        "num_attention_heads": 48,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 196608,
        "rope_theta": 5e6,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    }

    @classmethod
    def read_config(cls, values: ConfigValues) -> ModelConfig:
        require_values(values, scoring_func="sigmoid", use_routing_bias=True, shared_intermediate_size=0)
        require_values(values, use_qk_norm=True, qk_norm_type="per_layer")
        if values.get("rotary_dim") is not None:
            share = read_size(values, "rotary_dim") / read_size(values, "head_dim")
            values = {"partial_rotary_factor": share} | values
        moe = moe_config(
            values,
            intermediate_key="intermediate_size",
            renormalize=True,
            layers=tuple(range(read_size(values, "num_hidden_layers"))),
            scoring="sigmoid",
            choice_bias=True,
        )
        return decoder_config(values, windows=equal_windows(values, slides=False), moe=moe, partial_rope=True)

    def decoder_layer(self, index: int, name: str) -> DecoderLayer:
        config, shard = self.config, self.shard
        # The published checkpoints have the first prefix, and transformers 5 may save the second.
        namings = (
            MoENames(f"{name}.{each}", choice_bias="e_score_correction_bias", projections=("w1", "w3", "w2"))
            for each in ("block_sparse_moe", "mlp")
        )
        return DecoderLayer(
            RMSNorm(config, f"{name}.input_layernorm"),
            MiniMaxAttention(config, shard, index, f"{name}.self_attn"),
            RMSNorm(config, f"{name}.post_attention_layernorm"),
            FusedMoE(config, shard, *namings),
        )


class MiniMaxAttention(SelfAttention):
    """One RMS norm covers all of a token's queries, and another its keys, so the ranks share the means."""

    def __init__(self, config: ModelConfig, shard: Shard, index: int, name: str) -> None:
        super().__init__(config, shard, index, name)
        self._norm_parts = [
            VectorPart(f"{name}.{kind}_norm.weight", projection.shape[0], projection.rows)
            for kind, projection in zip("qk", self.qkv_proj.parts[:2], strict=True)
        ]
        self._epsilon, self._ranks = config.norm_epsilon, shard.tp_size

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        self._weights = [loader.read_vector([part]) for part in self._norm_parts]
        self._norm_runs, self._all_reduce = loader.kernels.norm_runs, loader.all_reduce

    def __call__(
        self, norm: RMSNorm, update: Tensor | None, residual: Tensor, context: ForwardContext
    ) -> Tensor | None:
        qkv = self.qkv_proj.after_norm(norm, update, residual)
        self._norm_runs(qkv, self._weights, self._epsilon, self._all_reduce, self._ranks)
        return self.o_proj(context.attention(self.layer, qkv), residual)
