"""Tells from config.json which QuantMethod reads a checkpoint, or refuses its scheme. It loads no torch."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvrelay_proto.errors import StartupError

_ADVICE = "Use a checkpoint in 16 or 32 bits, or one in FP8 with a scale for each tensor or channel."
# compressed-tensors lets a group be named after a preset, and hold only its targets.
_FP8_PRESETS = ("FP8", "FP8_DYNAMIC", "UNQUANTIZED")


def unsupported_scheme(name: str) -> StartupError:
    return StartupError(f"{name} is not supported. {_ADVICE}")


def saved_format(written: Mapping[str, Any]) -> str | None:
    """The QuantMethod's name, or None if the weights are not quantised.

    A scheme's lists of ignored modules go unread, because each tensor's dtype tells.
    """
    if not (scheme := written.get("quantization_config")):
        return None
    # Early releases of ModelOpt name only themselves.
    name = scheme.get("quant_method") or (scheme.get("producer") or {}).get("name", "this")
    method = _word(name)
    if method == "compressed-tensors":
        return "fp8" if _check_compressed_tensors(scheme) else None
    if method not in ("fp8", "fbgemm-fp8"):
        algorithm = f" ({scheme['quant_algo']})" if scheme.get("quant_algo") else ""
        raise unsupported_scheme(f"{name} quantisation{algorithm}")
    if blocks := scheme.get("weight_block_size"):
        raise unsupported_scheme(f"block-scaled FP8 (weight_block_size {blocks})")
    if _word(scheme.get("fmt", "e4m3")) != "e4m3":
        raise unsupported_scheme(f"FP8 in the format {scheme['fmt']}")
    return "fp8"


def check_modelopt_file(folder: Path) -> None:
    """ModelOpt may declare its scheme only in a file of its own, as it does for Nemotron 3."""
    if not (path := folder / "hf_quant_config.json").is_file():
        return
    try:
        written = json.loads(path.read_bytes())
        algorithm = written.get("quantization", written).get("quant_algo")
    except (OSError, ValueError, AttributeError) as error:
        raise StartupError(f"{path} cannot be read ({error}). Restore it from the model.") from None
    if algorithm:
        raise unsupported_scheme(f"modelopt quantisation ({algorithm} in {path.name})")


def _check_compressed_tensors(scheme: Mapping[str, Any]) -> bool:
    """Whether it quantises weights, and not only the KV."""
    if scheme.get("transform_config"):
        raise unsupported_scheme("compressed-tensors with a transform_config")
    if _word(sparsity := (scheme.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise unsupported_scheme(f"compressed-tensors' sparse format {sparsity}")
    _check_numbers(scheme.get("kv_cache_scheme"), "KV", ("tensor", "attn-head"))
    quantizes_weights = False
    for name, group in (scheme.get("config_groups") or {}).items():
        if isinstance(group, Mapping):
            _check_numbers(group.get("weights"), "weights", ("tensor", "channel"))
            _check_numbers(group.get("input_activations"), "activations", ("tensor", "token", "attn-head"))
            quantizes_weights |= bool(group.get("weights"))
        elif name.upper() in _FP8_PRESETS:
            quantizes_weights |= name.upper() != "UNQUANTIZED"
        else:
            raise unsupported_scheme(f"compressed-tensors' {name} quantisation")
    return quantizes_weights


def _check_numbers(numbers: Mapping[str, Any] | None, what: str, strategies: tuple[str, ...]) -> None:
    if not numbers:
        return
    kind = f"{_word(numbers.get('type', 'int'))}{numbers.get('num_bits', 8)}"
    if kind != "float8":
        raise unsupported_scheme(f"compressed-tensors quantisation of {what} to {kind}")
    if not numbers.get("symmetric", True):
        raise unsupported_scheme(f"FP8 with zero points for {what}")
    grouped = (numbers.get("group_size") or 0) > 0
    strategy = _word(numbers.get("strategy") or ("group" if grouped else "tensor"))
    if strategy not in strategies:
        raise unsupported_scheme(f"{strategy}-scaled FP8 for {what}")


def _word(value: object) -> str:
    return str(value).lower().replace("_", "-")
