"""What `kvrelay doctor` finds, and its JSON form."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

FORMAT = "kvrelay-doctor"
VERSION = 1


@dataclass(frozen=True, slots=True)
class Finding:
    group: str
    name: str
    ok: bool
    # What was found. If it is not ok: the cause, and what to do.
    detail: str


def as_json(findings: Sequence[Finding], ok: bool) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "ok": ok,
        "findings": [dataclasses.asdict(finding) for finding in findings],
    }


def first_cause(error: BaseException) -> str:
    """In one line. When a library fails to load, only the innermost error names the missing file."""
    while error.__cause__:
        error = error.__cause__
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0].rstrip('.')}" if lines else type(error).__name__
