"""Finds the class that transformers has for a model, from config.json alone, or refuses the model."""

from __future__ import annotations

import copy
import json
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kvrelay_proto.errors import StartupError
from node_runtime.models.config import ModelConfig, check_config_file
from node_runtime.models.quantization.schemes import read_quant_config
from node_runtime.models.rope import Rope, check_rope_kept
from node_runtime.settings import EngineSettings

# transformers changes torch's default dtype while it builds a model, and imports lazily.
BUILDING = threading.RLock()

# Multimodal models whose text decoder runs alone.
TEXT_ONLY_TYPES = ("gemma3",)

_STATE_SPACE = "has state-space or recurrent layers"
# Settings that are true or non-zero only in a model with the feature.
_UNSUPPORTED_FEATURES = {
    "is_encoder_decoder": "is an encoder-decoder",
    "add_cross_attention": "has cross-attention",
    "kv_lora_rank": "has latent attention",
    "state_size": _STATE_SPACE,
    "mamba_d_state": _STATE_SPACE,
    "ssm_state_size": _STATE_SPACE,
    "lru_width": _STATE_SPACE,
    "alibi": "biases its attention with ALiBi",
    "attention_chunk_size": "has chunked attention",
    "attn_temperature_tuning": "scales attention by a token's place in the batch",
    "num_kv_shared_layers": "shares keys and values between layers",
    "use_bidirectional_attention": "attends in both directions",
}
# The last two are older spellings of the first.
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention", "global"}
_GENERATING_CLASS = re.compile(r"CausalLM|LMHead|ForConditionalGeneration|Decoder$")


@dataclass(frozen=True, slots=True)
class TransformersArchitecture:
    folder: Path
    written: dict[str, Any]  # config.json
    model_class: Any
    text_config: Any
    # Only what config.json tells. `probe` finds attention's sizes by running the model.
    config: ModelConfig
    parameters: int

    def refusal(self, reason: str) -> StartupError:
        return refusal(self.written, reason)

    def check_settings(self, settings: EngineSettings) -> None:
        unsupported = {
            f"--device {settings.device}": settings.device.startswith("npu"),
            f"--tensor-parallel-size {settings.tensor_parallel_size}": settings.tensor_parallel_size > 1,
            f"the layout {settings.layout}": settings.layout.ranks > settings.tensor_parallel_size,
            f"--quantization {settings.quantization}": settings.quantization is not None,
        }
        for option, asked in unsupported.items():
            if asked:
                raise StartupError(
                    f"{option} is not supported for {self.model_class.__name__}, which runs transformers' "
                    "own modules. Leave it out, or use a model that docs/reference/models.md lists as fused."
                )


def read_architecture(folder: Path) -> TransformersArchitecture:
    written = json.loads((folder / "config.json").read_bytes())
    try:
        check_config_file(written)
        if reason := obstacle(written):
            raise refusal(written, reason)
        if saved := read_quant_config(folder, written):
            raise refusal(written, f"is saved in {saved.name.upper()}, which only the fused models can load")
        with BUILDING:
            return _ask_transformers(folder, written)
    except StartupError:
        raise
    except Exception as error:  # each model's code raises what it likes
        raise StartupError(
            f"transformers cannot build a model from {folder / 'config.json'} ({summarise(error)}). "
            "Restore the file from the model."
        ) from None


def refusal(values: Mapping[str, Any], reason: str) -> StartupError:
    """`values` are a config.json's, and `reason` continues the words "it"."""
    kind = values.get("model_type")
    name = ", ".join(values.get("architectures") or ()) or kind
    return StartupError(
        f"the architecture {name} (model_type {kind!r}) is not supported: it {reason}. "
        "Use a family from docs/reference/models.md, or a decoder with full or sliding-window attention."
    )


def obstacle(values: Mapping[str, Any]) -> str | None:
    """Why the model cannot run, if its settings tell."""
    for key, reason in _UNSUPPORTED_FEATURES.items():
        if values.get(key) and values[key] != "vision":  # what holds for images only does no harm
            return f"{reason} ({key})"
    if not values.get("is_causal", True):
        return "attends in both directions (is_causal)"
    kinds = values.get("layer_types") or values.get("layers_block_type") or ()
    if others := set(map(str, kinds)) - _ATTENTION_LAYERS:
        return f"has layers of type {', '.join(sorted(others))}"
    classes = values.get("architectures")
    if classes and not any(map(_GENERATING_CLASS.search, classes)):
        return "is an encoder, or has no head that generates text"
    if values.get("model_type") in TEXT_ONLY_TYPES:
        return obstacle(values.get("text_config") or {})
    return None


def summarise(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def build_without_weights(model_class: Any, text_config: Any, dtype: torch.dtype) -> Any:
    with BUILDING, torch.device("meta"):
        return model_class._from_config(text_config, dtype=dtype, attn_implementation="eager")


def _ask_transformers(folder: Path, written: dict[str, Any]) -> TransformersArchitecture:
    import transformers

    version, kind = transformers.__version__, written.get("model_type")
    if int(version.partition(".")[0]) < 5:
        raise refusal(written, f"needs transformers 5, and {version} is installed")
    if kind not in transformers.CONFIG_MAPPING:
        own_code = ", and a model's own code is never run" if "auto_map" in written else ""
        raise refusal(written, f"is unknown to transformers {version}{own_code}")
    if kind == "mistral" and "layer_types" in written:  # as AutoConfig decides
        kind = "ministral"
    whole = transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(written) | {"model_type": kind})
    text = whole.get_text_config() if kind in TEXT_ONLY_TYPES else whole
    values = text.to_dict()
    if reason := obstacle(values):
        raise refusal(written, reason)
    written_text = written if text is whole else written.get("text_config") or {}
    check_rope_kept(written_text, values.get("rope_parameters") or {})
    if type(text) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise refusal(written, "is not a causal language model")
    if text.get_text_config() is not text or values.get("vision_config") or values.get("audio_config"):
        raise refusal(written, "is multimodal")
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(text)]
    if reason := _class_obstacle(model_class, values, written):
        raise refusal(written, reason)

    if text is not whole:
        text.tie_word_embeddings = getattr(whole, "tie_word_embeddings", text.tie_word_embeddings)
        text.transformers_weights = written.get("transformers_weights")
    skeleton = build_without_weights(model_class, text, torch.float32)
    if any(name.endswith(".sinks") for name, _ in skeleton.named_parameters()):
        raise refusal(written, "has attention sinks")
    parameters = sum(each.numel() for each in skeleton.parameters())
    return TransformersArchitecture(
        folder, written, model_class, text, _declared_config(text, written), parameters
    )


def _class_obstacle(model_class: Any, values: dict[str, Any], written: dict[str, Any]) -> str | None:
    if getattr(model_class, "_is_stateful", False):
        return "has state-space or recurrent layers"
    if not hasattr(sys.modules[model_class.__module__], "ALL_ATTENTION_FUNCTIONS"):
        return "does not use transformers' attention interface"
    if values.get("is_decoder") is False and hasattr(
        sys.modules[model_class.__module__], _masked(model_class)
    ):
        return "is an encoder"
    # A model that transformers has since taken in still names its own code, in its own spelling.
    known = {model_class.__name__.lower(), re.sub("[_-]", "", f"{written['model_type']}forcausallm")}
    classes = written.get("architectures")
    if classes and "auto_map" in written and known.isdisjoint(map(str.lower, classes)):
        return "needs the model's own code, which is never run"
    return None


def _masked(model_class: Any) -> str:
    """The name that the class for filling in masked tokens would have."""
    return model_class.config_class.__name__.removesuffix("Config") + "ForMaskedLM"


def _declared_config(text: Any, written: dict[str, Any]) -> ModelConfig:
    def first(*names: str) -> Any:
        return next(filter(None, (getattr(text, name, None) for name in names)), None)

    if not (positions := first("max_position_embeddings", "max_target_positions")):
        raise refusal(written, "does not say how many positions it has")
    for rope in _ropes(getattr(text, "rope_parameters", None) or {}):
        # Past this length longrope rotates all earlier keys differently, so the cached ones are stale.
        if rope.get("rope_type") == "longrope":
            key = "original_max_position_embeddings"
            positions = min(positions, rope.get(key) or first(key) or positions)
    ends = written.get("eos_token_id", first("eos_token_id"))
    inner = first("intermediate_size", "ffn_dim", "n_inner")
    return ModelConfig(
        model_type=written["model_type"],
        vocab_size=text.vocab_size,
        hidden_size=text.hidden_size,
        intermediate_size=inner if isinstance(inner, int) else 4 * text.hidden_size,
        query_heads=1,
        kv_heads=1,
        head_dim=0,
        windows=(),
        # The model's own modules apply all of these.
        norm_epsilon=0.0,
        rope=Rope("default", 0.0),
        max_positions=positions,
        saved_dtype=written.get("dtype") or written.get("torch_dtype"),
        end_token_ids=(ends,) if isinstance(ends, int) else tuple(ends or ()),
    )


def _ropes(parameters: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """A model has one set of parameters, or one for each type of layer."""
    yield parameters
    yield from (each for each in parameters.values() if isinstance(each, Mapping))
