"""Goodput against the ratio of the pools, on the load's busiest stretch."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import multiprocessing
import os
import signal
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from kvrelay.bench.load.summary import Targets
from kvrelay.bench.load.workload import Workload
from kvrelay.plan.goodput import Course, Goodput, GoodputFinder, judged_seconds
from kvrelay.plan.setup import Layout, Setup
from kvrelay.plan.simulator.cluster import OnProgress
from kvrelay_proto.errors import Reason, RelayError

_POINTS = 8
_PRECISION = 1.03
_FEWEST_JUDGED = 500
_LEAD_IN_SECONDS = 8.0
# A run's length goes with the first-token target, so the curve's is at most this.
_LONGEST_TARGET_MS = 6000.0
# Shorter runs are over before a process has started.
_REQUESTS_WORTH_A_PROCESS = 1000


class Curve:
    """It is worked out from the start, if there is a core to spare. `rate` is an estimate of the goodput."""

    def __init__(self, setup: Setup, workload: Workload, family: Sequence[Layout], rate: float) -> None:
        self._course, self._guess = _course(setup, workload, rate), 0.8 * rate
        layouts = family[:: max(1, math.ceil(len(family) / _POINTS))] if self._course.workload.rate else []
        # Always two parts, so that the results do not depend on the machine. Each starts from the middle.
        middle = len(layouts) // 2
        self._parts = [part for part in (layouts[:middle][::-1], layouts[middle:]) if part]
        self._workers: dict[Connection, BaseProcess] = {}
        if self._course.judged >= _REQUESTS_WORTH_A_PROCESS and (os.cpu_count() or 1) > 1:
            for part in self._parts:
                self._start(part)

    def points(self, on_progress: OnProgress) -> list[Goodput]:
        """Blocks until all are found."""
        count, points = sum(map(len, self._parts)), []
        here = (point for part in self._parts for point in _follow(self._course, part, self._guess))
        for point in self._received() if self._workers else here:
            points.append(point)
            on_progress(len(points) / count)
        if len(points) < count:
            raise RelayError(Reason.INTERNAL_ERROR, "a simulation's process has died. Is memory short?")
        return sorted(points, key=lambda point: point.layout.prompt_nodes)

    def close(self) -> None:
        for results, process in self._workers.items():
            process.kill()
            process.join()
            results.close()
        self._workers.clear()

    def _start(self, part: Sequence[Layout]) -> None:
        context = multiprocessing.get_context("spawn")  # a fork could inherit the progress bar's lock
        results, sending = context.Pipe(duplex=False)
        with sending:
            process = context.Process(target=_work, args=(sending, self._course, part, self._guess))
            process.start()
        self._workers[results] = process

    def _received(self) -> Iterator[Goodput]:
        working = list(self._workers)
        while working:
            ready = wait(working)
            for results in [each for each in working if each in ready]:
                try:
                    yield results.recv()
                except EOFError:
                    working.remove(results)


def _work(results: Connection, course: Course, layouts: Sequence[Layout], guess: float) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    with contextlib.suppress(BrokenPipeError):  # the parent was killed
        for point in _follow(course, layouts, guess):
            results.send(point)


def _follow(course: Course, layouts: Sequence[Layout], guess: float) -> Iterator[Goodput]:
    """Each search starts from its neighbour's result."""
    finder, stride_steps = GoodputFinder(course.probe, _PRECISION), 2
    for layout in layouts:
        yield (point := finder.find(layout, guess, stride_steps))
        guess, stride_steps = point.rate or guess, 1


def _course(setup: Setup, workload: Workload, rate: float) -> Course:
    targets = Targets(min(setup.targets.first_token_ms, _LONGEST_TARGET_MS), setup.targets.inter_token_ms)
    judged = max(_FEWEST_JUDGED, round(rate * judged_seconds(targets)))
    setup = dataclasses.replace(setup, targets=targets)
    return Course(setup, _busiest(workload, judged), round(rate * _LEAD_IN_SECONDS), judged)


def _busiest(workload: Workload, count: int) -> Workload:
    """The `count` requests in a row that bring the most tokens a second."""
    requests = workload.requests
    tokens = [0, *itertools.accumulate(each.prompt_tokens + each.output_tokens for each in requests)]

    def pace(first: int) -> float:
        seconds = requests[first + count - 1].arrival - requests[first].arrival
        return (tokens[first + count] - tokens[first]) / seconds if seconds else 0.0

    first = max(range(len(requests) - count + 1), key=pace, default=0)
    return Workload(requests[first : first + count])
