"""Streams the rows of a trace, and turns them into requests."""

from __future__ import annotations

import csv
import functools
import itertools
import json
import logging
import math
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay.tools.traces.timestamps import UNIT_OF_COLUMN, TimeColumn, TraceError, plain_name
from kvrelay_common.text_files import open_text
from kvrelay_proto.errors import Reason, RelayError

_log = logging.getLogger(__name__)

_CSV_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_JSON_MEMBERS = ("timestamp", "input_length", "output_length")
_JSON_EXAMPLE = '{"timestamp": 0, "input_length": 700, "output_length": 50, "hash_ids": [0, 1]}'
_TOKENS_A_HASH = 512
# The header, or the first JSON object, is among so many lines. Those before it are a title.
_HEAD_LINES = 50
_JSON_REQUEST = re.compile(r"""^[\s\[]*\{|^[^#]*(put_length|_ids)["']?\s*:|^[^{#]*\]\}$""", re.IGNORECASE)
# A spreadsheet's #N/A, #REF! or ##### is a lost value, not a comment.
_COMMENT = re.compile(r"```|#(?!(N/A|[A-Z/0]+[!?]|#{4,19})$)")
# 1,234 and its relatives. A token count is whole, so three digits after a mark are never a fraction.
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' \xa0\u202f]\d{3})+")

# A line's number, the name of the time column, the timestamp and the two lengths, and the hashes.
_Row = tuple[int, str, list[str], Any]


@dataclass(frozen=True, slots=True)
class TraceRequest:
    arrival: float  # seconds after the first request
    prompt_tokens: int
    output_tokens: int
    # The prompt's leading pieces. Pieces with the same id hold the same tokens.
    piece_ids: tuple[int, ...] = ()
    piece_tokens: int = 0


def read_trace(path: Path, limit: int | None = None) -> list[TraceRequest]:
    """The file's first `limit` requests, in order of arrival. The rest of the file is not read."""
    try:
        with open_text(path) as file:
            requests, notes = _read(file, limit)
    except TraceError as error:
        place = f"{path}, line {error.line}" if error.line else path
        raise RelayError(Reason.BAD_REQUEST, f"{place}: {error}") from None
    for note in notes:
        _log.warning("%s: %s", path, note)
    return requests


def _read(file: Iterator[str], limit: int | None) -> tuple[list[TraceRequest], list[str]]:
    """The requests, and notes on what was assumed or left out."""
    # Joined files have a byte-order mark inside, and DOS ends a file with Ctrl-Z.
    lines = (line.strip("\ufeff\x1a\n") for line in file)
    head = list(itertools.islice(lines, _HEAD_LINES))
    start = next((place for place, line in enumerate(head) if _JSON_REQUEST.search(line)), None)
    is_json = start is not None
    rows = (
        _csv_rows(head, lines) if start is None else _json_rows(itertools.chain(head[start:], lines), start)
    )
    _, prompt_name, output_name = _JSON_MEMBERS if is_json else _CSV_COLUMNS
    # A trace can have millions of rows, so columns are kept as arrays.
    times, prompts, outputs, empty_lines = TimeColumn(), array("i"), array("i"), array("q")
    pieces: list[tuple[int, ...]] = []
    for line, time_name, (time, prompt_cell, output_cell), hashes in rows:
        prompt, output = _count(line, prompt_name, prompt_cell), _count(line, output_name, output_cell)
        if not prompt or not output:
            empty_lines.append(line)
            continue
        times.add(line, time_name, time)
        prompts.append(prompt)
        outputs.append(output)
        pieces.append(_hash_ids(line, hashes, prompt))
        if len(prompts) == limit:
            break
    if not prompts:
        raise TraceError(None, "it has no requests" + (", only rows of zero tokens." if empty_lines else "."))
    seconds = array("d", times.seconds(is_json))
    notes = [times.assumption] if times.assumption else []
    if empty_lines:
        left_out = "1 row" if len(empty_lines) == 1 else f"{len(empty_lines):,} rows"
        notes.append(f"left out {left_out} of zero tokens, starting at line {empty_lines[0]}.")
    del times  # its cells are freed before the requests are made
    shared = functools.cache(int)  # equal lengths share one object
    first, piece_tokens = min(seconds), _TOKENS_A_HASH if is_json else 0
    requests = [
        TraceRequest(moment - first, shared(prompt), shared(output), ids, piece_tokens)
        for moment, prompt, output, ids in zip(seconds, prompts, outputs, pieces, strict=True)
    ]
    requests.sort(key=lambda request: request.arrival)
    return requests, notes


def _find(names: list[str], wanted: tuple[str, ...]) -> dict[str, int]:
    """The place of each wanted name that is there. The first may carry a unit, as in timestamp_ms."""
    plain = list(map(plain_name, names))
    time = next((name for name in ("timestamp", *UNIT_OF_COLUMN) if name in plain), "timestamp")
    spelled = zip(wanted, (time, *map(plain_name, wanted[1:])), strict=True)
    return {column: plain.index(name) for column, name in spelled if name in plain}


def _csv_rows(head: list[str], rest: Iterator[str]) -> Iterator[_Row]:
    headers = (
        (number, separator, line.lstrip("# ").split() if separator == " " else line.split(separator))
        for (number, line), separator in itertools.product(enumerate(head or [""], start=1), ",;\t| ")
    )
    # A title can list the columns too, with spaces and other words between them.
    start, separator, names = max(
        headers, key=lambda each: (len(_find(each[2], _CSV_COLUMNS)), -len(each[2]) * (each[1] == " "))
    )
    places = _find(names, _CSV_COLUMNS)
    if not places:
        raise TraceError(None, f"no header row names the columns {', '.join(_CSV_COLUMNS)}.")
    if missing := [name for name in _CSV_COLUMNS if name not in places]:
        raise TraceError(start, f"the header has no column {' or '.join(missing)}. Add it.")
    time = places[_CSV_COLUMNS[0]]
    time_name = names[time].strip(" \t\"'#")
    body = (
        " ".join(line.split()) if separator == " " else line for line in itertools.chain(head[start:], rest)
    )
    reader = csv.reader(body, delimiter=separator, skipinitialspace=separator != " ")
    try:
        for cells in reader:
            if not "".join(cells).strip() or _COMMENT.match(cells[0]):
                continue
            if separator == " " and (extra := len(cells) - len(names)) > 0:
                cells[time : time + extra + 1] = [" ".join(cells[time : time + extra + 1])]  # a date's spaces
            if "".join(cells[len(names) :]).strip():
                raise csv.Error("it has more cells than the header. Quote any that hold the separator")
            cells += [""] * len(names)
            if cells[time].strip().lower() != time_name.lower():  # joined files repeat the header
                yield start + reader.line_num, time_name, [cells[at].strip() for at in places.values()], None
    except csv.Error as error:
        raise TraceError(start + reader.line_num, f"{error}.") from None


def _json_rows(lines: Iterator[str], skipped: int) -> Iterator[_Row]:
    numbered = enumerate(lines, start=skipped + 1)
    for number, line in numbered:
        # An array adds brackets and commas, and may spread an object over several lines.
        text = line.strip(" \t,[]")
        if not text or text[0] in "#`":
            continue
        if text == "{":
            for _, part in numbered:
                text += part
                if "}" in part:
                    break
        try:
            members = json.loads(text.rstrip(" \t,]"))
            names, values = list(members), list(members.values())
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise TraceError(number, f"it is not one JSON object. Write each as {_JSON_EXAMPLE}.") from None
        found = _find(names, (*_JSON_MEMBERS, "hash_ids"))
        if missing := [name for name in _JSON_MEMBERS if name not in found]:
            raise TraceError(number, f"it has no {missing[0]}. Write each request as {_JSON_EXAMPLE}.")
        cells = [str(values[found[name]]).strip() for name in _JSON_MEMBERS]
        yield (
            number,
            names[found["timestamp"]],
            cells,
            values[found["hash_ids"]] if "hash_ids" in found else None,
        )


def _count(line: int, column: str, cell: str) -> int:
    try:
        number = float(re.sub(r"\D", "", cell) if _GROUPED.fullmatch(cell) else cell.replace(",", "."))
    except ValueError:
        number = math.nan
    if not (0 <= number < 10**7 and number.is_integer()):
        raise TraceError(line, f"{column} is {cell[:60]!r}. It must be a whole number from 0 to 9,999,999.")
    return int(number)


def _hash_ids(line: int, hashes: Any, prompt_tokens: int) -> tuple[int, ...]:
    if not hashes:
        return ()
    # Data frames write 5 as 5.0.
    ids = [str(each).removesuffix(".0") for each in hashes] if isinstance(hashes, list) else [""]
    if not all(each.isdecimal() for each in ids):
        raise TraceError(line, "hash_ids must be a list of whole numbers from 0 up.")
    if len(ids) > math.ceil(prompt_tokens / _TOKENS_A_HASH):
        message = f"{len(ids)} hash_ids are too many for {prompt_tokens} tokens."
        raise TraceError(line, f"{message} Each stands for {_TOKENS_A_HASH}.")
    return tuple(map(int, ids))
