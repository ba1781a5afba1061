"""An HTTP client that only notes what arrives and when. It parses afterwards, so a token costs it little."""

from __future__ import annotations

import asyncio
import json
import time
import urllib.parse
from typing import Any, cast

import httptools

from kvrelay.tools.loadgen.http_client import EventReader
from kvrelay.tools.loadgen.timing import Output, Timing


class Recording(asyncio.Protocol):
    """One streamed request, on a connection of its own."""

    def __init__(self, request: bytes) -> None:
        self.ended = asyncio.Event()
        self._request = request
        self._sent_at = time.perf_counter()
        self._times: list[float] = []
        self._reads: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).write(self._request)

    def data_received(self, data: bytes) -> None:
        self._times.append(time.perf_counter())
        self._reads.append(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.ended.set()

    def timing(self) -> Timing:
        timing = Timing(self._sent_at, output=Output())
        body, events = _Body(), EventReader(timing)
        parser = httptools.HttpResponseParser(body)
        for arrived_at, data in zip(self._times, self._reads, strict=True):
            parser.feed_data(data)
            if parser.get_status_code() == 200:
                events.feed(b"".join(body.parts), arrived_at)
                body.parts.clear()
        if body.parts:
            timing.error = f"HTTP {parser.get_status_code()}: {b''.join(body.parts).decode(errors='replace')}"
        events.end()
        return timing


class _Body:
    def __init__(self) -> None:
        self.parts: list[bytes] = []
        self.on_body = self.parts.append


async def record(url: str, path: str, members: dict[str, Any]) -> Recording:
    """Returns when the reply has ended."""
    place, body = urllib.parse.urlsplit(url), json.dumps(members).encode()
    head = (
        f"POST {path} HTTP/1.1\r\nHost: {place.netloc}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    recording = Recording(head.encode() + body)
    assert place.hostname and place.port
    await asyncio.get_running_loop().create_connection(lambda: recording, place.hostname, place.port)
    await recording.ended.wait()
    return recording
