"""Finds a model's files, and fingerprints those that a node and its coordinator must share."""

from __future__ import annotations

import functools
import hashlib
import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from kvrelay_common.built_engines import is_built_engine
from kvrelay_common.presets import HUB_NAMES, PRESETS, preset_folder
from kvrelay_proto.errors import StartupError

logger = logging.getLogger(__name__)

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ADAPTER = "adapter_config.json"
# The forms that a vocabulary takes. The first that a folder has is the one in use.
_VOCABULARIES = (
    ("tokenizer.json",),
    ("tekken.json",),
    ("tokenizer.model",),
    ("vocab.json", "merges.txt"),
    ("tiktoken.model", "*.tiktoken"),
    ("spiece.model", "sentencepiece.model", "sentencepiece.bpe.model", "vocab.txt"),
)
_TOKENIZER_SETTINGS = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)
_TOKENIZER_FILES = [
    *(name for form in _VOCABULARIES for name in form),
    *("tokenizer.*.json", "chat_template.json", *_TOKENIZER_SETTINGS),
]
# By name, because the hub's * also matches folders, such as a Llama's original/.
_TEXT_FILES = [
    *("config.json", "generation_config.json", "hf_quant_config.json", _INDEX, _ADAPTER),
    *_TOKENIZER_FILES,
]
# These say who saved the file, not what the model computes.
_PROVENANCE_KEYS = ("transformers_version", "_name_or_path")


def resolve_model(
    name: str,
    *,
    revision: str | None = None,
    load_format: str = "auto",
    download_dir: str | None = None,
    weights: bool = True,
    token: str | None = None,
    preflight: Callable[[Path], None] | None = None,
) -> Path:
    """The folder for a folder, a preset or a hub name, downloading what is needed and not cached.

    Without `token`, the hub's client uses HF_TOKEN or its stored login. `preflight` is given the small files
    before any weights are downloaded, and may raise.
    """
    folder = Path(name).expanduser()
    if not folder.is_dir():
        download = functools.partial(_download, name, download_dir, token)
        folder = _preset(name, load_format, weights) or _from_hub(
            download, revision, weights and load_format != "dummy", preflight
        )
    if load_format != "dummy" and weights:
        refuse_adapter(folder)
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


def resolve_tokenizer(name: str, revision: str | None, download_dir: str | None, token: str | None) -> Path:
    """The folder for a folder or a hub name, which need not hold a model."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        try:
            folder = _download(name, download_dir, token, revision, _TEXT_FILES)
        except StartupError as error:
            raise StartupError(
                f"--tokenizer: {error}".replace("--revision", "--tokenizer-revision")
            ) from None
    if not has_vocabulary(folder):
        raise StartupError(
            f"--tokenizer is {name}, which has no tokenizer.json. Give another, or leave it out."
        )
    return folder.resolve()


def download_files(name: str, download_dir: str | None, files: list[str]) -> Path:
    """The folder that has those of a hub repository's files."""
    return _download(name, download_dir, None, None, files)


def has_vocabulary(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for form in _VOCABULARIES for pattern in form)


def tokenizer_files(folder: Path) -> set[Path]:
    """The entries of the folder that make up its tokenizer and chat templates."""
    return {path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern.partition("/")[0])}


def commit_of(folder: Path) -> str | None:
    """The commit that a folder in the hub's cache holds."""
    return folder.name if folder.parent.name == "snapshots" else None


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load. Any others, such as consolidated.safetensors, do not count."""
    refuse_adapter(folder)
    if not (names := _weight_names(folder)):
        raise StartupError(
            f"{folder} has no {_WEIGHTS} or {_INDEX}. "
            "Save the model as safetensors, or add --load-format dummy for random weights."
        )
    return [folder / name for name in names]


def _has_weights(folder: Path) -> bool:
    names = _weight_names(folder)
    return bool(names) and all((folder / name).is_file() for name in names)


def without_provenance(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _PROVENANCE_KEYS}


def config_fingerprint(folder: Path) -> str:
    return _digest(json.dumps(without_provenance(read_config(folder)), sort_keys=True).encode())


def tokenizer_fingerprint(folder: Path) -> str:
    """Covers the vocabulary, the tokenizer's settings and the chat templates."""

    def found(patterns: tuple[str, ...]) -> list[Path]:
        return [path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file()]

    digests = []
    for path in next(filter(None, map(found, _VOCABULARIES)), []) + found(_TOKENIZER_SETTINGS):
        content = path.read_bytes()
        if path.suffix != ".model":  # a copy through Windows may add line ends and a byte-order mark
            content = content.removeprefix(b"\xef\xbb\xbf").replace(b"\r", b"")
        digests.append(f"{path.name} {_digest(content)}")
    return _digest(" ".join(digests).encode()) if digests else ""


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        return {**json.loads(path.read_bytes())}
    except (ValueError, TypeError) as error:
        raise StartupError(f"{path} is not a JSON object ({error}). Restore it from the model.") from None


def refuse_adapter(folder: Path) -> None:
    if (folder / _ADAPTER).exists():
        raise StartupError(
            f"{folder} holds an adapter ({_ADAPTER}). Serve its base model, with --enable-lora and "
            f"--lora-modules NAME=PATH. If the folder has the weights that you mean, remove {_ADAPTER}."
        )


def _chosen_weights(folder: Path) -> str | None:
    """The file or index that config.json names in place of the usual ones."""
    name = read_config(folder).get("transformers_weights") if (folder / "config.json").is_file() else None
    if name is not None and not str(name).endswith((".safetensors", ".safetensors.index.json")):
        raise StartupError(f"transformers_weights in config.json is {name!r}. Name a safetensors file.")
    return name and _inside(folder, name)


def _weight_names(folder: Path) -> list[str]:
    name = _chosen_weights(folder) or (_WEIGHTS if (folder / _WEIGHTS).is_file() else _INDEX)
    if name.endswith(".safetensors"):
        return [name]
    if name == _INDEX and not (folder / name).is_file():
        return []
    try:
        shards = set(json.loads((folder / name).read_bytes())["weight_map"].values())
        return sorted(_inside(folder, shard) for shard in shards)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{folder / name} cannot be read ({error!r}). Download it again.") from None


def _inside(folder: Path, name: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise StartupError(f"{folder} names weights outside itself, {name}. Move them into the folder.")
    return name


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
    download: Callable[[str | None, list[str]], Path],
    revision: str | None,
    weights: bool,
    preflight: Callable[[Path], None] | None,
) -> Path:
    folder = download(revision, _TEXT_FILES)
    if not weights or not (folder / "config.json").is_file():
        return folder
    refuse_adapter(folder)
    chosen = _chosen_weights(folder)
    if chosen and chosen.endswith(".json"):
        download(commit_of(folder), [chosen])
    if _has_weights(folder):
        return folder
    if preflight:
        preflight(folder)
    # By commit, since the branch may move meanwhile. A single file wins over an index that lies beside it.
    if not chosen:
        download(commit_of(folder), [_WEIGHTS, _INDEX])
    if not _has_weights(folder) and (shards := _weight_names(folder)):
        download(commit_of(folder), shards)
    return folder


def _download(
    name: str, cache: str | None, token: str | None, revision: str | None, patterns: list[str]
) -> Path:
    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import tqdm

    class DelayedBar(tqdm):
        """Shows nothing when the files are cached."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **{**options, "delay": 1.0, "leave": False})

    if cache:
        try:
            Path(cache).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"--download-dir {cache} cannot be made: {error.strerror}.") from None
    choices = f"Give a Hugging Face name, a folder, or one of the presets {', '.join(PRESETS)}."
    try:
        try:
            return Path(
                snapshot_download(
                    name,
                    revision=revision,
                    cache_dir=cache,
                    allow_patterns=patterns,
                    tqdm_class=DelayedBar,
                    token=token,
                )
            )
        except (errors.LocalEntryNotFoundError, errors.GatedRepoError):
            # transformers caches only the small files that it reads, and then loads without the hub.
            config = try_to_load_from_cache(name, "config.json", cache, revision)
            if patterns is not _TEXT_FILES or not isinstance(config, str):
                raise
            logger.warning("the hub did not give %s, so its cached files are used", name)
            return Path(config).parent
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
