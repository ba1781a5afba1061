"""The configuration of a model that mixes recurrent layers with attention, and of one such layer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvrelay_proto.errors import StartupError
from node_runtime.kv_cache.spec import StateSpec
from node_runtime.models.base import AllReduce
from node_runtime.models.config import SILU_NAMES, ConfigValues, ModelConfig
from node_runtime.models.shard import features_of

if TYPE_CHECKING:
    from torch import Tensor

RECURRENT, ATTENTION = "linear_attention", "full_attention"
_OLDER_LAYER_TYPES = {"mamba": RECURRENT, "attention": ATTENTION}
# Hides the rope in the config.json of a model whose attention has none.
NO_ROPE = dict.fromkeys(("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"))
# The generic path has no recurrent layers, so a family takes any rope or activation, and refuses it by name.
CHECKED_BY_FAMILY = NO_ROPE | {"hidden_act": "silu"}
_LARGEST_FLOAT32 = 3.4e38


@dataclass(frozen=True, slots=True, kw_only=True)
class RecurrentConfig:
    """Mamba's groups are the key heads, and its state size is `key_dim`."""

    key_heads: int  # each serves an equal run of value heads
    key_dim: int
    value_heads: int
    value_dim: int
    conv_width: int
    conv_bias: bool = False
    projection_bias: bool = False
    step_limits: tuple[float, float] = (0.0, math.inf)  # of Mamba's dt

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError(
                f"the recurrent layers' {self.value_heads} heads do not form {self.key_heads} equal groups"
            )
        if self.conv_width < 2:
            raise StartupError("recurrent layers whose convolution has a width of 1 are not supported.")


@dataclass(frozen=True, slots=True, kw_only=True)
class HybridConfig(ModelConfig):
    layer_types: tuple[str, ...]
    recurrent: RecurrentConfig | None  # None if no layer is recurrent

    def divides_among(self, tp_size: int) -> bool:
        if sizes := self.recurrent:
            key_heads_fit = sizes.key_heads % tp_size == 0 or tp_size % sizes.key_heads == 0
            if sizes.value_heads % tp_size or not key_heads_fit:
                return False
        return ModelConfig.divides_among(self, tp_size)


@dataclass(slots=True, kw_only=True)
class RecurrentLayer:
    """All that a recurrent back end and the KV cache need to know about one layer. Weights are float32."""

    index: int = 0
    config: RecurrentConfig
    # Those of this rank. Ranks repeat a key head when there are fewer than ranks.
    key_heads: range
    value_heads: range
    norm_epsilon: float
    conv_weight: Tensor = field(init=False)  # [tap, channel]; the channels are the queries, keys and values
    conv_bias: Tensor | None = None
    # [value head]. A token decays the state by exp(decay_rate * softplus(its rate + step_bias)).
    decay_rate: Tensor = field(init=False)
    step_bias: Tensor = field(init=False)
    skip: Tensor | None = None  # Mamba's D, by which a value is added to its own output
    norm_weight: Tensor = field(init=False)
    all_reduce: AllReduce | None = None  # set if one norm covers the heads of several ranks

    @property
    def qkv_sizes(self) -> list[int]:
        keys = len(self.key_heads) * self.config.key_dim
        return [keys, keys, len(self.value_heads) * self.config.value_dim]

    def channels(self, order: str = "qkv") -> list[range]:
        """This rank's queries, keys and values, in a tensor that has those of all ranks in that order."""
        config = self.config
        keys = config.key_heads * config.key_dim, features_of(self.key_heads, config.key_dim)
        values = config.value_heads * config.value_dim, features_of(self.value_heads, config.value_dim)
        parts, first = {}, 0
        for kind in order:
            size, own = values if kind == "v" else keys
            parts[kind] = range(first + own.start, first + own.stop)
            first += size
        return [parts[kind] for kind in "qkv"]

    def cache_specs(self, compute_dtype: str) -> tuple[StateSpec, StateSpec]:
        config = self.config
        history = (sum(self.qkv_sizes), config.conv_width - 1)
        matrices = (len(self.value_heads), config.value_dim, config.key_dim)
        return (
            StateSpec("conv", history, compute_dtype, tuple(self.channels())),
            StateSpec("recurrent", matrices, "float32", (self.value_heads,)),
        )


def recurrent_config(config: ModelConfig) -> RecurrentConfig | None:
    return config.recurrent if isinstance(config, HybridConfig) else None


def require_activation(values: ConfigValues, key: str, names: Sequence[str] = SILU_NAMES) -> None:
    if (name := values.get(key) or names[0]) not in names:
        raise StartupError(f"the {key} {name!r} is not supported, only {names[0]}.")


def read_layer_types(written: Sequence[str], count: int, *others: str) -> tuple[str, ...]:
    """`others` are the types that the family has beside RECURRENT and ATTENTION."""
    kinds = tuple(_OLDER_LAYER_TYPES.get(kind, kind) for kind in written)
    if unknown := set(kinds) - {RECURRENT, ATTENTION, *others}:
        raise StartupError(f"layers of type {', '.join(sorted(map(str, unknown)))} are not supported.")
    if len(kinds) != count:
        raise ValueError(f"layer_types has {len(kinds)} entries for {count} layers")
    if not {RECURRENT, ATTENTION} & set(kinds):
        raise ValueError("it has neither an attention layer nor a recurrent one")
    return kinds


def read_step_limits(values: ConfigValues) -> tuple[float, float]:
    limits = values.get("time_step_limit") or (0, math.inf)
    # JSON has no infinity, so transformers 5 writes {"__float__": "Infinity"}, and others write 1e308.
    low, high = (float(each["__float__"] if isinstance(each, dict) else each) for each in limits)
    if not 0 <= low <= high:
        raise ValueError(f"time_step_limit is [{low}, {high}], not a range of times")
    return low, high if high < _LARGEST_FLOAT32 else math.inf
