"""The blocking calls under Client, LLM and `kvrelay generate`, with fail-over."""

from __future__ import annotations

import concurrent.futures
import contextlib
import threading
from typing import Any

import grpc

from kvrelay.api.admin_client import none_serves
from kvrelay.api.errors import closed_error
from kvrelay.api.failover import Coordinator, Coordinators, Tries, Urls
from kvrelay.api.results import Chunk, RequestOutput, read_chunk, read_result
from kvrelay.api.stubs import Method, Stubs
from kvrelay.api.transcript import Transcript
from kvrelay_common.client_access import ClientAccess
from kvrelay_common.credentials import Credentials
from kvrelay_common.rpc import open_blocking_channel
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import inference_pb2


class Connection:
    """Every generation starts here."""

    def __init__(self, url: Urls, access: ClientAccess | None = None) -> None:
        self.coordinators = Coordinators(url, access)
        self._stubs: dict[str, Stubs] = {}
        self._lock = threading.Lock()
        errors = []
        for coordinator in self.coordinators.all:
            try:
                coordinator.address().result()
            except RelayError as error:
                errors.append(error)
            else:
                self.coordinators.preferred = coordinator
                return
        raise none_serves(errors)

    @property
    def closed(self) -> bool:
        return self.coordinators.closed.is_set()

    def call(self, method: Method, request: object, only: Coordinator | None = None) -> Any:
        """For a call that is safe to repeat."""
        sender = _Sender(self, Tries(self.coordinators, only=only))
        try:
            while True:
                try:
                    return sender.send(lambda to: method(to).future, request).result()
                except (grpc.RpcError, grpc.FutureCancelledError) as failure:
                    sender.recover(failure)
        finally:
            sender.cancel()

    def call_once(self, method: Method, request: object) -> Any:
        """For a call that changes the cluster. It is not repeated: a failed one may have done so."""
        if len(self.coordinators.all) > 1:  # finds one that answers
            self.call(lambda to: to.inference.GetModel, inference_pb2.GetModelRequest())
        return self.call(method, request, only=self.coordinators.preferred)

    def cancel(self, request: inference_pb2.CancelRequest) -> bool:
        """Only the coordinator that runs a request knows it."""
        errors = []
        for coordinator in self.coordinators.preferred_first():
            try:
                if self.call(lambda to: to.inference.Cancel, request, only=coordinator).cancelled:
                    return True
            except RelayError as error:
                if error.reason is not Reason.NOT_SERVING:
                    raise
                errors.append(error)
        if len(errors) == len(self.coordinators.all):
            raise none_serves(errors)
        return False

    def start(self, request: inference_pb2.GenerateRequest, timeout: float | None = None) -> Running:
        return Running(request, _Sender(self, Tries(self.coordinators, timeout)))

    def stream(self, request: inference_pb2.GenerateRequest, timeout: float | None = None) -> Stream:
        return Stream(request, _Sender(self, Tries(self.coordinators, timeout)))

    def stubs(self, address: str, credentials: Credentials) -> Stubs:
        with self._lock:
            if self.closed:
                raise closed_error()
            if address not in self._stubs:
                self._stubs[address] = Stubs(open_blocking_channel(address, credentials))
            return self._stubs[address]

    def close(self) -> None:
        with self._lock:
            self.coordinators.closed.set()
        for stubs in self._stubs.values():
            stubs.channel.close()


class _Sender:
    """Makes one call's tries. Any thread may cancel it."""

    def __init__(self, connection: Connection, tries: Tries) -> None:
        if connection.closed:
            raise closed_error()
        self.tries = tries
        self.cancelled = False
        self._connection = connection
        self._address = ""
        self._call: Any = None

    @property
    def can_send_at_once(self) -> bool:
        lookup = self.tries.coordinator.address()
        return lookup.done() and not lookup.exception()

    def send(self, method: Method, request: object) -> Any:
        """Starts a try at the next coordinator whose address can be found."""
        while True:
            try:
                self._address = self.tries.coordinator.address().result(self.tries.seconds_left)
                break
            except concurrent.futures.TimeoutError:
                raise self.tries.timed_out() from None
            except RelayError as error:
                self.recover(error)
        start = method(self._connection.stubs(self._address, self.tries.coordinator.credentials))
        try:
            self._call = start(request, timeout=self.tries.seconds_left)
        except ValueError:
            if self._connection.closed:
                raise closed_error() from None
            raise
        if self.cancelled:
            self._call.cancel()
        return self._call

    def recover(self, failure: Exception) -> None:
        """Returns when the next try is due, or raises the error that ends the call."""
        if self.cancelled or not isinstance(failure, grpc.RpcError | RelayError):
            raise RelayError(Reason.REQUEST_CANCELLED, "the request was cancelled.") from None
        self._connection.coordinators.closed.wait(self.tries.move_on(failure, self._address))

    def cancel(self) -> None:
        self.cancelled = True
        if self._call is not None:
            self._call.cancel()


class Running:
    """A request whose answer comes whole. It is tried again whether or not anyone waits for it."""

    def __init__(self, request: inference_pb2.GenerateRequest, sender: _Sender) -> None:
        # Over all tries. Cancelling it cancels the request.
        self.call: concurrent.futures.Future[inference_pb2.GenerateResult] = concurrent.futures.Future()
        self.call.add_done_callback(lambda _: sender.cancel())
        self._request = request
        self._sender = sender
        if sender.can_send_at_once:
            self._try()
        else:
            self._try_on_a_thread()

    def result(self) -> RequestOutput:
        try:
            return read_result(self._request, self.call.result())
        finally:
            self.call.cancel()  # Ctrl-C must not leave the cluster working

    def _try(self, failure: Exception | None = None) -> None:
        try:
            if failure is not None:
                self._sender.recover(failure)
            sent = self._sender.send(lambda to: to.inference.GenerateUnary.future, self._request)
            sent.add_done_callback(self._on_try_end)
        except Exception as error:
            with contextlib.suppress(concurrent.futures.InvalidStateError):  # cancelled meanwhile
                self.call.set_exception(error)

    def _try_on_a_thread(self, failure: Exception | None = None) -> None:
        threading.Thread(target=self._try, args=(failure,), name="kvrelay-retry", daemon=True).start()

    def _on_try_end(self, sent: grpc.Future[inference_pb2.GenerateResult]) -> None:
        """On the thread that delivers all of a channel's results, which must not wait."""
        if sent.cancelled():
            return
        if failure := sent.exception():
            self._try_on_a_thread(failure)
        else:
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                self.call.set_result(sent.result())


class Stream:
    """An answer's chunks as they come. Closing or dropping the stream cancels the request."""

    def __init__(self, request: inference_pb2.GenerateRequest, sender: _Sender) -> None:
        self.request_id = request.request_id
        self._transcript = Transcript(request)
        self._sender = sender
        self._error: RelayError | None = None
        self._replies = self._send() if sender.can_send_at_once else None

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Chunk:
        while not self._sender.cancelled:
            if self._error is not None:
                raise self._error
            try:
                if reply := self._read():
                    self._transcript.add(reply)
                    self._sender.tries.note_progress()
                    return read_chunk(reply)
            except RelayError as error:
                self._error = error
        raise StopIteration

    def close(self) -> None:
        self._sender.cancel()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self) -> Any:
        return self._sender.send(lambda to: to.inference.Generate, self._transcript.request_for_the_rest())

    def _read(self) -> inference_pb2.GenerateReply | None:
        """None if the call broke, and another is due."""
        if self._replies is None:
            self._replies = self._send()
        try:
            return next(self._replies)
        except grpc.RpcError as failure:
            if self._transcript.is_complete:
                raise StopIteration from None
            self._replies = None
            self._sender.recover(failure)
            return None
