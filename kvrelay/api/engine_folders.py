"""Sends a built TensorRT-LLM engine to TensorRT-LLM, and explains what else of that kind cannot be loaded."""

from __future__ import annotations

import json
import os
from pathlib import Path

from kvrelay.api.errors import invalid, shown
from kvrelay.launch.requirements import TRTLLM
from kvrelay_common.built_engines import engine_model, has_tokenizer, is_built_engine
from kvrelay_common.model_files import resolve_model
from kvrelay_common.settings.cluster import ClusterSettings, read_settings
from kvrelay_proto.errors import StartupError

_ENGINE_SUFFIXES = (".engine", ".trt", ".plan")
_USE_THE_CHECKPOINT = "give the original Hugging Face checkpoint that it was made from, by name or folder"


def route_built_engine(settings: ClusterSettings, tokenizer: object, needs_text: bool) -> ClusterSettings:
    """The settings under which TensorRT-LLM runs the engine folder that `settings` names."""
    name, given = settings.model, settings.model_dump(exclude_unset=True)
    engine = Path(name).expanduser()
    if given.get("backend", "trtllm") != "trtllm":
        raise invalid(
            f"{name} is a built engine, which only TensorRT-LLM runs. Leave backend out, or "
            f"{_USE_THE_CHECKPOINT}.",
            "backend",
        )
    if settings.prompt_nodes:
        raise invalid("a built engine runs on decode nodes only. Leave prompt_nodes out.", "prompt_nodes")
    if not TRTLLM.installed:
        raise StartupError(
            f"{name} is a built engine, which needs tensorrt_llm. {TRTLLM.advice}, or {_USE_THE_CHECKPOINT}."
        )
    source = getattr(tokenizer, "name_or_path", tokenizer)
    if source is None:
        text = engine if has_tokenizer(engine) else None
    elif not isinstance(source, str | Path) or not source:
        raise invalid(f"tokenizer is {shown(source)}. Give a Hugging Face name or a folder.", "tokenizer")
    elif not has_tokenizer(text := Path(source).expanduser()):
        text = resolve_model(str(source), weights=False)
    if needs_text and not text:
        raise invalid(
            f"the engine in {name} has no tokenizer. Give tokenizer= the model that it was built from.",
            "tokenizer",
        )
    routed = {"model": str(engine_model(engine, text)), "backend": "trtllm", "prompt_nodes": 0}
    return read_settings(**{"served_model_name": name, **given, **routed})


def refuse_built_engine(model: str) -> None:
    path = Path(model).expanduser()
    # Not Path's own tests, which raise for a name that is too long.
    if os.path.isfile(path) and path.suffix in _ENGINE_SUFFIXES:  # noqa: PTH113
        kind = "one file of a built TensorRT engine. Give its folder, with config.json, or"
    elif not os.path.isdir(path) or any(path.glob("model*.safetensors")):  # noqa: PTH112
        return
    elif is_built_engine(path):
        kind = "a built engine, which only LLM and ModelRunnerCpp can start. Use one of them, or"
    elif any(any(path.glob(f"*{suffix}")) for suffix in _ENGINE_SUFFIXES) or _has_build_config(path):
        kind = "not a whole engine, with rank0.engine and trtllm-build's config.json. Build it again, or"
    elif (path / "rank0.safetensors").exists():
        kind = "a checkpoint converted for TensorRT-LLM. Build an engine from it, or"
    else:
        return
    raise invalid(f"{model} is {kind} {_USE_THE_CHECKPOINT}.", "model")


def _has_build_config(folder: Path) -> bool:
    try:
        return not {"build_config", "builder_config"}.isdisjoint(
            json.loads((folder / "config.json").read_bytes())
        )
    except (OSError, ValueError, TypeError):
        return False
