"""What `kvrelay doctor` finds, and its JSON form."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

FORMAT = "kvrelay-doctor"
VERSION = 1
_FIRST_WORDS = ("a", "an", "the", "unknown", "mixtures", "layers")


@dataclass(frozen=True, slots=True)
class Finding:
    group: str
    name: str
    ok: bool
    # What was found. If it is not ok: the cause, and what to do.
    detail: str


@dataclass(frozen=True, slots=True)
class ModelReport:
    findings: list[Finding]
    refusal: str | None  # the detail of the finding that keeps the model from being served
    # What the findings say, for programs.
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def refusing(cls, cause: object, *more: Finding) -> ModelReport:
        return cls([Finding("model", "configuration", False, sentence(cause)), *more], sentence(cause))


def sentence(cause: object) -> str:
    """An error's message as a finding's detail. A name that begins it keeps its spelling."""
    text = str(cause)
    return text[0].upper() + text[1:] if text.partition(" ")[0] in _FIRST_WORDS else text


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
