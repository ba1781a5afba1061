"""Just enough HTTP/2 to call Generate. Under the full load, grpc.aio's client takes half a core."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import struct
import time
from collections.abc import AsyncIterator, Iterator
from typing import cast

from kvrelay.tools.bench.coordinator.clients import (
    GENERATE,
    Arrival,
    Chunk,
    Received,
    grpc_request,
    read_reply,
)

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# The payload's length and the type share the first word. Then come the flags and the stream.
_FRAME = struct.Struct(">IBI")
_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_INITIAL_WINDOW_SETTING = 4
# More than a run receives, so it never has to be topped up.
_WINDOW = 2**31 - 2**16
# Whether the message is compressed, and its length.
_MESSAGE = struct.Struct(">?I")


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return _FRAME.pack(len(payload) << 8 | kind, flags, stream) + payload


def _literal_headers(headers: dict[str, str]) -> bytes:
    """HPACK with no table, for names and values of under 127 bytes."""
    return b"".join(
        b"\0%c%b%c%b" % (len(name), name.encode(), len(value), value.encode())
        for name, value in headers.items()
    )


class LeanGrpcFront(asyncio.Protocol):
    """It reads no status: a call that failed shows as a stream that lacks tokens."""

    def __init__(self) -> None:
        request = {":method": "POST", ":scheme": "http", ":path": GENERATE, ":authority": "localhost"}
        self._headers = _literal_headers(request | {"content-type": "application/grpc", "te": "trailers"})
        self._call_ids = itertools.count(1, 2)
        self._calls: dict[int, tuple[list[Arrival], asyncio.Event]] = {}
        self._unread = b""

    async def receive(self, stream: int, length: int) -> Received:
        call_id, request = next(self._call_ids), grpc_request(stream, length)
        arrivals, ended = self._calls[call_id] = [], asyncio.Event()
        sent_at = time.monotonic()
        if not self._transport.is_closing():
            self._transport.write(
                _frame(_HEADERS, _END_HEADERS, call_id, self._headers)
                + _frame(_DATA, _END_STREAM, call_id, _MESSAGE.pack(False, len(request)) + request)
            )
            await ended.wait()
        del self._calls[call_id]
        return Received(sent_at, arrivals)

    def chunks(self, arrivals: list[Arrival]) -> Iterator[Chunk]:
        unread, start = b"", _MESSAGE.size
        for arrived_at, content in arrivals:
            unread += content
            while len(unread) >= start and len(unread) >= (end := start + _MESSAGE.unpack_from(unread)[1]):
                yield read_reply(arrived_at, unread[start:end])
                unread = unread[end:]

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        settings = _frame(_SETTINGS, 0, 0, struct.pack(">HI", _INITIAL_WINDOW_SETTING, _WINDOW))
        self._transport.write(_PREFACE + settings + _frame(_WINDOW_UPDATE, 0, 0, struct.pack(">I", _WINDOW)))

    def data_received(self, data: bytes) -> None:
        now, unread, place = time.monotonic(), self._unread + data, 0
        while (start := place + _FRAME.size) <= len(unread):
            word, flags, call_id = _FRAME.unpack_from(unread, place)
            if (end := start + (word >> 8)) > len(unread):
                break
            self._take(now, word & 255, flags, call_id, unread[start:end])
            place = end
        self._unread = unread[place:]

    def connection_lost(self, error: Exception | None) -> None:
        for _, ended in self._calls.values():
            ended.set()

    def _take(self, now: float, kind: int, flags: int, call_id: int, payload: bytes) -> None:
        if call := self._calls.get(call_id):
            if kind == _DATA:
                call[0].append((now, payload))
            elif kind == _RESET or (kind == _HEADERS and flags & _END_STREAM):
                call[1].set()
        elif kind in (_SETTINGS, _PING) and not flags & _ACK:
            self._transport.write(_frame(kind, _ACK, 0, payload if kind == _PING else b""))


@contextlib.asynccontextmanager
async def connect_lean(address: str) -> AsyncIterator[LeanGrpcFront]:
    host, _, port = address.rpartition(":")
    transport, front = await asyncio.get_running_loop().create_connection(LeanGrpcFront, host, int(port))
    with contextlib.closing(transport):
        yield front
