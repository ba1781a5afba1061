"""The teams that share a cluster: the format of --tenants, and its reader."""

from __future__ import annotations

import difflib
import hashlib
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from kvrelay_common.settings.sections import Section
from kvrelay_common.text_files import read_text
from kvrelay_proto.errors import RelayError

if TYPE_CHECKING:
    import yaml

VERSION = 1
_HASH_PREFIX = "sha256:"
_HASH = rf"^{_HASH_PREFIX}[0-9a-f]{{64}}$"
# A name is a label of metrics, and a colon ends it in a cache salt.
_NAME = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"
_NAME_RULE = (
    "A team's name has up to 64 letters, digits, dots, dashes or underscores, a letter or digit first"
)
_MAX_TEAMS = 1024


def key_hash(key: str) -> str:
    """Keys are long and random, so a fast hash without a salt is enough."""
    return _HASH_PREFIX + hashlib.sha256(key.encode()).hexdigest()


def _hashes(value: Any) -> Any:
    listed = value if isinstance(value, list | tuple) else [value]
    return [each.strip().lower() if isinstance(each, str) else each for each in listed]


class Team(Section):
    keys: Annotated[tuple[Annotated[str, Field(pattern=_HASH)], ...], BeforeValidator(_hashes)] = Field(
        default=(), repr=False, description="The hashes of its API keys, from `kvrelay key`."
    )
    weight: float = Field(default=1.0, ge=0.001, le=1e6, description="Its share under contention.")
    best_priority: int = Field(
        default=0, ge=-(2**31), lt=2**31, description="A request's lower priority is raised to this."
    )
    max_concurrent_requests: int | None = Field(
        default=None, ge=1, lt=2**32, description="Waiting or running."
    )
    requests_per_minute: float | None = Field(default=None, ge=1, description="Each prompt counts.")
    tokens_per_minute: float | None = Field(default=None, ge=1, description="Prompt and generated tokens.")

    @property
    def digests(self) -> list[bytes]:
        return [bytes.fromhex(each.removeprefix(_HASH_PREFIX)) for each in self.keys]


class Tenants(Section):
    version: int = Field(default=VERSION, ge=VERSION, le=VERSION, description="The version of this format.")
    teams: dict[Annotated[str, Field(pattern=_NAME)], Team] = Field(min_length=1, max_length=_MAX_TEAMS)

    @model_validator(mode="after")
    def _check_keys(self) -> Tenants:
        owners: dict[str, str] = {}
        for name, team in self.teams.items():
            for key in team.keys:
                if owners.setdefault(key, name) != name:
                    raise ValueError(f"{owners[key]} and {name} have the same key. Give each its own")
        return self


def plain_values(node: yaml.Node, depth: int = 0) -> Any:
    """Values stay text, so that a team may be called `no` or `007`. A repeated key is refused."""
    import yaml

    line = node.start_mark.line + 1
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if depth > 3:  # an alias can make a table contain itself
        raise ValueError(f"Line {line} must be a single value")
    if isinstance(node, yaml.SequenceNode):
        return [plain_values(each, depth + 1) for each in node.value]
    merged: dict[str, Any] = {}
    values: dict[str, Any] = {}
    for key, value in node.value:
        if key.tag.endswith(":merge") and isinstance(value, yaml.MappingNode):
            merged |= plain_values(value, depth + 1)
        elif not isinstance(key, yaml.ScalarNode) or key.value in values:
            raise ValueError(f"Line {key.start_mark.line + 1} repeats a name, or has none. Remove it")
        else:
            values[key.value] = plain_values(value, depth + 1)
    return merged | values


def _read_file(path: Path) -> Any:
    import yaml

    try:
        # Text that is copied from a web page has no-break spaces, which YAML takes for letters.
        root = yaml.compose(read_text(path).replace("\xa0", " "), yaml.SafeLoader)
    except RelayError as error:
        raise ValueError(f"It must be a file of teams: {error.message.rstrip('.')}") from None
    except (yaml.YAMLError, RecursionError) as error:
        # Not the error's own text, which quotes the line, and that may hold a key.
        mark = getattr(error, "problem_mark", None)
        where = f"Line {mark.line + 1}" if mark else "It"
        fix = ". Indent with spaces" if "'\\t'" in str(getattr(error, "problem", "")) else ""
        raise ValueError(f"{where} is not valid YAML{fix}") from None
    return plain_values(root) if root else {}


def _tenants(value: Any) -> Any:
    """A file is read at once, because the coordinator may run on another machine."""
    if isinstance(value, str | os.PathLike):
        value = _read_file(Path(value).expanduser())
    elif value is None or isinstance(value, Tenants):
        return value
    try:
        return Tenants.model_validate(_tidied(value))
    except ValidationError as error:
        raise ValueError(_explain(error.errors()[0])) from None


def _tidied(value: Any) -> Any:
    """A setting may have dashes or capitals, as in a cluster file, and an empty one has its default."""

    def settings(table: Any, section: type[Section]) -> Any:
        if not isinstance(table, dict):
            return {} if table is None else table
        named = {str(key).lower().replace("-", "_"): each for key, each in table.items()}
        if len(named) < len(table):
            raise ValueError("A setting is given twice, in two spellings. Remove one")
        # An unknown name stays, and is refused. YAML finds an empty one in `{weight:2}` and `{a: 1,000}`.
        return {
            name: each for name, each in named.items() if each is not None or name not in section.model_fields
        }

    top = settings(value, Tenants)
    if isinstance(top, dict) and isinstance(top.get("teams"), dict):
        top["teams"] = {name: settings(team, Team) for name, team in top["teams"].items()}
    return top


def _explain(problem: ErrorDetails) -> str:
    """It never shows a value, which may be a key that was pasted in place of its hash."""
    place = [str(each) for each in problem["loc"]]
    rule = (
        problem["msg"].removeprefix("Value error, ").replace("Input should", "must").partition(", unable")[0]
    )
    if place == ["version"]:
        return f"This release reads version {VERSION} of the format. Change it, or upgrade kvrelay"
    if problem["type"] == "value_error":
        return rule
    if problem["type"] == "too_long":
        return f"It has more than {_MAX_TEAMS} teams"
    if len(place) < 2:
        return "It must have `teams:`, with each team's name under it, and nothing else but `version`"
    if not re.fullmatch(_NAME, place[1]):
        return f"{_NAME_RULE}. Rename {place[1][:70]!r}"
    if len(place) == 2:
        return f"The team {place[1]} must hold keys and values, as in {{weight: 2}}"
    if problem["type"] == "extra_forbidden" and re.search(r"^\d|:", place[2]):
        return (
            f"The team {place[1]} has a value without a name. Put a space after each colon, "
            "no comma in a number, and several keys in brackets"
        )
    if problem["type"] == "extra_forbidden":
        nearest = difflib.get_close_matches(place[2], Team.model_fields, n=1, cutoff=0)[0]
        return f"The team {place[1]} has no setting {place[2][:24]!r}. The nearest is {nearest!r}"
    if place[2] == "keys":
        return (
            f"The keys of {place[1]} must be hashes, as in {_HASH_PREFIX}1f3a..., which `kvrelay key` makes"
        )
    return f"The {place[2]} of {place[1]} {rule}"


TenantsOrFile = Annotated[
    Tenants | None, BeforeValidator(_tenants, json_schema_input_type=str | Tenants | None)
]
