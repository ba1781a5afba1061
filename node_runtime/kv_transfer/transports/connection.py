"""Sends and receives frames over a stream socket, with or without mutual TLS."""

from __future__ import annotations

import contextlib
import os
import socket
import ssl
import struct
import threading
import time
from collections.abc import Callable, Iterator

from node_runtime.kv_transfer.transports import frames
from node_runtime.kv_transfer.transports.errors import TransportError, TransportTimeout

# A host and a port, or the path of a Unix socket.
Address = tuple[str, int] | str
# Makes a connection from a socket and a time-out.
Wrap = Callable[[socket.socket, float], "Connection"]


def listen(address: Address) -> socket.socket:
    if isinstance(address, str):
        return socket.create_server(address, family=socket.AF_UNIX)  # type: ignore[arg-type]
    family, *_, place = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
    both_families = place[0] == "::" and socket.has_dualstack_ipv6()  # like the node's gRPC port
    return socket.create_server(address, family=family, dualstack_ipv6=both_families)


def dial(
    address: Address, timeout: float, local_host: str | None = None, wrap: Wrap | None = None
) -> Connection:
    try:
        if not isinstance(address, str):
            local = (local_host, 0) if local_host else None
            return (wrap or Connection)(socket.create_connection(address, timeout, local), timeout)
        stream = socket.socket(socket.AF_UNIX)
        try:
            stream.settimeout(timeout)
            stream.connect(address)
            return Connection(stream, timeout)
        except OSError:
            stream.close()
            raise
    except (OSError, OverflowError, ValueError) as error:
        place = "its Unix socket" if isinstance(address, str) else f"{address[0]} port {address[1]}"
        kind = TransportTimeout if isinstance(error, TimeoutError) else TransportError
        raise kind(f"cannot reach the peer at {place}: {error}") from None


def is_with_another_user(stream: socket.socket) -> bool:
    """Only Linux reports a Unix socket's peer. Elsewhere, the mode of its folder keeps other users out."""
    if stream.family != socket.AF_UNIX or not hasattr(socket, "SO_PEERCRED"):
        return False
    _, user, _ = struct.unpack("iII", stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user != os.geteuid())


class Connection:
    """Fails with TransportError, and with TransportTimeout after `timeout` seconds without progress."""

    def __init__(self, stream: socket.socket, timeout: float) -> None:
        self._stream = stream
        self._closing = threading.Lock()
        stream.setblocking(True)
        if stream.family != socket.AF_UNIX:
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.set_timeout(timeout)

    def set_timeout(self, timeout: float) -> None:
        # With the kernel's time-out, one call moves a whole frame. Python's would retake the GIL for each
        # socket buffer. The kernel's counts from the start of a call, so it is set shorter and retried.
        self._timeout = timeout
        tick = struct.pack("ll", *divmod(max(int(min(timeout / 8, 60) * 1e6), 1000), 1_000_000))
        with socket_errors():
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                self._stream.setsockopt(socket.SOL_SOCKET, option, tick)

    def hosts(self) -> tuple[str, str]:
        """This end's address, and the peer's."""
        with socket_errors():
            return self._stream.getsockname()[0], self._stream.getpeername()[0]

    def is_with_another_user(self) -> bool:
        with socket_errors():
            return is_with_another_user(self._stream)

    def handshake(self, secret: bytes) -> None:
        self.send(frames.Hello(secret))
        self.receive(frames.Welcome)

    def send(self, message: object) -> None:
        self._move([memoryview(frames.build_frame(message))], self._send_some)

    def receive(
        self, expected: type[frames.Message], max_bytes: int = frames.SMALL_MESSAGE_BYTES
    ) -> frames.Message:
        prefix = frames.parse_prefix(self._receive_bytes(frames.PREFIX_BYTES), max_bytes)
        return frames.parse_message(prefix, self._receive_bytes(prefix.message_bytes), expected)

    def send_data(self, buffers: list[memoryview]) -> None:
        header = frames.Data(sum(map(len, buffers)), frames.checksum_of(buffers))
        self._move([memoryview(frames.build_frame(header)), *buffers], self._send_some)

    def receive_data(self, buffers: list[memoryview]) -> None:
        header, room = self.receive(frames.Data), sum(map(len, buffers))
        if header.nbytes != room:
            raise TransportError(f"expected a frame of {room} bytes, but got one of {header.nbytes}")
        self._move(buffers, self._receive_some)
        if frames.checksum_of(buffers) != header.checksum:
            raise TransportError(
                "a data frame failed its checksum: it was damaged on the way, or written while it was sent"
            )

    def send_descriptor(self, descriptor: int) -> None:
        self._retry(lambda: socket.send_fds(self._stream, [b"\0"], [descriptor]))

    def receive_descriptor(self) -> int:
        descriptors: list[int] = []

        def attempt() -> int:
            marker, received, _, _ = socket.recv_fds(self._stream, 1, 1)
            descriptors.extend(received)
            return len(marker)

        self._retry(attempt)
        if not descriptors:
            raise TransportError("the exporter's descriptor did not arrive; raise `ulimit -n`")
        return descriptors[0]

    def await_more(self) -> bool:
        """Waits, with no time-out, for the peer to send something. Returns False if it hangs up."""
        while True:
            try:
                return bool(self._stream.recv(1, socket.MSG_PEEK))
            except BlockingIOError:
                continue
            except OSError:
                return False

    def interrupt(self) -> None:
        """Fails whatever another thread is doing on this connection."""
        with self._closing, contextlib.suppress(OSError):
            self._stream.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._closing:
            self._stream.close()

    def _receive_bytes(self, count: int) -> bytes:
        buffer = bytearray(count)
        self._move([memoryview(buffer)], self._receive_some)
        return bytes(buffer)

    def _send_some(self, buffers: list[memoryview]) -> int:
        return self._stream.sendmsg(buffers)

    def _receive_some(self, buffers: list[memoryview]) -> int:
        return self._stream.recvmsg_into(buffers, 0, socket.MSG_WAITALL)[0]

    def _move(self, buffers: list[memoryview], move_some: Callable[[list[memoryview]], int]) -> None:
        left = sum(map(len, buffers))
        while True:
            moved = self._retry(lambda: move_some(buffers))  # noqa: B023
            left -= moved
            if not left:
                return
            buffers = _after(buffers, moved)

    def _retry(self, attempt: Callable[[], int]) -> int:
        deadline = time.monotonic() + self._timeout
        with socket_errors():
            while True:
                with contextlib.suppress(BlockingIOError):
                    if moved := attempt():
                        return moved
                    raise TransportError("the connection was closed")
                if time.monotonic() >= deadline:
                    raise TransportTimeout(f"the peer was silent for {self._timeout:g} s")


def _after(buffers: list[memoryview], skipped: int) -> list[memoryview]:
    index = 0
    while skipped >= len(buffers[index]):
        skipped -= len(buffers[index])
        index += 1
    return [buffers[index][skipped:], *buffers[index + 1 :]]


@contextlib.contextmanager
def socket_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TransportError(f"the connection was lost: {error}") from None


class TlsConnection(Connection):
    """`server_name` is the name that the peer's certificate must have. It is None at the accepting end."""

    _stream: ssl.SSLSocket

    def __init__(
        self, stream: socket.socket, timeout: float, context: ssl.SSLContext, server_name: str | None = None
    ) -> None:
        with stream, socket_errors():
            # The handshake comes with the first frame, so a slow peer holds up only its own thread.
            secured = context.wrap_socket(
                stream, not server_name, do_handshake_on_connect=False, server_hostname=server_name
            )
        self._peeked = b""
        super().__init__(secured, timeout)

    def set_timeout(self, timeout: float) -> None:
        # The ssl module retries for ever after the kernel's time-out, so Python's is used.
        self._timeout = timeout
        with socket_errors():
            self._stream.settimeout(min(timeout / 8, 60))

    def await_more(self) -> bool:
        while not self._peeked:
            try:
                self._peeked = self._stream.recv(1)
                break
            except TimeoutError as error:
                if error.errno:  # the kernel has given the connection up
                    break
            except OSError:
                break
        return bool(self._peeked)

    def interrupt(self) -> None:
        # SSLSocket's own shutdown drops the TLS state under the thread that is using it.
        with self._closing, contextlib.suppress(OSError):
            socket.socket.shutdown(self._stream, socket.SHUT_RDWR)

    def _send_some(self, buffers: list[memoryview]) -> int:
        return _until_blocked(self._stream.send, buffers)

    def _receive_some(self, buffers: list[memoryview]) -> int:
        if self._peeked:
            next(filter(len, buffers))[:1], self._peeked = self._peeked, b""
            return 1
        return _until_blocked(self._stream.recv_into, buffers)


def _until_blocked(move: Callable[[memoryview], int], buffers: list[memoryview]) -> int:
    """TLS moves one buffer, or one record of it, in a call."""
    total = 0
    for buffer in buffers:
        while len(buffer):
            try:
                moved = move(buffer)
            except TimeoutError:
                if total:
                    return total
                raise BlockingIOError from None
            if not moved:
                return total
            total, buffer = total + moved, buffer[moved:]
    return total
