"""Reads which modules a model's configuration quantises, and how, or refuses it. It loads no torch."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kvrelay_proto.errors import StartupError

MODELOPT_CONFIG = "hf_quant_config.json"
_ADVICE = "Use a checkpoint in 16 or 32 bits, or in a format that docs/guides/quantization.md lists."


@dataclass(frozen=True, slots=True)
class Scheme:
    """How one matrix is quantised. Matrices can share a GEMM if their schemes are equal."""

    format: str  # the name of its QuantMethod
    block: tuple[int, int] = (1, 0)  # the rows and columns that share a scale; 0 columns are a whole row
    zero_points: bool = False
    power_of_two: bool = False  # whether the activations' scales are rounded up to one (ue8m0)
    act_order: int = 0  # a checksum of each column's group, if the groups are not runs of columns


UNQUANTIZED = Scheme("unquantized")
FP8_DYNAMIC, FP8_STATIC, FP8_WEIGHTS = Scheme("fp8"), Scheme("fp8-static"), Scheme("fp8-weights")
FP8_BLOCK = Scheme("fp8-block", (128, 128))
MXFP4, NVFP4, INT4 = Scheme("mxfp4", (1, 32)), Scheme("nvfp4", (1, 16)), Scheme("int4", (1, 128))

_MODELOPT_ALGORITHMS = {
    "FP8": FP8_STATIC,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8_DYNAMIC,
    "FP8_PB_WO": replace(FP8_WEIGHTS, block=FP8_BLOCK.block),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "MXFP4": MXFP4,
    "W4A16_MXFP4": MXFP4,
    "W4A8_MXFP4_FP8": MXFP4,
    "W4A8_NVFP4_FP8": NVFP4,
}
# compressed-tensors lets a group be named after a preset, and hold only its targets.
_PRESETS = {
    "UNQUANTIZED": UNQUANTIZED,
    "FP8": FP8_STATIC,
    "FP8_DYNAMIC": FP8_DYNAMIC,
    "FP8_BLOCK": FP8_BLOCK,
    "W4A16": INT4,
    "W4A16_ASYM": replace(INT4, zero_points=True),
    "NVFP4": NVFP4,
    "NVFP4A16": NVFP4,
    "MXFP4": MXFP4,
    "MXFP4A16": MXFP4,
}

# The modules whose names it finds, and their scheme.
_Rule = tuple[re.Pattern[str], Scheme]


@dataclass(frozen=True, slots=True)
class QuantConfig:
    """The first rule that finds a module decides its scheme. In real files, its tensors outrank that."""

    rules: tuple[_Rule, ...]
    # GPTQ's first format stores each zero point less one.
    zero_point_offset: int = 0
    _found: dict[tuple[str, ...], Scheme] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def on_load(cls, name: str, has_experts: bool = False) -> QuantConfig:
        """What --quantization asks for. MXFP4 is meant for experts, as in gpt-oss."""
        scheme = next((each for each in (FP8_BLOCK, MXFP4, NVFP4, INT4) if each.format == name), Scheme(name))
        if scheme == MXFP4 and has_experts:
            return cls((_rule(["experts", "input_linear", "output_linear"], scheme),))
        return cls(_all_except([], scheme))

    @property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(scheme for _, scheme in self.rules if scheme != UNQUANTIZED))

    @property
    def formats(self) -> list[str]:
        return sorted({scheme.format for scheme in self.schemes})

    @property
    def name(self) -> str:
        return "+".join(self.formats)

    def scheme_for(self, *names: str) -> Scheme:
        """`names` are those that checkpoints may give one module."""
        if names not in self._found:
            found = (scheme for pattern, scheme in self.rules if any(map(pattern.search, names)))
            self._found[names] = next(found, UNQUANTIZED)
        return self._found[names]


def unsupported_scheme(name: str) -> StartupError:
    return StartupError(f"{name} is not supported. {_ADVICE}")


def read_quant_config(folder: Path, written: Mapping[str, Any]) -> QuantConfig | None:
    """`written` is config.json's content. The result is None if the weights are not quantised."""
    declared, path = written.get("quantization_config") or {}, folder / MODELOPT_CONFIG
    if path.is_file() and (not declared or _is_modelopt(declared)):
        try:
            config = _read_modelopt(json.loads(path.read_bytes()))
        except (OSError, ValueError, AttributeError, TypeError, KeyError) as error:
            raise StartupError(f"{path} cannot be read ({error!r}). Restore it from the model.") from None
    else:
        config = _read_declared(declared) if declared else QuantConfig(())
    return config if config.schemes else None


def _is_modelopt(declared: Mapping[str, Any]) -> bool:
    """Its early releases give an algorithm, but no method."""
    return _word(declared.get("quant_method")).startswith("modelopt") or "quant_algo" in declared


def _read_declared(declared: Mapping[str, Any]) -> QuantConfig:
    if _is_modelopt(declared):
        return _read_modelopt(declared)
    method = _word(name := declared.get("quant_method", "this"))
    if method == "compressed-tensors":
        return _read_compressed_tensors(declared)
    if method == "gptq":
        return _read_gptq(declared)
    ignored = declared.get("modules_to_not_convert") or declared.get("ignored_layers") or []
    if method in ("fp8", "fbgemm-fp8"):
        return QuantConfig(_all_except(ignored, _fp8_scheme(declared)))
    if method == "mxfp4":
        return QuantConfig(_all_except(ignored, MXFP4))
    if method == "awq":
        if (version := _word(declared.get("version") or declared.get("format") or "gemm")) != "gemm":
            raise unsupported_scheme(f"AWQ in the layout {version}")
        return QuantConfig(
            _all_except(ignored, _int4_scheme("AWQ", declared, declared.get("zero_point", True)))
        )
    raise unsupported_scheme(f"{name} quantisation")


def _fp8_scheme(declared: Mapping[str, Any]) -> Scheme:
    if _word(declared.get("fmt") or "e4m3") not in ("e4m3", "float8-e4m3fn"):
        raise unsupported_scheme(f"FP8 in the format {declared['fmt']}")
    if block := declared.get("weight_block_size"):
        return Scheme(
            FP8_BLOCK.format, _block(block), power_of_two=_word(declared.get("scale_fmt")) == "ue8m0"
        )
    return FP8_STATIC if _word(declared.get("activation_scheme")) == "static" else FP8_DYNAMIC


def _int4_scheme(maker: str, declared: Mapping[str, Any], zero_points: bool) -> Scheme:
    if (bits := declared.get("bits", declared.get("w_bit", 4))) != 4:
        raise unsupported_scheme(f"{maker} in {bits} bits")
    group = declared.get("group_size", declared.get("q_group_size", 128))
    return Scheme(INT4.format, (1, 0) if group in (None, -1) else _block([1, group]), bool(zero_points))


def _read_gptq(declared: Mapping[str, Any]) -> QuantConfig:
    layout = _word(declared.get("checkpoint_format") or declared.get("format") or "gptq")
    if layout not in ("gptq", "gptq-v2") or declared.get("is_marlin_format"):
        raise unsupported_scheme(f"GPTQ in the layout {'marlin' if layout == 'gptq' else layout}")
    if _word(declared.get("pack_dtype") or "int32").removeprefix("torch.") != "int32":
        raise unsupported_scheme(f"GPTQ that is packed in {declared['pack_dtype']}")
    for option in ("adapter", "rotation"):
        if declared.get(option):
            raise unsupported_scheme(f"GPTQ with the option {option}")

    def scheme(changes: Mapping[str, Any]) -> Scheme:
        own = {**declared, **changes}
        return _int4_scheme("GPTQ", own, not own.get("sym", True))

    rules = [] if declared.get("lm_head") else [_rule(["lm_head"], UNQUANTIZED)]
    for pattern, changes in (declared.get("dynamic") or {}).items():
        own = UNQUANTIZED if pattern.startswith("-:") else scheme(changes or {})
        rules.append(_rule(["re:" + re.sub(r"^[-+]:", "", pattern)], own))
    targets = [name for group in declared.get("modules_in_block_to_quantize") or [] for name in group]
    return QuantConfig((*rules, _rule(targets or ["*"], scheme({}))), zero_point_offset=int(layout == "gptq"))


def _read_modelopt(declared: Mapping[str, Any]) -> QuantConfig:
    def scheme(own: Mapping[str, Any]) -> Scheme:
        if not (found := _MODELOPT_ALGORITHMS.get(str(own["quant_algo"]).upper())):
            raise unsupported_scheme(f"ModelOpt's {own['quant_algo']} quantisation")
        if found in (NVFP4, MXFP4) and (group := own.get("group_size")) not in (None, found.block[1]):
            raise unsupported_scheme(f"{own['quant_algo']} in groups of {group}")
        return found

    declared = declared.get("quantization", declared)
    if "quant_algo" not in declared:
        raise unsupported_scheme(f"modelopt quantisation without a quant_algo or an {MODELOPT_CONFIG}")
    if _word(kv := declared.get("kv_cache_quant_algo")) not in ("none", "fp8"):
        raise unsupported_scheme(f"ModelOpt's {kv} quantisation of KV")
    ignored = declared.get("exclude_modules") or declared.get("ignore") or []
    if not declared["quant_algo"]:
        return QuantConfig(())
    if _word(declared["quant_algo"]) != "mixed-precision":
        return QuantConfig(_all_except(ignored, scheme(declared)))
    targets: dict[Scheme, list[str]] = {}
    for name, own in declared["quantized_layers"].items():
        targets.setdefault(scheme(own), []).append(name)
    return QuantConfig(
        (_rule(ignored, UNQUANTIZED), *(_rule(names, each) for each, names in targets.items()))
    )


def _read_compressed_tensors(declared: Mapping[str, Any]) -> QuantConfig:
    if declared.get("transform_config"):
        raise unsupported_scheme("compressed-tensors with a transform_config")
    if _word(sparsity := (declared.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise unsupported_scheme(f"compressed-tensors' sparse format {sparsity}")
    if kv := declared.get("kv_cache_scheme"):
        _check_fp8(kv, "KV", ("tensor", "attn-head"))
    rules, general = [_rule(declared.get("ignore") or [], UNQUANTIZED)], []
    for name, group in (declared.get("config_groups") or {}).items():
        if isinstance(group, Mapping):
            scheme, targets = _group_scheme(group, declared.get("format")), group.get("targets") or ["Linear"]
        elif name.upper() in _PRESETS:
            scheme, targets = _PRESETS[name.upper()], group
        else:
            raise unsupported_scheme(f"compressed-tensors' {name} quantisation")
        rules.append(_rule(targets, scheme))
        if "Linear" in targets:  # a module's name outranks its class
            general.append(_rule(["*"], scheme))
    return QuantConfig((*rules, *general))


def _group_scheme(group: Mapping[str, Any], layout: str | None) -> Scheme:
    """In 4 bits, only the weights are quantised, whatever the group says of activations."""
    weights, inputs = group.get("weights"), group.get("input_activations")
    if not weights:
        return UNQUANTIZED
    kind, strategy = _kind(weights), _strategy(weights)
    block = _block([1, weights["group_size"]]) if strategy.endswith("group") else (1, 0)
    symmetric, layout = weights.get("symmetric", True), _word(group.get("format") or layout)
    if kind == "int4" and strategy in ("group", "channel"):
        if layout not in ("none", "pack-quantized", "mixed-precision"):
            raise unsupported_scheme(f"compressed-tensors' format {layout} for 4-bit integers")
        return Scheme(INT4.format, block, zero_points=not symmetric)
    if kind == "float4" and symmetric and block in (NVFP4.block, MXFP4.block):
        return NVFP4 if block == NVFP4.block else MXFP4
    _check_fp8(weights, "weights", ("tensor", "channel", "group", "block"))
    if strategy == "block":
        structure = weights["block_structure"]
        block = _block(list(map(int, structure.split("x"))) if isinstance(structure, str) else structure)
    if not inputs:
        return replace(FP8_WEIGHTS, block=block)
    _check_fp8(inputs, "activations", ("tensor", "token", "group", "attn-head"))
    if block[1]:
        return replace(FP8_BLOCK, block=block)
    return FP8_DYNAMIC if inputs.get("dynamic") else FP8_STATIC


def _check_fp8(numbers: Mapping[str, Any], what: str, strategies: tuple[str, ...]) -> None:
    if (kind := _kind(numbers)) != "float8":
        raise unsupported_scheme(
            f"compressed-tensors quantisation of {what} to {kind} by {_strategy(numbers)}"
        )
    if not numbers.get("symmetric", True):
        raise unsupported_scheme(f"FP8 with zero points for {what}")
    if (strategy := _strategy(numbers)) not in strategies:
        raise unsupported_scheme(f"{strategy}-scaled FP8 for {what}")


def _kind(numbers: Mapping[str, Any]) -> str:
    return f"{_word(numbers.get('type', 'int'))}{numbers.get('num_bits', 8)}"


def _strategy(numbers: Mapping[str, Any]) -> str:
    group = numbers.get("group_size") or 0
    return _word(numbers.get("strategy") or ("group" if group > 0 else "channel" if group else "tensor"))


def _block(sizes: Sequence[int]) -> tuple[int, int]:
    if len(sizes) != 2 or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(f"its scales are for blocks of {list(sizes)}, which is not two positive integers")
    return sizes[0], sizes[1]


def _all_except(ignored: Iterable[str], scheme: Scheme) -> tuple[_Rule, ...]:
    return _rule([*ignored, "lm_head"], UNQUANTIZED), _rule(["*"], scheme)


def _rule(patterns: Iterable[str], scheme: Scheme) -> _Rule:
    """A pattern is a regular expression after "re:", or else whole parts of a name, with * for anything."""
    expressions, globs = [], []
    for pattern in patterns:
        if pattern.startswith("re:"):
            expressions.append(f"^(?:{pattern.removeprefix('re:')})")
        else:
            globs.append(re.escape(pattern.strip(".")).replace(r"\*", ".*"))
    if globs:
        expressions.append(rf"(?:^|\.)(?:{'|'.join(globs)})(?:$|\.)")
    try:
        return re.compile("|".join(expressions) or "(?!)"), scheme
    except re.error as error:
        raise ValueError(f"a pattern of quantised modules is no regular expression: {error.msg}") from None


def _word(value: object) -> str:
    return str(value).lower().replace("_", "-")
