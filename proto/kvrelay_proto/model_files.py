"""Finds a model's files, and fingerprints those that a node and its coordinator must share."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvrelay_proto.built_engines import is_built_engine
from kvrelay_proto.errors import StartupError
from kvrelay_proto.presets import HUB_NAMES, PRESETS, preset_folder

_TEXT_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
# Not *.safetensors: some repositories hold a second copy of the weights under another name.
_WEIGHT_FILES = ["model.safetensors", "model-*.safetensors"]
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# These say who saved the file, not what the model computes.
_PROVENANCE_KEYS = ("transformers_version", "_name_or_path")


def resolve_model(
    name: str,
    *,
    revision: str | None = None,
    load_format: str = "auto",
    weights: bool = True,
    token: str | None = None,
    vet: Callable[[Path], None] | None = None,
) -> Path:
    """The folder for a folder, a preset or a hub name, downloading what is needed and not cached.

    Without `token`, the hub's client uses HF_TOKEN or its stored login. `vet` is given the small files before
    any weights are downloaded, and may raise.
    """
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = _preset(name, load_format, weights) or _from_hub(
            name, revision, weights and load_format != "dummy", token, vet
        )
    if not (folder / "config.json").is_file():
        raise StartupError(
            f"{name} has no config.json. Give a Hugging Face model's name, or the folder that holds "
            "its config.json, tokenizer and .safetensors files."
        )
    if is_built_engine(folder):
        raise StartupError(
            f"{name} is a built engine, which only LLM and ModelRunnerCpp can start. Use one of them, or "
            "give the Hugging Face checkpoint that it was made from."
        )
    return folder.resolve()


def commit_of(folder: Path) -> str | None:
    """The commit that a folder in the hub's cache holds."""
    return folder.name if folder.parent.name == "snapshots" else None


def config_fingerprint(folder: Path) -> str:
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes())
        content = {key: value for key, value in config.items() if key not in _PROVENANCE_KEYS}
    except (ValueError, AttributeError) as error:
        raise StartupError(f"{path} is not a JSON object ({error}). Restore it from the model.") from None
    return _digest(json.dumps(content, sort_keys=True).encode())


def tokenizer_fingerprint(folder: Path) -> str:
    """Line ends and a byte-order mark, which a copy through Windows may add, do not count."""
    for name in _VOCABULARY_FILES:
        if (folder / name).is_file():
            return _digest((folder / name).read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r", b""))
    return ""


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _preset(name: str, load_format: str, weights: bool) -> Path | None:
    key = name.lower()
    if key in PRESETS and weights and load_format != "dummy":
        raise StartupError(f"{name} is a shape without weights. Add --load-format dummy.")
    if load_format == "dummy":
        key = HUB_NAMES.get(key, key)
    return preset_folder(key) if key in PRESETS else None


def _from_hub(
    name: str, revision: str | None, weights: bool, token: str | None, vet: Callable[[Path], None] | None
) -> Path:
    if weights and vet:
        folder = _download(name, revision, False, token)
        has_weights = any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES)
        if (folder / "config.json").is_file() and not has_weights:
            vet(folder)
    return _download(name, revision, weights, token)


def _download(name: str, revision: str | None, weights: bool, token: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class DelayedBar(tqdm):
        """Shows nothing when the files are cached."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **{**options, "delay": 1.0, "leave": False})

    choices = f"Give a Hugging Face name, a folder, or one of the presets {', '.join(PRESETS)}."
    patterns = _TEXT_FILES + (_WEIGHT_FILES if weights else [])
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, tqdm_class=DelayedBar, token=token
            )
        )
    except errors.HFValidationError:
        raise StartupError(f"unknown model {name!r}: there is no such folder. {choices}") from None
    except errors.GatedRepoError:
        raise StartupError(f"{name} is gated. Accept its licence on the hub, and set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{name} has no revision {revision!r}. Change --revision.") from None
    except errors.RepositoryNotFoundError:
        raise StartupError(
            f"unknown model {name!r}: it is not on the hub, or it is private and HF_TOKEN is not set. "
            + choices
        ) from None
    except (errors.HfHubHTTPError, OSError) as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise StartupError(
            f"unknown model {name!r}: it is not cached and the hub did not give it ({cause}). {choices}"
        ) from None
