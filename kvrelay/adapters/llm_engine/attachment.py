"""A manual client's hold on one node. Calls run on the caller's thread, so a step crosses no other."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from typing import Any

import grpc

from kvrelay.adapters.ascend_status import LLMException
from kvrelay.adapters.llm_engine.failures import finalized, from_node
from kvrelay.adapters.llm_engine.results import Draw
from kvrelay_proto.credentials import Credentials
from kvrelay_proto.epochs import new_epoch
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.rpc import open_blocking_channel
from kvrelay_proto.v1 import node_pb2, node_pb2_grpc

# Keeps manual work's blocks apart from the coordinator's, so that each stays within its own share.
CACHE_SALT = "kvrelay.llm_engine"
# For a call that a live node answers at once.
ANSWER_SECONDS = 10.0

_TIDY_SECONDS = 1.0


def seconds_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.0)


def resolve(future: Future[Draw], outcome: Draw | LLMException) -> bool:
    """A result, a time-out and a completion may race. The first counts, and gets True."""
    try:
        future.set_exception(outcome) if isinstance(outcome, LLMException) else future.set_result(outcome)
    except InvalidStateError:
        return False
    return True


class Attachment:
    """Call `attach`, and always `close`."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        self.address = address
        self.credentials = credentials
        self.owner = new_epoch()
        self.info = node_pb2.NodeInfo()
        self._channel = open_blocking_channel(address, credentials)
        self.stub = node_pb2_grpc.NodeStub(self._channel)
        self._events: Any = None
        self._cluster_id: int | None = None
        self._closed = False
        self._lost = False
        self._serials = itertools.count(1)
        self._draws: dict[tuple[int, int], Future[Draw]] = {}

    def describe(self) -> node_pb2.NodeInfo:
        self.info = self.call(self.stub.Describe, node_pb2.DescribeRequest(), ANSWER_SECONDS)
        return self.info

    def attach(self, client: node_pb2.ManualClient) -> None:
        request = node_pb2.AttachRequest(owner=self.owner, node_epoch=self.info.epoch, manual=client)
        with self._translated():
            events = self.stub.Attach(request)
            next(events)
        self._events, self._cluster_id = events, client.cluster_id
        threading.Thread(target=self._listen, name="kvrelay-engine-events", daemon=True).start()

    def ticket(self, request_id: int | None = None) -> node_pb2.Ticket:
        """Never repeats, so that a late message cannot touch a later request with the caller's same id."""
        serial = next(self._serials)
        request_id, attempt = (serial, 0) if request_id is None else (request_id, serial)
        return node_pb2.Ticket(
            owner=self.owner, node_epoch=self.info.epoch, request_id=request_id, attempt=attempt
        )

    def call(self, method: Callable[..., Any], request: object, timeout: float | None = None) -> Any:
        with self._translated():
            return method(request, timeout=timeout)

    def undo(self, method: Any, *requests: object) -> None:
        """For clearing up after a failure: it never raises, and a stalled node gets it when it wakes."""
        deadline = time.monotonic() + _TIDY_SECONDS
        with contextlib.suppress(ValueError, grpc.FutureTimeoutError, grpc.FutureCancelledError):
            calls = [method.future(request) for request in requests]
            for call in calls:
                call.add_done_callback(lambda _: calls)  # gRPC cancels a call that nothing refers to
            for call in calls:
                call.exception(seconds_until(deadline))

    def discard(self, *tickets: node_pb2.Ticket) -> None:
        requests = (node_pb2.CompleteRequestRequest(ticket=ticket) for ticket in tickets)
        self.undo(self.stub.CompleteRequest, *requests)

    def complete(self, ticket: node_pb2.Ticket) -> None:
        self.call(self.stub.CompleteRequest, node_pb2.CompleteRequestRequest(ticket=ticket))

    def expect_draw(self, ticket: node_pb2.Ticket) -> Future[Draw]:
        """Call before the RunPrompt that draws it."""
        key = ticket.request_id, ticket.attempt
        future = self._draws[key] = Future()
        future.add_done_callback(lambda _: self._draws.pop(key, None))
        return future

    def check(self) -> None:
        if self._closed or self._lost:
            raise self._absence()

    def close(self) -> None:
        """Waits a moment for the node to let go, so that another engine can take this one's place."""
        self._closed = True
        if self._events and self._events.cancel():
            deadline = time.monotonic() + _TIDY_SECONDS
            with contextlib.suppress(grpc.RpcError):
                while left := seconds_until(deadline):
                    info = self.stub.Describe(node_pb2.DescribeRequest(), timeout=left)
                    if self._cluster_id not in info.manual_cluster_ids:
                        break
                    time.sleep(0.002)
        self._channel.close()

    def _absence(self) -> LLMException:
        if self._closed:
            return finalized()
        if not self._events:
            return LLMException(
                f"no kvrelay node answers at {self.address}. Check the address, and kvrelay.TlsDir."
            )
        return LLMException(
            f"the node at {self.address} has gone, and its KV with it. Finalize the engine and make another."
        )

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        self.check()
        try:
            yield
        except grpc.RpcError as failure:
            self.check()
            error = RelayError.from_rpc(failure)
            is_absent = error.reason is Reason.NOT_SERVING or failure.code() is grpc.StatusCode.UNIMPLEMENTED
            raise (self._absence() if is_absent else from_node(error)) from None
        except ValueError:  # how gRPC refuses a call on a channel that has just been closed
            self.check()
            raise

    def _listen(self) -> None:
        with contextlib.suppress(grpc.RpcError):
            for event in self._events:
                self._take(event)
        self._lost = True
        for future in self._draws.copy().values():
            resolve(future, self._absence())

    def _take(self, event: node_pb2.NodeEvent) -> None:
        tokens = event.tokens
        for row, key in enumerate(zip(tokens.request_ids, tokens.attempts, strict=True)):
            if future := self._draws.get(key):
                resolve(future, Draw(tokens.token_ids[row], tokens.logits.get(row, b"")))
        for failure in event.failures:
            if future := self._draws.get((failure.request_id, failure.attempt)):
                resolve(future, from_node(RelayError(Reason.numbered(failure.reason), failure.message)))
