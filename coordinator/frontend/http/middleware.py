"""What every HTTP request gets: an id, a limit on its body, and a reply even if its route crashes."""

from __future__ import annotations

import asyncio
import logging
import re
import uuid
from collections.abc import Awaitable

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coordinator import limits
from coordinator.frontend.http.errors import ANTHROPIC_PREFIX, ErrorResponse, internal_error
from coordinator.frontend.tally import Held, Tally
from kvrelay_common.tracing import caller_traceparent

log = logging.getLogger(__name__)

# A caller's id is repeated in a header and in logs, so it is taken only if it is plain.
PLAIN_REQUEST_ID = re.compile(r"[\w.:/=+@-]{1,128}", re.ASCII)
_ID_HEADERS = (b"x-request-id",)
_ANTHROPIC_ID_HEADERS = (*_ID_HEADERS, b"request-id")


class RequestMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._held_body_bytes = Tally(Held.BODY_BYTES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = dict(scope["headers"])
        offered = headers.get(b"x-request-id", b"").decode("latin-1")
        state = scope.setdefault("state", {})
        state["request_id"] = offered if PLAIN_REQUEST_ID.fullmatch(offered) else uuid.uuid4().hex
        caller_traceparent.set(headers.get(b"traceparent", b"").decode("latin-1"))
        declared = headers.get(b"content-length", b"")
        declared_bytes = int(declared) if declared.isdigit() else 0
        received_bytes = 0
        is_uploading = started = False

        async def receive_within_limit() -> Message:
            nonlocal received_bytes, is_uploading
            _check_size(declared_bytes)
            message = await (_unless_stalled(receive) if is_uploading else receive())
            is_uploading = message.get("more_body", False)
            if size := len(message.get("body", b"")):
                received_bytes += size
                self._held_body_bytes.add(size)
                _check_size(received_bytes)
                self._check_room(received_bytes)
            return message

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal started
            if not started:
                started = True
                names = _ANTHROPIC_ID_HEADERS if scope["path"].startswith(ANTHROPIC_PREFIX) else _ID_HEADERS
                ids = ((name, state["request_id"].encode()) for name in names)
                message["headers"] = [*message.get("headers", ()), *ids]
            return send(message)

        try:
            await self._app(scope, receive_within_limit, send_with_id)
        except ClientDisconnect:
            pass
        except Exception:
            if started:
                raise
            log.exception("request %s failed", state["request_id"], extra={"request_id": state["request_id"]})
            await ErrorResponse(internal_error(state["request_id"]))(scope, receive, send_with_id)
        finally:
            self._held_body_bytes.add(-received_bytes)

    def _check_room(self, body_bytes: int) -> None:
        if body_bytes > limits.SMALL_BODY_BYTES and self._held_body_bytes.total > limits.MAX_HELD_BODY_BYTES:
            raise HTTPException(429, "the memory for large request bodies is in use. Try again later.")


async def _unless_stalled(receive: Receive) -> Message:
    seconds = limits.MAX_STALLED_BODY_SECONDS
    try:
        return await asyncio.wait_for(receive(), seconds)
    except asyncio.TimeoutError:
        message = f"no more of the request body came for {seconds} s. Send the request again."
        raise HTTPException(408, message, {"Connection": "close"}) from None


def _check_size(body_bytes: int) -> None:
    if body_bytes > limits.MAX_BODY_BYTES:
        # FastAPI turns any other exception from reading a body into a 400.
        raise HTTPException(413, f"the request body is over the limit of {limits.MAX_BODY_BYTES} bytes.")
