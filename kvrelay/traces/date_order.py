"""Finds which number of a date such as 23-11-16 is the year, which the month and which the day."""

from __future__ import annotations

import datetime
import itertools
import re

from kvrelay.traces.time_column import DAY, LONGEST_LULL, WRITE_IN_FULL, TimeColumn

_NUMERIC_DATE = re.compile(r"(?<![\d:.])(\d{4}|\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d?)(?!\d)")
_ORDERS = ("dmy", "mdy", "ymd")


def with_iso_dates(column: TimeColumn) -> list[str]:
    """The cells, with each such date as 2023-11-16. One order holds for the whole column."""
    matches = [_NUMERIC_DATE.search(cell) for cell in column.cells]
    written = {match[0]: match for match in matches if match}
    readings = [{text: _date(match, order) for text, match in written.items()} for order in _ORDERS]
    unread = [sum(not reading[match[0]] for match in matches if match) for reading in readings]
    readings = [reading for reading, count in zip(readings, unread, strict=True) if count == min(unread)]
    days = [[date.toordinal() for date in reading.values() if date] for reading in readings]
    # The wrong order turns a midnight into a year.
    leaps = [_impossible_lulls(each) for each in days]
    likely = [place for place, count in enumerate(leaps) if count == min(leaps)]
    cells = []
    for row, (cell, match) in enumerate(zip(column.cells, matches, strict=True)):
        if match and not readings[likely[0]][match[0]]:
            raise column.fault(row, f"Read like the other rows, there is no such date. {WRITE_IN_FULL}")
        cells.append(cell.replace(match[0], str(readings[likely[0]][match[0]]), 1) if match else cell)
    # Only gaps matter, so the order does not unless it changes them.
    if len({tuple(day - days[place][0] for day in days[place]) for place in likely}) > 1:
        row, first = next((row, match) for row, match in enumerate(matches) if match and len(match[1]) < 4)
        starts = "the day or the month" if len(first[4]) == 4 else "the day, the month or the year"
        raise column.fault(row, f"It could start with {starts}. {WRITE_IN_FULL}")
    return cells


def _date(match: re.Match[str], order: str) -> datetime.date | None:
    first, mark, second, third = match.groups()
    if len(first) == 4:
        order = "ymd"
    parts = dict(zip(order, (first, second, third), strict=True))
    if len(parts["y"]) == 1 or (order == "mdy" and mark == "." and int(second) <= 12):
        return None
    try:
        year = int(parts["y"]) + (2000 if len(parts["y"]) == 2 else 0)
        return datetime.date(year, int(parts["m"]), int(parts["d"]))
    except ValueError:
        return None


def _impossible_lulls(days: list[int]) -> int:
    return sum((later - earlier) * DAY > LONGEST_LULL for earlier, later in itertools.pairwise(sorted(days)))
