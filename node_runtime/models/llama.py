"""Llama: grouped-query attention with rope, and a SwiGLU MLP."""

from __future__ import annotations

from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.config import (
    ConfigValues,
    ModelConfig,
    decoder_config,
    equal_windows,
)
from node_runtime.models.layers.attention import SelfAttention
from node_runtime.models.layers.decoder_layer import DecoderLayer
from node_runtime.models.layers.mlp import DenseMLP
from node_runtime.models.layers.norm import RMSNorm


class LlamaForCausalLM(CausalLM):
    config_defaults = CausalLM.config_defaults | {
        "vocab_size": 32000,
        "intermediate_size": 11008,
        "max_position_embeddings": 2048,
        "attention_bias": False,
        "mlp_bias": False,
    }

    @classmethod
    def read_config(cls, values: ConfigValues) -> ModelConfig:
        return decoder_config(
            values,
            windows=equal_windows(values, slides=False),
            attention_bias=bool(values["attention_bias"]),
            mlp_bias=bool(values["mlp_bias"]),
        )

    def decoder_layer(self, index: int, name: str) -> DecoderLayer:
        config, shard, bias = self.config, self.shard, self.config.attention_bias
        return DecoderLayer(
            RMSNorm(config, f"{name}.input_layernorm"),
            SelfAttention(config, shard, index, f"{name}.self_attn", qkv_bias=bias, output_bias=bias),
            RMSNorm(config, f"{name}.post_attention_layernorm"),
            DenseMLP(config, shard, f"{name}.mlp", bias=config.mlp_bias),
        )
