"""Goodput against the ratio of the pools, on the load's busiest stretch."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from kvrelay.bench.load.summary import Targets
from kvrelay.bench.load.workload import Workload
from kvrelay.plan.estimate import Estimate
from kvrelay.plan.goodput import Course, Goodput, GoodputFinder
from kvrelay.plan.run_length import judged_seconds, lead_in_seconds, longest_first_token_ms
from kvrelay.plan.setup import Layout, Setup
from kvrelay.plan.simulator.cluster import OnProgress
from kvrelay_proto.errors import Reason, RelayError

_POINTS = 8
_PRECISION = 1.03
_FEWEST_JUDGED = 500
# A run is about this many requests for each node, within these seconds. Long answers lengthen it.
_REQUESTS_A_NODE = 500
_SHORTEST_SECONDS, _USUAL_SECONDS, _LONGEST_SECONDS = 5.0, 20.0, 60.0
_LEAD_IN_SHARE = 0.4
# Shorter runs are over before a process has started.
_REQUESTS_WORTH_A_PROCESS = 1000


class Curve:
    """It is worked out from the start, if there is a core to spare."""

    def __init__(
        self, setup: Setup, workload: Workload, estimate: Estimate, nodes: int, family: Sequence[Layout]
    ) -> None:
        self._course, self._guess = _course(setup, workload, estimate, nodes), 0.8 * estimate.rate(nodes)
        self.targets = self._course.setup.targets  # a loose first-token target would take long runs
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
        process = context.Process(target=_work, args=(sending, self._course, part, self._guess))
        resource_tracker.ensure_running()  # starting it would lift the mask
        # The process inherits the mask, and so never sees Ctrl-C. This one ends it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            process.start()
            self._workers[results] = process
        finally:
            sending.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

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
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with contextlib.suppress(BrokenPipeError):  # the parent was killed
        for point in _follow(course, layouts, guess):
            results.send(point)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


def _follow(course: Course, layouts: Sequence[Layout], guess: float) -> Iterator[Goodput]:
    """Each search starts from its neighbour's result."""
    finder, stride_steps = GoodputFinder(course.probe, _PRECISION), 2
    for layout in layouts:
        yield (point := finder.find(layout, guess, stride_steps))
        guess, stride_steps = point.rate or guess, 1


def _course(setup: Setup, workload: Workload, estimate: Estimate, nodes: int) -> Course:
    affordable = min(max(_SHORTEST_SECONDS, _REQUESTS_A_NODE / estimate.rate(1)), _LONGEST_SECONDS)
    first_token_ms = min(setup.targets.first_token_ms, round(longest_first_token_ms(affordable), -2))
    targets, rate = Targets(first_token_ms, setup.targets.inter_token_ms), estimate.rate(nodes)
    usual = min(_USUAL_SECONDS, affordable)
    judged = max(_FEWEST_JUDGED, round(rate * max(usual, judged_seconds(estimate, targets))))
    lead_in = round(rate * max(_LEAD_IN_SHARE * usual, lead_in_seconds(estimate)))
    return Course(dataclasses.replace(setup, targets=targets), _busiest(workload, judged), lead_in, judged)


def _busiest(workload: Workload, count: int) -> Workload:
    """The `count` requests in a row that bring the most tokens a second."""
    requests = workload.requests
    tokens = [0, *itertools.accumulate(each.prompt_tokens + each.output_tokens for each in requests)]

    def pace(first: int) -> float:
        seconds = requests[first + count - 1].arrival - requests[first].arrival
        return (tokens[first + count] - tokens[first]) / seconds if seconds else 0.0

    first = max(range(len(requests) - count + 1), key=pace, default=0)
    return Workload(requests[first : first + count])
