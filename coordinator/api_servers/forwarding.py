"""Passes whatever is not inference from an API server to the coordinator, which checks its key."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any

import grpc
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coordinator.api_servers.link import Link
from coordinator.frontend.http.errors import ErrorResponse
from kvrelay_proto.errors import RelayError

# These members of a scope belong to the process that made it.
_NOT_FORWARDED = ("extensions", "state")


class HttpForwarder:
    """The API server's end. The coordinator's app calls the request's `receive` and `send` over the link."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._numbers = itertools.count()
        self._requests: dict[int, tuple[Receive, Send]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        number, has_started = next(self._numbers), False

        async def watched_send(message: Message) -> None:
            nonlocal has_started
            has_started = True
            await send(message)

        self._requests[number] = receive, watched_send
        try:
            await self._link.call(
                "http", number, {name: each for name, each in scope.items() if name not in _NOT_FORWARDED}
            )
        except RelayError as error:
            if not has_started:
                await ErrorResponse(error)(scope, receive, send)
        finally:
            del self._requests[number]

    async def receive(self, number: int) -> Message:
        return await self._requests[number][0]() if number in self._requests else _disconnect()

    async def send(self, number: int, message: Message) -> None:
        if number in self._requests:
            await self._requests[number][1](message)


async def serve_forwarded(app: ASGIApp, link: Link, number: int, scope: Scope) -> None:
    """The coordinator's end. To the app, a server that has died is a client that has left."""

    async def receive() -> Message:
        try:
            return await link.call("http_receive", number)
        except RelayError:
            return _disconnect()

    async def send(message: Message) -> None:
        with contextlib.suppress(RelayError):
            await link.call("http_send", number, message)

    await app(scope, receive, send)


def _disconnect() -> Message:
    return {"type": "http.disconnect"}


class GrpcForwarder(grpc.GenericRpcHandler):
    """Takes every call that no earlier handler has, and does not parse its messages."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._channel = channel

    def service(self, handler_call_details: Any) -> Any:
        # Only reflection streams its requests. grpc.aio loses the status of a stream that is refused while
        # it writes, and one reply looks like a stream of one.
        method = handler_call_details.method
        streams_requests = method.startswith("/grpc.reflection.")
        start: Any = self._channel.stream_stream if streams_requests else self._channel.unary_stream

        async def forward(request: object, context: Any) -> None:
            call = start(method)(
                request, metadata=context.invocation_metadata(), timeout=context.time_remaining()
            )
            try:
                async for reply in call:
                    await context.write(reply)
            except grpc.aio.AioRpcError as error:
                await context.abort(error.code(), error.details(), tuple(error.trailing_metadata() or ()))
            finally:
                call.cancel()

        if streams_requests:
            return grpc.stream_stream_rpc_method_handler(forward)
        return grpc.unary_stream_rpc_method_handler(forward)
