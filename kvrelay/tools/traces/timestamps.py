"""Turns a trace's timestamps into seconds. Dates are dateutil's to read, and what is ambiguous is refused."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import statistics
import sys
from array import array
from collections import Counter
from datetime import datetime, timedelta, timezone

from dateutil import parser

_DAY = 86_400
_WRITE_IN_FULL = "Write the date and the time, as in 2023-11-16 18:15:46.68."
_IN_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9, "days": 1 / _DAY}
UNIT_OF_COLUMN = {
    f"timestamp{spelling}": spellings.split()[0]
    for spellings in (
        "s sec secs seconds",
        "ms msec millis milliseconds",
        "us \xb5s \u03bcs usec micros microseconds",
        "ns nsec nanos nanoseconds",
        "days",
    )
    for spelling in spellings.split()
}
_LONGEST_LULL = 90 * _DAY
# A wrong month leaves a few requests of a short trace weeks from the rest.
_LONGEST_LULL_BEFORE_A_FEW = 21 * _DAY

_NUMBER = re.compile(r"\+?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d\d?)?")
_CLOCK = re.compile(r"(\d\d?:)?\d\d?:\d\d([.,]\d+)? ?([AP]M)? ?(Z|UTC)?", re.IGNORECASE)
# 20231116181546.68. With 12, 14 or 17 digits, it is no count since 1970 in any unit.
_COMPACT = re.compile(r"(20\d\d[01]\d[0-3]\d)([0-2]\d[0-5]\d)(?:(\d\d)(?:[.,](\d+)|(\d{3}))?)?")
_ISO_START = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d")
_UNORDERED_DATE = re.compile(r"(?<![\d:./-])\d\d?([-/.])\d\d?\1(\d{4}|\d\d)(?!\d)")
# The colon in a web server's 16/Nov/2023:18:15:46, and the name in GMT+1, which dateutil reads as POSIX does.
_MISLEADING = re.compile(r"(?<=/\d{4}):|(GMT|UTC)(?=[-+]\d)")
# Zones with summer time, which can change within a trace. Any other name must be the same in every row.
_ZONE_HOURS = {
    "PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "CST": -6, "CDT": -5, "EST": -5, "EDT": -4,
    "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "AEST": 10, "AEDT": 11,
}  # fmt: skip
_UNKNOWN_ZONE = "unknown "
# dateutil takes what a cell lacks from a default, so a part that follows the default is missing.
_DEFAULTS = datetime(2000, 1, 1, 0, 0), datetime(2004, 3, 2, 1, 1)


class TraceError(Exception):
    def __init__(self, line: int | None, message: str) -> None:
        super().__init__(message)
        self.line = line


@functools.lru_cache(256)
def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


class TimeColumn:
    """One spelling, unit and date order holds for a whole column, so it is read once it is complete."""

    def __init__(self) -> None:
        self.assumption: str | None = None  # what the cells could not show, for the user to know
        self._name = ""
        self._lines = array("q")
        self._cells: list[str] = []

    def add(self, line: int, name: str, cell: str) -> None:
        self._name = self._name or name
        if plain_name(name) != plain_name(self._name):
            raise TraceError(line, f"it has {name}, but earlier rows have {self._name}. Use one unit.")
        self._lines.append(line)
        self._cells.append(cell)

    def seconds(self, is_json: bool) -> list[float]:
        # The majority decides, so that an error in the first row is reported for that row.
        kind = Counter(map(_kind, self._cells[:1000])).most_common(1)[0][0]
        if is_json or kind == "number":
            seconds = self._numbers("ms" if is_json else "s")
        else:
            seconds = self._clock_times() if kind == "clock" else self._dates()
        self._refuse_outliers(seconds)
        return seconds

    def _error(self, row: int, message: str) -> TraceError:
        return TraceError(self._lines[row], f"{self._name} is {self._cells[row][:60]!r}. {message}")

    def _numbers(self, usual_unit: str) -> list[float]:
        cells = self._cells
        for row, cell in enumerate(cells):
            if not _NUMBER.fullmatch(cell):
                raise self._error(row, "It must be a number from 0 up, written like 1250.5.")
        if len(cells) > 1 and all(re.fullmatch(r"\d([.,]\d{1,5})?[eE]\+?(09|1\d)", cell) for cell in cells):
            raise self._error(0, "Its last digits were rounded away. Export the column with every digit.")
        if len(set(cells)) > 1 and all(re.fullmatch(r"20\d\d(0[1-9]|1[0-2])[0-3]\d", cell) for cell in cells):
            raise self._error(0, f"It has no time of day. {_WRITE_IN_FULL}")
        commas = [row for row, cell in enumerate(cells) if "," in cell]
        could_group = commas and all(re.fullmatch(r"[1-9]\d{0,2},\d{3}", cells[row]) for row in commas)
        if could_group and any("," not in cell and float(cell) for cell in cells):
            raise self._error(commas[0], "The comma could mark thousands or a fraction. Write 1250 or 1.25.")
        numbers = [float(cell.replace(",", ".")) for cell in cells]
        unit = UNIT_OF_COLUMN.get(plain_name(self._name)) or self._unit_by_size(numbers, usual_unit)
        return [number / _IN_A_SECOND[unit] for number in numbers]

    def _unit_by_size(self, numbers: list[float], usual_unit: str) -> str:
        # Not the extremes, so that a bad row does not change the unit.
        ordered, margin = sorted(numbers), len(numbers) // 10
        low, high = ordered[margin], ordered[-1 - margin]
        row = numbers.index(statistics.median_low(numbers))
        if ordered[0] == ordered[-1]:
            return usual_unit
        # Excel's days of the years 2009 to 2050. As seconds, the whole trace would last under one.
        if usual_unit == "s" and 40_000 <= low <= high < min(55_000, low + 100):
            if high - low < 1 and round(low, 3) + round(high, 3) != low + high:
                return "days"
            raise self._error(
                row, "It could be seconds or Excel's days. Name it timestamp_s or timestamp_days."
            )
        for unit in ("s", "ms", "us", "ns"):
            # The years 2001 to 2096. A count from zero can pass through these sizes, but does not stay.
            if (
                1e9 <= numbers[row] / _IN_A_SECOND[unit] < 4e9
                and ordered[max(margin, 1)] > 0.9 * numbers[row]
            ):
                if (unit, usual_unit) != ("s", "ms"):
                    return unit
                if low >= 1e9:
                    raise self._error(row, "Its unit is unclear. Name it timestamp_ms or timestamp_s.")
        if numbers[row] / _IN_A_SECOND[usual_unit] > 1000 * _DAY:
            raise self._error(row, "Its unit is unclear. Name it timestamp_s, _ms, _us or _ns.")
        return usual_unit

    def _clock_times(self) -> list[float]:
        """18:15:46.68 wraps each day, and Excel's 15:46.7 each hour."""
        has_hours = 2 * sum(cell.count(":") == 2 for cell in self._cells) >= len(self._cells)
        if not has_hours and not any("." in cell or "," in cell for cell in self._cells):
            raise self._error(0, f"It could be hours and minutes, or minutes and seconds. {_WRITE_IN_FULL}")
        seconds = []
        for row, cell in enumerate(self._cells):
            whole = cell if has_hours else f"0:{cell}"
            moment = _parse(whole) if _CLOCK.fullmatch(whole) and whole.count(":") == 2 else None
            if moment is None:
                raise self._error(row, "Write a time like the other rows'.")
            seconds.append((moment.replace(tzinfo=None) - _DEFAULTS[0]).total_seconds())
        if not has_hours and len(seconds) > 1:
            self.assumption = (
                "its timestamps have no hours, so neighbouring rows are taken to be under 5 minutes apart. "
                "If it has lulls of whole hours, export the dates in full."
            )
        if has_hours and seconds == sorted(seconds):
            return seconds
        # A longer step could as well have gone the other way round the clock, or round it again.
        period, longest_step, lost = (_DAY, 6 * 3600, "date") if has_hours else (3600, 300, "hour")
        for row in range(1, len(seconds)):
            seconds[row] += period * round((seconds[row - 1] - seconds[row]) / period)
            if abs(seconds[row] - seconds[row - 1]) > longest_step:
                reason = f"Without the {lost}, its distance from {self._cells[row - 1]!r} is unclear."
                raise self._error(row, f"{reason} {_WRITE_IN_FULL}")
        return seconds

    def _dates(self) -> list[float]:
        seconds: list[float] = []
        zones: list[str | None] = []  # None for no zone, "" for a known one, or else its name
        yearless, months, has_offset = [], set(), False
        for row, cell in enumerate(self._with_iso_dates()):
            if (moment := _parse(cell)) is None:
                raise self._error(row, _WRITE_IN_FULL)
            if not _ISO_START.match(cell):
                other = _parse(cell, _DEFAULTS[1])
                parts = ("year", "month", "day", "hour", "minute")
                lacked = [part for part in parts if getattr(moment, part) != getattr(other, part, None)]
                if lacked == ["year"]:
                    yearless.append(row)
                elif lacked:
                    raise self._error(row, f"It has no {lacked[0]}. {_WRITE_IN_FULL}")
            seconds.append(moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp())
            unknown_zone = (moment.tzname() or "").partition(_UNKNOWN_ZONE)[2]
            zones.append(sys.intern(unknown_zone) if moment.tzinfo else None)
            months.add(moment.month)
            has_offset |= bool(moment.utcoffset())
        # Within one month, gaps do not depend on the year.
        if yearless and (len(yearless) < len(seconds) or len(months) > 1):
            raise self._error(yearless[0], f"It has no year. {_WRITE_IN_FULL}")
        # A row without a zone is taken as UTC, which is safe only beside other rows in UTC.
        if len(set(zones)) > 1 and (any(zones) or has_offset):
            fix = "Give every row an offset, as in 2023-11-16 18:15:46-08:00."
            rarest = zones.index(Counter(zones).most_common()[-1][0])
            raise self._error(rarest, f"Its time zone cannot be compared with the other rows'. {fix}")
        return seconds

    def _with_iso_dates(self) -> list[str]:
        """The cells, with a date such as 16/11/23 written as 2023-11-16."""
        found = [match and match[0] for match in map(_UNORDERED_DATE.search, self._cells)]
        counts = Counter(filter(None, found))
        if not counts:
            return self._cells
        readings = [{text: _date(text, order) for text in counts} for order in ("dmy", "mdy", "ymd")]

        def days(reading: dict[str, datetime | None]) -> list[int]:
            return [each.toordinal() for each in reading.values() if each]

        def faults(reading: dict[str, datetime | None]) -> tuple[int, int]:
            """The wrong order has dates that do not exist, or turns a midnight into a year."""
            lulls = (later - earlier for earlier, later in itertools.pairwise(sorted(days(reading))))
            unread = sum(counts[text] for text, date in reading.items() if not date)
            return unread, sum(lull * _DAY > _LONGEST_LULL for lull in lulls)

        fewest = min(map(faults, readings))
        likely = [reading for reading in readings if faults(reading) == fewest]
        if unread := [text for text, date in likely[0].items() if not date]:
            message = f"Read like the other rows, there is no such date. {_WRITE_IN_FULL}"
            raise self._error(found.index(unread[0]), message)
        # Only gaps matter, so the order does not unless it changes them. Beside other dates, it always does.
        gaps = {tuple(day - days(each)[0] * all(found) for day in days(each)) for each in likely}
        if len(gaps) > 1:
            message = f"It could start with the day or the month, or with a short year. {_WRITE_IN_FULL}"
            raise self._error(found.index(next(iter(counts))), message)
        return [
            cell.replace(text, f"{likely[0][text]:%Y-%m-%d}", 1) if text else cell
            for cell, text in zip(self._cells, found, strict=True)
        ]

    def _refuse_outliers(self, seconds: list[float]) -> None:
        if max(seconds) - min(seconds) <= _LONGEST_LULL_BEFORE_A_FEW:
            return
        order = sorted(range(len(seconds)), key=seconds.__getitem__)
        for place in range(1, len(order)):
            if (lull := seconds[order[place]] - seconds[order[place - 1]]) <= _LONGEST_LULL_BEFORE_A_FEW:
                continue
            outliers, rest = sorted((order[:place], order[place:]), key=lambda rows: (len(rows), -min(rows)))
            are_few = len(outliers) * 20 < len(rest) and lull > 10 * (seconds[rest[-1]] - seconds[rest[0]])
            if lull > _LONGEST_LULL or are_few:
                outlier, usual = min(outliers), rest[len(rest) // 2]
                distance = f"{abs(seconds[outlier] - seconds[usual]) / _DAY:,.0f} days"
                fix = "Correct or remove the row, or name a number's unit, as in timestamp_us."
                raise self._error(outlier, f"That is {distance} from line {self._lines[usual]}. {fix}")


def _kind(cell: str) -> str:
    if _NUMBER.fullmatch(cell) and not _COMPACT.fullmatch(cell):
        return "number"
    return "clock" if _CLOCK.fullmatch(cell) else "date"


def _date(text: str, order: str) -> datetime | None:
    first, second, third = re.split("[-/.]", text)
    if order == "mdy" and "." in text and int(second) <= 12:
        return None  # where dates have dots, the day comes first
    spelling = " ".join(f"%{part}" for part in order).replace("y", "Y" if len(third) == 4 else "y")
    with contextlib.suppress(ValueError):
        return datetime.strptime(f"{first} {second} {third}", spelling)
    return None


def _parse(cell: str, default: datetime = _DEFAULTS[0]) -> datetime | None:
    if _ISO_START.match(cell):
        with contextlib.suppress(ValueError):
            return parser.isoparse(cell)  # much faster
    if compact := _COMPACT.fullmatch(cell):
        cell = f"{compact[1]}T{compact[2]}{compact[3] or '00'}.{compact[4] or compact[5] or 0}"
    with contextlib.suppress(ValueError, ArithmeticError):
        return parser.parse(_MISLEADING.sub(" ", cell.upper().strip("[]")), default=default, tzinfos=_zone)
    return None


def _zone(name: str | None, offset: int | None) -> timezone | None:
    if offset is None and name in _ZONE_HOURS:
        offset = _ZONE_HOURS[name] * 3600
    if offset is not None:
        return timezone(timedelta(seconds=offset))
    return timezone(timedelta(0), f"{_UNKNOWN_ZONE}{name}") if name else None
