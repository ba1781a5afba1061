"""Keeps long work off the event loop, and short work on it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# Work on this many bytes or tokens takes about a millisecond, which no stream notices.
INLINE_SIZE = 2048
# Work on more than this can take seconds. It queues apart, so that ordinary prompts do not wait for it.
HUGE_SIZE = 2**18

_ordinary = ThreadPoolExecutor(4, "kvrelay-text")
_huge = ThreadPoolExecutor(2, "kvrelay-huge-text")


async def offload(size: int, work: Callable[[], T]) -> T:
    """`work` must be Python code, or native code that releases the GIL or is brief."""
    if size <= INLINE_SIZE:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_ordinary if size < HUGE_SIZE else _huge, work)
