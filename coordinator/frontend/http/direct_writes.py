"""Writes a stream's ordinary tokens straight to its connection.

Waking the response's task and passing through the middleware would cost more than the write itself.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from coordinator.frontend.output_processor import Delta
from coordinator.frontend.output_stream import OutputStream

_CYCLE = "kvrelay.cycle"
# A round of writes that takes longer shows that the process is short of CPU.
_SLOW_ROUND_SECONDS = 0.003


class DirectHttpProtocol(HttpToolsProtocol):
    """Shows each request the state of its connection."""

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self.scope["extensions"] = {_CYCLE: {"cycle": self.cycle}}


class WriteRounds:
    """Has all streams with new tokens write together, once the messages that have arrived are processed.

    A write costs far more than a token. So a slow round is followed by a pause, in which the process reads
    what has queued up, and a stream's tokens of that time share a write. Otherwise nothing waits.
    """

    def __init__(self) -> None:
        self._due: list[tuple[DirectWriter, asyncio.Future[None]]] = []
        self._is_scheduled = False

    def add(self, writer: DirectWriter, turn: asyncio.Future[None]) -> None:
        self._due.append((writer, turn))
        if not self._is_scheduled:
            self._is_scheduled = True
            turn.get_loop().call_soon(self._write)

    def _write(self) -> None:
        due, self._due = self._due, []
        self._is_scheduled = bool(due)
        if due:
            began = time.monotonic()
            for writer, turn in due:
                writer.write(turn)
            # uvloop makes the system calls at the end of its turn.
            asyncio.get_running_loop().call_soon(self._pause, began)

    def _pause(self, began: float) -> None:
        if (seconds := time.monotonic() - began - _SLOW_ROUND_SECONDS) > 0:
            asyncio.get_running_loop().call_later(seconds, self._write)
        else:
            self._write()


class DirectWriter:
    """One response's WritePacer. It leaves the reader asleep if it can send the new deltas by itself."""

    __slots__ = ("_cycle", "_encode", "_rounds", "_stream")

    def __init__(
        self,
        scope: Scope,
        stream: OutputStream,
        encode: Callable[[Sequence[Delta], bool], bytes],
        rounds: WriteRounds,
    ) -> None:
        self._cycle = scope["extensions"][_CYCLE]["cycle"]
        self._stream = stream
        self._encode = encode
        self._rounds = rounds

    def admit(self, turn: asyncio.Future[None]) -> None:
        self._rounds.add(self, turn)

    def write(self, turn: asyncio.Future[None]) -> None:
        if turn.done():
            return
        cycle = self._cycle
        is_blocked = cycle.flow.write_paused or cycle.transport.is_closing() or not cycle.chunked_encoding
        if is_blocked or not (deltas := self._stream.take_ordinary_deltas()):
            turn.set_result(None)
            return
        try:
            if events := self._encode(deltas, False):
                cycle.transport.write(b"%x\r\n%b\r\n" % (len(events), events))
        except Exception as error:  # it must not cost the round's other streams their tokens
            turn.set_exception(error)
