"""Granite 4: Mamba2 or attention, and then a shared MLP, in some models with routed experts beside it.

Constants scale the embeddings, the attention scores, each branch's output and the logits.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from node_runtime.models.base import ForwardContext
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.config import ConfigValues, ModelConfig, decoder_config, moe_config, read_size
from node_runtime.models.hybrid_config import (
    CHECKED_BY_FAMILY,
    NO_ROPE,
    RECURRENT,
    HybridConfig,
    RecurrentConfig,
    read_layer_types,
    read_step_limits,
    require_activation,
)
from node_runtime.models.layers.attention import SelfAttention
from node_runtime.models.layers.decoder_layer import DecoderLayer, ResidualBranch
from node_runtime.models.layers.linear import returning_update
from node_runtime.models.layers.mlp import DenseMLP
from node_runtime.models.layers.moe import FusedMoE, MoENames
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.layers.recurrent import Mamba2

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True, kw_only=True)
class GraniteConfig(HybridConfig):
    rotates: bool
    attention_scale: float
    residual_scale: float


class GraniteMoeHybridForCausalLM(CausalLM):
    config_defaults = CausalLM.config_defaults | {
        "vocab_size": 32000,
        "intermediate_size": 11008,  # of one expert
        "shared_intermediate_size": 1024,
        "max_position_embeddings": 2048,
        "attention_bias": False,
        "embedding_multiplier": 1.0,
        "attention_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "logits_scaling": 1.0,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "mamba_expand": 2,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_conv_bias": True,
        "mamba_proj_bias": False,
    }
    config: GraniteConfig

    @classmethod
    def runs(cls, written: ConfigValues) -> bool:
        return super().runs(written | CHECKED_BY_FAMILY)

    @classmethod
    def read_config(cls, values: ConfigValues) -> ModelConfig:
        require_activation(values, "hidden_act")
        count = read_size(values, "num_hidden_layers")
        kinds = values.get("layers_block_type") or values.get("layer_types") or [RECURRENT] * count
        layer_types, shared_size = (
            read_layer_types(kinds, count),
            read_size(values, "shared_intermediate_size"),
        )
        moe = None
        if values["num_local_experts"]:
            moe = moe_config(
                values,
                intermediate_key="intermediate_size",
                renormalize=True,
                layers=tuple(range(count)),
                shared_size=shared_size,
            )
        rotates = values.get("position_embedding_type") == "rope"
        return decoder_config(
            values | ({} if rotates else NO_ROPE) | {"intermediate_size": shared_size},
            windows=(0,) * count,
            attention_bias=bool(values["attention_bias"]),
            moe=moe,
        ).extended(
            GraniteConfig,
            layer_types=layer_types,
            recurrent=_read_mamba(values) if RECURRENT in layer_types else None,
            rotates=rotates,
            embedding_scale=float(values["embedding_multiplier"]),
            attention_scale=float(values["attention_multiplier"]),
            residual_scale=float(values["residual_multiplier"]),
            logit_scale=1 / values["logits_scaling"],
        )

    def decoder_layer(self, index: int, name: str) -> DecoderLayer:
        config = self.config
        return GraniteLayer(
            RMSNorm(config, f"{name}.input_layernorm"),
            returning_update(self._mixer(index, name)),
            RMSNorm(config, f"{name}.post_attention_layernorm"),
            returning_update(self._mlp(name)),
            config.residual_scale,
        )

    def _mixer(self, index: int, name: str) -> ResidualBranch:
        config, shard, bias = self.config, self.shard, self.config.attention_bias
        if config.layer_types[index] == RECURRENT:
            return Mamba2(config, shard, f"{name}.mamba")
        attention = SelfAttention(config, shard, index, f"{name}.self_attn", qkv_bias=bias, output_bias=bias)
        attention.layer.rotates, attention.layer.scale = config.rotates, config.attention_scale
        return attention

    def _mlp(self, name: str) -> ResidualBranch:
        config, shard, moe = self.config, self.shard, f"{name}.block_sparse_moe"
        projections = ("input_linear", "input_linear", "output_linear")
        shared = DenseMLP(config, shard, f"{name}.shared_mlp", projections=projections)
        if not config.moe:
            return shared
        published = MoENames(moe, "router.layer", stacked=("input_linear.weight", "output_linear.weight"))
        return FusedMoE(config, shard, published, MoENames(moe, "router"), shared=shared)


@dataclass
class GraniteLayer(DecoderLayer):
    """x += scale * f(norm(x)), for each of its two branches."""

    scale: float = 1.0

    def __call__(self, update: Tensor | None, residual: Tensor, context: ForwardContext) -> Tensor | None:
        for norm, branch in ((self.attention_norm, self.attention), (self.mlp_norm, self.mlp)):
            assert norm and branch
            update = branch(norm, update, residual, context)
            assert update is not None
            update *= self.scale
        return update


def _read_mamba(values: ConfigValues) -> RecurrentConfig:
    width = read_size(values, "mamba_expand") * read_size(values, "hidden_size")
    head_dim, rest = divmod(width, read_size(values, "mamba_n_heads"))
    if rest or values.get("mamba_d_head", "auto") not in ("auto", head_dim):
        raise ValueError("mamba_n_heads times mamba_d_head is not mamba_expand times hidden_size")
    return RecurrentConfig(
        key_heads=read_size(values, "mamba_n_groups"),
        key_dim=read_size(values, "mamba_d_state"),
        value_heads=values["mamba_n_heads"],
        value_dim=head_dim,
        conv_width=read_size(values, "mamba_d_conv"),
        conv_bias=bool(values["mamba_conv_bias"]),
        projection_bias=bool(values["mamba_proj_bias"]),
        step_limits=read_step_limits(values),
    )
