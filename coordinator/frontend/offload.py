"""Keeps long work off the event loop, and short work on it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from coordinator import limits
from coordinator.frontend.tally import Held, Tally
from kvrelay_proto.errors import Reason, RelayError

T = TypeVar("T")

# Work on this many bytes or tokens takes about a millisecond, which no stream notices.
INLINE_SIZE = 2048
# Work on more than this can take seconds. It queues apart, so that ordinary prompts do not wait for it.
HUGE_SIZE = 2**18


class _Pool:
    """Threads behind a queue that is bounded in bytes."""

    def __init__(self, threads: int, name: str, held: Held) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._queued_bytes = Tally(held)

    async def run(self, work: Callable[[], T], input_bytes: int) -> T:
        if self._queued_bytes.total + input_bytes > limits.MAX_QUEUED_TEXT_BYTES:
            raise RelayError(Reason.OVERLOADED, "too much text is waiting to be tokenized. Try again later.")
        self._queued_bytes.add(input_bytes)
        # The executor keeps cancelled work until its turn, so the input is held where it can be dropped.
        held = [work]
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, lambda: held.pop()())
        finally:
            held.clear()
            self._queued_bytes.add(-input_bytes)


_ordinary = _Pool(4, "kvrelay-text", Held.TEXT_BYTES)
_huge = _Pool(2, "kvrelay-huge-text", Held.HUGE_TEXT_BYTES)


async def offload(size: int, work: Callable[[], T], input_bytes: int | None = None) -> T:
    """`work` must be Python code, or native code that releases the GIL or is brief.

    Cancelling drops work that has not begun. Raises OVERLOADED if the queue is full.
    """
    if size <= INLINE_SIZE:
        return work()
    return await (_ordinary if size < HUGE_SIZE else _huge).run(work, input_bytes or size)
