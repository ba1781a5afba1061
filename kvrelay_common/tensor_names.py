"""The usual names of a text model's tensors, which checkpoints and adapters spell in several ways."""

from __future__ import annotations

import re

# What a text model does without: encoders of images and sound, and heads that predict further tokens.
OTHER_MODELS = re.compile(
    r"^(model\.)?(visual|(vision|audio)_tower|vision_embedder|embed_(vision|audio)|(mm|multi_modal)_projector|mtp)\."
)
# Where some checkpoints have the text model, and the usual beginning of those names.
RENAMED = {
    "model.language_model.": "model.",
    "language_model.model.blocks.": "model.layers.",  # as transformers saves Kimi K2.5
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
    "backbone.embeddings.": "model.embed_tokens.",
    "model.embeddings.weight": "model.embed_tokens.weight",
    "backbone.norm_f.": "model.norm.",
    "model.norm_f.": "model.norm.",
    "backbone.layers.": "model.layers.",
}


def usual_name(key: str) -> str:
    """transformers adds or removes one "model." where that makes a name fit."""
    for stored, usual in RENAMED.items():
        if key.startswith(stored):
            return usual + key.removeprefix(stored)
    if key.startswith(("embed_tokens.", "layers.", "norm.")):
        return f"model.{key}"
    return key.removeprefix("model.") if key.startswith(("model.model.", "model.lm_head.")) else key
