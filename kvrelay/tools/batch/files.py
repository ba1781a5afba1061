"""OpenAI's batch files: a request on each line of one, and a result on each line of the other.

The results file is also the record of progress. A result's `id` is a digest of its request, so a later run
can tell which requests are done, and whether the file belongs to another batch.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kvrelay.api.errors import invalid, shown
from kvrelay.api.json_lines import check_text, numbered_lines, opens_json_document, parse_line
from kvrelay_proto.errors import RelayError

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")

_EXAMPLE = '{"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'
# A change to the digest needs a new version here, and must still recognise the ids of this one.
_ID_PREFIX = "batch_req_v1_"
_RESULT_OPENING = b'{"id": "batch_req_'

Json = dict[str, Any]


class BatchRequest(NamedTuple):
    line: int
    id: str
    custom_id: str | int | None
    route: str = ""
    body: str = ""  # JSON
    # Why the line cannot be sent.
    fault: str = ""


def read_requests(path: Path) -> Iterator[BatchRequest]:
    """One for each line that is not blank."""
    first_lines: dict[str | int, int] = {}  # by custom_id
    for place, (number, line) in enumerate(numbered_lines(path)):
        if place == 0 and opens_json_document(line, is_json=True):
            raise invalid(
                f"{path} is one JSON document, not JSON Lines. Put each request on a line of its own, "
                "as `jq -c '.[]'` does for an array."
            )
        custom_id = None
        try:
            check_text(line)
            members = _members(line)
            custom_id = members["custom_id"]
            if (first := first_lines.setdefault(custom_id, number)) != number:
                raise invalid(f"line {first} has the same custom_id. Give each request its own.")
            route, body = _route(members), _body(members)
        except RelayError as error:
            yield BatchRequest(number, _result_id(number), custom_id, fault=error.message)
        else:
            yield BatchRequest(
                number, _result_id([custom_id, route, body]), custom_id, route, json.dumps(body)
            )


def _members(line: str) -> Json:
    value = parse_line(line, _EXAMPLE)
    if not isinstance(value, dict):
        raise invalid(f"the line must be an object such as {_EXAMPLE}.")
    members = {name.strip().lower(): member for name, member in value.items()}
    if type(members.get("custom_id")) not in (str, int):
        raise invalid(f'the line needs a "custom_id", as in {_EXAMPLE}. It has {shown(list(value))}.')
    return members


def _route(members: Json) -> str:
    if str(method := members.get("method") or "POST").strip().upper() != "POST":
        raise invalid(f'"method" is {shown(method)}. It must be POST.')
    route = "/" + str(members.get("url")).strip().strip("/").lower()
    if route not in ROUTES:
        raise invalid(f'"url" is {shown(members.get("url"))}. It must be one of {", ".join(ROUTES)}.')
    return route


def _body(members: Json) -> Json:
    if not isinstance(body := members.get("body"), dict):
        raise invalid('"body" must be the JSON object that the route takes.')
    # A result is a whole reply, even if the body was copied from a program that streams.
    return {name: value for name, value in body.items() if name not in ("stream", "stream_options")}


def _result_id(identity: object) -> str:
    return _ID_PREFIX + hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:32]


class ResultFile:
    """Appends each result as it comes. Closing puts them in the order of their requests."""

    def __init__(self, path: Path, ids: Collection[str]) -> None:
        """`ids` are those of the batch's requests, in order."""
        self._name, self._path, self._ids = path, path.resolve(), ids
        if self._path.exists() and not self._path.is_file():
            raise invalid(f"{path} is not a plain file. Name a file for the results.")
        self.succeeded: set[str] = set()
        self.earlier_models: set[str] = set()
        self._offsets: dict[str, int] = {}  # of each request's latest result
        with self._write_errors():
            self._file = self._path.open("a+b")
        try:
            self._lock()
            self._read_earlier_results()
        except BaseException:
            self._file.close()
            raise

    def add(self, request: BatchRequest, response: Json | None, error: Json | None) -> None:
        result = {"id": request.id, "custom_id": request.custom_id, "response": response, "error": error}
        # A lone surrogate in a custom_id becomes its JSON escape again.
        line = json.dumps(result, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        with self._write_errors():
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(line)
            self._file.flush()
        self._offsets[request.id] = offset
        if error is None:
            self.succeeded.add(request.id)

    def close(self) -> None:
        folder = self._path.parent
        with self._write_errors(), self._file, tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch, self._path.name)
            with draft.open("wb") as ordered:
                ordered.writelines(
                    self._lines(self._offsets[each] for each in self._ids if each in self._offsets)
                )
                ordered.flush()
                os.fsync(ordered.fileno())
            shutil.copymode(self._path, draft)
            draft.replace(self._path)

    def _lines(self, offsets: Iterable[int]) -> Iterator[bytes]:
        for offset in offsets:
            self._file.seek(offset)
            yield self._file.readline()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise invalid(
                f"another run is writing {self._name}. Wait for it, or name another file."
            ) from None

    def _read_earlier_results(self) -> None:
        end = self._file.seek(0)
        for number, line in enumerate(self._file, start=1):
            if not line.endswith(b"\n") and _RESULT_OPENING.startswith(line[: len(_RESULT_OPENING)]):
                self._file.truncate(end)  # a kill or a full disk cut it short
                return
            if line.strip():
                self._note_earlier_result(line, number, end)
            end += len(line)

    def _note_earlier_result(self, line: bytes, number: int, offset: int) -> None:
        try:
            result = json.loads(line)
            is_success = result["error"] is None
            # A request that failed may since have been corrected or removed.
            is_ours = result["id"] in self._ids if is_success else result["id"].startswith(_ID_PREFIX)
            if is_ours and is_success:
                self.earlier_models.add(result["response"]["body"]["model"])
        except (ValueError, LookupError, TypeError, AttributeError):
            is_ours = False
        if not is_ours:
            raise invalid(
                f"line {number} of {self._name} is not the result of a request in this batch, and would be "
                "lost. Name another file for the results, or delete that line or the file."
            )
        self._offsets[result["id"]] = offset
        if is_success:
            self.succeeded.add(result["id"])

    @contextlib.contextmanager
    def _write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise invalid(f"cannot write {self._name}: {error.strerror}.") from None
