"""The spellings of --lora-modules, and of the other lists that LoRA's settings take."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

MOST_NAME_CHARS = 256
_FORM = "Each must be NAME=PATH"


def check_adapter_name(name: str) -> None:
    # Gateways split a metric's list of names at commas.
    if not (0 < len(name) <= MOST_NAME_CHARS and name.isprintable() and name == name.strip()) or "," in name:
        raise ValueError(
            f"An adapter's name must have 1 to {MOST_NAME_CHARS} printable characters, with no comma, and no "
            "space at either end"
        )


def _listed(value: Any) -> list[Any]:
    """A variable gives a list in JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = json.loads(value)
    return list(value) if isinstance(value, list | tuple) else [value]


def _names_and_paths(entry: Any) -> list[tuple[Any, Any]]:
    """As in vLLM, an entry may also be {"name": ..., "path": ...}. A cluster file may give a table."""
    if isinstance(entry, str) and entry.lstrip().startswith("{"):
        entry = json.loads(entry)
    if isinstance(entry, Mapping):
        return [(entry["name"], entry["path"])] if {"name", "path"} <= entry.keys() else list(entry.items())
    name, _, path = str(entry).partition("=")
    return [(name.strip(), path.strip())]


def _lora_modules(value: Any) -> dict[str, str]:
    """The paths by name."""
    modules: dict[str, str] = {}
    for name, path in (pair for entry in _listed(value) for pair in _names_and_paths(entry)):
        if not (isinstance(name, str) and isinstance(path, str | os.PathLike) and path):
            raise ValueError(_FORM)
        check_adapter_name(name)
        if modules.setdefault(name, path := os.path.expanduser(path)) != path:  # noqa: PTH111
            raise ValueError(f"It has two paths for {name!r}. Give each adapter its own name")
    return modules


def _folders(value: Any) -> tuple[str, ...]:
    folders = _listed(value)
    if not all(isinstance(each, str | os.PathLike) and each for each in folders):
        raise ValueError("Each must be a folder")
    return tuple(map(os.path.expanduser, folders))


def lora_paths_from(folder: Path, values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings among `values` that have adapters' paths, with relative ones starting at `folder`."""
    moved: dict[str, Any] = {}
    with contextlib.suppress(ValueError):  # checking the settings reports it
        if modules := values.get("lora_modules"):
            moved["lora_modules"] = {
                name: path if may_be_on_hub(path) and not (folder / path).exists() else str(folder / path)
                for name, path in _lora_modules(modules).items()
            }
        if allowed := values.get("allowed_lora_dirs"):
            moved["allowed_lora_dirs"] = [str(folder / each) for each in _folders(allowed)]
    return moved


def may_be_on_hub(path: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path))


def _module_names(value: Any) -> tuple[str, ...]:
    return tuple(name for each in _listed(value) for name in str(each).replace(",", " ").split())


LoraModules = Annotated[dict[str, str], BeforeValidator(_lora_modules)]
Folders = Annotated[tuple[str, ...], BeforeValidator(_folders)]
ModuleNames = Annotated[tuple[str, ...], BeforeValidator(_module_names)]
