"""Mixtral: Mistral's attention, and a mixture of experts in place of every MLP."""

from __future__ import annotations

from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.config import (
    ConfigValues,
    ModelConfig,
    decoder_config,
    equal_windows,
    moe_config,
    read_size,
)
from node_runtime.models.layers.attention import SelfAttention
from node_runtime.models.layers.decoder_layer import DecoderLayer
from node_runtime.models.layers.moe import FusedMoE, MoENames
from node_runtime.models.layers.norm import RMSNorm


class MixtralForCausalLM(CausalLM):
    config_defaults = CausalLM.config_defaults | {
        "vocab_size": 32000,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }

    @classmethod
    def read_config(cls, values: ConfigValues) -> ModelConfig:
        layers = tuple(range(read_size(values, "num_hidden_layers")))
        moe = moe_config(values, intermediate_key="intermediate_size", renormalize=True, layers=layers)
        return decoder_config(values, windows=equal_windows(values, slides=True), moe=moe)

    def decoder_layer(self, index: int, name: str) -> DecoderLayer:
        config, shard = self.config, self.shard
        # The published checkpoints have the first name, and transformers 5 may save the second.
        moe_names = (
            MoENames(f"{name}.{each}", projections=("w1", "w3", "w2")) for each in ("block_sparse_moe", "mlp")
        )
        return DecoderLayer(
            RMSNorm(config, f"{name}.input_layernorm"),
            SelfAttention(config, shard, index, f"{name}.self_attn"),
            RMSNorm(config, f"{name}.post_attention_layernorm"),
            FusedMoE(config, shard, *moe_names),
        )
