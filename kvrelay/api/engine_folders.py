"""Recognises what TensorRT-LLM builds from a checkpoint, which only TensorRT-LLM can load."""

from __future__ import annotations

import json
import os
from pathlib import Path

from kvrelay.api.errors import invalid

_ENGINE_SUFFIXES = (".engine", ".trt", ".plan")


def refuse_built_engine(model: str) -> None:
    path = Path(model).expanduser()
    # Not Path's own tests, which raise for a name that is too long.
    if os.path.isfile(path) and path.suffix in _ENGINE_SUFFIXES:  # noqa: PTH113
        kind = "a built TensorRT engine"
    elif not os.path.isdir(path) or any(path.glob("model*.safetensors")):  # noqa: PTH112
        return
    elif any(any(path.glob(f"*{suffix}")) for suffix in _ENGINE_SUFFIXES) or _has_build_config(path):
        kind = "a folder of built TensorRT engines"
    elif (path / "rank0.safetensors").exists():
        kind = "a checkpoint converted for TensorRT-LLM"
    else:
        return
    raise invalid(
        f"{model} is {kind}, which kvrelay cannot load. Give the original Hugging Face checkpoint "
        "that it was made from, by name or folder. It needs no conversion.",
        "model",
    )


def _has_build_config(folder: Path) -> bool:
    try:
        return not {"build_config", "builder_config"}.isdisjoint(
            json.loads((folder / "config.json").read_bytes())
        )
    except (OSError, ValueError, TypeError):
        return False
