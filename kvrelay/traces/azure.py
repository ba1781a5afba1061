"""Traces in the CSV form of Azure's public LLM inference traces."""

from __future__ import annotations

import csv
import io
import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from kvrelay.traces import timestamps
from kvrelay.traces.request import TraceRequest, fault, plain_name, token_count
from kvrelay.traces.time_column import TimeColumn, time_column_name

_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_SEPARATORS = ",;\t| "
# A spreadsheet's #N/A, #REF! or ##### is a lost value, not a comment.
_COMMENT = re.compile(r"```|#(?!(N/A|[A-Z/0]+[!?]|#{4,19})$)")


@dataclass(frozen=True, slots=True)
class _Header:
    line: int
    separator: str
    names: list[str]

    def places(self) -> dict[str, int]:
        """Where each column is, of those that it has."""
        plain = [plain_name(name) for name in self.names]
        wanted = map(plain_name, (time_column_name(self.names) or _COLUMNS[0], *_COLUMNS[1:]))
        return {
            column: plain.index(name) for column, name in zip(_COLUMNS, wanted, strict=True) if name in plain
        }


def read(path: Path, text: str, limit: int | None) -> list[TraceRequest]:
    lines = text.split("\n")
    header = _header(path, lines)
    rows = _rows(path, lines, header)[:limit]
    if not rows:
        raise fault(path, None, "it has a header and no requests.")
    name = header.names[header.places()[_COLUMNS[0]]].strip(" \t\"'#")
    column = TimeColumn(path, name, [line for line, _ in rows], [cells[0] for _, cells in rows])
    return [
        TraceRequest(
            arrival,
            token_count(path, line, _COLUMNS[1], prompt),
            token_count(path, line, _COLUMNS[2], output),
        )
        for arrival, (line, (_, prompt, output)) in zip(
            timestamps.read_any_spelling(column), rows, strict=True
        )
    ]


def _header(path: Path, lines: list[str]) -> _Header:
    candidates = (
        _Header(number, separator, line.lstrip("# ").split() if separator == " " else line.split(separator))
        for (number, line), separator in itertools.product(enumerate(lines[:50], start=1), _SEPARATORS)
    )
    # A title can list the columns too, with spaces and other words between them.
    header = max(
        candidates, key=lambda each: (len(each.places()), -len(each.names) * (each.separator == " "))
    )
    missing = [name for name in _COLUMNS if name not in header.places()]
    if len(missing) == len(_COLUMNS):
        raise fault(path, None, f"no header row names the columns {', '.join(_COLUMNS)}.")
    if missing:
        raise fault(path, header.line, f"the header has no column {' or '.join(missing)}. Add it.")
    return header


def _rows(path: Path, lines: list[str], header: _Header) -> list[tuple[int, list[str]]]:
    """Each request's line and its three cells. Comments, blank rows and repeated headers are passed over."""
    places, names = list(header.places().values()), [plain_name(name) for name in header.names]
    spaced = header.separator == " "
    body = "\n".join(" ".join(line.split()) if spaced else line for line in lines[header.line :])
    reader = csv.reader(io.StringIO(body), delimiter=header.separator, skipinitialspace=not spaced)
    rows = []
    try:
        for cells in reader:
            if (
                not "".join(cells).strip()
                or _COMMENT.match(cells[0])
                or list(map(plain_name, cells)) == names
            ):
                continue
            if spaced and len(cells) > len(names):
                # A date has spaces of its own.
                time_cells = slice(places[0], places[0] + len(cells) - len(names) + 1)
                cells[time_cells] = [" ".join(cells[time_cells])]
            if "".join(cells[len(names) :]).strip():
                raise csv.Error("it has more cells than the header. Quote any that hold the separator")
            cells += [""] * len(names)
            rows.append((header.line + reader.line_num, [cells[place].strip() for place in places]))
    except csv.Error as error:
        raise fault(path, header.line + reader.line_num, f"{error}.") from None
    return rows
