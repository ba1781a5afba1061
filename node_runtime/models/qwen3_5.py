"""Qwen3.5 to 3.8, dense or with experts: three gated delta nets to each layer of gated attention.

Norms multiply by one plus their weight, and rope turns a quarter of each head. The multimodal rope has a
position for each axis of an image. For text the three are equal, which makes it the usual rope.
"""

from __future__ import annotations

from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.config import (
    ConfigValues,
    ModelConfig,
    MoEConfig,
    decoder_config,
    moe_config,
    read_size,
)
from node_runtime.models.hybrid_config import (
    ATTENTION,
    CHECKED_BY_FAMILY,
    RECURRENT,
    HybridConfig,
    RecurrentConfig,
    read_layer_types,
    require_activation,
)
from node_runtime.models.layers.attention import SelfAttention
from node_runtime.models.layers.decoder_layer import DecoderLayer, ResidualBranch
from node_runtime.models.layers.mlp import DenseMLP
from node_runtime.models.layers.moe import FusedMoE, MoENames
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.layers.recurrent import GatedDeltaNet


class Qwen3_5ForCausalLM(CausalLM):
    config_defaults = CausalLM.config_defaults | {
        "vocab_size": 248320,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
        "attention_bias": False,
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_key_head_dim": 128,
        "linear_num_value_heads": 32,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }
    config: HybridConfig
    interleaved_projections = False

    @classmethod
    def runs(cls, written: ConfigValues) -> bool:
        return super().runs(written | CHECKED_BY_FAMILY)

    @classmethod
    def read_config(cls, values: ConfigValues) -> ModelConfig:
        require_activation(values, "hidden_act")
        require_activation(values, "output_gate_type")
        count, kinds = read_size(values, "num_hidden_layers"), values.get("layer_types")
        if kinds is None:
            interval = read_size(values, "full_attention_interval")
            kinds = [RECURRENT if (layer + 1) % interval else ATTENTION for layer in range(count)]
        layer_types = read_layer_types(kinds, count)
        recurrent = RecurrentConfig(
            key_heads=read_size(values, "linear_num_key_heads"),
            key_dim=read_size(values, "linear_key_head_dim"),
            value_heads=read_size(values, "linear_num_value_heads"),
            value_dim=read_size(values, "linear_value_head_dim"),
            conv_width=read_size(values, "linear_conv_kernel_dim"),
        )
        return decoder_config(
            values,
            windows=(0,) * count,
            attention_bias=bool(values["attention_bias"]),
            moe=cls.read_moe(values),
            partial_rope=True,
        ).extended(
            HybridConfig,
            layer_types=layer_types,
            recurrent=recurrent if RECURRENT in layer_types else None,
            norm_offset=1.0,
        )

    @classmethod
    def read_moe(cls, values: ConfigValues) -> MoEConfig | None:
        return None

    def decoder_layer(self, index: int, name: str) -> DecoderLayer:
        return DecoderLayer(
            RMSNorm(self.config, f"{name}.input_layernorm"),
            self._mixer(index, name),
            RMSNorm(self.config, f"{name}.post_attention_layernorm"),
            self._mlp(index, f"{name}.mlp"),
        )

    def _mixer(self, index: int, name: str) -> ResidualBranch:
        config, shard, bias = self.config, self.shard, self.config.attention_bias
        if config.layer_types[index] == RECURRENT:
            return GatedDeltaNet(
                config, shard, f"{name}.linear_attn", interleaved=self.interleaved_projections
            )
        return SelfAttention(
            config,
            shard,
            index,
            f"{name}.self_attn",
            qkv_bias=bias,
            output_bias=bias,
            qk_norm=True,
            output_gate=True,
        )

    def _mlp(self, index: int, name: str) -> ResidualBranch:
        config, shard = self.config, self.shard
        if not config.moe or index not in config.moe.layers:
            return DenseMLP(config, shard, name)
        shared = DenseMLP(config, shard, f"{name}.shared_expert", size=config.moe.shared_size)
        return FusedMoE(
            config, shard, MoENames(name), shared=shared, shared_gate=f"{name}.shared_expert_gate"
        )


class Qwen3_5MoeForCausalLM(Qwen3_5ForCausalLM):
    config_defaults = Qwen3_5ForCausalLM.config_defaults | {
        "hidden_size": 2048,
        "intermediate_size": 512,  # no layer has a dense MLP
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }

    @classmethod
    def read_moe(cls, values: ConfigValues) -> MoEConfig | None:
        return moe_config(
            values,
            intermediate_key="moe_intermediate_size",
            renormalize=True,
            layers=tuple(range(values["num_hidden_layers"])),
            shared_size=read_size(values, "shared_expert_intermediate_size"),
        )
