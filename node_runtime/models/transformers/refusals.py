"""What a configuration alone shows that a pool of keys and values cannot serve."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from kvrelay_proto.errors import StartupError

# Multimodal models whose text decoder runs alone.
TEXT_ONLY_TYPES = ("gemma3",)

_STATE_SPACE = "has state-space or recurrent layers"
# Settings that are true or non-zero only in a model with the feature.
_TELLTALES = {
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


def refusal(values: Mapping[str, Any], reason: str) -> StartupError:
    """`values` are a config.json's, and `reason` continues the words "it"."""
    kind = values.get("model_type")
    name = ", ".join(values.get("architectures") or ()) or kind
    return StartupError(
        f"the architecture {name} (model_type {kind!r}) is not supported: it {reason}. "
        "Use a decoder with ordinary or sliding-window attention, as listed in docs/reference/models.md."
    )


def obstacle(values: Mapping[str, Any]) -> str | None:
    """Why the model cannot run, if its settings tell."""
    for key, reason in _TELLTALES.items():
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
