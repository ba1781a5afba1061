"""Reads config.json as transformers 4 or 5 would, and refuses what the fused decoder cannot compute."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay_proto.errors import StartupError
from node_runtime.models.experts import MoEConfig
from node_runtime.models.fp8_schemes import check_scheme
from node_runtime.models.rope import Rope, read_rope

_COMMON_DEFAULTS = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "mlp_bias": False,
}
_QWEN_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
# What transformers assumes for a key that the file leaves out.
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048},
    "mistral": {
        "vocab_size": 32000,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": {**_QWEN_DEFAULTS, "head_dim": 128},
    "qwen3_moe": {
        **_QWEN_DEFAULTS,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
    },
    "mixtral": {
        "vocab_size": 32000,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
}


@dataclass(frozen=True, slots=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    query_heads: int
    kv_heads: int
    head_dim: int
    # One a layer: the positions that a token attends to, its own included. 0 means all.
    windows: tuple[int, ...]
    norm_epsilon: float
    rope: Rope
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool
    # The rest do not change what the model computes.
    max_positions: int
    saved_dtype: str | None
    end_token_ids: tuple[int, ...]
    moe: MoEConfig | None = None

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def dense_layers(self) -> int:
        return self.layers - (len(self.moe.layers) if self.moe else 0)


def is_fused(folder: Path) -> bool:
    """Whether the model is for `read_config`, which also reports a file that cannot be read."""
    try:
        written = json.loads((folder / "config.json").read_bytes())
        if written["model_type"] not in _FAMILY_DEFAULTS:
            return False
        if written.get("per_layer_config") or not written.get("is_causal", True):
            return False
        rope = written.get("rope_scaling") or written.get("rope_parameters") or {}
        other_rope = (rope.get("rope_type") or rope.get("type")) in ("dynamic", "longrope", "proportional")
        return not other_rope and written.get("hidden_act", "silu") in ("silu", "swish")
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return True


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    try:
        written = json.loads(path.read_bytes())
        check_config_file(written)
        return _parse(_supported_family(written), written)
    except KeyError as error:
        raise StartupError(f"{path} lacks {error}. Restore it from the model.") from None
    except (OSError, ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise StartupError(f"{path} cannot be read ({error}). Restore it from the model.") from None


def check_config_file(written: dict[str, Any]) -> None:
    if "configuration_files" in written:
        raise StartupError(
            "config.json has configuration_files, from which transformers picks another file by its own "
            "version. Copy the file that you mean over config.json, without that key."
        )


def _supported_family(written: dict[str, Any]) -> str:
    family = written.get("model_type")
    architectures = written.get("architectures") or []
    names = [name.lower() for name in architectures]
    stem = str(family).replace("_", "")
    # transformers goes by model_type. Another class's name matters only if the model brings its code.
    generates = (
        not names
        or f"{stem}forcausallm" in names
        or ("auto_map" not in written and any(name.endswith("forcausallm") for name in names))
        or (f"{stem}model" in names and written.get("tie_word_embeddings"))
    )
    if family not in _FAMILY_DEFAULTS or not generates:
        raise StartupError(
            f"the architecture {', '.join(architectures) or family} (model_type {family!r}) is not "
            "supported. Use a causal language model, as listed in docs/reference/models.md."
        )
    check_scheme(written.get("quantization_config"))
    return family


def _parse(family: str, written: dict[str, Any]) -> ModelConfig:
    values = {**_COMMON_DEFAULTS, **_FAMILY_DEFAULTS[family], **written}
    if values["hidden_act"] not in ("silu", "swish"):
        raise StartupError(f"the activation {values['hidden_act']!r} is not supported, only silu.")
    query_heads = _size(values, "num_attention_heads")
    values["num_key_value_heads"] = values.get("num_key_value_heads") or query_heads
    values["head_dim"] = values.get("head_dim") or _size(values, "hidden_size") // query_heads
    if query_heads % _size(values, "num_key_value_heads"):
        raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
    if _size(values, "head_dim") % 2:
        raise ValueError("head_dim is odd")

    attention_bias = family in ("llama", "qwen3", "qwen3_moe") and bool(values["attention_bias"])
    rope = read_rope(values)
    end_tokens = values.get("eos_token_id")
    return ModelConfig(
        vocab_size=_size(values, "vocab_size"),
        hidden_size=_size(values, "hidden_size"),
        intermediate_size=_size(values, "intermediate_size"),
        query_heads=query_heads,
        kv_heads=values["num_key_value_heads"],
        head_dim=values["head_dim"],
        windows=_windows(family, values),
        norm_epsilon=float(values["rms_norm_eps"]),
        rope=rope,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(values["mlp_bias"]),
        qk_norm=family in ("qwen3", "qwen3_moe"),
        tied_embeddings=bool(values["tie_word_embeddings"]),
        max_positions=max(_size(values, "max_position_embeddings"), rope.stretched_positions),
        saved_dtype=values.get("dtype") or values.get("torch_dtype"),
        end_token_ids=(end_tokens,) if isinstance(end_tokens, int) else tuple(end_tokens or ()),
        moe=_moe(family, values),
    )


def _size(values: dict[str, Any], key: str) -> int:
    if not isinstance(values[key], int) or values[key] < 1:
        raise ValueError(f"{key} is {values[key]!r}, not a positive integer")
    return values[key]


def _moe(family: str, values: dict[str, Any]) -> MoEConfig | None:
    count_key = "num_experts" if "num_experts" in values else "num_local_experts"
    layers = tuple(range(_size(values, "num_hidden_layers")))
    if family == "mixtral":
        features, renormalize = _size(values, "intermediate_size"), True
    elif family == "qwen3_moe" and values[count_key] != 0:
        features, renormalize = _size(values, "moe_intermediate_size"), bool(values["norm_topk_prob"])
        step, dense = _size(values, "decoder_sparse_step"), values.get("mlp_only_layers") or ()
        layers = tuple(layer for layer in layers[step - 1 :: step] if layer not in dense)
    else:
        return None
    experts, top_k = _size(values, count_key), _size(values, "num_experts_per_tok")
    if top_k > experts:
        raise ValueError(f"num_experts_per_tok is {top_k}, but {count_key} is only {experts}")
    return MoEConfig(experts, top_k, features, renormalize, layers) if layers else None


def _windows(family: str, values: dict[str, Any]) -> tuple[int, ...]:
    layers = _size(values, "num_hidden_layers")
    slides = family in ("mistral", "mixtral") or (family != "llama" and values["use_sliding_window"])
    if not slides or values["sliding_window"] is None:
        return (0,) * layers
    window = _size(values, "sliding_window")
    if family in ("mixtral", "qwen3_moe"):
        return (window,) * layers
    kinds = values.get("layer_types")
    if kinds is None:
        first_sliding = 0 if family == "mistral" else values["max_window_layers"]
        return tuple(window if layer >= first_sliding else 0 for layer in range(layers))
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise StartupError(f"layers of type {', '.join(sorted(unknown))} are not supported.")
    if len(kinds) != layers:
        raise ValueError(f"layer_types has {len(kinds)} entries for {layers} layers")
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
