"""Decides when requests are sent: a fixed number at a time (closed loop), or at given times (open loop)."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from kvrelay.tools.loadgen.summary import Trial
from kvrelay.tools.loadgen.timing import Timing
from kvrelay.tools.loadgen.workload import Workload

Request = TypeVar("Request")
Result = TypeVar("Result")


async def run_workload(
    workload: Workload, requests: Iterable[Request], send: Callable[[Request], Awaitable[Timing]]
) -> Trial:
    """`requests` has one for each of the workload's, in a form that `send` takes."""
    if workload.concurrency:
        return Trial(workload, await closed_loop(requests, send, workload.concurrency))
    began = time.perf_counter()
    schedule = zip((began + each.arrival for each in workload.requests), requests, strict=True)
    return Trial(workload, *await open_loop(schedule, send))


async def closed_loop(
    requests: Iterable[Request], send: Callable[[Request], Awaitable[Result]], concurrency: int
) -> list[Result]:
    """Keeps `concurrency` requests in flight. Results are in the order in which they finished."""
    waiting, results = iter(requests), []

    async def user() -> None:
        for request in waiting:
            results.append(await send(request))

    await gather_or_cancel(user() for _ in range(concurrency))
    return results


async def open_loop(
    schedule: Iterable[tuple[float, Request]], send: Callable[[Request], Awaitable[Result]]
) -> tuple[list[Result], float]:
    """Sends each request at its time. Gives the results in that order, and the most that one was late."""
    lag, failed = 0.0, False

    async def send_one(request: Request) -> Result:
        nonlocal failed
        try:
            return await send(request)
        except Exception:
            failed = True
            raise

    none_yet: list[Coroutine[Any, Any, Result]] = []
    async with background_tasks(none_yet) as tasks:
        for due, request in schedule:
            await asyncio.sleep(due - time.perf_counter())
            if failed:
                break
            lag = max(lag, time.perf_counter() - due)
            tasks.append(asyncio.create_task(send_one(request)))
        return await asyncio.gather(*tasks), lag


async def gather_or_cancel(work: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Like `asyncio.gather`, but the first exception cancels the rest."""
    async with background_tasks(work) as tasks:
        return await asyncio.gather(*tasks)


@contextlib.asynccontextmanager
async def background_tasks(
    work: Iterable[Coroutine[Any, Any, Result]],
) -> AsyncIterator[list[asyncio.Task[Result]]]:
    """Runs `work` beside the block, and then cancels every task in the list."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
