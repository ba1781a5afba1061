"""Accepts readers, and serves each one that knows the secret on a thread of its own."""

from __future__ import annotations

import contextlib
import hmac
import logging
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable

from node_runtime.kv_transfer.transports import frames
from node_runtime.kv_transfer.transports.connection import Address, Connection, Wrap, listen
from node_runtime.kv_transfer.transports.errors import TransportError

log = logging.getLogger(__name__)

_MAX_CONNECTIONS = 4096  # a reader may have several
_HELLO_SECONDS = 5.0
# How long a frozen reader may hold a thread in the middle of a reply.
_STALL_SECONDS = 60.0


class Listener:
    """`serve` is called once the secret is checked, and sends `Welcome` when it is ready."""

    def __init__(
        self,
        address: Address,
        serve: Callable[[Connection], None],
        secret: bytes | None = None,
        wrap: Wrap = Connection,
    ) -> None:
        self.secret = secret or secrets.token_bytes(32)
        self._serve = serve
        self._wrap = wrap
        self._socket = listen(address)
        self._socket.setblocking(False)
        self.address = self._socket.getsockname()
        self._threads: dict[Connection, threading.Thread] = {}
        self._threads_lock = threading.Lock()
        # Closing a listening socket does not wake a thread that waits on it.
        self._stop_sender, self._stop_receiver = socket.socketpair()
        self._acceptor = threading.Thread(target=self._accept, name="kv-export", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        """Returns once no thread is serving."""
        self._stop_sender.shutdown(socket.SHUT_WR)
        self._acceptor.join()
        for each in (self._socket, self._stop_sender, self._stop_receiver):
            each.close()
        with self._threads_lock:
            threads = dict(self._threads)
        for connection in threads:
            connection.interrupt()
        for thread in threads.values():
            thread.join()
        del self._serve  # it refers to the region, which must not wait for the cycle collector

    def _accept(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            selector.register(self._stop_receiver, selectors.EVENT_READ)
            while all(key.fileobj is self._socket for key, _ in selector.select()):
                try:
                    self._start_thread(self._wrap(self._socket.accept()[0], _HELLO_SECONDS))
                except (BlockingIOError, ConnectionError):
                    continue
                except (OSError, TransportError) as error:
                    log.warning("cannot accept a KV reader: %s", error)
                    time.sleep(0.1)  # it is probably out of descriptors, and the socket stays readable

    def _start_thread(self, connection: Connection) -> None:
        with self._threads_lock:
            if len(self._threads) >= _MAX_CONNECTIONS:
                _refuse(connection, f"it already has {_MAX_CONNECTIONS} connections")
                connection.close()
                return
            thread = threading.Thread(
                target=self._serve_reader, args=(connection,), name="kv-send", daemon=True
            )
            self._threads[connection] = thread
            thread.start()

    def _serve_reader(self, connection: Connection) -> None:
        try:
            if not hmac.compare_digest(connection.receive(frames.Hello).secret, self.secret):
                raise TransportError("wrong secret")
            if connection.is_with_another_user():
                raise TransportError("its shared memory is private to the user who runs it")
            connection.set_timeout(_STALL_SECONDS)
            self._serve(connection)
        except TransportError as error:
            log.debug("dropped a KV reader: %s", error)
            _refuse(connection, str(error))
        except Exception as error:
            log.exception("serving a KV reader failed")
            _refuse(connection, f"it failed with {type(error).__name__}")
        finally:
            connection.close()
            with self._threads_lock:
                del self._threads[connection]


def _refuse(connection: Connection, reason: str) -> None:
    with contextlib.suppress(TransportError):
        connection.set_timeout(0.1)
        connection.send(frames.Refusal(reason[:200]))
