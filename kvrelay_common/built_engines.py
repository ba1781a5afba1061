"""Gives a built TensorRT-LLM engine what a model folder has: a vocabulary size and a tokenizer."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from kvrelay_common.atomic_folders import draft_of
from kvrelay_proto.errors import StartupError

# In the folder that is made for an engine, the link to the engine's own.
ENGINE_LINK = "engine"

_FOLDER_VERSION = 1  # raise it when the files change, or cached folders go stale
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "generation_config.json"),
)


def is_built_engine(folder: Path) -> bool:
    """Whether it is as `trtllm-build` leaves it."""
    return os.path.isfile(folder / "rank0.engine") and bool(_engine_config(folder))  # noqa: PTH113


def is_engine_model(folder: Path) -> bool:
    """Whether `engine_model` made it."""
    return (folder / ENGINE_LINK).is_symlink() and bool(_engine_config(folder))


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _TOKENIZER_FILES[:3])


def engine_model(engine: Path, tokenizer: Path | None) -> Path:
    """A model folder in the user's cache. Without `tokenizer`, each token's text is its number."""
    config = _engine_config(engine)
    shape = config["pretrained_config"]
    vocab_size, ranks = shape.get("vocab_size"), (shape.get("mapping") or {}).get("world_size", 1)
    if not isinstance(vocab_size, int):
        raise StartupError(f"{engine / 'config.json'} gives no vocab_size. Is this a text model?")
    if ranks != 1:
        raise StartupError(f"{engine} was built for {ranks} GPUs, and a node runs on one. Build it for one.")
    # transformers takes a tokenizer's class from model_type if the tokenizer's own files name none.
    known = _json(tokenizer / "config.json") if tokenizer else {}
    extra = {name: known[name] for name in ("model_type", "eos_token_id") if name in known}
    files = {"config.json": json.dumps({**config, **extra, "vocab_size": vocab_size}).encode()}
    if tokenizer:
        paths = [tokenizer / name for name in _TOKENIZER_FILES]
        files |= {path.name: path.read_bytes() for path in paths if path.is_file()}
    else:
        files |= _numbers_tokenizer(vocab_size)
    try:
        return _cached_folder(engine.resolve(), files)
    except OSError as error:
        raise StartupError(f"cannot write to kvrelay's cache ({error}). Set XDG_CACHE_HOME.") from None


def _cached_folder(engine: Path, files: dict[str, bytes]) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvrelay" / "engines"
    digest = hashlib.sha256(b"\0".join((os.fsencode(engine), *files.values()))).hexdigest()[:16]
    folder = cache / f"{digest}-v{_FOLDER_VERSION}"
    if not folder.is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        with draft_of(folder) as draft:
            (draft / ENGINE_LINK).symlink_to(engine)
            for name, content in files.items():
                (draft / name).write_bytes(content)
    return folder


def _numbers_tokenizer(vocab_size: int) -> dict[str, bytes]:
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    vocabulary = {f"Ġ{index}": index for index in range(vocab_size)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "ignore_merges": True, "vocab": vocabulary, "merges": []},
    }
    return {
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}).encode(),
    }


def _engine_config(folder: Path) -> dict[str, Any]:
    config = _json(folder / "config.json")
    is_engine = all(isinstance(config.get(part), dict) for part in ("pretrained_config", "build_config"))
    return config if is_engine else {}


def _json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}
