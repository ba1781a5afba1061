"""Qwen3-MoE: Qwen3's attention, and a mixture of experts in place of some or all MLPs."""

from __future__ import annotations

from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.config import (
    ConfigValues,
    ModelConfig,
    decoder_config,
    equal_windows,
    moe_config,
    num_experts_key,
    read_size,
)
from node_runtime.models.layers.attention import SelfAttention
from node_runtime.models.layers.decoder_layer import DecoderLayer
from node_runtime.models.layers.mlp import DenseMLP
from node_runtime.models.layers.moe import FusedMoE, MoENames
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.qwen2 import Qwen2ForCausalLM


class Qwen3MoeForCausalLM(CausalLM):
    config_defaults = Qwen2ForCausalLM.config_defaults | {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "attention_bias": False,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
    }

    @classmethod
    def read_config(cls, values: ConfigValues) -> ModelConfig:
        moe = None
        if values[num_experts_key(values)] != 0:
            step, dense = read_size(values, "decoder_sparse_step"), values.get("mlp_only_layers") or ()
            sparse = range(step - 1, read_size(values, "num_hidden_layers"), step)
            moe = moe_config(
                values,
                intermediate_key="moe_intermediate_size",
                renormalize=bool(values["norm_topk_prob"]),
                layers=tuple(layer for layer in sparse if layer not in dense),
            )
        windows = equal_windows(values, slides=values["use_sliding_window"])
        return decoder_config(values, windows=windows, attention_bias=bool(values["attention_bias"]), moe=moe)

    def decoder_layer(self, index: int, name: str) -> DecoderLayer:
        config, shard, bias = self.config, self.shard, self.config.attention_bias
        is_sparse = config.moe and index in config.moe.layers
        # Qwen3-VL's published experts are transposed.
        names = MoENames(f"{name}.mlp", transposed=None)
        return DecoderLayer(
            RMSNorm(config, f"{name}.input_layernorm"),
            SelfAttention(
                config, shard, index, f"{name}.self_attn", qkv_bias=bias, output_bias=bias, qk_norm=True
            ),
            RMSNorm(config, f"{name}.post_attention_layernorm"),
            FusedMoE(config, shard, names) if is_sparse else DenseMLP(config, shard, f"{name}.mlp"),
        )
