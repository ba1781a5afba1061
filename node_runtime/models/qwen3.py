"""Qwen3: Qwen2's layers with a norm on each query and key head, and by default no biases."""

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
from node_runtime.models.qwen2 import Qwen2ForCausalLM


class Qwen3ForCausalLM(CausalLM):
    config_defaults = Qwen2ForCausalLM.config_defaults | {"head_dim": 128, "attention_bias": False}

    @classmethod
    def read_config(cls, values: ConfigValues) -> ModelConfig:
        slides, first = values["use_sliding_window"], values["max_window_layers"]
        return decoder_config(
            values,
            windows=windows_by_layer_type(values, slides=slides, first_sliding=first),
            attention_bias=bool(values["attention_bias"]),
        )

    def decoder_layer(self, index: int, name: str) -> DecoderLayer:
        config, shard, bias = self.config, self.shard, self.config.attention_bias
        return DecoderLayer(
            RMSNorm(config, f"{name}.input_layernorm"),
            SelfAttention(
                config, shard, index, f"{name}.self_attn", qkv_bias=bias, output_bias=bias, qk_norm=True
            ),
            RMSNorm(config, f"{name}.post_attention_layernorm"),
            DenseMLP(config, shard, f"{name}.mlp"),
        )
