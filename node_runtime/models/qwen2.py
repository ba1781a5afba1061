"""Qwen2 and Qwen2.5: Llama's layers with biased queries, keys and values. Later layers may have a window."""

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


class Qwen2ForCausalLM(CausalLM):
    config_defaults = CausalLM.config_defaults | {
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    @classmethod
    def read_config(cls, values: ConfigValues) -> ModelConfig:
        slides, first = values["use_sliding_window"], values["max_window_layers"]
        return decoder_config(
            values, windows=windows_by_layer_type(values, slides=slides, first_sliding=first)
        )

    def decoder_layer(self, index: int, name: str) -> DecoderLayer:
        config, shard = self.config, self.shard
        return DecoderLayer(
            RMSNorm(config, f"{name}.input_layernorm"),
            SelfAttention(config, shard, index, f"{name}.self_attn", qkv_bias=True),
            RMSNorm(config, f"{name}.post_attention_layernorm"),
            DenseMLP(config, shard, f"{name}.mlp"),
        )
