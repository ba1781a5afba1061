"""Requests that run in the background, for `LLM.generate_async`."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Generator, Iterator
from typing import Any

from kvrelay.api.blocking import BlockingConnection, Stream
from kvrelay.api.ordered_run import DEFAULT_CONCURRENCY
from kvrelay.api.results import Chunk, RequestOutput, add_chunk, blank_output_fields, mark_seen
from kvrelay_proto.v1 import inference_pb2


class ChunkQueue:
    """Carries one request's chunks from the thread that reads them to whoever waits, on any loop."""

    def __init__(self, request: inference_pb2.GenerateRequest) -> None:
        self.aborted = False
        self.ended = False
        self.error: Exception | None = None
        self._request = request
        self._stream: Stream | None = None
        self._chunks: list[Chunk] = []
        self._changed = threading.Condition()
        self._waiters: list[asyncio.Future[None]] = []

    def fill(self, connection: BlockingConnection) -> None:
        """Blocks until the request ends."""
        try:
            with self._changed:
                if self.ended:
                    return
                self._stream = connection.stream(self._request)
            for chunk in self._stream:
                with self._changed:
                    if not self.ended:
                        self._chunks.append(chunk)
                        self._wake()
        except Exception as error:
            self._end(error)
        else:
            self._end()

    def abort(self) -> None:
        with self._changed:
            self.aborted = True
            self._end()

    def take(self) -> tuple[list[Chunk], bool]:
        """What has come, and whether that is all."""
        with self._changed:
            chunks, self._chunks = self._chunks, []
            return chunks, self.ended

    def wait(self, seconds: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: bool(self._chunks) or self.ended, seconds)

    async def arrival(self) -> None:
        with self._changed:
            if self._chunks or self.ended:
                return
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.append(waiter)
        await waiter

    def _end(self, error: Exception | None = None) -> None:
        with self._changed:
            if not self.ended:
                self.ended, self.error = True, error
                if self._stream:
                    self._stream.close()
                self._wake()

    def _wake(self) -> None:
        self._changed.notify_all()
        while self._waiters:
            waiter = self._waiters.pop()
            with contextlib.suppress(RuntimeError):  # its loop has closed
                waiter.get_loop().call_soon_threadsafe(_resolve, waiter)


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class StreamReaders:
    """Fills a bounded number of queues at a time. A ThreadPoolExecutor would hold up the program's exit."""

    def __init__(self, connection: BlockingConnection) -> None:
        self._connection = connection
        self._waiting: deque[ChunkQueue] = deque()
        self._threads = 0
        self._lock = threading.Lock()

    def submit(self, chunk_queue: ChunkQueue) -> None:
        with self._lock:
            self._waiting.append(chunk_queue)
            if self._threads < DEFAULT_CONCURRENCY:
                threading.Thread(target=self._read, name="kvrelay-reader", daemon=True).start()
                self._threads += 1

    def _read(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._threads -= 1
                    return
                chunk_queue = self._waiting.popleft()
            chunk_queue.fill(self._connection)


class PendingOutput(RequestOutput):
    """A RequestOutput that fills in as it is iterated or awaited, and never between two steps."""

    def __init__(
        self, request: inference_pb2.GenerateRequest, chunk_queue: ChunkQueue, streaming: bool, llm: object
    ) -> None:
        super().__init__(**blank_output_fields(request))
        self.streaming = streaming
        self._queue = chunk_queue
        # This keeps the LLM alive, because an embedded cluster stops when its LLM is collected.
        self._llm = llm

    @property
    def done(self) -> bool:
        """Whether `result` would return or raise at once."""
        return self.finished or self._queue.ended

    def abort(self) -> None:
        """Unfinished choices keep the tokens that have come, and end as "cancelled"."""
        self._queue.abort()

    def aborted(self) -> bool:
        return self._queue.aborted

    def result(self, timeout: float | None = None) -> PendingOutput:
        """After TimeoutError the request goes on, and can be waited for again."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self.finished:
            if not self._queue.wait(None if deadline is None else deadline - time.monotonic()):
                raise TimeoutError(f"the request did not finish in {timeout} s. It is still running.")
            self._update()
        return self

    async def aresult(self) -> PendingOutput:
        while not self.finished:
            await self._queue.arrival()
            self._update()
        return self

    def __await__(self) -> Generator[Any, None, PendingOutput]:
        return self.aresult().__await__()

    def __iter__(self) -> Iterator[PendingOutput]:
        return self

    def __next__(self) -> PendingOutput:
        if self.finished:
            raise StopIteration
        if not self.streaming:
            return self.result()
        self._queue.wait(None)
        mark_seen(self)
        return self._update()

    def __aiter__(self) -> AsyncIterator[PendingOutput]:
        return self

    async def __anext__(self) -> PendingOutput:
        if self.finished:
            raise StopAsyncIteration
        if not self.streaming:
            return await self.aresult()
        await self._queue.arrival()
        mark_seen(self)
        return self._update()

    # By identity, so that these can be dict keys and be given to asyncio.gather.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def _update(self) -> PendingOutput:
        chunks, ended = self._queue.take()
        for chunk in chunks:
            add_chunk(self, chunk)
        if ended and not self.finished:
            if self._queue.error is None:
                for choice in self.outputs:
                    choice.finish_reason = choice.finish_reason or "cancelled"
                self.finished = True
            elif not chunks:  # what came before a failure is delivered first
                raise self._queue.error
        return self
