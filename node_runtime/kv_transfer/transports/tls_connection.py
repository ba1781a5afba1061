"""Frames over mutual TLS."""

from __future__ import annotations

import contextlib
import socket
import ssl
from collections.abc import Callable

from node_runtime.kv_transfer.transports.connection import Connection, socket_errors


class TlsConnection(Connection):
    """`server_name` is what the peer's certificate must say. The end that accepted gives None."""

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
