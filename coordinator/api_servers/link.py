"""Ordered messages and calls between the coordinator and one of its API servers, over a socket pair."""

from __future__ import annotations

import asyncio
import inspect
import itertools
import socket
from collections.abc import Awaitable
from typing import Any, cast

from coordinator.api_servers.codec import decode, encode
from coordinator.job import internal_error
from kvrelay_proto.errors import Reason, RelayError

_LENGTH_BYTES = 8
_REPLY = ""


class Link(asyncio.Protocol):
    """A message named `x` calls the peer's `on_x`. What is said in one turn of the loop shares a write."""

    def __init__(self, handler: object) -> None:
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._handler = handler
        self._transport: asyncio.Transport | None = None
        self._unsent: list[list[Any]] = []
        self._unread = bytearray()
        self._numbers = itertools.count(1)
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def open(self, connection: socket.socket) -> None:
        await self._loop.create_unix_connection(lambda: self, sock=connection)

    def tell(self, name: str, *arguments: object) -> None:
        """Does nothing once the link has closed."""
        self._queue(name, 0, *arguments)

    async def call(self, name: str, *arguments: object) -> Any:
        """Raises the peer's RelayError, or NOT_SERVING if the link closes. Cancelling leaves the peer be."""
        if self.closed.done():
            raise _closed()
        number = next(self._numbers)
        reply = self._replies[number] = self._loop.create_future()
        self._queue(name, number, *arguments)
        try:
            return await reply
        finally:
            del self._replies[number]

    def close(self) -> None:
        """The peer first hears all that has been said."""
        self.flush()
        if self._transport:
            self._transport.close()

    def abort(self) -> None:
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.flush()

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set_result(None)
        self._unsent.clear()
        for reply in self._replies.values():
            if not reply.done():
                reply.set_exception(_closed())

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= (end := _LENGTH_BYTES + int.from_bytes(unread[:_LENGTH_BYTES], "little")):
            messages = decode(unread[_LENGTH_BYTES:end])
            del unread[:end]
            for message in messages:
                self._take(*message)

    def flush(self) -> None:
        if self._unsent and self._transport and not self._transport.is_closing():
            data, self._unsent = encode(self._unsent), []
            self._transport.write(len(data).to_bytes(_LENGTH_BYTES, "little") + data)

    def _queue(self, name: str, number: int, *arguments: object) -> None:
        """`number` is the call's, or 0 if no reply is wanted."""
        if not self.closed.done():
            if not self._unsent:
                self._loop.call_soon(self.flush)
            self._unsent.append([name, number, *arguments])

    def _take(self, name: str, number: int, *arguments: Any) -> None:
        if name == _REPLY:
            if (reply := self._replies.get(number)) and not reply.done():
                result, error = arguments
                reply.set_exception(error) if error else reply.set_result(result)
            return
        try:
            result = getattr(self._handler, f"on_{name}")(*arguments)
        except Exception as error:
            self._refuse(number, error)
            return
        if inspect.iscoroutine(result):
            task = self._loop.create_task(self._reply_later(number, result))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        else:
            self._reply(number, result)

    async def _reply_later(self, number: int, result: Awaitable[object]) -> None:
        try:
            self._reply(number, await result)
        except Exception as error:
            self._refuse(number, error)

    def _refuse(self, number: int, error: Exception) -> None:
        self._reply(number, None, error if isinstance(error, RelayError) else internal_error(error))

    def _reply(self, number: int, result: object, error: RelayError | None = None) -> None:
        if number:
            self._queue(_REPLY, number, result, error)


def _closed() -> RelayError:
    return RelayError(Reason.NOT_SERVING, "a process of the coordinator has stopped. Try again.")
