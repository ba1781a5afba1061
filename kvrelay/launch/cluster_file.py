"""Reads a cluster file: YAML whose keys are the flags of `kvrelay serve`."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from kvrelay_common.settings import tenants, vllm_options
from kvrelay_common.settings.cluster import (
    JSON_SETTINGS,
    PATH_SETTINGS,
    SECRET_SETTINGS,
    SETTING_ORDER,
    ServeSettings,
    explain,
)
from kvrelay_common.settings.lora import lora_paths_from
from kvrelay_common.settings.types import is_template_text, names_generation_file
from kvrelay_common.text_files import read_text
from kvrelay_proto.errors import StartupError

VERSION = 1

_Place = tuple[str, ...]
# The keys under these are Ray's names, such as GPU, and keep their spelling.
_RESOURCE_KEYS = ("resources", "coordinator_resources")
_KEYS = ("version", *ServeSettings.model_fields)
_DEEPEST = 4
# The values of these stand for JSON, so their keys keep their spelling and their numbers are numbers.
_JSON_KEYS = ("generation_config", *JSON_SETTINGS)
# Text that is copied from a web page has these, and YAML takes them for letters.
_NO_BREAK_SPACE = "\xa0"


def read_cluster_file(path: Path) -> dict[str, Any]:
    """The file's settings, each checked. Raises one StartupError that lists every fault."""
    document = _Document(path)
    values = document.values
    version = values.pop("version", str(VERSION))
    if version not in (str(VERSION), f"{VERSION}.0"):
        raise StartupError(
            f"{document.at(('version',))}: the version is {version!r}, and this release reads "
            f"version {VERSION}. Change it, or upgrade kvrelay."
        )
    others = {key: values.pop(key) for key in list(values) if key not in _KEYS}
    translated, refused = vllm_options.from_vllm(others)
    faults = [
        f"{document.at((key,))}: {vllm_options.refusal(key, key, alternative)}"
        for key, alternative in refused.items()
        if alternative
    ]
    unknown = {key: others[key] for key, alternative in refused.items() if not alternative}
    values = _beside(path, values)
    if "hf_overrides" in values and "hf_overrides" in translated:
        values["hf_overrides"] = (translated["hf_overrides"], values["hf_overrides"])
    values = translated | values
    for key, value in (values | unknown).items():
        try:
            ServeSettings(**{key: value})
        except ValidationError as error:
            for problem in error.errors():
                place = tuple(map(str, problem["loc"]))
                faults.append(f"{document.at(place)}: {explain(problem, '.'.join(place), _KEYS)}")
        except StartupError as error:  # about a secret, which it does not repeat
            faults.append(f"{document.at((key,))}: {key} {str(error).partition(' ')[2]}")
    if faults:
        raise StartupError("\n".join(faults))
    return values


def overridden(from_file: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A flag or variable wins over all that the file says, about one pool too."""
    given = {name: value for name, value in given.items() if value is not None}
    values = dict(from_file)
    if "pools" in values:
        pools = ServeSettings.model_validate({"pools": values["pools"]}).pools.model_dump(exclude_unset=True)
        values["pools"] = {
            role: {name: value for name, value in pool.items() if name not in given}
            for role, pool in pools.items()
        }
    return values | given


def portable_values(path: Path) -> dict[str, Any]:
    """The file's settings for another process: the files that they name are read, or have full paths."""
    return plain_values(ServeSettings(**read_cluster_file(path)))


def plain_values(settings: ServeSettings) -> dict[str, Any]:
    """Those that were given, as JSON, with paths that mean the same in any folder."""
    values = settings.model_dump(mode="json", exclude_unset=True)
    for name, value in values.items():
        if value and name in PATH_SETTINGS:
            values[name] = _absolute(value)
        elif value and name in ("model", "tokenizer"):
            values[name] = _folder_or_name(value)
        elif name == "lora_modules":
            values[name] = {adapter: _folder_or_name(path) for adapter, path in value.items()}
        elif name == "allowed_lora_dirs":
            values[name] = list(map(_absolute, value))
    return values


def json_schema() -> str:
    schema = ServeSettings.model_json_schema()
    version = {"const": VERSION, "default": VERSION, "description": "The version of this format."}
    schema |= {
        "title": "kvrelay cluster file",
        "description": "Each key is also a flag of `kvrelay serve` and a KVRELAY_* variable.",
        "properties": {"version": version, **{name: schema["properties"][name] for name in SETTING_ORDER}},
    }
    del schema["properties"]["model"]["default"]  # `serve` has none
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}, indent=2) + "\n"


class _Loader(yaml.SafeLoader):
    """Reads 1e6 as a number, as JSON does."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^-?\d+(\.\d+)?[eE][-+]?\d+$"), list("-0123456789")
)


class _Document:
    """Values stay text, as flags do, so that YAML cannot take the commit 0123456 for an octal number."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: dict[_Place, int] = {}
        try:
            self._loader = _Loader(read_text(path).replace(_NO_BREAK_SPACE, " "))
            root = self._loader.get_single_node()
            if not isinstance(root, yaml.MappingNode):
                raise StartupError(f"{path} has no settings. Write one a line, as in `prompt_nodes: 2`.")
            self.values: dict[str, Any] = self._read(root, ())
        except yaml.MarkedYAMLError as error:
            # Not the error's own text, which quotes the line, and that may hold a secret.
            mark = error.problem_mark or error.context_mark
            fix = " Indent with spaces." if "'\\t'" in str(error.problem) else ""
            cause = ", ".join(filter(None, (error.context, error.problem)))
            if error.context_mark and "simple key" in str(error.context):
                mark, fix = error.context_mark, " Write `key: value`, with a space after the colon."
            line = mark.line + 1 if mark else 1
            raise StartupError(f"{path}, line {line}: this is not valid YAML ({cause}).{fix}") from None
        except (yaml.YAMLError, RecursionError) as error:
            cause = str(error).partition("\n")[0]
            raise StartupError(f"{path} is not valid YAML ({cause}).") from None

    def at(self, place: _Place) -> str:
        while place and place not in self._lines:
            place = place[:-1]
        return f"{self._path}, line {self._lines[place]}" if place else str(self._path)

    def _read(self, node: yaml.Node, place: _Place) -> Any:
        if isinstance(node, yaml.ScalarNode):
            if not node.value and place[0] in (*SECRET_SETTINGS, "tenants"):
                return ""  # which is refused: a template that left its secret out must not open the cluster
            return None if node.tag.endswith(":null") else node.value
        if place == ("tenants",):
            try:
                return tenants.plain_values(node)
            except ValueError as error:
                raise StartupError(f"{self.at(place)}: tenants cannot be read. {error}.") from None
        if place and (place[0] in _JSON_KEYS or place[0] in vllm_options.NAMES):
            return self._loader.construct_object(node, deep=True)
        if len(place) >= _DEEPEST:
            raise StartupError(f"{self.at(place)}: {'.'.join(place)} must be a single value.")
        if isinstance(node, yaml.SequenceNode):
            return [self._read(each, (*place, str(index))) for index, each in enumerate(node.value)]
        assert isinstance(node, yaml.MappingNode)
        own = {key for key, _ in node.value}
        self._loader.flatten_mapping(node)  # what `<<` brings in comes first, and may be overridden
        values, written = {}, set()
        for key_node, value_node in node.value:
            key = str(key_node.value) if isinstance(key_node, yaml.ScalarNode) else "?"
            if not place or place[-1] not in (*_RESOURCE_KEYS, "lora_modules"):  # their keys are names
                key = key.strip().lstrip("-").lower().replace("-", "_")
            line = key_node.start_mark.line + 1
            if key in written:
                first = self._lines[(*place, key)]
                raise StartupError(f"{self._path}, line {line}: {key} is also on line {first}. Remove one.")
            if key_node in own:
                written.add(key)
            self._lines[(*place, key)] = line
            values[key] = self._read(value_node, (*place, key))
        return {key: value for key, value in values.items() if value is not None}


def _beside(path: Path, values: dict[str, Any]) -> dict[str, Any]:
    """Relative paths start at the file, so that it means the same from any folder."""
    for name, value in values.items():
        if not isinstance(value, str) or not value or path.parent == Path():
            continue
        found = path.parent / os.path.expanduser(value)  # noqa: PTH111
        if (
            name in (*PATH_SETTINGS, "tenants")
            or (name in ("model", "tokenizer") and found.is_dir())
            or (name == "chat_template" and not is_template_text(value))
            or (name == "generation_config" and names_generation_file(value))
        ):
            values[name] = str(found)
    return values if path.parent == Path() else values | lora_paths_from(path.parent, values)


def _absolute(path: str) -> str:
    return os.path.abspath(Path(path).expanduser())  # noqa: PTH100


def _folder_or_name(value: str) -> str:
    return _absolute(value) if Path(value).expanduser().is_dir() else value
