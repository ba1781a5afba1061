"""Tokenizers for the front end's tests, each loaded once."""

import functools
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from coordinator.frontend.tokenizer import ModelTokenizer
from tests.support import chat_templates, model_folders

_SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TEMPLATES = {
    "qwen": model_folders.QWEN_STYLE_TEMPLATE,
    "llama": model_folders.LLAMA_STYLE_TEMPLATE,
    "unknown": model_folders.UNKNOWN_STYLE_TEMPLATE,
    "base": None,
}


@functools.cache
def model_tokenizer(style: str) -> ModelTokenizer:
    """Loads "smollm", or a generated tokenizer with one of the templates above or of chat_templates.py."""
    if style == "smollm":
        return ModelTokenizer(
            Path(snapshot_download(_SMOLLM, allow_patterns=["*config.json", "tokenizer.json"]))
        )
    with tempfile.TemporaryDirectory() as folder:
        family = chat_templates.FAMILIES.get(style)
        template, special = (family.template, family.special) if family else (_TEMPLATES[style], ())
        return ModelTokenizer(model_folders.write_sentencepiece_style(Path(folder), template, special))
