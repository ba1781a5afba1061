"""Timestamps that are numbers: counted from zero, from 1970, or in a spreadsheet's days."""

from __future__ import annotations

import re
import statistics

from kvrelay.traces.time_column import DAY, WRITE_IN_FULL, TimeColumn
from kvrelay_proto.errors import RelayError

NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")

_IN_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9, "days": 1 / DAY}
_LARGEST = 1e19
# The years 2001 to 2096. Each unit puts them in a range of its own.
_FIRST_EPOCH_SECOND, _LAST_EPOCH_SECOND = 1e9, 4e9
# The years 2009 to 2050.
_FIRST_SPREADSHEET_DAY, _LAST_SPREADSHEET_DAY = 40_000, 55_000
_MOST_SPREADSHEET_DAYS = 100
_LONGEST_COUNT_FROM_ZERO = 1000 * DAY
_ROUNDED_BY_A_SPREADSHEET = re.compile(r"\d([.,]\d{1,5})?[eE]\+?(09|1\d)")
_COMMA_AND_THREE_DIGITS = re.compile(r"[1-9]\d{0,2},\d{3}")
_BARE_DATE = re.compile(r"20\d\d(0[1-9]|1[0-2])[0-3]\d")


def read(column: TimeColumn, usual_unit: str = "s") -> list[float]:
    numbers = [float(cell.replace(",", ".")) if NUMBER.fullmatch(cell) else -1 for cell in column.cells]
    for row, number in enumerate(numbers):
        if number < 0:
            raise column.fault(row, "It must be a number from 0 up, written like 1250.5.")
        if number >= _LARGEST:
            raise column.fault(row, "That is too large for a time. Correct or remove the row.")
    if len(numbers) > 1 and all(map(_ROUNDED_BY_A_SPREADSHEET.fullmatch, column.cells)):
        raise column.fault(0, "Its last digits were rounded away. Export the column with every digit.")
    _check_commas(column)
    in_a_second = _IN_A_SECOND[column.named_unit or _unit_by_size(column, numbers, usual_unit)]
    return [number / in_a_second for number in numbers]


def _check_commas(column: TimeColumn) -> None:
    """Beside 980 or 4.3, the comma of 1,250 may well mark thousands."""
    rows = [row for row, cell in enumerate(column.cells) if "," in cell]
    has_others = any("," not in cell and float(cell) for cell in column.cells)
    if rows and has_others and all(_COMMA_AND_THREE_DIGITS.fullmatch(column.cells[row]) for row in rows):
        raise column.fault(rows[0], "The comma could mark thousands or a fraction. Write 1250 or 1.25.")


def _unit_by_size(column: TimeColumn, numbers: list[float], usual_unit: str) -> str:
    if min(numbers) == max(numbers):
        return usual_unit
    middle = statistics.median_low(numbers)

    def unclear(reason: str, fix: str) -> RelayError:
        return column.fault(numbers.index(middle), f"{reason}. Name it {fix}.")

    if all(map(_BARE_DATE.fullmatch, column.cells)):
        raise column.fault(0, f"It has no time of day. {WRITE_IN_FULL}")
    if usual_unit == "s" and (days := _bulk_within(numbers, _FIRST_SPREADSHEET_DAY, _LAST_SPREADSHEET_DAY)):
        span = max(days) - min(days)
        # As seconds, the whole trace would last under one.
        if span < 1 and any(round(day, 3) != day for day in days):
            return "days"
        if span < _MOST_SPREADSHEET_DAYS:
            raise unclear("It could be seconds or a spreadsheet's date", "timestamp_s or timestamp_days")
    for unit in ("ms", "us", "ns") if usual_unit == "ms" else ("s", "ms", "us", "ns"):
        # A count from zero can pass through these sizes, but does not stay in them.
        first, last = (each * _IN_A_SECOND[unit] for each in (_FIRST_EPOCH_SECOND, _LAST_EPOCH_SECOND))
        if first <= middle < last and not _climbs_from_zero(numbers, middle):
            return unit
    if usual_unit == "ms" and _bulk_within(numbers, _FIRST_EPOCH_SECOND, _LAST_EPOCH_SECOND):
        raise unclear("It could be milliseconds or seconds since 1970", "timestamp_ms or timestamp_s")
    if middle / _IN_A_SECOND[usual_unit] > _LONGEST_COUNT_FROM_ZERO:
        raise unclear("Its unit is unclear", "timestamp_s, timestamp_ms, timestamp_us or timestamp_ns")
    return usual_unit


def _bulk_within(numbers: list[float], low: float, high: float) -> list[float]:
    """The numbers in that range if nine in ten are, so that a bad row does not change the unit."""
    within = [number for number in numbers if low <= number < high]
    return within if len(within) >= 0.9 * len(numbers) else []


def _climbs_from_zero(numbers: list[float], middle: float) -> bool:
    return sum(number < 0.9 * middle for number in numbers) > max(1, len(numbers) // 10)
