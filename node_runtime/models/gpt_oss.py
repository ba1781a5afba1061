"""gpt-oss: attention with sinks and a window in every other layer, and experts with a clamped activation."""

from __future__ import annotations

from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.config import (
    Activation,
    ConfigValues,
    ModelConfig,
    decoder_config,
    moe_config,
    periodic_windows,
)
from node_runtime.models.layers.attention import SelfAttention
from node_runtime.models.layers.decoder_layer import DecoderLayer
from node_runtime.models.layers.moe import FusedMoE, MoENames
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.rope import rope_parameters

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOssForCausalLM(CausalLM):
    config_defaults = CausalLM.config_defaults | {
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "sliding_window": 128,
        "max_position_embeddings": 131072,
        "rope_theta": 150000.0,
        "rms_norm_eps": 1e-5,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    }

    @classmethod
    def read_config(cls, values: ConfigValues) -> ModelConfig:
        if not rope_parameters(values):
            values = values | {"rope_parameters": _YARN}
        windows = periodic_windows(values, period=2)
        # hidden_act says "silu", but the experts do not use it.
        activation = Activation("clamped_silu", float(values["swiglu_limit"]), float(values["swiglu_alpha"]))
        moe = moe_config(
            values,
            intermediate_key="intermediate_size",
            renormalize=True,  # which equals a softmax over the chosen experts alone
            layers=tuple(range(len(windows))),
            activation=activation,
            bias=True,
        )
        bias = bool(values["attention_bias"])
        return decoder_config(values, windows=windows, attention_bias=bias, moe=moe, activation=activation)

    def decoder_layer(self, index: int, name: str) -> DecoderLayer:
        config, shard, bias = self.config, self.shard, self.config.attention_bias
        return DecoderLayer(
            RMSNorm(config, f"{name}.input_layernorm"),
            SelfAttention(
                config, shard, index, f"{name}.self_attn", qkv_bias=bias, output_bias=bias, sinks=True
            ),
            RMSNorm(config, f"{name}.post_attention_layernorm"),
            FusedMoE(config, shard, MoENames(f"{name}.mlp", "router", transposed=True, interleaved=True)),
        )
