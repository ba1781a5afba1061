"""KvExport.Read between nodes on one host: the same messages, on a Unix socket.

gRPC passes a message through several threads at each end, and waking them takes longer than a hand-off's
copy. With a socket, one event loop wakes the other directly.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import logging
import secrets
import socket
import struct
import sys
from collections.abc import AsyncIterator, Awaitable, Callable

from google.protobuf.message import DecodeError

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2
from node_runtime.kv_transfer.transports.connection import is_with_another_user

log = logging.getLogger(__name__)

# A frame's kind and length. The receiver sends the secret first, and the sender may end with a failure.
_PREFIX = struct.Struct("<BI")
_SECRET, _MESSAGE, _FAILURE = range(3)
_MAX_RECEIVER_BYTES = 1 << 20
_MAX_SENDER_BYTES = 64 << 20
_SECRET_SECONDS = 5.0

_Send = Callable[[node_pb2.LenderMessage], Awaitable[None]]
_SendNow = Callable[[node_pb2.LenderMessage], None]
ServeRead = Callable[[AsyncIterator[node_pb2.ReaderMessage], _Send, _SendNow], Awaitable[None]]


class _Framing:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        # Otherwise uvloop holds a write back until the loop's other callbacks have run.
        writer.transport.set_write_buffer_limits(0)

    @property
    def is_closed(self) -> bool:
        return self._writer.is_closing() or self._reader.at_eof()

    def send(self, kind: int, payload: bytes) -> None:
        """Never waits. A frozen peer can leave at most one lease's offers unread."""
        if not self._writer.is_closing():
            self._writer.write(_PREFIX.pack(kind, len(payload)) + payload)

    async def receive(self, max_bytes: int) -> tuple[int, bytes] | None:
        """Returns None once the peer has gone, or has sent an invalid frame."""
        with contextlib.suppress(asyncio.IncompleteReadError, OSError):
            kind, length = _PREFIX.unpack(await self._reader.readexactly(_PREFIX.size))
            if length <= max_bytes:
                return kind, await self._reader.readexactly(length)
        return None

    def close(self) -> None:
        self._writer.close()


class SocketCall:
    """The receiver's end, which is used like a gRPC call."""

    def __init__(self, stream: socket.socket, secret: bytes) -> None:
        self._stream: socket.socket | None = stream  # until the first write hands it to the loop
        self._secret = secret
        self._framing: _Framing | None = None

    async def write(self, message: node_pb2.ReaderMessage) -> None:
        if stream := self._stream:
            self._stream = None
            with contextlib.suppress(OSError):  # the next read reports it
                self._framing = _Framing(*await asyncio.open_unix_connection(sock=stream))
                self._framing.send(_SECRET, self._secret)
        if self._framing:
            self._framing.send(_MESSAGE, message.SerializeToString())

    async def read(self) -> node_pb2.LenderMessage:
        frame = await self._framing.receive(_MAX_SENDER_BYTES) if self._framing else None
        if not frame:
            raise RelayError(Reason.NOT_SERVING, "its lease socket was closed.")
        kind, payload = frame
        if kind != _MESSAGE:
            failure = node_pb2.RequestFailure.FromString(payload)
            raise RelayError(Reason.numbered(failure.reason), failure.message)
        return node_pb2.LenderMessage.FromString(payload)

    def done(self) -> bool:
        return self._framing.is_closed if self._framing else not self._stream

    def cancel(self) -> None:
        if held := self._stream or self._framing:
            held.close()
        self._stream = None


def open_call(place: node_pb2.LeaseSocket) -> SocketCall | None:
    """None if the socket is out of reach, as from another container, or is another user's."""
    stream = None
    with contextlib.suppress(OSError):
        if place.path:
            stream = socket.socket(socket.AF_UNIX)
            stream.setblocking(False)
            stream.connect(place.path)
            # Any user may bind the name of a sender that has died.
            if not is_with_another_user(stream):
                return SocketCall(stream, place.secret)
    if stream:
        stream.close()
    return None


@contextlib.asynccontextmanager
async def serve_lease_socket(serve_read: ServeRead) -> AsyncIterator[node_pb2.LeaseSocket | None]:
    """Only on Linux, where a socket needs no file that a killed node would leave behind."""
    place = node_pb2.LeaseSocket(
        path=f"\0kvrelay-{secrets.token_hex(16)}".encode(), secret=secrets.token_bytes(32)
    )
    calls: dict[asyncio.Task[None], _Framing] = {}

    def admit(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        framing = _Framing(reader, writer)
        call = asyncio.create_task(_serve_call(framing, place.secret, serve_read))
        calls[call] = framing
        call.add_done_callback(lambda ended: calls.pop(ended).close())

    server = None
    if sys.platform == "linux":
        try:
            listening = socket.create_server(place.path, family=socket.AF_UNIX)  # type: ignore[arg-type]
            server = await asyncio.start_unix_server(admit, sock=listening)
        except OSError as error:
            log.warning("cannot listen on a Unix socket, so leases will go by gRPC: %s", error)
    try:
        yield place if server else None
    finally:
        if server:
            server.close()
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)


async def _serve_call(framing: _Framing, secret: bytes, serve_read: ServeRead) -> None:
    async def messages() -> AsyncIterator[node_pb2.ReaderMessage]:
        with contextlib.suppress(DecodeError):
            while frame := await framing.receive(_MAX_RECEIVER_BYTES):
                yield node_pb2.ReaderMessage.FromString(frame[1])

    def send_now(message: node_pb2.LenderMessage) -> None:
        framing.send(_MESSAGE, message.SerializeToString())

    async def send(message: node_pb2.LenderMessage) -> None:
        send_now(message)

    try:
        first = await asyncio.wait_for(framing.receive(len(secret)), _SECRET_SECONDS)
        if not first or not hmac.compare_digest(first[1], secret):
            raise RelayError(Reason.UNAUTHENTICATED, "the lease socket was given a wrong secret.")
        await serve_read(messages(), send, send_now)
        return
    except asyncio.TimeoutError:
        return
    except RelayError as error:
        failure = error
    except Exception as error:
        log.exception("serving a lease failed")
        failure = RelayError(Reason.INTERNAL_ERROR, f"Read failed: {type(error).__name__}")
    report = node_pb2.RequestFailure(reason=failure.reason.number, message=failure.message)
    framing.send(_FAILURE, report.SerializeToString())
