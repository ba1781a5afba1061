"""Traces in Mooncake's JSON Lines, whose hashes say which prompts begin alike."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import math
import re
from pathlib import Path
from typing import Any

from kvrelay.traces import timestamps
from kvrelay.traces.request import TraceRequest, fault, plain_name, token_count
from kvrelay.traces.time_column import TimeColumn, time_column_name

_TOKENS_A_HASH = 512
_EXAMPLE = '{"timestamp": 0, "input_length": 700, "output_length": 50, "hash_ids": [0, 1]}'
# An object that is spread over several lines, as in an indented array.
_SPREAD = re.compile(r"\{[ \t]*\n[^{}]*\}")
# A request's start, or what is left of a damaged one: a member with a number, or the closing brace.
_NOT_A_TITLE = re.compile(r"""^\{|(["']|_length|_ids)\s*:\s*["\[]?-?\d|^[^{]*\}$""", re.IGNORECASE)


def read(path: Path, text: str, limit: int | None) -> list[TraceRequest]:
    text = _SPREAD.sub(lambda found: found[0].replace("\n", " ") + "\n" * found[0].count("\n"), text)
    # Joined files have a byte-order mark inside, DOS ends a file with Ctrl-Z, and an array adds commas.
    stripped = (line.strip(" \t\ufeff\x1a,[]") for line in text.split("\n"))
    lines = ((number, line) for number, line in enumerate(stripped, start=1) if line and line[0] not in "#`")
    after_title = itertools.dropwhile(lambda each: not _NOT_A_TITLE.search(each[1]), lines)
    time_name, numbers, cells, requests = "", [], [], []
    for number, line in itertools.islice(after_title, limit):
        members = _members(path, number, line)
        time_name = time_name or _time_name(line)
        requests.append(_untimed_request(path, number, members))
        numbers.append(number)
        cells.append(_member(path, number, members, time_name))
    if not requests:
        raise fault(path, None, f"it has no requests. Write each as {_EXAMPLE}.")
    arrivals = timestamps.read_milliseconds(TimeColumn(path, time_name, numbers, cells))
    return [
        dataclasses.replace(each, arrival=arrival) for each, arrival in zip(requests, arrivals, strict=True)
    ]


def _members(path: Path, line: int, text: str) -> dict[str, Any]:
    try:
        return {plain_name(name): value for name, value in json.loads(text).items()}
    except (ValueError, AttributeError, RecursionError):
        raise fault(path, line, f"it is not one JSON object. Write each request as {_EXAMPLE}.") from None


def _time_name(first_request: str) -> str:
    return time_column_name(list(json.loads(first_request))) or "timestamp"


def _member(path: Path, line: int, members: dict[str, Any], name: str) -> str:
    if (value := members.get(plain_name(name))) is None:
        raise fault(path, line, f"it has no {name}. Write each request as {_EXAMPLE}.")
    return str(value).strip()


def _untimed_request(path: Path, line: int, members: dict[str, Any]) -> TraceRequest:
    prompt, output = (
        token_count(path, line, name, _member(path, line, members, name))
        for name in ("input_length", "output_length")
    )
    hashes = members.get("hashids") or []
    ids = [_hash_id(each) for each in hashes] if isinstance(hashes, list) else [-1]
    if min(ids, default=0) < 0:
        raise fault(path, line, "hash_ids must be a list of whole numbers from 0 up.")
    if len(ids) > math.ceil(prompt / _TOKENS_A_HASH):
        message = f"{len(ids)} hash_ids are too many for {prompt} tokens. Each stands for {_TOKENS_A_HASH}."
        raise fault(path, line, message)
    return TraceRequest(0.0, prompt, output, tuple(ids), _TOKENS_A_HASH)


def _hash_id(value: Any) -> int:
    """Negative for anything that is not one. A large id would not survive the way through a float."""
    if type(value) is int:
        return value
    number = _number(value)
    return int(number) if number is not None and number.is_integer() else -1


def _number(value: Any) -> float | None:
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(str(value))):
            return number
    return None
