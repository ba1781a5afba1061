"""Calls in both directions over a link's one gRPC stream."""

from __future__ import annotations

import contextlib
import itertools
import logging
import queue
import threading
from collections.abc import Callable, Iterator

import grpc

from kvrelay.adapters.llm_datadist.status import LLMException, LLMStatusCode, code_2_status
from kvrelay_proto.v1.datadist_pb2 import CacheOffer
from kvrelay_proto.v1.datadist_pb2 import DataDistMessage as Message

log = logging.getLogger(__name__)

# None stands for the end of the stream.
MessageQueue = queue.SimpleQueue[Message | None]


class LinkStream:
    """A call may take as long as it needs while the peer answers pings. Silence ends the stream."""

    def __init__(
        self,
        incoming: Iterator[Message],
        outgoing: MessageQueue,
        cancel: Callable[[], object],
        peer: str,
        timeout: float,
    ) -> None:
        self.ended = False
        self._incoming = incoming
        self._outgoing = outgoing
        self._cancel = cancel
        self._peer = peer
        self._timeout = timeout
        self._call_ids = itertools.count()
        self._replies: dict[int, MessageQueue] = {}
        self._lock = threading.Lock()

    def serve(
        self, handler: Callable[[Message], CacheOffer | None], may_block: Callable[[Message], bool]
    ) -> None:
        """Receives until the stream ends. A call that may block, or call back, gets a thread of its own."""
        try:
            for message in self._incoming:
                if message.is_reply:
                    with self._lock:
                        if reply := self._replies.pop(message.call_id, None):
                            reply.put(message)
                elif may_block(message):
                    threading.Thread(target=self._reply, args=(message, handler), daemon=True).start()
                else:
                    self._reply(message, handler)
        except grpc.RpcError:
            log.info("the link to %s has ended", self._peer)
        finally:
            self.end()

    def call(self, request: Message, timeout: float = 0) -> Message:
        """With a `timeout`, that is all the time that the call gets."""
        reply: MessageQueue = queue.SimpleQueue()
        with self._lock:
            if self.ended:
                raise self.lost()
            request.call_id = next(self._call_ids)
            self._replies[request.call_id] = reply
        self._outgoing.put(request)
        if (message := self._wait(reply, timeout)) is None:
            raise self.lost()
        if message.HasField("failure"):
            failure = message.failure
            raise LLMException(f"{self._peer}: {failure.message}", code_2_status(failure.status))
        return message

    def ping(self) -> None:
        self.call(Message(ping=True), self._timeout)

    def end(self) -> None:
        with self._lock:
            self.ended = True
            while self._replies:
                self._replies.popitem()[1].put(None)
        self._outgoing.put(None)
        self._cancel()

    def lost(self) -> LLMException:
        message = f"the link to {self._peer} has ended. Call link_clusters again"
        return LLMException(message, LLMStatusCode.LLM_NOT_YET_LINK)

    def timed_out(self, seconds: float) -> LLMException:
        """Ends the stream, so that a peer that wakes up cannot act on a call that has been given up."""
        self.end()
        return LLMException(
            f"{self._peer} was silent for {seconds * 1000:g} ms, so the link was dropped. Link again, and "
            "raise sync_kv_timeout if the peer was only busy",
            LLMStatusCode.LLM_TIMEOUT,
        )

    def _wait(self, reply: MessageQueue, timeout: float) -> Message | None:
        while True:
            with contextlib.suppress(queue.Empty):
                return reply.get(timeout=timeout or self._timeout / 4)
            if timeout:
                raise self.timed_out(timeout)
            try:
                self.ping()
            except LLMException as error:
                if error.status_code is LLMStatusCode.LLM_TIMEOUT:
                    raise

    def _reply(self, request: Message, handler: Callable[[Message], CacheOffer | None]) -> None:
        reply = Message(call_id=request.call_id, is_reply=True)
        try:
            if offer := handler(request):
                reply.offer.CopyFrom(offer)
        except LLMException as error:
            reply.failure.status, reply.failure.message = error.status_code, error.message
        except Exception as error:
            log.exception("a call from %s failed", self._peer)
            reply.failure.status = LLMStatusCode.LLM_FAILED
            reply.failure.message = f"{request.WhichOneof('body')} failed: {error}"
        self._outgoing.put(reply)
