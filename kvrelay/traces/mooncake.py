"""Traces in Mooncake's JSON Lines, whose hashes say which prompts begin alike."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import re
from pathlib import Path
from typing import Any

from kvrelay.traces.request import TraceRequest, fault, plain_name, token_count

_TOKENS_A_HASH = 512
_EXAMPLE = '{"timestamp": 0, "input_length": 700, "output_length": 50, "hash_ids": [0, 1]}'
# An object that is spread over several lines, as in an indented array.
_SPREAD = re.compile(r"\{[ \t]*\n[^{}]*\}")


def read(path: Path, text: str, limit: int | None) -> list[TraceRequest]:
    text = _SPREAD.sub(lambda found: found[0].replace("\n", " ") + "\n" * found[0].count("\n"), text)
    # Joined files have a byte-order mark inside, DOS ends a file with Ctrl-Z, and an array adds commas.
    stripped = (line.strip(" \t\ufeff\x1a,[]") for line in text.split("\n"))
    lines = ((number, line) for number, line in enumerate(stripped, start=1) if line and line[0] not in "#`")
    after_title = itertools.dropwhile(lambda each: not each[1].startswith("{"), lines)
    return [_request(path, number, line) for number, line in itertools.islice(after_title, limit)]


def _request(path: Path, line: int, text: str) -> TraceRequest:
    try:
        members = {plain_name(name): value for name, value in json.loads(text).items()}
    except (ValueError, AttributeError, RecursionError):
        raise fault(path, line, f"it is not one JSON object. Write each request as {_EXAMPLE}.") from None

    def member(name: str) -> Any:
        if (value := members.get(plain_name(name))) is None:
            raise fault(path, line, f"it has no {name}. Write each request as {_EXAMPLE}.")
        return value

    prompt, output = (
        token_count(path, line, name, str(member(name)).strip()) for name in ("input_length", "output_length")
    )
    milliseconds = _number(member("timestamp"))
    if milliseconds is None:
        raise fault(path, line, f"timestamp is {member('timestamp')!r}. It must be a number of milliseconds.")
    hashes = members.get("hashids") or []
    ids = [_hash_id(each) for each in hashes] if isinstance(hashes, list) else [-1]
    if min(ids, default=0) < 0:
        raise fault(path, line, "hash_ids must be a list of whole numbers from 0 up.")
    if len(ids) > math.ceil(prompt / _TOKENS_A_HASH):
        message = f"{len(ids)} hash_ids are too many for {prompt} tokens. Each stands for {_TOKENS_A_HASH}."
        raise fault(path, line, message)
    return TraceRequest(milliseconds / 1000, prompt, output, tuple(ids), _TOKENS_A_HASH)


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
