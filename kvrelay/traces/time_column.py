"""A trace's timestamps as they were written, and the names that their column can have."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from kvrelay.traces.request import fault, plain_name
from kvrelay_proto.errors import RelayError

WRITE_IN_FULL = "Write the date and the time, as in 2023-11-16 18:15:46.68."
DAY = 86_400
# Further than this from every other request, a timestamp is a mistake and not a lull.
LONGEST_LULL = 90 * DAY

_UNIT_SPELLINGS = {
    "s": ("s", "sec", "secs", "seconds"),
    "ms": ("ms", "msec", "millis", "milliseconds"),
    "us": ("us", "\xb5s", "\u03bcs", "usec", "micros", "microseconds"),
    "ns": ("ns", "nsec", "nanos", "nanoseconds"),
    "days": ("days",),
}
_UNIT_OF_NAME = {
    f"timestamp{each}": unit for unit, spellings in _UNIT_SPELLINGS.items() for each in spellings
}


@dataclass(frozen=True, slots=True)
class TimeColumn:
    path: Path
    name: str
    lines: list[int]
    cells: list[str]

    @property
    def named_unit(self) -> str | None:
        return _UNIT_OF_NAME.get(plain_name(self.name))

    def fault(self, row: int, message: str) -> RelayError:
        return fault(self.path, self.lines[row], f"{self.name} is {self.cells[row][:60]!r}. {message}")


def time_column_name(names: list[str]) -> str | None:
    """The one of `names` that holds timestamps. A bare name goes before one with a unit."""
    bare = (name for name in names if plain_name(name) == "timestamp")
    return next(bare, None) or next((name for name in names if plain_name(name) in _UNIT_OF_NAME), None)
