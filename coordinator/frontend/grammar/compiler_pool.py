"""Queues work for the processes that compile grammars, so that slow work does not hold up quick work."""

from __future__ import annotations

import asyncio
import bisect
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from coordinator import limits
from coordinator.frontend.grammar.channel import JsonChannel, channel_pair, readable
from kvrelay_common.auth import calling_team, child_environment
from kvrelay_proto.errors import Reason, RelayError

Outcome = dict[str, Any]

# Every task first gets this much processor time. One that needs more starts again in the slow queue.
QUICK_SECONDS = 0.25
MAX_WAITING_QUICK = 1024
MAX_WAITING_SLOW = 16
# A task queues as if it had come a second later for each so many bytes. Small ones pass, and none starves.
_BYTES_PER_SECOND = 8192
_CANCEL_POLL_SECONDS = 0.02


class CompilerPool:
    def __init__(self, setup: bytes) -> None:
        """`setup` is the first message for each process, as JSON."""
        self._quick, self._slow = _Queue(_Process(setup)), _Queue(_Process(setup))

    async def run(self, make_task: Callable[[], Any], size: int, may_refuse: bool = True) -> Outcome:
        """Cancelling this ends the task, whether it waits or runs. `make_task` is called on a thread."""
        seconds = limits.MAX_GRAMMAR_SECONDS
        for queue, allowed, room in (
            (self._quick, min(QUICK_SECONDS, seconds), MAX_WAITING_QUICK),
            (self._slow, seconds, MAX_WAITING_SLOW),
        ):
            outcome = await queue.run(_Work(make_task, allowed, size, may_refuse), room)
            if "exit_status" in outcome:
                message = f"the grammar compiler exited with status {outcome['exit_status']}. Try again."
                raise RelayError(Reason.INTERNAL_ERROR, message)
            if "timed_out" not in outcome:
                return outcome
        return {"error": f"compiling it takes more than {seconds} s. Simplify it."}


@dataclass(eq=False)
class _Work:
    make_task: Callable[[], Any]
    seconds: float
    size: int
    may_refuse: bool
    team: str = field(default_factory=calling_team)
    arrival: float = field(default_factory=time.monotonic)
    cancelled: threading.Event = field(default_factory=threading.Event)
    outcome: asyncio.Future[Outcome] = field(default_factory=asyncio.Future)


class _Queue:
    """The work that waits for one process. Teams take turns, and the one with the most is refused first."""

    def __init__(self, process: _Process) -> None:
        self._process = process
        self._thread = ThreadPoolExecutor(1, "kvrelay-grammar")
        self._waiting: list[_Work] = []
        self._served_at: dict[str, float] = {}  # by team
        self._draining: asyncio.Task[None] | None = None

    async def run(self, work: _Work, room: int) -> Outcome:
        bisect.insort(self._waiting, work, key=lambda each: each.arrival + each.size / _BYTES_PER_SECOND)
        refusable = [each for each in self._waiting if each.may_refuse and not each.outcome.done()]
        if len(refusable) > room:
            message = f"{room} grammars are already waiting to be compiled. Try again shortly."
            counts = Counter(each.team for each in refusable)
            refused = max(reversed(refusable), key=lambda each: counts[each.team])
            refused.outcome.set_exception(RelayError(Reason.OVERLOADED, message))
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        try:
            return await work.outcome
        finally:
            work.cancelled.set()
            if work in self._waiting:
                self._waiting.remove(work)

    async def _drain(self) -> None:
        while self._waiting:
            work = min(self._waiting, key=lambda each: self._served_at.get(each.team, 0.0))
            self._waiting.remove(work)
            if work.outcome.done():
                continue
            self._served_at[work.team] = time.monotonic()
            try:
                outcome = await asyncio.wrap_future(self._thread.submit(self._process.run, work))
                if not work.outcome.done():
                    work.outcome.set_result(outcome)
            except Exception as error:
                if not work.outcome.done():
                    work.outcome.set_exception(error)


class _Process:
    """One grammar_process, started when it is first needed and again after it dies."""

    def __init__(self, setup: bytes) -> None:
        self._setup = setup
        self._running: tuple[subprocess.Popen[bytes], JsonChannel] | None = None
        self._stop: Callable[[], object] = lambda: None

    def run(self, work: _Work) -> Outcome:
        task = work.make_task()
        is_new = self._running is None or self._running[0].poll() is not None
        if self._running is None or is_new:
            self._running = self._start()
        process, connection = self._running
        try:
            if is_new:
                connection.send_bytes(self._setup)
            connection.send((work.seconds, task))
            while not readable([connection], _CANCEL_POLL_SECONDS):
                if work.cancelled.is_set():
                    connection.send(None)
                    break
            return connection.recv()
        except (EOFError, OSError):
            self._stop()
            return {"exit_status": process.wait()}

    def _start(self) -> tuple[subprocess.Popen[bytes], JsonChannel]:
        self._stop()
        ours, theirs = channel_pair()
        with theirs.socket:
            process = subprocess.Popen(
                [sys.executable, "-m", "coordinator.frontend.grammar.grammar_process"],
                # A process that forks must have no other threads.
                env={**child_environment(), "TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"},
                stdin=theirs.socket.fileno(),
                # Ctrl-C is for the coordinator, whose exit then closes the connection.
                start_new_session=True,
            )
        self._stop = weakref.finalize(self, _stop, process, ours)
        return process, ours


def _stop(process: subprocess.Popen[bytes], connection: JsonChannel) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)  # with its fork
    process.wait()
    connection.close()
