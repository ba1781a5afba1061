"""Timestamps without a date: 18:15:46.68, which wraps each day, and Excel's 15:46.7, each hour."""

from __future__ import annotations

import itertools
import re

from kvrelay.traces.time_column import DAY, WRITE_IN_FULL, TimeColumn

CLOCK = re.compile(
    r"(?:(?P<hour>\d\d?):)?(?P<minute>\d\d?):(?P<second>\d\d(?:[.,]\d+)?) ?(?P<half>[AP]M)? ?(?:Z|UTC)?",
    re.IGNORECASE,
)
_HOUR = 3600
# A longer step between rows could as well have gone the other way round the clock, or round it again.
_LONGEST_STEP = {DAY: 6 * _HOUR, _HOUR: 300}


def read(column: TimeColumn) -> list[float]:
    has_hours = 2 * sum(cell.count(":") == 2 for cell in column.cells) >= len(column.cells)
    if not has_hours and not any("." in cell or "," in cell for cell in column.cells):
        raise column.fault(0, f"It could be hours and minutes, or minutes and seconds. {WRITE_IN_FULL}")
    readings = [_reading(column, row, has_hours) for row in range(len(column.cells))]
    if has_hours and readings == sorted(readings):
        return readings
    period = DAY if has_hours else _HOUR
    seconds, turns = readings[:1], 0
    for row, (before, reading) in enumerate(itertools.pairwise(readings), start=1):
        turns += round((before - reading) / period)
        seconds.append(reading + turns * period)
        if abs(seconds[-1] - seconds[-2]) > _LONGEST_STEP[period]:
            lost = "date" if has_hours else "hour"
            reason = f"Without the {lost}, its distance from {column.cells[row - 1]!r} is unclear."
            raise column.fault(row, f"{reason} {WRITE_IN_FULL}")
    return seconds


def _reading(column: TimeColumn, row: int, has_hours: bool) -> float:
    clock = CLOCK.fullmatch(column.cells[row])
    if clock and bool(clock["hour"]) == has_hours:
        hour, minute = int(clock["hour"] or 0), int(clock["minute"])
        second = float(clock["second"].replace(",", "."))
        if hour in (range(1, 13) if clock["half"] else range(24)) and minute < 60 and second < 60:
            if clock["half"]:
                hour = hour % 12 + 12 * (clock["half"].upper() == "PM")
            return hour * _HOUR + minute * 60 + second
    example = "18:15:46.68" if has_hours else "15:46.7"
    raise column.fault(row, f"Write a time like the other rows', as in {example}.")
