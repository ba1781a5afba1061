"""Reads a file of prompts line by line: plain text, or JSON Lines with options for each."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coordinator.limits import MAX_BODY_BYTES
from kvrelay.api.errors import invalid, shown
from kvrelay.api.prompts import CHAT_FIELDS
from kvrelay_common.text_files import NOT_TEXT, open_text
from kvrelay_proto.errors import RelayError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PROMPT_KEYS = ("prompt", "prompt_token_ids", *CHAT_FIELDS)
_JSON_PROMPT = re.compile(r'\s*\{.*"(prompt|prompt_token_ids|messages)"\s*:')
# gzip, zip and Parquet.
_BINARY_STARTS = ("\x1f\udc8b", "PK\x03\x04", "PAR1\x15")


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
    for place, (number, line) in enumerate(_lines(path)):
        if is_json is None:
            is_json = path.suffix.lower() in _JSON_SUFFIXES or line.lstrip().replace(" ", "").startswith('{"')
        if place == 0 and file_format != "text" and _opens_json_document(line, is_json):
            raise invalid(
                f"{path} is one JSON document, not JSON Lines. Put each prompt's object on a line of its "
                "own, as `jq -c '.[]'` does for an array. For plain text, add --input-format text."
            )
        entry = Entry(line=number)
        try:
            _check_text(line)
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
    return sum(1 for _ in _lines(path)) if str(path) != "-" and path.is_file() else None


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with open_text(path) as text:
        number = 0
        while line := text.readline(MAX_BODY_BYTES + 1):
            number += 1
            if number == 1 and line.startswith(_BINARY_STARTS):
                raise invalid(f"{path} is compressed or binary. Give plain text or JSON Lines.")
            rest = line
            while rest and not rest.endswith("\n"):
                rest = text.readline(MAX_BODY_BYTES)
            # Joined files have a byte-order mark inside, and DOS ends a file with Ctrl-Z.
            line = line.removesuffix("\n").lstrip("\ufeff").removesuffix("\x1a")
            if line.strip():
                yield number, line


def _opens_json_document(line: str, is_json: bool) -> bool:
    start = "".join(line[:80].split())
    return start in ("[", "{") or start.startswith('[{"') or (is_json and start.startswith('["'))


def _check_text(line: str) -> None:
    if len(line) > MAX_BODY_BYTES:
        raise invalid(f"the line is longer than the limit of {MAX_BODY_BYTES} bytes. Shorten it.")
    if NOT_TEXT.search(line):
        raise invalid("the line has bytes that are not UTF-8 text. Save the file as UTF-8.")


def _read_json(line: str, entry: Entry) -> None:
    try:
        value = json.loads(
            line.strip(), object_pairs_hook=_unique_members, parse_float=_number, parse_constant=_number
        )
    except json.JSONDecodeError as error:
        raise invalid(
            f"the line is not JSON ({error.msg.removesuffix(' at')} at column {error.colno}). "
            'Write it as {"prompt": "..."}.'
        ) from None
    except (ValueError, RecursionError) as error:
        raise invalid(f"the line cannot be read as JSON: {error}.") from None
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


def _unique_members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"it has {shown(max(members, key=names.count))} twice")
    return members


def _number(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is not a finite number")
    return number


def _whole(token_ids: Any) -> Any:
    """Spreadsheets and data frames write 5 as 5.0."""
    if not isinstance(token_ids, list):
        return token_ids
    return [int(each) if isinstance(each, float) and each.is_integer() else each for each in token_ids]
