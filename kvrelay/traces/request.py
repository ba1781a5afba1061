"""A request of a trace, and what the readers of every format check in it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from kvrelay_proto.errors import Reason, RelayError

# 1,234 and its relatives. A token count is whole, so three digits after a mark are never a fraction.
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' \xa0\u202f]\d{3})+")
_SCIENTIFIC = re.compile(r"\d([.,]\d+)?[eE]\+?0?\d")


@dataclass(frozen=True, slots=True)
class TraceRequest:
    arrival: float  # seconds after the first request
    prompt_tokens: int
    output_tokens: int
    # The prompt's leading pieces. Pieces with the same id hold the same tokens.
    piece_ids: tuple[int, ...] = ()
    piece_tokens: int = 0


def token_count(path: Path, line: int, column: str, cell: str) -> int:
    if _SCIENTIFIC.fullmatch(cell) and (number := float(cell.replace(",", "."))).is_integer():
        cell = f"{number:.0f}"
    digits = re.sub(r"\D", "", cell) if _GROUPED.fullmatch(cell) else re.sub(r"[.,]0+$", "", cell)
    if not digits.isdecimal() or len(digits) > 7 or not int(digits):
        raise fault(path, line, f"{column} is {cell!r}. It must be a whole number from 1 to 9,999,999.")
    return int(digits)


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def fault(path: Path, line: int | None, message: str) -> RelayError:
    return RelayError(Reason.BAD_REQUEST, f"{path}{f', line {line}' if line else ''}: {message}")
