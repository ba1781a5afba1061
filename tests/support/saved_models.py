"""Tiny random checkpoints of any family, which transformers builds and saves under the published names."""

from __future__ import annotations

import copy
import hashlib
import json
import re
import shutil
import tempfile
import zlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pytest

from tests.support.tiny_models import EOS_TOKEN_ID, VOCAB_SIZE, tiny_model

# What a family's configuration starts from.
TINY = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "dtype": "float32",
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": EOS_TOKEN_ID,
}

# Small embeddings and strong attention make each token depend on its whole context.
_EMBEDDINGS = re.compile(r"(embed_tokens|embeddings)\.weight$")
_GAINS = {"lm_head": 2.5, "q_proj": 1.5, "k_proj": 1.5, "o_proj": 1.5}


def saved_model(config: dict[str, Any], renames: dict[str, str] | None = None, **save_options: Any) -> Path:
    """A checkpoint folder that is shared between tests: copy it before changing it.

    `config` is its config.json, exactly. The first of its `architectures` is the class that is saved, so a
    multimodal one gets a vision tower. `renames` maps patterns to replacements, for tensors that transformers
    saves under other names than the published ones. `save_options` go to `save_pretrained`.
    """
    recipe = json.dumps([config, renames, save_options, version("transformers")], sort_keys=True)
    digest = hashlib.sha256(recipe.encode() + Path(__file__).read_bytes()).hexdigest()
    with_tokenizer = tiny_model(vocab_size=config.get("text_config", config)["vocab_size"])
    folder = with_tokenizer.with_name(f"{config['model_type']}-saved-{digest[:12]}")
    if not folder.exists():
        model = _random_model(config)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        model.save_pretrained(draft, **save_options)
        if renames:
            _rename_tensors(draft / "model.safetensors", renames)
        (draft / "config.json").write_text(json.dumps(config, indent=2))
        for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
            shutil.copy(with_tokenizer / name, draft)
        try:
            draft.rename(folder)
        except OSError:  # another test process finished first
            shutil.rmtree(draft)
    return folder


def tensor_names(folder: Path) -> set[str]:
    """The checkpoint's names, with N for the number of each layer and expert."""
    from safetensors import safe_open

    with safe_open(folder / "model.safetensors", framework="np") as file:
        return {re.sub(r"\.\d+\.", ".N.", name) for name in file.keys()}  # noqa: SIM118


def _random_model(config: dict[str, Any]) -> Any:
    import torch
    import transformers

    name = config["architectures"][0]
    if not hasattr(transformers, name):
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    model_class = getattr(transformers, name)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = model_class(model_class.config_class.from_dict(copy.deepcopy(config)))
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(
                tensor.shape, generator=torch.Generator().manual_seed(zlib.crc32(key.encode()))
            )
            tensor.copy_(_random_values(key, tensor, noise))
    return model


def _random_values(name: str, initial: Any, noise: Any) -> Any:
    """transformers' own initial values would hide faults: its matrices are tiny, and its vectors constant."""
    if name.endswith("A_log"):  # some heads forget within a few tokens, and others remember hundreds
        return noise * 1.5 - 3
    if name.endswith("dt_bias"):
        return noise * 0.5 - 1
    if name.endswith("sinks"):
        return noise + 1
    if name.endswith("bias"):
        return noise * 0.2
    if initial.ndim < 2:  # a norm's weight starts at 0 or 1, as its family needs
        return initial + noise * 0.1
    if _EMBEDDINGS.search(name):
        return noise * 0.3
    return noise * _GAINS.get(name.split(".")[-2], 1.0) / initial.shape[-1] ** 0.5


def _rename_tensors(path: Path, renames: dict[str, str]) -> None:
    from safetensors.torch import load, save_file

    tensors = load(path.read_bytes())
    for pattern, replacement in renames.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    save_file(tensors, path, metadata={"format": "pt"})
