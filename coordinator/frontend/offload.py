"""Keeps long work off the event loop, and short work on it."""

from __future__ import annotations

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from coordinator import limits
from coordinator.frontend.tally import Held, Tally
from kvrelay_common.auth import calling_team
from kvrelay_proto.errors import Reason, RelayError

T = TypeVar("T")

# Work on this many bytes or tokens takes about a millisecond, which no stream notices.
INLINE_SIZE = 2048
# Work on more than this can take seconds. It queues apart, so that ordinary prompts do not wait for it.
HUGE_SIZE = 2**18


class _Pool:
    """Threads behind a queue that is bounded in bytes, and in which teams take turns."""

    def __init__(self, threads: int, name: str, held: Held) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._queued_bytes = Tally(held)
        # Each team's work by arrival. The team whose turn is next comes first.
        self._waiting: dict[str, OrderedDict[Future[Any], Callable[[], Any]]] = {}
        self._lock = threading.Lock()

    async def run(self, work: Callable[[], T], input_bytes: int) -> T:
        if self._queued_bytes.total + input_bytes > limits.MAX_QUEUED_TEXT_BYTES:
            raise RelayError(Reason.OVERLOADED, "too much text is waiting to be tokenized. Try again later.")
        self._queued_bytes.add(input_bytes)
        team, result = calling_team(), Future[T]()
        with self._lock:
            self._waiting.setdefault(team, OrderedDict())[result] = work
        try:
            self._threads.submit(self._run_next)
            return await asyncio.wrap_future(result)
        finally:
            with self._lock:
                if (queue := self._waiting.get(team)) and queue.pop(result, None) and not queue:
                    del self._waiting[team]
            self._queued_bytes.add(-input_bytes)
            del result  # an error's traceback holds this frame, and the cycle would keep the input

    def _run_next(self) -> None:
        with self._lock:
            if not self._waiting:
                return
            queue = self._waiting.pop(team := next(iter(self._waiting)))
            result, work = queue.popitem(last=False)
            if queue:
                self._waiting[team] = queue
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except BaseException as error:  # a panic in the tokenizer's Rust is no Exception
                result.set_exception(error)
                del result  # as in `run`


_ordinary = _Pool(4, "kvrelay-text", Held.TEXT_BYTES)
_huge = _Pool(2, "kvrelay-huge-text", Held.HUGE_TEXT_BYTES)


async def offload(size: int, work: Callable[[], T], input_bytes: int | None = None) -> T:
    """`work` must be Python code, or native code that releases the GIL or is brief.

    Cancelling drops work that has not begun. Raises OVERLOADED if the queue is full.
    """
    if size <= INLINE_SIZE:
        return work()
    return await (_ordinary if size < HUGE_SIZE else _huge).run(work, input_bytes or size)
