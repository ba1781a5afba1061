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
    could_be_too_large = len(data) > limits.MAX_JSON_STRINGS_AND_CONTAINERS
    if could_be_too_large or data.count(b"[") + data.count(b"{") > limits.MAX_JSON_DEPTH:
        _check_shape(data, name)
    try:
        return pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError as error:
        hint = " Text must be Unicode with no lone surrogates." if "hex escape" in str(error) else ""
        if b"\0" in data[:4]:
            hint = " It looks like UTF-16 or UTF-32. Send it as UTF-8."
        raise bad_request(f"{name} is not valid JSON: {error}.{hint}") from None


def _check_shape(data: bytes, name: str) -> None:
    """Measures the document without building it. NumPy releases the GIL, and no JSON parser does.

    The body limit alone is not enough. pydantic's parser holds the GIL, and so stops every stream, for
    about 2 s on 8 MiB of nested empty arrays, but for about 0.1 s on a document within these limits.
    """
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _ALL_BUT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~np.logical_xor.accumulate(quotes)]
    opens = (marks == ord("[")) | (marks == ord("{"))
    closes = (marks == ord("]")) | (marks == ord("}"))
    if (
        np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32).max(initial=0)
        > limits.MAX_JSON_DEPTH
    ):
        raise bad_request(f"{name} is nested more than {limits.MAX_JSON_DEPTH} levels deep.")
    for count, limit, unit in (
        (np.count_nonzero(marks == ord(",")), limits.MAX_JSON_VALUES, "values"),
        (
            np.count_nonzero(opens) + np.count_nonzero(quotes) // 2,
            limits.MAX_JSON_STRINGS_AND_CONTAINERS,
            "strings, arrays and objects",
        ),
    ):
        if count > limit:
            raise RelayError(Reason.TOO_LARGE, f"{name} has more than {limit} {unit}. Send less at a time.")
