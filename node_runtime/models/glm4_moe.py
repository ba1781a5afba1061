"""GLM-4.5 to 4.7: grouped-query attention with rope on half of each head, and DeepSeek V3's experts."""

from __future__ import annotations

from dataclasses import dataclass

from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.config import (
    ConfigValues,
    ModelConfig,
    decoder_config,
    equal_windows,
    grouped_sigmoid_routing,
)
from node_runtime.models.deepseek_v2 import deepseek_mlp, deepseek_moe
from node_runtime.models.layers.attention import SelfAttention
from node_runtime.models.layers.decoder_layer import DecoderLayer
from node_runtime.models.layers.norm import RMSNorm


@dataclass(frozen=True, slots=True, kw_only=True)
class Glm4MoeConfig(ModelConfig):
    qk_norm: bool


class Glm4MoeForCausalLM(CausalLM):
    config: Glm4MoeConfig
    config_defaults = CausalLM.config_defaults | {
        "vocab_size": 151552,
        "intermediate_size": 10944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "attention_bias": False,
        "use_qk_norm": False,
        "first_k_dense_replace": 1,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    }

    @classmethod
    def read_config(cls, values: ConfigValues) -> Glm4MoeConfig:
        return decoder_config(
            values,
            windows=equal_windows(values, slides=False),
            attention_bias=bool(values["attention_bias"]),
            moe=deepseek_moe(values, **grouped_sigmoid_routing(values)),
            partial_rope=True,
        ).extended(Glm4MoeConfig, qk_norm=bool(values["use_qk_norm"]))

    def decoder_layer(self, index: int, name: str) -> DecoderLayer:
        config, shard, bias = self.config, self.shard, self.config.attention_bias
        return DecoderLayer(
            RMSNorm(config, f"{name}.input_layernorm"),
            SelfAttention(config, shard, index, f"{name}.self_attn", qkv_bias=bias, qk_norm=config.qk_norm),
            RMSNorm(config, f"{name}.post_attention_layernorm"),
            deepseek_mlp(config, shard, index, f"{name}.mlp"),
        )
