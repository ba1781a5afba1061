"""Finds the model that the settings describe, with --hf-overrides and --tokenizer applied.

They are applied in a cached folder of links to the model's files. Everything that reads a model, the
fingerprints included, then sees one ordinary folder.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from kvrelay_common.atomic_folders import draft_of
from kvrelay_common.model_files import read_config, resolve_model, resolve_tokenizer, tokenizer_files
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_common.settings.speculation import SpeculativeConfig
from kvrelay_proto.errors import StartupError

_FOLDER_VERSION = 1
_TRAINED_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")


def model_folder(
    settings: ClusterSettings,
    *,
    weights: bool = True,
    token: str | None = None,
    preflight: Callable[[Path], None] | None = None,
) -> Path:
    """The other arguments are those of `resolve_model`."""
    tokenizer = None
    if settings.tokenizer not in (None, settings.model) or settings.tokenizer_revision:
        name = settings.tokenizer or settings.model
        tokenizer = resolve_tokenizer(name, settings.tokenizer_revision, settings.download_dir, token)
    overridden = functools.partial(_overridden_folder, settings.hf_overrides, tokenizer)
    folder = resolve_model(
        settings.model,
        revision=settings.revision,
        load_format=settings.load_format,
        download_dir=settings.download_dir,
        weights=weights,
        token=token,
        preflight=preflight and (lambda small_files: preflight(overridden(small_files))),
    )
    if weights and (speculative := SpeculativeConfig.read(settings.speculative_config)).drafter:
        drafter_folder(speculative, settings.load_format, settings.download_dir, token)  # once for all nodes
    return overridden(folder)


def drafter_folder(
    config: SpeculativeConfig, load_format: str, download_dir: str | None, token: str | None = None
) -> Path:
    assert config.drafter
    try:
        return resolve_model(
            config.drafter,
            revision=config.revision,
            load_format=load_format,
            download_dir=download_dir,
            token=token,
        )
    except StartupError as error:
        raise StartupError(f"the model in --speculative-config cannot be used: {error}") from None


def overridden_config(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As in vLLM, a nested configuration such as text_config is updated, and any other value replaced."""
    result = dict(config)
    for key, value in overrides.items():
        if key.endswith("_config") and isinstance(value, dict) and isinstance(config.get(key), dict):
            value = overridden_config(config[key], value)
        result[key] = value
    if given := [key for key in ("rope_parameters", "rope_scaling") if key in overrides]:
        _replace_rope(result, config, overrides[given[0]])
    if isinstance(rope := result.get("rope_parameters"), dict):
        result["rope_parameters"] = rope | {
            key: overrides[key] for key in _TRAINED_ROPE_KEYS if key in overrides
        }
    return result


def _replace_rope(result: dict[str, Any], config: Mapping[str, Any], rope: Any) -> None:
    """transformers 4 and 5 name rope's settings differently. Either name replaces the file's own."""
    if not isinstance(rope, dict | None):
        raise StartupError(f"--hf-overrides sets rope to {rope!r}. Give a JSON object, or null.")
    if isinstance(saved := config.get("rope_parameters"), dict):
        trained = {key: saved[key] for key in _TRAINED_ROPE_KEYS if key in saved}
        result["rope_parameters"] = trained | (rope or {"rope_type": "default"})
        result.pop("rope_scaling", None)
    else:
        result |= {key: rope[key] for key in _TRAINED_ROPE_KEYS if rope and key in rope}
        result["rope_scaling"] = rope
        result.pop("rope_parameters", None)


def _overridden_folder(overrides: Mapping[str, Any], tokenizer: Path | None, folder: Path) -> Path:
    if not overrides and tokenizer in (None, folder):
        return folder
    config = json.dumps(overridden_config(read_config(folder), overrides), indent=2)
    files = set(folder.iterdir()) - {folder / "config.json"}
    if tokenizer:
        files = (files - tokenizer_files(folder)) | tokenizer_files(tokenizer)
    digest = hashlib.sha256(os.fsencode("\0".join([config, *sorted(map(str, files))]))).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvrelay" / "overrides"
    target = cache / f"{digest}-v{_FOLDER_VERSION}"
    try:
        if not target.is_dir():
            cache.mkdir(parents=True, exist_ok=True)
            with draft_of(target) as draft:
                (draft / "config.json").write_text(config, encoding="utf-8")
                for file in files:
                    (draft / file.name).symlink_to(file.absolute())
    except OSError as error:
        raise StartupError(f"cannot write to kvrelay's cache ({error}). Set XDG_CACHE_HOME.") from None
    return target
