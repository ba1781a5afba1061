"""A model's sizes and options, and the keys of config.json that all families read alike."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from kvrelay_proto.errors import StartupError
from node_runtime.models.rope import Rope, read_rope

# The content of config.json, with transformers' default for each key that the file leaves out.
ConfigValues = dict[str, Any]

SILU_NAMES = ("silu", "swish")


@dataclass(frozen=True, slots=True)
class MoEConfig:
    num_experts: int
    top_k: int
    intermediate_size: int  # of one expert
    renormalize: bool  # whether the routing weights of a token's experts add up to 1
    layers: tuple[int, ...]  # the others have a dense MLP

    def activations(self, hidden_size: int, tp_size: int) -> int:
        """How many 16-bit numbers a layer holds for each token, on one rank."""
        return self.top_k * (self.intermediate_size // tp_size + hidden_size) + 4 * self.num_experts


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelConfig:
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
    # The rest do not change what the model computes.
    max_positions: int
    saved_dtype: str | None
    end_token_ids: tuple[int, ...]

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def dense_layers(self) -> int:
        return self.layers - (len(self.moe.layers) if self.moe else 0)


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
) -> ModelConfig:
    """Reads the common keys. The keyword arguments are what a family reads in its own way."""
    if values["hidden_act"] not in SILU_NAMES:
        raise StartupError(f"the activation {values['hidden_act']!r} is not supported, only silu.")
    query_heads = read_size(values, "num_attention_heads")
    values = values | {
        "num_key_value_heads": values.get("num_key_value_heads") or query_heads,
        "head_dim": values.get("head_dim") or read_size(values, "hidden_size") // query_heads,
    }
    if query_heads % read_size(values, "num_key_value_heads"):
        raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
    if read_size(values, "head_dim") % 2:
        raise ValueError("head_dim is odd")

    rope, end_tokens = read_rope(values), values.get("eos_token_id")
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
        max_positions=max(read_size(values, "max_position_embeddings"), rope.stretched_positions),
        saved_dtype=values.get("dtype") or values.get("torch_dtype"),
        end_token_ids=(end_tokens,) if isinstance(end_tokens, int) else tuple(end_tokens or ()),
    )


def read_size(values: ConfigValues, key: str) -> int:
    if not isinstance(values[key], int) or values[key] < 1:
        raise ValueError(f"{key} is {values[key]!r}, not a positive integer")
    return values[key]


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


def num_experts_key(values: ConfigValues) -> str:
    """transformers accepts two spellings."""
    return "num_experts" if "num_experts" in values else "num_local_experts"


def moe_config(
    values: ConfigValues, *, intermediate_key: str, renormalize: bool, layers: tuple[int, ...]
) -> MoEConfig | None:
    key = num_experts_key(values)
    num_experts, top_k = read_size(values, key), read_size(values, "num_experts_per_tok")
    if top_k > num_experts:
        raise ValueError(f"num_experts_per_tok is {top_k}, but {key} is only {num_experts}")
    intermediate_size = read_size(values, intermediate_key)
    return MoEConfig(num_experts, top_k, intermediate_size, renormalize, layers) if layers else None
