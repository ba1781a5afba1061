"""Reads a file of prompts line by line: plain text, or JSON Lines with options for each."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvrelay.api.errors import invalid, shown
from kvrelay.api.json_lines import check_text, numbered_lines, opens_json_document, parse_line
from kvrelay.api.prompts import CHAT_FIELDS
from kvrelay_proto.errors import RelayError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PROMPT_KEYS = ("prompt", "prompt_token_ids", *CHAT_FIELDS)
_JSON_PROMPT = re.compile(r'\s*\{.*"(prompt|prompt_token_ids|messages)"\s*:')


@dataclass
class Entry:
    """One prompt as the user gave it, or why its line cannot be read."""

    # Text, token ids, or a mapping as `Client.generate` takes it.
    prompt: Any = None
    options: dict[str, Any] = field(default_factory=dict)
    line: int | None = None
    # The user's own name for the line, which its result repeats.
    id: Any = None
    error: RelayError | None = None


def read_entries(path: Path, file_format: str = "auto") -> Iterator[Entry]:
    """One for each line that is not blank. "-" is standard input."""
    is_json = {"text": False, "jsonl": True}.get(file_format)
    for place, (number, line) in enumerate(numbered_lines(path)):
        if is_json is None:
            is_json = path.suffix.lower() in _JSON_SUFFIXES or line.lstrip().replace(" ", "").startswith('{"')
        if place == 0 and file_format != "text" and opens_json_document(line, is_json):
            raise invalid(
                f"{path} is one JSON document, not JSON Lines. Put each prompt's object on a line of its "
                "own, as `jq -c '.[]'` does for an array. For plain text, add --input-format text."
            )
        entry = Entry(line=number)
        try:
            check_text(line)
            if is_json:
                _read_json(line, entry)
            elif file_format == "auto" and _JSON_PROMPT.match(line):
                raise invalid(
                    "the line is JSON, but the file begins as plain text. Add --input-format jsonl or text."
                )
            else:
                entry.prompt = line
        except RelayError as error:
            entry.error = error
        yield entry


def count_entries(path: Path) -> int | None:
    """None for a pipe, which can be read only once."""
    return sum(1 for _ in numbered_lines(path)) if str(path) != "-" and path.is_file() else None


def _read_json(line: str, entry: Entry) -> None:
    value = parse_line(line, '{"prompt": "..."}')
    if not isinstance(value, dict):
        entry.prompt = _whole(value)
        return
    members = {name: member for name, member in value.items() if member is not None or name == "max_tokens"}
    found = shown(list(members))
    entry.id = members.pop("id", None)
    source = {name: _whole(members.pop(name)) for name in _PROMPT_KEYS if name in members}
    if not source:
        raise invalid(f'the line needs "prompt", "prompt_token_ids" or "messages". It has {found}.')
    entry.prompt = source["prompt"] if list(source) == ["prompt"] else source
    entry.options = members


def _whole(token_ids: Any) -> Any:
    """Spreadsheets and data frames write 5 as 5.0."""
    if not isinstance(token_ids, list):
        return token_ids
    return [int(each) if isinstance(each, float) and each.is_integer() else each for each in token_ids]
