"""The calls under AsyncClient, each going on at another coordinator if it must."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from typing import Any

import grpc

from kvrelay.api.admin_client import none_serves
from kvrelay.api.errors import closed_error
from kvrelay.api.failover import Coordinator, Coordinators, Tries, Urls
from kvrelay.api.results import Chunk, read_chunk
from kvrelay.api.stubs import Method, Stubs
from kvrelay.api.transcript import Transcript
from kvrelay_common.client_access import ClientAccess
from kvrelay_common.credentials import Credentials
from kvrelay_common.rpc import open_channel
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import inference_pb2


class AsyncConnection:
    """Connection's calls as coroutines. It connects at the first."""

    def __init__(self, url: Urls, access: ClientAccess | None = None) -> None:
        self.coordinators = Coordinators(url, access)
        self._stubs: dict[str, Stubs] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    @property
    def closed(self) -> bool:
        return self.coordinators.closed.is_set()

    async def call(
        self, method: Method, request: object, timeout: float | None = None, only: Coordinator | None = None
    ) -> Any:
        tries = Tries(self.coordinators, timeout, only)
        while True:
            address, stubs = await self.reach(tries)
            try:
                return await method(stubs)(request, timeout=tries.seconds_left)
            except grpc.RpcError as failure:
                await asyncio.sleep(tries.move_on(failure, address))
            except asyncio.CancelledError:
                if self.closed:
                    raise closed_error() from None
                raise

    async def call_once(self, method: Method, request: object) -> Any:
        if len(self.coordinators.all) > 1:  # finds one that answers
            await self.call(lambda to: to.inference.GetModel, inference_pb2.GetModelRequest())
        return await self.call(method, request, only=self.coordinators.preferred)

    async def cancel(self, request: inference_pb2.CancelRequest) -> bool:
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
        """The next coordinator whose address can be found."""
        while not self.closed:
            lookup = tries.coordinator.address()
            try:
                if not lookup.done():
                    await asyncio.wait_for(asyncio.wrap_future(lookup), tries.seconds_left)
                address = lookup.result()
            except asyncio.TimeoutError:
                raise tries.timed_out() from None
            except RelayError as error:
                await asyncio.sleep(tries.move_on(error, ""))
            else:
                return address, self._stubs_at(address, tries.coordinator.credentials)
        raise closed_error()

    async def close(self) -> None:
        self.coordinators.closed.set()
        for stubs in self._stubs.values():
            await stubs.channel.close()

    def _stubs_at(self, address: str, credentials: Credentials) -> Stubs:
        if self.closed:
            raise closed_error()
        # A channel belongs to one loop, and a program may call asyncio.run more than once.
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._loop, self._stubs = loop, {}
        if address not in self._stubs:
            self._stubs[address] = Stubs(open_channel(address, credentials))
        return self._stubs[address]


class AsyncStream:
    """An answer's chunks as they come. It starts at the first read. Closing or dropping it cancels it."""

    def __init__(
        self, connection: AsyncConnection, request: inference_pb2.GenerateRequest, timeout: float | None
    ) -> None:
        self.request_id = request.request_id
        self._connection = connection
        self._transcript = Transcript(request)
        self._timeout = timeout
        self._tries: Tries | None = None
        self._address = ""
        self._call: Any = None
        self._error: RelayError | None = None
        self._closed = False

    def __aiter__(self) -> AsyncStream:
        return self

    async def __anext__(self) -> Chunk:
        tries = self._tries = self._tries or Tries(self._connection.coordinators, self._timeout)
        while not self._closed:
            if self._error is not None:
                raise self._error
            try:
                if reply := await self._read(tries):
                    self._transcript.add(reply)
                    tries.note_progress()
                    return read_chunk(reply)
            except RelayError as error:
                self._error = error
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self._closed = True
        if self._call is not None:
            self._call.cancel()

    async def __aenter__(self) -> AsyncStream:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _read(self, tries: Tries) -> inference_pb2.GenerateReply | None:
        """None if the call broke and another is due, or if the stream was closed."""
        if self._call is None:
            self._address, stubs = await self._connection.reach(tries)
            if self._closed:
                return None
            request = self._transcript.request_for_the_rest()
            self._call = stubs.inference.Generate(request, timeout=tries.seconds_left)
            # grpc.aio keeps a call alive after a `break` has dropped its reader.
            weakref.finalize(self, _cancel_soon, asyncio.get_running_loop(), self._call)
        try:
            reply = await self._call.read()
        except grpc.RpcError as failure:
            if self._transcript.is_complete:
                raise StopAsyncIteration from None
            self._call = None
            await asyncio.sleep(tries.move_on(failure, self._address))
            return None
        except asyncio.CancelledError:
            # grpc.aio raises this for a call that was cancelled, though the reading task was not.
            if self._closed:
                return None
            if self._connection.closed:
                raise closed_error() from None
            raise
        if reply is grpc.aio.EOF:  # type: ignore[attr-defined]
            raise StopAsyncIteration
        return reply


def _cancel_soon(loop: asyncio.AbstractEventLoop, call: Any) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(call.cancel)
