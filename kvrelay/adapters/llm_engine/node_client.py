"""An engine's gRPC client for one node. Calls run on the caller's thread, to save a thread switch."""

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
from kvrelay.adapters.llm_engine.errors import finalized, from_node
from kvrelay.adapters.llm_engine.types import Sample
from kvrelay_common.credentials import Credentials
from kvrelay_common.rpc import open_blocking_channel
from kvrelay_proto.epochs import new_epoch
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2, node_pb2_grpc

# Keeps manual work's blocks apart from the coordinator's, so that each stays within its own share.
CACHE_SALT = "kvrelay.llm_engine"
# For a call that a live node answers at once.
RPC_TIMEOUT_SECONDS = 10.0

_CLEANUP_SECONDS = 1.0


def seconds_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.0)


def resolve(future: Future[Sample], outcome: Sample | LLMException) -> bool:
    """A result, a time-out and a completion may race. Only the first is kept, and only it returns True."""
    try:
        future.set_exception(outcome) if isinstance(outcome, LLMException) else future.set_result(outcome)
    except InvalidStateError:
        return False
    return True


class ManualSession:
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
        self._pending_samples: dict[tuple[int, int], Future[Sample]] = {}

    def describe(self) -> node_pb2.NodeInfo:
        self.info = self.call(self.stub.Describe, node_pb2.DescribeRequest(), RPC_TIMEOUT_SECONDS)
        return self.info

    def attach(self, client: node_pb2.ManualClient) -> None:
        request = node_pb2.AttachRequest(owner=self.owner, node_epoch=self.info.epoch, manual=client)
        with self._as_llm_exceptions():
            events = self.stub.Attach(request)
            next(events)
        self._events, self._cluster_id = events, client.cluster_id
        threading.Thread(target=self._read_events, name="kvrelay-engine-events", daemon=True).start()

    def ticket(self, request_id: int | None = None) -> node_pb2.Ticket:
        """Never repeats, so that a late message cannot touch a later request with the caller's same id."""
        serial = next(self._serials)
        request_id, attempt = (serial, 0) if request_id is None else (request_id, serial)
        return node_pb2.Ticket(
            owner=self.owner, node_epoch=self.info.epoch, request_id=request_id, attempt=attempt
        )

    def call(self, method: Callable[..., Any], request: object, timeout: float | None = None) -> Any:
        with self._as_llm_exceptions():
            return method(request, timeout=timeout)

    def clean_up(self, method: Any, *requests: object) -> None:
        """Makes calls after a failure. It never raises, and a stalled node runs them when it resumes."""
        deadline = time.monotonic() + _CLEANUP_SECONDS
        with contextlib.suppress(ValueError, grpc.FutureTimeoutError, grpc.FutureCancelledError):
            calls = [method.future(request) for request in requests]
            for call in calls:
                call.add_done_callback(lambda _: calls)  # gRPC cancels a call that nothing refers to
            for call in calls:
                call.exception(seconds_until(deadline))

    def discard(self, *tickets: node_pb2.Ticket) -> None:
        requests = (node_pb2.CompleteRequestRequest(ticket=ticket) for ticket in tickets)
        self.clean_up(self.stub.CompleteRequest, *requests)

    def complete(self, ticket: node_pb2.Ticket) -> None:
        self.call(self.stub.CompleteRequest, node_pb2.CompleteRequestRequest(ticket=ticket))

    def expect_sample(self, ticket: node_pb2.Ticket) -> Future[Sample]:
        """Call this before RunPrompt, whose first token may arrive before its reply."""
        key = ticket.request_id, ticket.attempt
        future = self._pending_samples[key] = Future()
        future.add_done_callback(lambda _: self._pending_samples.pop(key, None))
        return future

    def check(self) -> None:
        if self._closed or self._lost:
            raise self._unavailable_error()

    def close(self) -> None:
        """Waits briefly for the node to free this engine's share, so that a new engine can use its id."""
        self._closed = True
        if self._events and self._events.cancel():
            deadline = time.monotonic() + _CLEANUP_SECONDS
            with contextlib.suppress(grpc.RpcError):
                while left := seconds_until(deadline):
                    info = self.stub.Describe(node_pb2.DescribeRequest(), timeout=left)
                    if self._cluster_id not in info.manual_cluster_ids:
                        break
                    time.sleep(0.002)
        self._channel.close()

    def _unavailable_error(self) -> LLMException:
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
    def _as_llm_exceptions(self) -> Iterator[None]:
        self.check()
        try:
            yield
        except grpc.RpcError as failure:
            self.check()
            error = RelayError.from_rpc(failure)
            is_absent = error.reason is Reason.NOT_SERVING or failure.code() is grpc.StatusCode.UNIMPLEMENTED
            raise (self._unavailable_error() if is_absent else from_node(error)) from None
        except ValueError:  # how gRPC refuses a call on a channel that has just been closed
            self.check()
            raise

    def _read_events(self) -> None:
        with contextlib.suppress(grpc.RpcError):
            for event in self._events:
                self._handle_event(event)
        self._lost = True
        for future in self._pending_samples.copy().values():
            resolve(future, self._unavailable_error())

    def _handle_event(self, event: node_pb2.NodeEvent) -> None:
        tokens = event.tokens
        for row, key in enumerate(zip(tokens.request_ids, tokens.attempts, strict=True)):
            if future := self._pending_samples.get(key):
                resolve(future, Sample(tokens.token_ids[row], tokens.logits.get(row, b"")))
        for failure in event.failures:
            if future := self._pending_samples.get((failure.request_id, failure.attempt)):
                resolve(future, from_node(RelayError(Reason.numbered(failure.reason), failure.message)))
