"""Reads request traces: Azure's CSV and Mooncake's JSON Lines."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path

from kvrelay.text_files import read_text
from kvrelay.traces import azure, mooncake
from kvrelay.traces.request import TraceRequest

__all__ = ["TraceRequest", "read_trace"]

# The second form is a request that has lost its opening brace.
_JSON_LINE = re.compile(r'^[\s\[]*\{|^[^#\n]*put_length"\s*:', re.MULTILINE | re.IGNORECASE)


def read_trace(path: Path, limit: int | None = None) -> list[TraceRequest]:
    """The file's first `limit` requests, in order of arrival. Its content says which format it has."""
    text = read_text(path, errors="replace")
    reader = mooncake if _JSON_LINE.search(text[:4096]) else azure
    requests = sorted(reader.read(path, text, limit), key=lambda request: request.arrival)
    return [dataclasses.replace(each, arrival=each.arrival - requests[0].arrival) for each in requests]
