"""Serves HTTP on a listening socket that other processes may share, and can leave it without a failure."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import time
from collections.abc import Awaitable, Iterator
from typing import Any, NamedTuple

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coordinator.frontend.http.direct_writes import DirectHttpProtocol
from kvrelay_common.tls import Identity

# Longer than clients keep an idle connection, or one could be closed just as it is reused.
_KEEP_ALIVE_SECONDS = 75
# A connection that is in steady use has its next request within this time, and is then told to close.
_IDLE_SECONDS = 5.0


class HeldPorts(NamedTuple):
    """A coordinator's address, which its launcher keeps from one coordinator process to the next."""

    http_socket: socket.socket
    grpc_port: int
    # Where the launcher's nodes join. Each version of the model has its own.
    membership_host: str
    membership_port: int


class HttpListener:
    def __init__(self, app: ASGIApp, listening: socket.socket, identity: Identity | None) -> None:
        self._app = app
        self._socket = listening
        self._is_leaving = False
        self._open_requests = 0
        self._idle_since = 0.0
        self._task: asyncio.Task[None] | None = None
        options: dict[str, Any] = {"lifespan": "off", "ws": "none", "timeout_keep_alive": _KEEP_ALIVE_SECONDS}
        if identity:
            options |= {"ssl_certfile": str(identity.certificate), "ssl_keyfile": str(identity.key)}
        self._server = _Server(
            uvicorn.Config(self, http=DirectHttpProtocol, log_config=None, access_log=False, **options)
        )

    async def start(self) -> None:
        self._task = asyncio.create_task(self._server.serve([self._socket]))
        while not self._server.started and not self._task.done():
            await asyncio.sleep(0)

    async def stop_listening(self) -> None:
        """Leaves new connections to the other processes. Returns once the open ones have no more requests.

        Those are served meanwhile, and each reply tells its client to connect again.
        """
        self._is_leaving, self._idle_since = True, time.monotonic()
        for each in self._server.servers:
            each.close()
        while True:
            await asyncio.sleep(0.2)  # a connection that was just accepted has yet to be counted
            is_idle = not self._open_requests and time.monotonic() - self._idle_since > _IDLE_SECONDS
            if is_idle or not self._server.server_state.connections:
                return

    async def stop(self) -> None:
        self._server.should_exit = self._server.force_exit = True
        if self._task:
            await self._task
        self._socket.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def send_with_close(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"connection", b"close")]
            return send(message)

        is_last = self._is_leaving
        self._open_requests += 1
        try:
            await self._app(scope, receive, send_with_close if is_last else send)
        finally:
            self._open_requests -= 1
            if not is_last:  # its client may send the next request on the same connection
                self._idle_since = time.monotonic()


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # signals belong to whoever runs the coordinator
