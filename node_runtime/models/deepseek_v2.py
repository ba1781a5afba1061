"""DeepSeek V2: latent attention, and after a few dense layers, many small experts beside shared ones."""

from __future__ import annotations

from typing import Any

from kvrelay_proto.errors import StartupError
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.config import (
    ConfigValues,
    ModelConfig,
    MoEConfig,
    layers_of_type,
    moe_config,
    read_size,
    require_values,
)
from node_runtime.models.latent_config import LatentConfig, latent_config
from node_runtime.models.layers.decoder_layer import DecoderLayer
from node_runtime.models.layers.latent_attention import LatentAttention
from node_runtime.models.layers.mlp import DenseMLP
from node_runtime.models.layers.moe import FusedMoE, MoENames
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.shard import Shard


class DeepseekV2ForCausalLM(CausalLM):
    config: LatentConfig
    config_defaults = CausalLM.config_defaults | {
        "vocab_size": 102400,
        "intermediate_size": 11008,
        "max_position_embeddings": 2048,
        "attention_bias": False,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 0,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "moe_intermediate_size": 1407,
        "routed_scaling_factor": 1.0,
        "topk_method": "greedy",
    }

    @classmethod
    def runs(cls, written: ConfigValues) -> bool:
        """The generic path has no latent attention, so `read_config` names what cannot be done."""
        return True

    @classmethod
    def read_config(cls, values: ConfigValues) -> LatentConfig:
        require_values(values, scoring_func="softmax", norm_topk_prob=False)
        method, groups = values["topk_method"], {}
        if method == "group_limited_greedy":
            groups = {"groups": read_size(values, "n_group"), "top_groups": read_size(values, "topk_group")}
        elif method != "greedy":
            raise StartupError(f"the topk_method {method!r} is not supported for deepseek_v2.")
        scale = float(values["routed_scaling_factor"])
        moe = deepseek_moe(values, experts_key="n_routed_experts", renormalize=False, scale=scale, **groups)
        return latent_config(values, moe, interleaved_rope=True)

    def decoder_layer(self, index: int, name: str) -> DecoderLayer:
        config, shard = self.config, self.shard
        return DecoderLayer(
            RMSNorm(config, f"{name}.input_layernorm"),
            LatentAttention(config, shard, index, f"{name}.self_attn"),
            RMSNorm(config, f"{name}.post_attention_layernorm"),
            deepseek_mlp(config, shard, index, f"{name}.mlp"),
        )


def deepseek_moe(values: ConfigValues, **routing: Any) -> MoEConfig | None:
    """Reads which layers have experts, and their sizes. `routing` is for `moe_config`."""
    require_values(values, moe_layer_freq=1)
    if kinds := values.get("mlp_layer_types"):
        layers = layers_of_type(values, "mlp_layer_types", kinds, "sparse", "dense")
    else:
        layers = tuple(range(max(0, values["first_k_dense_replace"]), read_size(values, "num_hidden_layers")))
    shared = read_size(values, "n_shared_experts") if values["n_shared_experts"] else 0
    return moe_config(
        values,
        intermediate_key="moe_intermediate_size",
        layers=layers,
        shared_size=shared * read_size(values, "moe_intermediate_size"),
        **routing,
    )


def deepseek_mlp(config: ModelConfig, shard: Shard, index: int, name: str) -> DenseMLP | FusedMoE:
    if not config.moe or index not in config.moe.layers:
        return DenseMLP(config, shard, name, bias=config.mlp_bias)
    shared = None
    if size := config.moe.shared_size:
        shared = DenseMLP(config, shard, f"{name}.shared_experts", bias=config.mlp_bias, size=size)
    return FusedMoE(config, shard, MoENames(name), shared=shared)
