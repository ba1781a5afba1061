"""The core of every client: calls and streams that fail over to another coordinator.

It is written once, as coroutines, and does all of its waiting through `Channels`. AsyncClient gives it
grpc.aio's channels, and blocking.py runs the same coroutines without an event loop.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

import grpc

from kvrelay.api.admin_client import none_serves
from kvrelay.api.errors import call_error, closed_error
from kvrelay.api.failover import CoordinatorAddress, Coordinators, Tries, Urls
from kvrelay.api.results import Chunk, RequestOutput, read_chunk, read_result
from kvrelay_common.client_access import ClientAccess
from kvrelay_common.credentials import Credentials
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import (
    admin_pb2_grpc,
    inference_pb2,
    inference_pb2_grpc,
    lora_pb2_grpc,
    profiling_pb2_grpc,
)


class Stubs:
    """A coordinator's services on one channel."""

    def __init__(self, channel: Any) -> None:
        self.channel = channel
        self.inference = inference_pb2_grpc.InferenceStub(channel)
        self.admin = admin_pb2_grpc.AdminStub(channel)
        self.lora = lora_pb2_grpc.LoraStub(channel)
        self.profiling = profiling_pb2_grpc.ProfilingStub(channel)


# Selects an RPC from the stubs of whichever coordinator is tried.
Method = Callable[[Stubs], Any]


class Channels(Protocol):
    """A client's gRPC channels, and the ways to wait for them. Once closed, they raise RelayError."""

    closed: bool

    def stubs(self, address: str, credentials: Credentials) -> Stubs: ...

    async def call(self, rpc: Any, request: object, timeout: float | None) -> Any: ...

    def start_stream(self, rpc: Any, request: object, timeout: float | None, reader: object) -> Any:
        """The call is cancelled when `reader` is collected."""

    async def read(self, call: Any) -> Any:
        """The stream's next reply, or None at its end."""

    async def sleep(self, seconds: float | None, until: Future[Any] | None = None) -> None:
        """Returns early once `until` is done."""

    async def close(self) -> None: ...


class Connection:
    def __init__(self, url: Urls, access: ClientAccess | None, channels: Channels) -> None:
        self.coordinators = Coordinators(url, access)
        self.channels = channels

    async def generate(
        self, request: inference_pb2.GenerateRequest, timeout: float | None = None
    ) -> RequestOutput:
        return read_result(request, await self.call(lambda to: to.inference.GenerateUnary, request, timeout))

    async def call(
        self,
        method: Method,
        request: object,
        timeout: float | None = None,
        only: CoordinatorAddress | None = None,
    ) -> Any:
        """For a call that is safe to repeat."""
        tries = Tries(self.coordinators, timeout, only)
        while True:
            address, stubs = await self.reach(tries)
            try:
                return await self.channels.call(method(stubs), request, tries.seconds_left)
            except grpc.RpcError as failure:
                await self.fail_over(tries, failure, address)

    async def call_once(self, method: Method, request: object) -> Any:
        """For a call that changes the cluster. It is not repeated, because a failed one may have done so."""
        if len(self.coordinators.all) > 1:  # this finds a coordinator that responds
            await self.call(lambda to: to.inference.GetModel, inference_pb2.GetModelRequest())
        return await self.call(method, request, only=self.coordinators.preferred)

    async def call_each(self, method: Method, request: object) -> Any:
        """For a change that every coordinator must make. A failure is raised once all have been asked."""
        replies, errors = [], []
        for coordinator in self.coordinators.all:
            try:
                replies.append(await self.call(method, request, only=coordinator))
            except RelayError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return replies[0]

    async def cancel(self, request: inference_pb2.CancelRequest) -> bool:
        """Asks each coordinator, because only the one that runs a request knows it."""
        errors = []
        for coordinator in self.coordinators.preferred_first():
            try:
                if (await self.call(lambda to: to.inference.Cancel, request, only=coordinator)).cancelled:
                    return True
            except RelayError as error:
                if error.reason is not Reason.NOT_SERVING:
                    raise
                errors.append(error)
        if len(errors) == len(self.coordinators.all):
            raise none_serves(errors)
        return False

    async def reach(self, tries: Tries) -> tuple[str, Stubs]:
        """The next coordinator whose gRPC address can be found."""
        while not self.channels.closed:
            lookup = tries.coordinator.address()
            if not lookup.done():
                await self.channels.sleep(tries.seconds_left, until=lookup)
            if not lookup.done():
                raise tries.timed_out()
            try:
                address = lookup.result()
            except RelayError as error:
                await self.fail_over(tries, error, "")
            else:
                return address, self.channels.stubs(address, tries.coordinator.credentials)
        raise closed_error()

    async def fail_over(self, tries: Tries, failure: grpc.RpcError | RelayError, address: str) -> None:
        """Returns when the next try is due, or raises the error that ends the call."""
        if self.channels.closed:
            raise (failure if isinstance(failure, RelayError) else call_error(failure, address)) from None
        if seconds := tries.move_on(failure, address):
            await self.channels.sleep(seconds)


class AsyncStream:
    """A request's chunks as they arrive. It starts at the first read. Closing or dropping it cancels it."""

    def __init__(
        self, connection: Connection, request: inference_pb2.GenerateRequest, timeout: float | None
    ) -> None:
        self.request_id = request.request_id
        self._connection = connection
        self._transcript = _Transcript(request)
        self._timeout = timeout
        self._tries: Tries | None = None
        self._address = ""
        self._call: Any = None
        self._error: RelayError | None = None
        self._closed = False

    def __aiter__(self) -> AsyncStream:
        return self

    async def __anext__(self) -> Chunk:
        while not self._closed:
            if self._error is not None:
                raise self._error
            try:
                if reply := await self._read():
                    return read_chunk(reply)
            except RelayError as error:
                self._error = error
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self._closed = True
        if (call := self._call) is not None:
            call.cancel()

    async def __aenter__(self) -> AsyncStream:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _start(self) -> Tries:
        """Sends what is left of the request, unless a call is open."""
        tries = self._tries = self._tries or Tries(self._connection.coordinators, self._timeout)
        if self._call is None:
            self._address, stubs = await self._connection.reach(tries)
            self._call = self._connection.channels.start_stream(
                stubs.inference.Generate, self._transcript.request_for_the_rest(), tries.seconds_left, self
            )
            if self._closed:  # by another task or thread, in the meantime
                self._call.cancel()
        return tries

    async def _read(self) -> inference_pb2.GenerateReply | None:
        """None if the call failed and another try is due."""
        tries = await self._start()
        try:
            reply = await self._connection.channels.read(self._call)
        except grpc.RpcError as failure:
            if self._closed or self._transcript.is_complete:
                raise StopAsyncIteration from None
            self._call = None
            await self._connection.fail_over(tries, failure, self._address)
            return None
        except asyncio.CancelledError:
            # grpc.aio raises this for a call that was cancelled, though the reading task was not.
            if self._closed:
                return None
            raise
        if reply is None:
            raise StopAsyncIteration
        self._transcript.add(reply)
        tries.note_progress()
        return reply


class _Transcript:
    """What a stream has delivered, so that another coordinator can resume it."""

    def __init__(self, request: inference_pb2.GenerateRequest) -> None:
        self.is_complete = False
        self._request = request
        self._resume = inference_pb2.Resume()
        self._choices: dict[int, inference_pb2.ReceivedAnswer] = {}

    def add(self, reply: inference_pb2.GenerateReply) -> None:
        if not self._choices:
            self._resume.CopyFrom(reply.resume)
        choice = self._choices.get(reply.index)
        if choice is None:
            choice = self._choices[reply.index] = self._resume.answers.add(index=reply.index)
        choice.token_ids.extend(reply.token_ids)
        if reply.finish_reason:
            choice.finished = True
            self.is_complete = reply.HasField("usage")

    def request_for_the_rest(self) -> inference_pb2.GenerateRequest:
        if not self._choices:
            return self._request
        request = inference_pb2.GenerateRequest(resume=self._resume)
        request.MergeFrom(self._request)
        return request
