"""Sends a generation to an HTTP client, and ends it if the client leaves."""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import Sequence

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from coordinator.generation.answers import Delta
from coordinator.generation.generation import Generation
from coordinator.generation.offload import INLINE_SIZE, offload
from coordinator.generation.turnstile import Turnstile
from coordinator.openai_api.errors import error_body, internal_error
from coordinator.openai_api.reply_writer import ReplyWriter
from kvrelay_proto.errors import RelayError

log = logging.getLogger(__name__)

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Or nginx holds the events back.
    (b"x-accel-buffering", b"no"),
)
_DONE = b"data: [DONE]\n\n"
# Writing one log probability takes as long as tokenizing this many characters.
_SIZE_OF_LOGPROB = 3


class GenerationResponse(Response):
    """Streams if it is given a turnstile."""

    def __init__(self, generation: Generation, writer: ReplyWriter, turnstile: Turnstile | None) -> None:
        super().__init__()
        self._generation = generation
        self._writer = writer
        self._turnstile = turnstile

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
        try:
            if self._turnstile is not None:
                await self._stream(send, self._turnstile)
            else:
                answers = await self._generation.read_whole()
                body = await offload(_encoding_work(answers), lambda: self._writer.whole(answers))
                await Response(body, media_type="application/json")(scope, receive, send)
        finally:
            watcher.cancel()
            self._generation.close()

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._generation.cancel()

    async def _stream(self, send: Send, turnstile: Turnstile) -> None:
        generation, writer = self._generation, self._writer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while True:
                deltas = await generation.read(turnstile)
                is_last = generation.finished
                if (work := _encoding_work(deltas)) <= INLINE_SIZE:
                    events = writer.events(deltas, is_last)
                else:
                    events = await offload(work, functools.partial(writer.events, deltas, is_last))
                if is_last:
                    break
                await send({"type": "http.response.body", "body": events, "more_body": True})
        except RelayError as error:
            events = _error_event(error)
        except Exception:
            log.exception("request %s failed", generation.request_id, extra=generation.origin.log_fields)
            events = _error_event(internal_error(generation.request_id))
        await send({"type": "http.response.body", "body": events + _DONE})


def _error_event(error: RelayError) -> bytes:
    return b"data: %b\n\n" % to_json(error_body(error))


def _encoding_work(deltas: Sequence[Delta]) -> int:
    work = 0
    for delta in deltas:
        work += len(delta.token_ids)
        for entries in (delta.logprobs, delta.prompt.logprobs if delta.is_first else ()):
            if entries:
                work += _SIZE_OF_LOGPROB * len(entries) * (1 + len(entries[0].top_token_ids))
    return work
