"""Gemma 3: five windowed layers to each full one, a rope for each kind, and a norm after each branch too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from node_runtime.models.base import ForwardContext
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.config import (
    ConfigValues,
    ModelConfig,
    decoder_config,
    periodic_windows,
    read_activation,
    read_size,
)
from node_runtime.models.layers.attention import SelfAttention
from node_runtime.models.layers.decoder_layer import DecoderLayer
from node_runtime.models.layers.linear import returning_update
from node_runtime.models.layers.mlp import DenseMLP
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.rope import Rope, read_rope

if TYPE_CHECKING:
    from torch import Tensor

    from node_runtime.models.loader import WeightLoader


@dataclass(frozen=True, slots=True, kw_only=True)
class GemmaConfig(ModelConfig):
    full_rope: Rope  # `rope` is that of the layers with a window
    attention_scale: float


class GemmaDecoderLayer(DecoderLayer):
    """x += norm(attention(norm(x))), and then x += norm(mlp(norm(x))). It leaves no update pending."""

    mlp_norm: RMSNorm
    mlp: DenseMLP

    def __init__(self, config: GemmaConfig, name: str, attention: SelfAttention, mlp: DenseMLP) -> None:
        attention.layer.scale = config.attention_scale
        super().__init__(
            RMSNorm(config, f"{name}.input_layernorm"),
            returning_update(attention),
            RMSNorm(config, f"{name}.pre_feedforward_layernorm"),
            mlp,
        )
        self.attention_output_norm = RMSNorm(config, f"{name}.post_attention_layernorm")
        self.mlp_output_norm = RMSNorm(config, f"{name}.post_feedforward_layernorm")

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        self.norm_add, self._all_reduce = loader.kernels.norm_add, loader.all_reduce
        self.after_attention = self.attention_output_norm.of_output(before=[self.mlp_norm])
        self.after_mlp = self.mlp_output_norm.of_output()

    def __call__(self, update: Tensor | None, residual: Tensor, context: ForwardContext) -> None:
        attended = self.attention(self.attention_norm, update, residual, context)
        assert attended is not None
        outputs = self.feed_forward(self.norm_add([attended], residual, self.after_attention), context)
        if self._all_reduce:
            for output in outputs:
                self._all_reduce(output)
        self.norm_add(outputs, residual, self.after_mlp)

    def feed_forward(self, normed: Sequence[Tensor], context: ForwardContext) -> list[Tensor]:
        """Takes what `after_attention` gives, and returns this rank's part of what `after_mlp` takes."""
        return [self.mlp.own_output(normed[0])]


class Gemma3ForCausalLM(CausalLM):
    config: GemmaConfig
    config_defaults = CausalLM.config_defaults | {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "eos_token_id": 1,
    }

    @classmethod
    def runs(cls, written: ConfigValues) -> bool:
        values = cls.config_defaults | written
        if values["hidden_activation"] != "gelu_pytorch_tanh" or values.get("use_bidirectional_attention"):
            return False
        runs_with = super().runs
        return all(
            runs_with(written | {"hidden_act": "silu", "rope_scaling": rope}) for rope in _ropes(values)
        )

    @classmethod
    def read_config(cls, values: ConfigValues) -> ModelConfig:
        windows = periodic_windows(values, period=read_size(values, "sliding_window_pattern"))
        scale = float(values["query_pre_attn_scalar"]) ** -0.5
        return gemma_config(values, windows, *_ropes(values), attention_scale=scale, norm_offset=1.0)

    def decoder_layer(self, index: int, name: str) -> DecoderLayer:
        config, shard, bias = self.config, self.shard, self.config.attention_bias
        rope = None if config.windows[index] else config.full_rope
        attention = SelfAttention(
            config,
            shard,
            index,
            f"{name}.self_attn",
            qkv_bias=bias,
            output_bias=bias,
            qk_norm=True,
            rope=rope,
        )
        return GemmaDecoderLayer(config, name, attention, DenseMLP(config, shard, f"{name}.mlp"))


def gemma_config(
    values: ConfigValues,
    windows: tuple[int, ...],
    window_rope: ConfigValues,
    full_rope: ConfigValues,
    **more: Any,
) -> GemmaConfig:
    """Reads what Gemma 3 and 4 share. The ropes are rope_parameters, and `more` are further fields."""
    values = values | {"rope_scaling": None}
    config = decoder_config(
        values | {"rope_parameters": window_rope},
        windows=windows,
        attention_bias=bool(values["attention_bias"]),
        activation=read_activation(values["hidden_activation"]),
    )
    partial = full_rope.get("rope_type") == "proportional"
    rope = read_rope(values | {"rope_parameters": full_rope}, partial=partial)
    return config.extended(
        GemmaConfig,
        full_rope=rope,
        max_positions=max(config.max_positions, rope.stretched_positions),
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=float(values.get("final_logit_softcapping") or 0),
        **more,
    )


def _ropes(values: ConfigValues) -> tuple[ConfigValues, ConfigValues]:
    """For windows and for full attention. transformers 4 writes three keys in place of rope_parameters."""
    given = values.get("rope_parameters") or {}
    window = {"rope_theta": values.get("rope_local_base_freq", 1e4), **(given.get("sliding_attention") or {})}
    full = {
        "rope_theta": values.get("rope_theta", 1e6),
        **(given.get("full_attention") or {"rope_type": "default"}),
    }
    return window, full | (values.get("rope_scaling") or {})
