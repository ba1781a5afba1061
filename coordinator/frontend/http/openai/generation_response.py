"""Sends a generation to an HTTP client, and ends it if the client leaves."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence

from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from coordinator import limits
from coordinator.frontend.http.openai.errors import error_body, internal_error
from coordinator.frontend.http.openai.reply_writer import ReplyWriter, json_pieces
from coordinator.frontend.offload import INLINE_SIZE
from coordinator.frontend.output_processor import Delta
from coordinator.frontend.output_stream import OutputStream
from coordinator.frontend.write_limiter import WriteLimiter
from kvrelay_proto.errors import RelayError

log = logging.getLogger(__name__)

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Or nginx holds the events back.
    (b"x-accel-buffering", b"no"),
)
_JSON_HEADERS = ((b"content-type", b"application/json"),)
_DONE = b"data: [DONE]\n\n"
# Writing one log probability takes as long as tokenizing this many characters.
_SIZE_OF_LOGPROB = 3
# How long a large reply may keep the event loop at a time.
_TURN_SECONDS = 0.001
# A reply that is complete by this size is sent in one part, with its Content-Length.
_PART_BYTES = 2**18


async def disconnection(receive: Receive) -> None:
    """Returns when the client has left. The request's body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


class GenerationResponse(Response):
    """Streams if it is given a turnstile. All large replies share `encoding_turn`."""

    def __init__(
        self,
        generation: OutputStream,
        writer: ReplyWriter,
        turnstile: WriteLimiter | None,
        encoding_turn: asyncio.Lock,
    ) -> None:
        super().__init__()
        self._generation = generation
        self._writer = writer
        self._turnstile = turnstile
        self._encoding_turn = encoding_turn
        self._client_has_left = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
        try:
            if self._turnstile is not None:
                await self._stream(send, self._turnstile)
            else:
                await self._send_whole(scope, receive, send)
        finally:
            watcher.cancel()
            self._generation.close()

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        await disconnection(receive)
        self._client_has_left = True
        self._generation.cancel()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        answers = await self._generation.read_whole()
        reply = self._writer.whole(answers)
        if self._encoding_work(answers) <= INLINE_SIZE:
            body = to_json(reply)
        else:
            pieces = json_pieces(reply)
            body = await self._encode_part(pieces)
            if len(body) >= _PART_BYTES:
                await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
                await send({"type": "http.response.body", "body": body, "more_body": True})
                await send({"type": "http.response.body", "body": await self._send_parts(send, pieces)})
                return
        await Response(body, media_type="application/json")(scope, receive, send)

    async def _encode_part(self, pieces: Iterator[bytes]) -> bytes:
        """Fewer than _PART_BYTES only at the end. A thread would fight the streams for the GIL instead."""
        part = bytearray()
        while len(part) < _PART_BYTES:
            async with self._encoding_turn:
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

    async def _stream(self, send: Send, turnstile: WriteLimiter) -> None:
        generation, writer = self._generation, self._writer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while True:
                deltas = await generation.read(turnstile)
                is_last = generation.finished
                if self._encoding_work(deltas) <= INLINE_SIZE:
                    events = writer.events(deltas, is_last)
                else:
                    events = await self._send_parts(send, writer.event_pieces(deltas, is_last))
                if is_last:
                    break
                await send({"type": "http.response.body", "body": events, "more_body": True})
        except RelayError as error:
            events = _error_event(error)
        except ClientDisconnect:
            raise
        except Exception:
            log.exception("request %s failed", generation.request_id, extra=generation.origin.log_fields)
            events = _error_event(internal_error(generation.request_id))
        await send({"type": "http.response.body", "body": events + _DONE})


def _error_event(error: RelayError) -> bytes:
    return b"data: %b\n\n" % to_json(error_body(error))
