"""Tiny models that between them use every feature of the fused families."""

from __future__ import annotations

from pathlib import Path

import torch

from tests.support.reference import all_logits
from tests.support.runner_driver import Request
from tests.support.tiny_models import tiny_model

_TRAINED = {"original_max_position_embeddings": 64}
_SLIDING = {"use_sliding_window": True, "sliding_window": 24}

VARIANTS = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "llama with biases and tied embeddings": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "groups of 1": ("llama", {"num_key_value_heads": 4}),
    "groups of 3 and heads of 24": ("qwen3", {"hidden_size": 72, "num_attention_heads": 6, "head_dim": 24}),
    "groups of 7": ("qwen2", {"hidden_size": 112, "num_attention_heads": 7, "num_key_value_heads": 1}),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "qwen2 with an unused window": ("qwen2", {"sliding_window": 24, "max_window_layers": 0}),
    "qwen2 with some sliding layers": ("qwen2", {**_SLIDING, "max_window_layers": 1}),
    "qwen3 with layer types": (
        "qwen3",
        {**_SLIDING, "layer_types": ["sliding_attention", "full_attention"], "attention_bias": True},
    ),
    "linear rope": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "llama3 rope": (
        "llama",
        {
            "rope_theta": 500000.0,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **_TRAINED,
            },
        },
    ),
    "yarn rope": ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 32.0, **_TRAINED}}),
    "yarn rope with every option": (
        "qwen2",
        {
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 32.0,
                "beta_fast": 8.0,
                "beta_slow": 2.0,
                "mscale": 1.0,
                "mscale_all_dim": 0.5,
                "truncate": False,
                **_TRAINED,
            }
        },
    ),
}


def variant(name: str) -> Path:
    family, overrides = VARIANTS[name]
    return tiny_model(family, **overrides)


def assert_logits_match(folder: Path, requests: list[Request], tolerance: float = 5e-4) -> None:
    for request in requests:
        expected = all_logits(folder, [*request.prompt, *request.tokens[:-1]])[len(request.prompt) - 1 :]
        logits = torch.stack(request.logits)
        torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)
        assert request.tokens == logits.argmax(-1).tolist()
