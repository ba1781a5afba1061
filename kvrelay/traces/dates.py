"""Timestamps that have a date and a time of day, and perhaps a time zone."""

from __future__ import annotations

import datetime
import re
from collections import Counter

from dateutil import parser

from kvrelay.traces.date_order import with_iso_dates
from kvrelay.traces.time_column import WRITE_IN_FULL, TimeColumn

# 20231116181546.68. With 12, 14 or 17 digits, it is no count since 1970 in any unit.
COMPACT = re.compile(r"(20\d\d[01]\d[0-3]\d)([0-2]\d[0-5]\d)(?:(\d\d)(?:[.,](\d+)|(\d{3}))?)?")

# The colon in a web server's 16/Nov/2023:18:15:46.
_COLON_AFTER_YEAR = re.compile(r"(?<=/\d{4}):")
# dateutil would give GMT+1 the opposite sign, as POSIX does.
_NAME_BEFORE_OFFSET = re.compile(r"(GMT|UTC)(?=[-+]\d)")
# Zones with summer time, which can change within a trace. Any other name must be the same in every row.
_ZONE_HOURS = {
    "PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "CST": -6, "CDT": -5, "EST": -5, "EDT": -4,
    "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "AEST": 10, "AEDT": 11,
}  # fmt: skip
_KNOWN_ZONE = "known"
# dateutil takes what a cell lacks from a default, so a part that follows the default is missing.
_DEFAULT, _OTHER_DEFAULT = datetime.datetime(2000, 1, 1, 0, 0), datetime.datetime(2004, 3, 2, 1, 1)
_PARTS = ("year", "month", "day", "hour", "minute")
_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)


def read(column: TimeColumn) -> list[float]:
    moments, missing = [], []
    missing_by_shape: dict[str, list[str]] = {}
    for row, cell in enumerate(map(_respelled, with_iso_dates(column))):
        try:
            moment = parser.parse(cell, default=_DEFAULT, tzinfos=_zone)
            if (shape := cell.translate(_DIGITS_TO_ZERO)) not in missing_by_shape:
                other = parser.parse(cell, default=_OTHER_DEFAULT, tzinfos=_zone)
                missing_by_shape[shape] = [
                    part for part in _PARTS if getattr(moment, part) != getattr(other, part)
                ]
        except (ValueError, ArithmeticError):
            raise column.fault(row, WRITE_IN_FULL) from None
        moments.append(moment)
        missing.append(missing_by_shape[shape])
    # Within one month, gaps do not depend on the year.
    needs_no_year = all("year" in parts for parts in missing) and len({each.month for each in moments}) == 1
    for row, parts in enumerate(missing):
        if lacked := [part for part in parts if part != "year" or not needs_no_year]:
            raise column.fault(row, f"It has no {lacked[0]}. {WRITE_IN_FULL}")
    _check_zones(column, moments)
    return [moment.replace(tzinfo=moment.tzinfo or datetime.timezone.utc).timestamp() for moment in moments]


def _respelled(cell: str) -> str:
    if compact := COMPACT.fullmatch(cell):
        return f"{compact[1]}T{compact[2]}{compact[3] or '00'}.{compact[4] or compact[5] or 0}"
    return _NAME_BEFORE_OFFSET.sub("", _COLON_AFTER_YEAR.sub(" ", cell.upper().strip("[]")))


def _zone(name: str | None, offset: int | None) -> datetime.tzinfo | None:
    if offset is None and name in _ZONE_HOURS:
        offset = _ZONE_HOURS[name] * 3600
    if offset is not None:
        return datetime.timezone(datetime.timedelta(seconds=offset), _KNOWN_ZONE)
    return datetime.timezone(datetime.timedelta(0), name) if name else None


def _check_zones(column: TimeColumn, moments: list[datetime.datetime]) -> None:
    zones = [moment.tzname() for moment in moments]
    # A row without a zone is taken as UTC, which is safe only beside other rows in UTC.
    if set(zones) <= {None, _KNOWN_ZONE} and not any(moment.utcoffset() for moment in moments):
        return
    usual = Counter(zones).most_common(1)[0][0]
    for row, zone in enumerate(zones):
        if zone != usual:
            fix = "Give every row an offset, as in 2023-11-16 18:15:46-08:00."
            raise column.fault(row, f"Its time zone cannot be compared with the other rows'. {fix}")
