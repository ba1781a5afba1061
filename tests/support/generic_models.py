"""Tiny random checkpoints of the models that run transformers' own modules, built by transformers."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import torch

from tests.support.tiny_models import EOS_TOKEN_ID, VOCAB_SIZE, tiny_model

WINDOW = 24
_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": EOS_TOKEN_ID,
}
_GEMMA = {**_COMMON, "head_dim": 32, "sliding_window": WINDOW, "query_pre_attn_scalar": 12}
_GEMMA3 = {
    **_GEMMA,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
    },
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1 + each / 8 for each in range(8)],
    "long_factor": [2.0 + each for each in range(8)],
}
# Each setting is far enough from its default to change the tokens.
GENERIC_MODELS = {
    "gpt2": {"vocab_size": VOCAB_SIZE, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256}
    | {"scale_attn_by_inverse_layer_idx": True, "bos_token_id": 1, "eos_token_id": EOS_TOKEN_ID},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    "gemma3_text": _GEMMA3,
    "gemma3": {"text_config": _GEMMA3, "vision_config": {**_VISION, "image_size": 32, "patch_size": 16}}
    | {"mm_tokens_per_image": 4, "eos_token_id": [EOS_TOKEN_ID, 0]},
    "phi3": {**_COMMON, "sliding_window": WINDOW, "original_max_position_embeddings": 128}
    | {"rope_parameters": _LONGROPE},
    "granite": {**_COMMON, "embedding_multiplier": 3.0, "attention_multiplier": 0.4}
    | {"residual_multiplier": 0.6, "logits_scaling": 0.5},
    "olmo2": _COMMON,
}
_FOLDERS = tempfile.TemporaryDirectory(prefix="kvrelay-generic-")


@functools.cache
def generic_model(kind):
    """A folder that tests share: copy it before changing it."""
    return save_random_model(Path(_FOLDERS.name) / kind, kind, GENERIC_MODELS[kind])


def config_only(folder, kind, **settings):
    (folder / "config.json").write_text(json.dumps({"model_type": kind, **settings}))
    return folder


def save_random_model(folder, kind, settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **json.loads(json.dumps(settings))))
    # transformers' own small weights would make attention a plain mean.
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.data += 0.1 * torch.randn_like(weight)
        else:
            weight.data.normal_(0, 0.05 if "embed_tokens" in name else 1.5 / weight.shape[-1] ** 0.5)
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny_model() / name, folder)
    return folder
