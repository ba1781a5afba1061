"""Turns a column of timestamps into seconds, and refuses any that lies far from the rest."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable

from kvrelay.traces import clock_times, dates, numeric_times
from kvrelay.traces.time_column import DAY, LONGEST_LULL, TimeColumn

# A wrong month leaves a few requests of a short trace weeks from the rest.
_LONGEST_LULL_BEFORE_A_FEW = 21 * DAY


def read_any_spelling(column: TimeColumn) -> list[float]:
    # Most rows decide, so that a bad first row takes the blame itself.
    read = Counter(map(_reader, column.cells)).most_common(1)[0][0]
    return _without_strays(column, read(column))


def read_milliseconds(column: TimeColumn) -> list[float]:
    return _without_strays(column, numeric_times.read(column, usual_unit="ms"))


def _reader(cell: str) -> Callable[[TimeColumn], list[float]]:
    if numeric_times.NUMBER.fullmatch(cell) and not dates.COMPACT.fullmatch(cell):
        return numeric_times.read
    return clock_times.read if clock_times.CLOCK.fullmatch(cell) else dates.read


def _without_strays(column: TimeColumn, seconds: list[float]) -> list[float]:
    order = sorted(range(len(seconds)), key=seconds.__getitem__)
    lulls = [
        place
        for place, (earlier, later) in enumerate(itertools.pairwise(order), start=1)
        if seconds[later] - seconds[earlier] > _LONGEST_LULL_BEFORE_A_FEW
    ]
    for place in lulls:
        strays, rest = sorted((order[:place], order[place:]), key=lambda rows: (len(rows), -min(rows)))
        lull = seconds[order[place]] - seconds[order[place - 1]]
        are_few = len(strays) * 20 < len(rest) and lull > 10 * (seconds[rest[-1]] - seconds[rest[0]])
        if lull > LONGEST_LULL or are_few:
            stray, usual = min(strays), rest[len(rest) // 2]
            days = abs(seconds[stray] - seconds[usual]) / DAY
            other = f"{column.cells[usual]!r} on line {column.lines[usual]}"
            fix = "Correct or remove the row"
            if _reader(column.cells[usual]) is numeric_times.read and not column.named_unit:
                fix += ", or name the unit, as in timestamp_us"
            raise column.fault(stray, f"That is {days:,.0f} days from {other}. {fix}.")
    return seconds
