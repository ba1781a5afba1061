"""Runs the async core for blocking callers: Client, LLM and `kvrelay generate`.

There is no event loop. The coroutines use gRPC's blocking channels and yield futures, which `run` waits for
on the caller's thread. grpc.aio on a background loop would hang in a forked child, as in a process pool.
"""

from __future__ import annotations

import contextlib
import threading
import types
from collections.abc import Coroutine, Generator, Iterator
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from kvrelay.api.admin_client import none_serves
from kvrelay.api.connection import AsyncStream, Connection, Stubs
from kvrelay.api.errors import closed_error
from kvrelay.api.failover import Urls
from kvrelay.api.results import Chunk, RequestOutput
from kvrelay_common.client_access import ClientAccess
from kvrelay_common.credentials import Credentials
from kvrelay_common.rpc import open_blocking_channel
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import inference_pb2

_Result = TypeVar("_Result")


def run(coroutine: Coroutine[Any, Any, _Result]) -> _Result:
    """Blocks until the coroutine ends. Ctrl-C closes it, which cancels its call."""
    try:
        while True:
            coroutine.send(None).exception()
    except StopIteration as end:
        result: _Result = end.value
        return result
    finally:
        coroutine.close()


class BackgroundCall(Future[_Result]):
    """Runs a coroutine from its futures' callbacks, so it needs no thread. Cancelling it cancels the call."""

    def __init__(self, coroutine: Coroutine[Any, Any, _Result]) -> None:
        super().__init__()
        self._coroutine = coroutine
        self._awaited: Any = None
        self._step()

    def cancel(self) -> bool:
        cancelled = super().cancel()
        if cancelled and (awaited := self._awaited) is not None:
            awaited.cancel()
        return cancelled

    def _step(self, finished: object = None) -> None:
        self._awaited = None
        if self.cancelled():
            self._coroutine.close()
            return
        with contextlib.suppress(InvalidStateError):  # another thread has just cancelled it
            try:
                awaited = self._awaited = self._coroutine.send(None)
            except StopIteration as end:
                self.set_result(end.value)
            except Exception as error:
                self.set_exception(error)
            else:
                if self.cancelled():
                    awaited.cancel()
                awaited.add_done_callback(self._step)


class BlockingConnection(Connection):
    """Threads may share one. It looks for a coordinator at once, so that a wrong URL fails early."""

    def __init__(self, url: Urls, access: ClientAccess | None = None) -> None:
        super().__init__(url, access, _BlockingChannels())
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

    def start(self, request: inference_pb2.GenerateRequest) -> BackgroundCall[RequestOutput]:
        """The request fails over whether or not anyone waits for it."""
        self.check_open()
        return BackgroundCall(self.generate(request))

    def stream(self, request: inference_pb2.GenerateRequest, timeout: float | None = None) -> Stream:
        """The request is sent at once, unless that would mean waiting for an address."""
        self.check_open()
        stream = AsyncStream(self, request, timeout)
        lookup = self.coordinators.preferred.address()
        if lookup.done() and not lookup.exception():
            run(stream._start())
        return Stream(stream)

    def check_open(self) -> None:
        if self.channels.closed:
            raise closed_error()

    def close(self) -> None:
        run(self.channels.close())


class Stream:
    """A request's chunks as they arrive. Closing or dropping it cancels the request, from any thread."""

    def __init__(self, stream: AsyncStream) -> None:
        self.request_id = stream.request_id
        self._stream = stream

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Chunk:
        try:
            return run(self._stream.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self) -> None:
        run(self._stream.aclose())

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _BlockingChannels:
    def __init__(self) -> None:
        self.closed = False
        self._stubs: dict[str, Stubs] = {}
        self._lock = threading.Lock()

    def stubs(self, address: str, credentials: Credentials) -> Stubs:
        with self._lock:
            if self.closed:
                raise closed_error()
            if address not in self._stubs:
                self._stubs[address] = Stubs(open_blocking_channel(address, credentials))
            return self._stubs[address]

    async def call(self, rpc: Any, request: object, timeout: float | None) -> Any:
        with self._while_open():
            call = rpc.future(request, timeout=timeout)
        try:
            await _until_done(call)
            return call.result()
        finally:
            call.cancel()

    def start_stream(self, rpc: Any, request: object, timeout: float | None, reader: object) -> Any:
        with self._while_open():
            return rpc(request, timeout=timeout)  # gRPC cancels a blocking call that is collected

    async def read(self, call: Any) -> Any:
        return next(call, None)

    async def sleep(self, seconds: float | None, until: Future[Any] | None = None) -> None:
        woken: Future[None] = Future()

        def wake(cause: object = None) -> None:
            with contextlib.suppress(InvalidStateError):
                woken.set_result(None)

        if until:
            until.add_done_callback(wake)
        if seconds is not None:
            timer = threading.Timer(seconds, wake)
            timer.daemon = True
            timer.start()
            woken.add_done_callback(lambda _: timer.cancel())
        await _until_done(woken)

    async def close(self) -> None:
        with self._lock:
            self.closed = True
        for stubs in self._stubs.values():
            stubs.channel.close()

    @contextlib.contextmanager
    def _while_open(self) -> Iterator[None]:
        """gRPC raises ValueError for a call on a channel that another thread has just closed."""
        try:
            yield
        except ValueError:
            if self.closed:
                raise closed_error() from None
            raise


@types.coroutine
def _until_done(future: Any) -> Generator[Any, None, None]:
    yield future
