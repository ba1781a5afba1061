"""Calls in both directions over one connection, since only one end of a link need listen."""

import concurrent.futures
import contextlib
import itertools
import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from kvrelay.adapters.ascend_status import LLMException, LLMStatusCode
from kvrelay.adapters.llm_datadist.messages import Done, Failure, Ping
from node_runtime.transports import TransportError, frames
from node_runtime.transports.connection import Connection

log = logging.getLogger(__name__)

_MAX_MESSAGE_BYTES = 16 << 20


@dataclass(frozen=True)
class Envelope:
    serial: int
    is_reply: bool
    kind: str
    body: bytes


class Channel:
    """A call may take as long as it needs while the peer answers pings. Silence ends the channel."""

    def __init__(self, connection: Connection, peer: str, timeout: float) -> None:
        self._connection = connection
        self._peer = peer
        self._timeout = timeout
        self._serials = itertools.count()
        self._replies: dict[int, concurrent.futures.Future[Envelope | None]] = {}
        self._replies_lock = threading.Lock()
        self._sending = threading.Lock()
        self._ended = False

    def serve(self, handlers: Mapping[type, Callable[[Any], object]]) -> None:
        """Receives until the channel ends. Each call gets a thread, as its handler may call back."""
        by_name = {kind.__name__: (kind, handler) for kind, handler in handlers.items()}
        by_name[Ping.__name__] = (Ping, lambda _: None)
        try:
            while self._connection.await_more():
                envelope = self._connection.receive(Envelope, _MAX_MESSAGE_BYTES)
                if envelope.is_reply:
                    with self._replies_lock:
                        if reply := self._replies.pop(envelope.serial, None):
                            reply.set_result(envelope)
                else:
                    arguments = (envelope, by_name.get(envelope.kind))
                    threading.Thread(target=self._answer, args=arguments, daemon=True).start()
        except TransportError as error:
            log.info("the link to %s broke: %s", self._peer, error)
        finally:
            self.end()
            with self._sending:
                self._connection.close()

    def call(self, request: object, expected: type[frames.Message], timeout: float = 0) -> frames.Message:
        """With a `timeout`, that is all the time that the call gets."""
        serial = next(self._serials)
        reply: concurrent.futures.Future[Envelope | None] = concurrent.futures.Future()
        with self._replies_lock:
            if self._ended:
                raise self.lost()
            self._replies[serial] = reply
        self._send(serial, request, is_reply=False)
        while not concurrent.futures.wait([reply], timeout or self._timeout / 4).done:
            if timeout:
                raise self.timed_out(timeout)
            try:
                self.ping()
            except LLMException as error:
                if error.status_code is LLMStatusCode.LLM_TIMEOUT:
                    raise
        if not (envelope := reply.result()):
            raise self.lost()
        try:
            if envelope.kind == Failure.__name__:
                failure = frames.decode(envelope.body, Failure)
                raise LLMException(f"{self._peer}: {failure.message}", LLMStatusCode(failure.status))
            return frames.decode(envelope.body, expected)
        except (TransportError, ValueError) as error:
            raise LLMException(f"{self._peer} gave a reply that this release cannot read: {error}") from None

    def ping(self) -> None:
        self.call(Ping(), Done, self._timeout)

    @property
    def ended(self) -> bool:
        return self._ended

    def end(self) -> None:
        with self._replies_lock:
            self._ended = True
            while self._replies:
                self._replies.popitem()[1].set_result(None)
        self._connection.interrupt()

    def lost(self) -> LLMException:
        message = f"the link to {self._peer} has ended. Call link_clusters again"
        return LLMException(message, LLMStatusCode.LLM_NOT_YET_LINK)

    def timed_out(self, seconds: float) -> LLMException:
        """Ends the channel, so that a peer that wakes up cannot act on a call that has been given up."""
        self.end()
        return LLMException(
            f"{self._peer} was silent for {seconds * 1000:g} ms, so the link was dropped. Link again, and "
            "raise sync_kv_timeout if the peer was only busy",
            LLMStatusCode.LLM_TIMEOUT,
        )

    def _answer(self, envelope: Envelope, route: tuple[type, Callable[[Any], object]] | None) -> None:
        try:
            if not route:
                raise LLMException(f"there is no call {envelope.kind}", LLMStatusCode.LLM_FEATURE_NOT_ENABLED)
            answer = route[1](frames.decode(envelope.body, route[0])) or Done()
        except LLMException as error:
            answer = Failure(error.status_code.value, error.message)
        except Exception as error:
            log.exception("a call from %s failed", self._peer)
            answer = Failure(LLMStatusCode.LLM_FAILED.value, f"{envelope.kind} failed: {error}")
        with contextlib.suppress(LLMException):
            self._send(envelope.serial, answer, is_reply=True)

    def _send(self, serial: int, message: object, is_reply: bool) -> None:
        envelope = Envelope(serial, is_reply, type(message).__name__, frames.encode(message))
        try:
            with self._sending:
                self._connection.send(envelope)
        except TransportError:
            self.end()
            raise self.lost() from None
