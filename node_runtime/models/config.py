"""A model's sizes and options, and the keys of config.json that all families read alike."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeVar

from kvrelay_proto.errors import StartupError
from node_runtime.models.rope import Rope, read_rope

# The content of config.json, with transformers' default for each key that the file leaves out.
ConfigValues = dict[str, Any]

SILU_NAMES = ("silu", "swish")
_MTP_KEYS = ("num_nextn_predict_layers", "num_mtp_modules", "mtp_num_hidden_layers")

_Config = TypeVar("_Config", bound="ModelConfig")


@dataclass(frozen=True, slots=True)
class Activation:
    """What an MLP does between its two GEMMs.

    "silu" and "gelu_tanh" give f(gate) * up. "relu2" gives relu(up)^2, and has no gate. "clamped_silu" gives
    gate * sigmoid(slope * gate) * (up + 1), with gate at most `limit` and up within `limit` of zero.
    """

    kind: Literal["silu", "gelu_tanh", "relu2", "clamped_silu"]
    limit: float = 0.0
    slope: float = 1.0

    @property
    def gated(self) -> bool:
        return self.kind != "relu2"


SILU = Activation("silu")
_ACTIVATIONS = dict.fromkeys(SILU_NAMES, SILU) | {
    "gelu_pytorch_tanh": Activation("gelu_tanh"),
    "relu2": Activation("relu2"),
}


@dataclass(frozen=True, slots=True)
class MoEConfig:
    num_experts: int
    top_k: int
    intermediate_size: int  # of one expert
    renormalize: bool  # whether the routing weights of a token's experts add up to 1
    layers: tuple[int, ...]  # the others have a dense MLP
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    # Whether each expert has a learnt bias, which affects whether it is chosen but not its weight.
    choice_bias: bool = False
    # A token chooses within its best `top_groups` of `groups` runs of experts. A group is as good as its
    # best expert with softmax scores, and as its best two with sigmoid scores.
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0  # of the routing weights, after they are renormalised
    expert_scales: bool = False  # whether each expert has a learnt factor for its routing weight too
    activation: Activation = SILU
    bias: bool = False  # of the router, and of both GEMMs of each expert
    shared_size: int = 0  # the intermediate size of an MLP through which every token goes too
    latent_size: int = 0  # of the experts' input and output, if that is not the hidden size

    def activations(self, hidden_size: int, tp_size: int) -> int:
        """How many 16-bit numbers a layer holds for each token, on one rank."""
        return self.top_k * (self.intermediate_size // tp_size + hidden_size) + 4 * self.num_experts


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelConfig:
    """A family that needs more fields has a subclass, which `extended` makes."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    query_heads: int
    kv_heads: int
    head_dim: int
    # One a layer: how many positions a token attends to, its own included. 0 means all.
    windows: tuple[int, ...]
    norm_epsilon: float
    rope: Rope
    attention_bias: bool = False
    mlp_bias: bool = False
    tied_embeddings: bool = False
    moe: MoEConfig | None = None
    activation: Activation = SILU
    norm_offset: float = 0.0  # norms multiply by their stored weight plus this
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float = 0.0  # unless it is 0, a logit x becomes softcap * tanh(x / softcap)
    # The rest do not change what the model computes.
    max_positions: int
    saved_dtype: str | None
    end_token_ids: tuple[int, ...]
    mtp_layers: int = 0  # layers for multi-token prediction, which only a drafter runs

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def dense_layers(self) -> int:
        return self.layers - (len(self.moe.layers) if self.moe else 0)

    def extended(self, kind: type[_Config], **more: Any) -> _Config:
        """A copy as a `kind`. The keyword arguments give that subclass's fields, and may replace others."""
        return kind(**{field.name: getattr(self, field.name) for field in fields(self)} | more)

    def stage_starts(self) -> Sequence[int]:
        """The layers at which a pipeline stage may begin, since they need only the residual from before."""
        return range(self.layers)

    def divides_among(self, tp_size: int) -> bool:
        """Whether so many ranks can each take an equal part of every layer."""
        sizes = [self.query_heads, self.intermediate_size if self.dense_layers else 0]
        if self.moe:
            sizes += [self.moe.intermediate_size, self.moe.shared_size]
        kv_heads_fit = self.kv_heads % tp_size == 0 or tp_size % self.kv_heads == 0
        return kv_heads_fit and not any(size % tp_size for size in sizes)


def check_config_file(written: dict[str, Any]) -> None:
    if "configuration_files" in written:
        raise StartupError(
            "config.json has configuration_files, from which transformers picks another file by its own "
            "version. Copy the file that you mean over config.json, without that key."
        )


def decoder_config(
    values: ConfigValues,
    *,
    windows: tuple[int, ...],
    attention_bias: bool = False,
    mlp_bias: bool = False,
    moe: MoEConfig | None = None,
    activation: Activation | None = None,
    partial_rope: bool = False,
) -> ModelConfig:
    """Reads the common keys. The keyword arguments are what a family reads in its own way."""
    activation = activation or read_activation(values["hidden_act"])
    query_heads = read_size(values, "num_attention_heads")
    values = values | {
        "num_key_value_heads": values.get("num_key_value_heads") or query_heads,
        "head_dim": values.get("head_dim") or read_size(values, "hidden_size") // query_heads,
    }
    if query_heads % read_size(values, "num_key_value_heads"):
        raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
    if read_size(values, "head_dim") % 2:
        raise ValueError("head_dim is odd")

    rope, end_tokens = read_rope(values, partial=partial_rope), values.get("eos_token_id")
    if (rotated := rope.rotated_features(values["head_dim"])) % 2 or not 0 < rotated <= values["head_dim"]:
        raise ValueError(
            f"partial_rotary_factor leaves rope {rotated} of a head's {values['head_dim']} features"
        )
    return ModelConfig(
        model_type=values["model_type"],
        vocab_size=read_size(values, "vocab_size"),
        hidden_size=read_size(values, "hidden_size"),
        intermediate_size=read_size(values, "intermediate_size"),
        query_heads=query_heads,
        kv_heads=values["num_key_value_heads"],
        head_dim=values["head_dim"],
        windows=windows,
        norm_epsilon=float(values["rms_norm_eps"]),
        rope=rope,
        attention_bias=attention_bias,
        mlp_bias=mlp_bias,
        tied_embeddings=bool(values["tie_word_embeddings"]),
        moe=moe,
        activation=activation,
        max_positions=max(read_size(values, "max_position_embeddings"), rope.stretched_positions),
        saved_dtype=values.get("dtype") or values.get("torch_dtype"),
        end_token_ids=(end_tokens,) if isinstance(end_tokens, int) else tuple(end_tokens or ()),
        mtp_layers=int(next(filter(None, map(values.get, _MTP_KEYS)), 0)),
    )


def read_activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise StartupError(f"the activation {name!r} is not supported, only {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def read_size(values: ConfigValues, key: str) -> int:
    if not isinstance(values[key], int) or values[key] < 1:
        raise ValueError(f"{key} is {values[key]!r}, not a positive integer")
    return values[key]


def require_values(values: ConfigValues, **expected: object) -> None:
    """Refuses the keys of a model's own code that transformers ignores, unless they say what it does."""
    for key, value in expected.items():
        if values.get(key) not in (None, value):
            raise StartupError(
                f"config.json's {key} is {json.dumps(values[key])}, but only {json.dumps(value)} is "
                f"supported for {values['model_type']}."
            )


def equal_windows(values: ConfigValues, *, slides: bool) -> tuple[int, ...]:
    """Every layer has sliding_window if `slides`, and otherwise none has a window."""
    window = read_size(values, "sliding_window") if slides and values["sliding_window"] is not None else 0
    return (window,) * read_size(values, "num_hidden_layers")


def windows_by_layer_type(values: ConfigValues, *, slides: bool, first_sliding: int) -> tuple[int, ...]:
    """layer_types says which layers have sliding_window. Without it, those from `first_sliding` on do."""
    windows, kinds = equal_windows(values, slides=slides), values.get("layer_types")
    if not any(windows):
        return windows
    if kinds is None:
        return tuple(window if layer >= first_sliding else 0 for layer, window in enumerate(windows))
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise StartupError(f"layers of type {', '.join(sorted(unknown))} are not supported.")
    if len(kinds) != len(windows):
        raise ValueError(f"layer_types has {len(kinds)} entries for {len(windows)} layers")
    return tuple(windows[0] if kind == "sliding_attention" else 0 for kind in kinds)


def periodic_windows(values: ConfigValues, *, period: int) -> tuple[int, ...]:
    """Without layer_types, the last of every `period` layers is full, and the others have sliding_window."""
    if values.get("layer_types") is None:
        numbers = range(1, read_size(values, "num_hidden_layers") + 1)
        kinds = ["sliding_attention" if number % period else "full_attention" for number in numbers]
        values = values | {"layer_types": kinds}
    if "sliding_attention" in values["layer_types"]:
        read_size(values, "sliding_window")
    return windows_by_layer_type(values, slides=True, first_sliding=0)


def layers_of_type(
    values: ConfigValues, key: str, kinds: Sequence[str], wanted: str, other: str
) -> tuple[int, ...]:
    """`kinds` gives each layer's type, as `key` does in config.json."""
    if len(kinds) != (layers := read_size(values, "num_hidden_layers")):
        raise ValueError(f"{key} has {len(kinds)} entries for {layers} layers")
    if unknown := set(kinds) - {wanted, other}:
        raise StartupError(
            f"config.json's {key} has {min(unknown)!r}. Only {wanted} and {other} are supported."
        )
    return tuple(layer for layer, kind in enumerate(kinds) if kind == wanted)


def num_experts_key(values: ConfigValues) -> str:
    """transformers accepts two spellings."""
    return "num_experts" if "num_experts" in values else "num_local_experts"


def moe_config(
    values: ConfigValues,
    *,
    intermediate_key: str,
    renormalize: bool,
    layers: tuple[int, ...],
    experts_key: str | None = None,
    **options: Any,
) -> MoEConfig | None:
    """`options` are further fields of MoEConfig."""
    key = experts_key or num_experts_key(values)
    num_experts, top_k = read_size(values, key), read_size(values, "num_experts_per_tok")
    if top_k > num_experts:
        raise ValueError(f"num_experts_per_tok is {top_k}, but {key} is only {num_experts}")
    moe = MoEConfig(num_experts, top_k, read_size(values, intermediate_key), renormalize, layers, **options)
    if num_experts % moe.groups or (moe.groups == num_experts > 1 and moe.scoring == "sigmoid"):
        raise ValueError(f"n_group is {moe.groups}, which does not divide {num_experts} experts into groups")
    if not top_k <= moe.top_groups * (num_experts // moe.groups) <= num_experts:
        raise ValueError(f"topk_group is {moe.top_groups} of {moe.groups}, for a choice of {top_k} experts")
    return moe if layers else None


def grouped_sigmoid_routing(values: ConfigValues) -> dict[str, Any]:
    """The options of `moe_config` for the router of DeepSeek V3, which many families have adopted."""
    require_values(values, scoring_func="sigmoid", topk_method="noaux_tc")
    return {
        "experts_key": "n_routed_experts",
        "renormalize": bool(values["norm_topk_prob"]),
        "scoring": "sigmoid",
        "choice_bias": True,
        "groups": read_size(values, "n_group"),
        "top_groups": read_size(values, "topk_group"),
        "scale": float(values["routed_scaling_factor"]),
    }
