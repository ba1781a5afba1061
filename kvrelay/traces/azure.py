"""Traces in the CSV form of Azure's public LLM inference traces."""

from __future__ import annotations

import csv
import datetime
import io
import itertools
import math
import re
from collections.abc import Callable
from pathlib import Path

from dateutil import parser as dates

from kvrelay.traces.request import TraceRequest, fault, plain_name, token_count

_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_SEPARATORS = ",;\t|"
_DECIMAL = re.compile(r"\d+([.,]\d+)?")
_YEAR_LAST = re.compile(r"(\d{1,2})([-/.])(\d{1,2})[-/.]\d{2,4}\b")


def read(path: Path, text: str, limit: int | None) -> list[TraceRequest]:
    rows = _rows(path, text)[:limit]
    if not rows:
        raise fault(path, None, "it has a header and no requests.")
    read_time = _time_reader(path, [cells[0] for _, cells in rows])
    requests = []
    for line, (moment, prompt, output) in rows:
        try:
            arrival = read_time(moment)
        except (ValueError, OverflowError):
            fix = "Write 2023-11-16 18:15:46.68, or a number of seconds."
            raise fault(path, line, f"{_COLUMNS[0]} is {moment!r}. {fix}") from None
        counts = token_count(path, line, _COLUMNS[1], prompt), token_count(path, line, _COLUMNS[2], output)
        requests.append(TraceRequest(arrival, *counts))
    return requests


def _rows(path: Path, text: str) -> list[tuple[int, list[str]]]:
    """Each request's line and its three cells. Titles, comments and blank rows are passed over."""
    wanted = [plain_name(name) for name in _COLUMNS]
    lines = text.split("\n")
    candidates = (
        (number, separator, [plain_name(cell) for cell in line.split(separator)])
        for (number, line), separator in itertools.product(enumerate(lines[:50], start=1), _SEPARATORS)
    )
    header_line, separator, header = max(candidates, key=lambda each: len(set(wanted) & set(each[2])))
    missing = [name for name in _COLUMNS if plain_name(name) not in header]
    if len(missing) == len(_COLUMNS):
        raise fault(path, None, f"no header row names the columns {', '.join(_COLUMNS)}.")
    if missing:
        raise fault(path, header_line, f"the header has no column {' or '.join(missing)}. Add it.")
    places = [header.index(name) for name in wanted]
    reader = csv.reader(
        io.StringIO("\n".join(lines[header_line:])), delimiter=separator, skipinitialspace=True
    )
    rows = []
    try:
        for cells in reader:
            if (
                not "".join(cells).strip()
                or cells[0].startswith(("#", "```"))
                or list(map(plain_name, cells)) == header
            ):
                continue
            if "".join(cells[len(header) :]).strip():
                raise csv.Error("it has more cells than the header. Quote any that hold the separator")
            cells += [""] * len(header)
            rows.append((header_line + reader.line_num, [cells[place].strip() for place in places]))
    except csv.Error as error:
        raise fault(path, header_line + reader.line_num, f"{error}.") from None
    return rows


def _time_reader(path: Path, moments: list[str]) -> Callable[[str], float]:
    if _DECIMAL.fullmatch(moments[0]):
        return lambda moment: _finite(float(moment.replace(",", ".")))
    days = {match.groups() for moment in moments if (match := _YEAR_LAST.match(moment))}
    day_first = any(int(first) > 12 or mark == "." for first, mark, _ in days)
    # Only gaps matter, so the order of day and month does not unless the date changes.
    if len(days) > 1 and not day_first and not any(int(second) > 12 for _, _, second in days):
        raise fault(path, None, f"{moments[0]!r} could start with the day or the month. Write 2023-11-16.")

    def read_date(moment: str) -> float:
        if _DECIMAL.fullmatch(moment):
            raise ValueError(moment)
        parsed = dates.parse(moment, dayfirst=day_first)
        return (parsed if parsed.tzinfo else parsed.replace(tzinfo=datetime.timezone.utc)).timestamp()

    return read_date


def _finite(number: float) -> float:
    if not math.isfinite(number):
        raise ValueError(number)
    return number
