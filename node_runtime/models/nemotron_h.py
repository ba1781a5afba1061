"""Nemotron-H, and Nemotron 3 and 3.5: each layer is one of Mamba2, attention, an MLP or a mixture of experts.

Attention has no rope, whatever config.json says of it. MLPs and experts have a squared ReLU and no gate.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from node_runtime.models.base import ForwardContext
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.config import (
    ConfigValues,
    ModelConfig,
    MoEConfig,
    decoder_config,
    grouped_sigmoid_routing,
    moe_config,
    read_activation,
    read_size,
)
from node_runtime.models.hybrid_config import (
    ATTENTION,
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
from node_runtime.models.layers.linear import ReplicatedLinear
from node_runtime.models.layers.mlp import DenseMLP
from node_runtime.models.layers.moe import FusedMoE, MoENames
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.layers.recurrent import Mamba2
from node_runtime.models.shard import Shard

if TYPE_CHECKING:
    from torch import Tensor

_PATTERN = {"M": RECURRENT, "*": ATTENTION, "-": "mlp", "E": "moe"}
# Where a file has both spellings of a key, transformers takes the older.
_OLDER_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
    "num_local_experts": "n_routed_experts",
    "layer_types": "layers_block_type",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class NemotronHConfig(HybridConfig):
    @property
    def dense_layers(self) -> int:
        return self.layer_types.count("mlp")


class NemotronHForCausalLM(CausalLM):
    config_defaults = CausalLM.config_defaults | {
        "vocab_size": 131072,
        "intermediate_size": 21504,
        "num_key_value_heads": 8,
        "max_position_embeddings": 4096,
        "hybrid_override_pattern": "ME*-",
        "layer_norm_epsilon": 1e-5,
        "mlp_bias": False,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "ssm_state_size": 128,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "use_bias": False,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    }
    config: NemotronHConfig

    @classmethod
    def runs(cls, written: ConfigValues) -> bool:
        return super().runs(written | CHECKED_BY_FAMILY)

    @classmethod
    def read_config(cls, values: ConfigValues) -> ModelConfig:
        values = values | {key: values[older] for older, key in _OLDER_KEYS.items() if older in values}
        require_activation(values, "mamba_hidden_act")
        require_activation(values, "mlp_hidden_act", ["relu2"])
        kinds = values.get("layers_block_type") or [
            _PATTERN.get(letter, letter) for letter in values["hybrid_override_pattern"]
        ]
        layer_types = read_layer_types(kinds, len(kinds), "mlp", "moe")
        recurrent = RecurrentConfig(
            key_heads=read_size(values, "n_groups"),
            key_dim=read_size(values, "ssm_state_size"),
            value_heads=read_size(values, "mamba_num_heads"),
            value_dim=read_size(values, "mamba_head_dim"),
            conv_width=read_size(values, "conv_kernel"),
            conv_bias=bool(values["use_conv_bias"]),
            projection_bias=bool(values["use_bias"]),
            step_limits=read_step_limits(values),
        )
        head_dim = values.get("head_dim") or values.get("attention_head_dim") or 128
        return decoder_config(
            values | NO_ROPE | {"head_dim": head_dim, "rms_norm_eps": values["layer_norm_epsilon"]},
            windows=(0,) * len(layer_types),
            mlp_bias=bool(values["mlp_bias"]),
            moe=_read_moe(values, layer_types) if "moe" in layer_types else None,
            activation=read_activation("relu2"),
        ).extended(
            NemotronHConfig,
            layer_types=layer_types,
            recurrent=recurrent if RECURRENT in layer_types else None,
        )

    def decoder_layer(self, index: int, name: str) -> DecoderLayer:
        return DecoderLayer(RMSNorm(self.config, f"{name}.norm"), self._mixer(index, f"{name}.mixer"))

    def _mixer(self, index: int, name: str) -> ResidualBranch:
        config, shard, kind = self.config, self.shard, self.config.layer_types[index]
        if kind == RECURRENT:
            return Mamba2(config, shard, name)
        if kind == ATTENTION:
            attention = SelfAttention(config, shard, index, name)
            attention.layer.rotates = False
            return attention
        if kind == "mlp":
            return DenseMLP(config, shard, name, bias=config.mlp_bias)
        assert config.moe
        names = MoENames(name, stacked=("experts.up_proj", "experts.down_proj"))
        shared = DenseMLP(
            config, shard, f"{name}.shared_experts", bias=config.mlp_bias, size=config.moe.shared_size
        )
        return (LatentMoE if config.moe.latent_size else FusedMoE)(config, shard, names, shared=shared)


class LatentMoE(FusedMoE):
    """The routed experts work on a narrower projection of the hidden state, which the router reads whole."""

    def __init__(self, config: ModelConfig, shard: Shard, names: MoENames, *, shared: DenseMLP) -> None:
        super().__init__(config, shard, names, shared=shared)
        assert config.moe
        hidden, latent, bias = config.hidden_size, config.moe.latent_size, config.mlp_bias
        self.to_latent = ReplicatedLinear(hidden, {f"{names.prefix}.fc1_latent_proj": latent}, bias=bias)
        # Each rank projects its own term of the experts' output, so only one of them adds the bias.
        self.from_latent = ReplicatedLinear(
            latent, {f"{names.prefix}.fc2_latent_proj": hidden}, bias=bias and not shard.rank
        )

    def routed_output(self, states: Tensor, context: ForwardContext) -> Tensor:
        return self.from_latent.gemm(self.experts(self.to_latent.gemm(states), context.blocks, states))


def _read_moe(values: ConfigValues, layer_types: tuple[str, ...]) -> MoEConfig | None:
    return moe_config(
        values,
        intermediate_key="moe_intermediate_size",
        layers=tuple(layer for layer, kind in enumerate(layer_types) if kind == "moe"),
        activation=read_activation("relu2"),
        shared_size=read_size(values, "moe_shared_expert_intermediate_size"),
        latent_size=0 if values.get("moe_latent_size") is None else read_size(values, "moe_latent_size"),
        **grouped_sigmoid_routing(values),
    )
