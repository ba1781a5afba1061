"""Shapes of well-known models, to run with random weights and no network."""

from __future__ import annotations

import itertools
import json
import os
from pathlib import Path
from typing import Any

from kvrelay_common.atomic_folders import draft_of

_SHARED = {
    "hidden_act": "silu",
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "attention_bias": False,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "transformers_version": "5.0.0",  # without it, transformers warns of a fault in old Mistral tokenizers
}

PRESETS: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": {
        **_SHARED,
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 32,
        "intermediate_size": 14336,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "qwen3-8b": {
        **_SHARED,
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "num_hidden_layers": 36,
        "intermediate_size": 12288,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000.0,
    },
    "qwen3-30b-a3b": {
        **_SHARED,
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "num_key_value_heads": 4,
        "num_hidden_layers": 48,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000.0,
    },
}

# With dummy weights these hub names need nothing but their shape, and two of them are gated.
HUB_NAMES = {
    "meta-llama/llama-3.1-8b": "llama-3.1-8b",
    "meta-llama/llama-3.1-8b-instruct": "llama-3.1-8b",
    "qwen/qwen3-8b": "qwen3-8b",
    "qwen/qwen3-30b-a3b": "qwen3-30b-a3b",
}

_FOLDER_VERSION = 1  # raise it when the files change, or cached folders go stale
_END_OF_TEXT = "<|end|>"
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}" + _END_OF_TEXT + "{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def preset_folder(name: str) -> Path:
    """A model folder with the preset's configuration and a generated tokenizer, and no weights."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvrelay" / "presets"
    folder = cache / f"{name}-v{_FOLDER_VERSION}"
    if folder.is_dir():
        return folder
    cache.mkdir(parents=True, exist_ok=True)
    end_id = PRESETS[name]["vocab_size"] - 1
    files = {
        "config.json": {**PRESETS[name], "bos_token_id": None, "eos_token_id": end_id},
        "generation_config.json": {"eos_token_id": end_id},
        "tokenizer.json": _tokenizer(end_id),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": _END_OF_TEXT,
            "chat_template": _CHAT_TEMPLATE,
        },
    }
    with draft_of(folder) as draft:
        for file_name, content in files.items():
            (draft / file_name).write_text(json.dumps(content), encoding="utf-8")
    return folder


def _tokenizer(end_id: int) -> dict[str, Any]:
    """Byte-level, so that any text encodes, with a made-up word for every other id."""
    from tokenizers.pre_tokenizers import ByteLevel

    syllables = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
    words = ("Ġ" + "".join(parts) for parts in itertools.product(syllables, repeat=3))
    tokens = itertools.islice(itertools.chain(sorted(ByteLevel.alphabet()), words), end_id)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": end_id, "content": _END_OF_TEXT, "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "ignore_merges": True,
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": [],
        },
    }
