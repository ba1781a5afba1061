"""Starts any protocol's request, sends its output whole or streamed, and cancels it if its client leaves."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Protocol

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from coordinator import limits
from coordinator.bad_input import bad_request
from coordinator.frontend.http.direct_writes import DirectWriter, WriteRounds
from coordinator.frontend.http.errors import internal_error
from coordinator.frontend.http.middleware import PLAIN_REQUEST_ID
from coordinator.frontend.http.request import disconnection
from coordinator.frontend.offload import INLINE_SIZE
from coordinator.frontend.output_processor import Delta
from coordinator.frontend.output_stream import OutputStream
from coordinator.frontend.prompts import PromptSource
from coordinator.frontend.request_processor import RequestProcessor
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import inference_pb2

log = logging.getLogger(__name__)

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Without this, nginx holds the events back.
    (b"x-accel-buffering", b"no"),
)
_JSON_HEADERS = ((b"content-type", b"application/json"),)
# Writing one log probability takes as long as tokenizing this many characters.
_SIZE_OF_LOGPROB = 3
# How long a large reply may keep the event loop at a time.
_TURN_SECONDS = 0.001
# A reply that is complete by this size is sent in one part, with its Content-Length.
_PART_BYTES = 2**18
# Agents and proxies drop a stream that is silent, as one is in a queue or during a long prefill.
PING_SECONDS = 10.0


class ReplyEncoder(Protocol):
    """One protocol's encoding of one request's reply. The `_pieces` forms give the same bytes in parts."""

    # Whether a choice's first delta comes with the prompt's text or ids.
    repeats_prompt: bool
    end_of_stream: bytes

    def whole(self, choices: Sequence[Delta]) -> bytes: ...

    def whole_pieces(self, choices: Sequence[Delta]) -> Iterator[bytes]: ...

    def events(self, deltas: Sequence[Delta], is_last: bool) -> bytes: ...

    def event_pieces(self, deltas: Sequence[Delta], is_last: bool) -> Iterator[bytes]: ...

    def error_event(self, error: RelayError) -> bytes: ...

    def ping(self) -> bytes:
        """Empty if the protocol has no pings."""


class RequestOptions(Protocol):
    request_id: str | None
    timeout: float | None
    stream: bool


class Responder:
    """All protocols share one, and with it the limits on writing and encoding."""

    def __init__(self, processor: RequestProcessor) -> None:
        self.processor = processor
        self._rounds = WriteRounds()
        self._encoding_lock = asyncio.Lock()

    async def start(
        self,
        http: Request,
        options: RequestOptions,
        request: inference_pb2.GenerateRequest,
        batch: Sequence[PromptSource] = (),
    ) -> OutputStream:
        if in_body := options.request_id:
            if not PLAIN_REQUEST_ID.fullmatch(in_body):
                raise bad_request("request_id may have up to 128 letters, digits and _.:/=+@-.", "request_id")
            http.state.request_id = in_body
        request.request_id = http.state.request_id
        # Proxies give one X-Request-Id to a retry, or to all the calls of a trace.
        may_rename = not in_body
        return await self.processor.start(request, batch, options.timeout, options.stream, may_rename)

    def respond(self, stream: OutputStream, writer: ReplyEncoder, is_streamed: bool) -> Response:
        return GenerationResponse(stream, writer, self._rounds if is_streamed else None, self._encoding_lock)


class GenerationResponse(Response):
    """Streams if it is given `rounds`. Large replies take turns at `encoding_lock`."""

    def __init__(
        self,
        stream: OutputStream,
        writer: ReplyEncoder,
        rounds: WriteRounds | None,
        encoding_lock: asyncio.Lock,
    ) -> None:
        super().__init__()
        self._stream = stream
        self._writer = writer
        self._rounds = rounds
        self._encoding_lock = encoding_lock
        self._client_has_left = False
        self._ping_timer: asyncio.TimerHandle | None = None
        self._is_ping_due = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
        try:
            if self._rounds is not None:
                await self._send_stream(
                    send, DirectWriter(scope, self._stream, self._writer.events, self._rounds)
                )
            else:
                await self._send_whole(scope, receive, send)
        finally:
            watcher.cancel()
            if self._ping_timer is not None:
                self._ping_timer.cancel()
            self._stream.close()

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        await disconnection(receive)
        self._client_has_left = True
        self._stream.cancel()

    def _schedule_ping(self, is_due: bool = False) -> None:
        """The reader sends the ping itself, so that it cannot land inside another event."""
        self._ping_timer = asyncio.get_running_loop().call_later(PING_SECONDS, self._schedule_ping, True)
        if is_due:
            self._is_ping_due = True
            self._stream.wake()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        choices = await self._stream.read_whole()
        if self._encoding_work(choices) <= INLINE_SIZE:
            body = self._writer.whole(choices)
        else:
            pieces = self._writer.whole_pieces(choices)
            body = await self._encode_part(pieces)
            if len(body) >= _PART_BYTES:
                await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
                await send({"type": "http.response.body", "body": body, "more_body": True})
                await send({"type": "http.response.body", "body": await self._send_parts(send, pieces)})
                return
        await Response(body, media_type="application/json")(scope, receive, send)

    async def _encode_part(self, pieces: Iterator[bytes]) -> bytes:
        """Only the last part is under _PART_BYTES. A thread would compete with the streams for the GIL."""
        part = bytearray()
        while len(part) < _PART_BYTES:
            async with self._encoding_lock:
                await asyncio.sleep(0)
                if self._client_has_left:
                    raise ClientDisconnect
                until = time.perf_counter() + _TURN_SECONDS
                for piece in pieces:
                    part += piece
                    if time.perf_counter() > until:
                        break
                else:
                    break
        return bytes(part)

    async def _send_parts(self, send: Send, pieces: Iterator[bytes]) -> bytes:
        """Encodes only as fast as the client reads. Returns the last part, which is not sent."""
        while len(part := await self._encode_part(pieces)) >= _PART_BYTES:
            sending = send({"type": "http.response.body", "body": part, "more_body": True})
            try:
                await asyncio.wait_for(sending, limits.MAX_STALLED_REPLY_SECONDS)
            except asyncio.TimeoutError:
                raise ClientDisconnect from None
        return part

    def _encoding_work(self, deltas: Sequence[Delta]) -> int:
        work = 0
        for delta in deltas:
            work += len(delta.token_ids)
            if delta.is_first and self._writer.repeats_prompt:
                work += len(delta.prompt.token_ids)
            for entries in (delta.logprobs, delta.prompt.logprobs if delta.is_first else ()):
                if entries:
                    work += _SIZE_OF_LOGPROB * len(entries) * (1 + len(entries[0].top_token_ids))
        return work

    async def _send_stream(self, send: Send, direct: DirectWriter) -> None:
        stream, writer = self._stream, self._writer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._schedule_ping()
        try:
            while True:
                deltas = await stream.read(direct)
                is_last = stream.finished
                if self._encoding_work(deltas) <= INLINE_SIZE:
                    events = writer.events(deltas, is_last)
                else:
                    events = await self._send_parts(send, writer.event_pieces(deltas, is_last))
                if is_last:
                    break
                if self._is_ping_due:
                    events, self._is_ping_due = events or writer.ping(), False
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
        except RelayError as error:
            events = writer.error_event(error)
        except ClientDisconnect:
            raise
        except Exception:
            log.exception("request %s failed", stream.request_id, extra=stream.origin.log_fields)
            events = writer.error_event(internal_error(stream.request_id))
        await send({"type": "http.response.body", "body": events + writer.end_of_stream})
