"""Gemma 4: Gemma 3's layers, with wider heads in full attention, and normed values.

The large MoE model runs experts beside its dense MLP. In the small models each layer has an embedding of its
own, and the last layers read earlier layers' keys and values.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

from kvrelay_proto.errors import StartupError
from node_runtime.models.base import ForwardContext
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.config import ConfigValues, ModelConfig, moe_config, periodic_windows, read_size
from node_runtime.models.gemma3 import Gemma3ForCausalLM, GemmaConfig, GemmaDecoderLayer, gemma_config
from node_runtime.models.layers.attention import SelfAttention
from node_runtime.models.layers.layer_embeddings import LayerEmbeddingGate, LayerEmbeddings
from node_runtime.models.layers.mlp import DenseMLP
from node_runtime.models.layers.moe import FusedMoE, MoENames
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.rope import rope_parameters
from node_runtime.models.shard import Shard, VectorPart

if TYPE_CHECKING:
    from torch import Tensor

    from node_runtime.models.loader import WeightLoader

_ROPES: ConfigValues = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Gemma4Config(GemmaConfig):
    heads: tuple[tuple[int, int], ...]  # each layer's number of KV heads, and their size
    keys_as_values: bool  # whether a full layer computes its values with k_proj
    kv_sources: tuple[int, ...]  # the layer whose keys and values each layer reads
    mlp_sizes: tuple[int, ...]
    layer_embedding_size: int

    def stage_starts(self) -> Sequence[int]:
        """Every layer's own embedding is made from the model's, which only the first stage has."""
        later = range(1, 0 if self.layer_embedding_size else self.layers)
        return [0, *(layer for layer in later if min(self.kv_sources[layer:]) >= layer)]

    def divides_among(self, tp_size: int) -> bool:
        heads_fit = all(count % tp_size == 0 or tp_size % count == 0 for count, _ in self.heads)
        return (
            heads_fit and self.intermediate_size % tp_size == 0 and ModelConfig.divides_among(self, tp_size)
        )


class _Experts(FusedMoE):
    """The router has a norm of its own."""

    def __init__(self, config: ModelConfig, shard: Shard, name: str) -> None:
        super().__init__(config, shard, MoENames(name, "router.proj"))
        self.input_norm = RMSNorm(config, f"{name}.pre_feedforward_layernorm_2")
        self.output_norm = RMSNorm(config, f"{name}.post_feedforward_layernorm_2")
        self.router_norm = RMSNorm(config, f"{name}.router")
        self.router_norm.part = VectorPart.whole(f"{name}.router.scale", config.hidden_size)

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        self.router_norm.weight = self.router_norm.weight.float() * self._hidden**-0.5


class Gemma4DecoderLayer(GemmaDecoderLayer):
    attention: SelfAttention

    def __init__(self, config: Gemma4Config, shard: Shard, index: int, name: str) -> None:
        (kv_heads, head_dim), is_full = config.heads[index], not config.windows[index]
        attention = SelfAttention(
            dataclasses.replace(config, kv_heads=kv_heads, head_dim=head_dim),
            dataclasses.replace(shard, kv_heads=shard.part(kv_heads)),
            index,
            f"{name}.self_attn",
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm=True,
            rope=config.full_rope if is_full else config.rope,
            value_proj="k_proj" if is_full and config.keys_as_values else "v_proj",
            shares_kv=config.kv_sources[index] != index,
        )
        attention.layer.value_norm = True
        # Layers that share KV come last, so the others keep their own numbers as their indices.
        attention.layer.index = config.kv_sources[index]
        mlp = DenseMLP(config, shard, f"{name}.mlp", size=config.mlp_sizes[index])
        super().__init__(config, name, attention, mlp)
        self._name = name
        self.experts = _Experts(config, shard, name) if config.moe else None
        if self.experts:
            self.dense_output_norm = RMSNorm(config, f"{name}.post_feedforward_layernorm_1")
        size = config.layer_embedding_size
        self.embedding_gate = LayerEmbeddingGate(config, size, index, name) if size else None

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        self._overlapped = loader.kernels.overlapped
        if self.attention.layer.shares_kv:  # checkpoints may hold weights for the KV that it does not compute
            for unused in ("k_proj", "v_proj", "k_norm"):
                loader.checkpoint.skip(f"{self.attention.name}.{unused}.")
        if experts := self.experts:
            input_norms = [self.mlp_norm, experts.input_norm, experts.router_norm]
            self.after_attention = self.attention_output_norm.of_output(before=input_norms)
            self.after_mlp = self.mlp_output_norm.of_output(
                terms=[self.dense_output_norm, experts.output_norm]
            )
        scalar = loader.read_vector([VectorPart.whole(f"{self._name}.layer_scalar", 1)])
        if self.embedding_gate:
            self._after_gate = self.embedding_gate.norm.of_output()._replace(factor=scalar)
        else:
            self.after_mlp = self.after_mlp._replace(factor=scalar)

    def feed_forward(self, normed: Sequence[Tensor], context: ForwardContext) -> list[Tensor]:
        if not self.experts:
            return super().feed_forward(normed, context)
        experts, (dense_input, expert_input, router_input) = self.experts.experts, normed
        routed, dense = self._overlapped(
            dense_input, lambda _: experts(expert_input, context.blocks, router_input), self.mlp.own_output
        )
        return [dense, routed]

    def advance(self, residual: Tensor, layer_embeddings: Tensor | None, context: ForwardContext) -> None:
        """Runs the whole layer, which changes `residual` in place."""
        self(None, residual, context)
        if self.embedding_gate and layer_embeddings is not None:
            self.norm_add([self.embedding_gate(residual, layer_embeddings)], residual, self._after_gate)


class Gemma4ForCausalLM(CausalLM):
    config: Gemma4Config
    config_defaults = Gemma3ForCausalLM.config_defaults | {
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
    }

    @classmethod
    def runs(cls, written: ConfigValues) -> bool:
        """The generic path cannot run it, so `read_config` names whatever is not supported."""
        return True

    @classmethod
    def read_config(cls, values: ConfigValues) -> ModelConfig:
        if values.get("use_bidirectional_attention") == "all" or not values.get("is_causal", True):
            raise StartupError("a Gemma 4 that attends in both directions cannot generate text.")
        windows = (*periodic_windows(values, period=6)[:-1], 0)  # transformers makes the last layer full
        ropes = rope_parameters(values) or _ROPES
        config = gemma_config(
            values, windows, ropes["sliding_attention"], ropes["full_attention"], attention_scale=1.0
        )
        moe = None
        if values.get("enable_moe_block"):
            moe = moe_config(
                values | {"num_experts_per_tok": read_size(values, "top_k_experts")},
                experts_key="num_experts",
                intermediate_key="moe_intermediate_size",
                renormalize=True,
                layers=tuple(range(config.layers)),
                expert_scales=True,
                activation=config.activation,
            )
        embedding_size = values["hidden_size_per_layer_input"] and read_size(
            values, "hidden_size_per_layer_input"
        )
        if embedding_size and values["vocab_size_per_layer_input"] != config.vocab_size:
            raise StartupError("a vocab_size_per_layer_input that differs from vocab_size is not supported.")
        heads, sources = _layer_heads(values, config), _kv_sources(values, windows)
        if any(heads[layer] != heads[source] for layer, source in enumerate(sources)):
            raise ValueError("layers that share keys and values have unequal heads")
        widening = 2 if values.get("use_double_wide_mlp") else 1
        return config.extended(
            Gemma4Config,
            moe=moe,
            heads=heads,
            keys_as_values=bool(values.get("attention_k_eq_v")),
            kv_sources=sources,
            mlp_sizes=tuple(
                config.intermediate_size * (1 if source == layer else widening)
                for layer, source in enumerate(sources)
            ),
            layer_embedding_size=embedding_size or 0,
        )

    def __init__(self, config: Gemma4Config, shard: Shard) -> None:
        super().__init__(config, shard)
        self.attention_layers = [layer.attention.layer for layer in self._gemma_layers()]
        size = config.layer_embedding_size
        self.layer_embeddings = LayerEmbeddings(config, shard, size) if size else None

    def decoder_layer(self, index: int, name: str) -> Gemma4DecoderLayer:
        return Gemma4DecoderLayer(self.config, self.shard, index, name)

    def weight_bytes(self, loader: WeightLoader) -> int:
        own = self.layer_embeddings.weight_bytes(loader) if self.layer_embeddings else 0
        return super().weight_bytes(loader) + own

    def load(self, loader: WeightLoader, positions: int, progress: Callable[[str], None]) -> None:
        super().load(loader, positions, progress)
        if self.layer_embeddings:
            self.layer_embeddings.load(loader)

    def forward(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        residual = self.embed_tokens(token_ids)
        layer_embeddings = self.layer_embeddings(token_ids, residual) if self.layer_embeddings else None
        for index, layer in enumerate(self._gemma_layers()):
            if self.tap:
                self.tap.before_layer(index, None, residual)
            layer.advance(residual, layer_embeddings, context)
            self.layers_run += 1
        return self._final_hidden(None, residual)

    def _gemma_layers(self) -> list[Gemma4DecoderLayer]:
        return cast("list[Gemma4DecoderLayer]", self.layers)


class Gemma4UnifiedForCausalLM(Gemma4ForCausalLM):
    """The text model of the Gemma 4 that has no vision tower. It is dense, and has one embedding."""

    config_defaults = Gemma4ForCausalLM.config_defaults | {
        "sliding_window": 1024,
        "max_position_embeddings": 262144,
    }

    @classmethod
    def read_config(cls, values: ConfigValues) -> ModelConfig:
        return super().read_config(values | {"hidden_size_per_layer_input": 0, "enable_moe_block": False})


def _layer_heads(values: ConfigValues, config: ModelConfig) -> tuple[tuple[int, int], ...]:
    """Published files have two keys for the full layers. transformers now saves per_layer_config instead."""
    if "per_layer_config" in values:
        overrides = {int(layer): own for layer, own in (values["per_layer_config"] or {}).items()}
    else:
        full = {"head_dim": read_size(values, "global_head_dim")}
        if values.get("attention_k_eq_v") and values.get("num_global_key_value_heads") is not None:
            full["num_key_value_heads"] = read_size(values, "num_global_key_value_heads")
        overrides = {layer: full for layer, window in enumerate(config.windows) if not window}
    usual, heads = {"num_key_value_heads": config.kv_heads, "head_dim": config.head_dim}, []
    for layer in range(config.layers):
        own = usual | overrides.get(layer, {})
        if unknown := own.keys() - usual.keys():
            raise StartupError(f"per_layer_config sets {', '.join(sorted(unknown))}, which is not supported.")
        count, size = read_size(own, "num_key_value_heads"), read_size(own, "head_dim")
        if config.query_heads % count or size % 2:
            raise ValueError(f"layer {layer} has {count} KV heads of {size} for {config.query_heads} queries")
        heads.append((count, size))
    return tuple(heads)


def _kv_sources(values: ConfigValues, windows: tuple[int, ...]) -> tuple[int, ...]:
    """Each of the last num_kv_shared_layers reads the KV of the last layer of its kind before them."""
    shared = values.get("num_kv_shared_layers") and read_size(values, "num_kv_shared_layers")
    own = max(0, len(windows) - (shared or 0))
    last_of_kind = {window: layer for layer, window in enumerate(windows[:own])}
    if last_of_kind.keys() != set(windows):
        raise StartupError(
            f"num_kv_shared_layers is {shared}, which leaves a kind of layer with no KV to read. "
            "An assistant model, which reads another model's, cannot be served alone."
        )
    return *range(own), *(last_of_kind[window] for window in windows[own:])
