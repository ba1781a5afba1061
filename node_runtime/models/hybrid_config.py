"""The configuration of a model that mixes recurrent layers with attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay_proto.errors import StartupError
from node_runtime.models.config import ConfigValues, ModelConfig

RECURRENT, ATTENTION = "linear_attention", "full_attention"
_OLDER_LAYER_TYPES = {"mamba": RECURRENT, "attention": ATTENTION}
# Hides the rope in the config.json of a model whose attention has none.
NO_ROPE = dict.fromkeys(("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"))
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
