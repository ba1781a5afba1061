"""Mistral: Llama's layers without biases, and with a sliding window."""

from __future__ import annotations

from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.config import (
    ConfigValues,
    ModelConfig,
    decoder_config,
    windows_by_layer_type,
)
from node_runtime.models.layers.attention import SelfAttention
from node_runtime.models.layers.decoder_layer import DecoderLayer
from node_runtime.models.layers.mlp import DenseMLP
from node_runtime.models.layers.norm import RMSNorm


class MistralForCausalLM(CausalLM):
    config_defaults = CausalLM.config_defaults | {
        "vocab_size": 32000,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    @classmethod
    def read_config(cls, values: ConfigValues) -> ModelConfig:
        return decoder_config(values, windows=windows_by_layer_type(values, slides=True, first_sliding=0))

    def decoder_layer(self, index: int, name: str) -> DecoderLayer:
        config, shard = self.config, self.shard
        return DecoderLayer(
            RMSNorm(config, f"{name}.input_layernorm"),
            SelfAttention(config, shard, index, f"{name}.self_attn"),
            RMSNorm(config, f"{name}.post_attention_layernorm"),
            DenseMLP(config, shard, f"{name}.mlp"),
        )
