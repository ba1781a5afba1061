"""Parses a user's JSON within the limits, refusing NaN and lone surrogates."""

from __future__ import annotations

import codecs
from typing import Any

import numpy as np
import pydantic_core

from coordinator import limits
from coordinator.bad_input import bad_request
from kvrelay_proto.errors import Reason, RelayError

_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


def parse_json(source: bytes | str, name: str) -> Any:
    """`name` says in errors what the source is."""
    # A body or a schema often comes straight from a file.
    data = (source.encode() if isinstance(source, str) else source).removeprefix(codecs.BOM_UTF8)
    # These counts include the characters inside strings, so they can only be too high.
    containers = _count(data, b"[{")
    if containers + _count(data, b'",') > limits.MAX_JSON_STRINGS_AND_CONTAINERS:
        _check_size(data, name)
    try:
        document = pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise _too_deep(name) from None
        hint = " Text must be Unicode with no lone surrogates." if "hex escape" in str(error) else ""
        if b"\0" in data[:4]:
            hint = " It looks like UTF-16 or UTF-32. Send it as UTF-8."
        raise bad_request(f"{name} is not valid JSON: {error}.{hint}") from None
    if containers > limits.MAX_JSON_DEPTH:
        _check_depth(document, name)
    return document


def _count(data: bytes, wanted: bytes) -> int:
    characters = np.frombuffer(data, np.uint8)  # many times quicker than bytes.count
    return sum(int(np.count_nonzero(characters == each)) for each in wanted)


def _check_depth(document: Any, name: str) -> None:
    level = [[document]]
    for _ in range(limits.MAX_JSON_DEPTH + 1):
        members = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        level = [each for values in members for each in values if type(each) in (dict, list)]
    if level:
        raise _too_deep(name)


def _too_deep(name: str) -> RelayError:
    return bad_request(f"{name} is nested more than {limits.MAX_JSON_DEPTH} levels deep.")


def _check_size(data: bytes, name: str) -> None:
    """Measures the document without building it. NumPy releases the GIL, and no JSON parser does.

    The body limit alone is not enough. pydantic's parser holds the GIL, and so stops every stream, for
    about 2 s on 8 MiB of nested empty arrays, but for about 0.1 s on a document within these limits.
    """
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _ALL_BUT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    outside_strings = marks[~np.logical_xor.accumulate(quotes)].tobytes()
    for count, limit, unit in (
        (_count(outside_strings, b","), limits.MAX_JSON_VALUES, "values"),
        (
            _count(outside_strings, b"[{") + np.count_nonzero(quotes) // 2,
            limits.MAX_JSON_STRINGS_AND_CONTAINERS,
            "strings, arrays and objects",
        ),
    ):
        if count > limit:
            raise RelayError(Reason.TOO_LARGE, f"{name} has more than {limit} {unit}. Send less at a time.")
