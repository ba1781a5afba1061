"""Reads a user's file of text or JSON Lines one line at a time, so that a bad line fails alone."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from coordinator.limits import MAX_BODY_BYTES
from kvrelay.api.errors import invalid, shown
from kvrelay_common.text_files import NOT_TEXT, open_text

# gzip, zip and Parquet.
_BINARY_STARTS = ("\x1f\udc8b", "PK\x03\x04", "PAR1\x15")


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank. "-" is standard input."""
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


def opens_json_document(line: str, is_json: bool) -> bool:
    start = "".join(line[:80].split())
    return start in ("[", "{") or start.startswith('[{"') or (is_json and start.startswith('["'))


def check_text(line: str) -> None:
    if len(line) > MAX_BODY_BYTES:
        raise invalid(f"the line is longer than the limit of {MAX_BODY_BYTES} bytes. Shorten it.")
    if NOT_TEXT.search(line):
        raise invalid("the line has bytes that are not UTF-8 text. Save the file as UTF-8.")


def parse_line(line: str, example: str) -> Any:
    try:
        return json.loads(
            line.strip(), object_pairs_hook=_unique_members, parse_float=_number, parse_constant=_number
        )
    except json.JSONDecodeError as error:
        raise invalid(
            f"the line is not JSON ({error.msg.removesuffix(' at')} at column {error.colno}). "
            f"Write it as {example}."
        ) from None
    except (ValueError, RecursionError) as error:
        raise invalid(f"the line cannot be read as JSON: {error}.") from None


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
