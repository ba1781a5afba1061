"""Finds the highest rate that a layout keeps up with 90% of requests on target, and the best of a family."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvrelay.bench.load.goodput import GoodputSearch
from kvrelay.bench.load.summary import Targets
from kvrelay.bench.load.workload import Workload
from kvrelay.plan.setup import Layout, Setup
from kvrelay.plan.simulator.cluster import OnProgress, is_decided, simulate
from kvrelay.plan.simulator.record import Cause
from kvrelay.plan.simulator.traffic import Loop

# A search gives up this far from its guess.
_REACH = 64
_JUDGED_SECONDS = 20.0
# A queue may grow by the first-token target in a run that passes, so a run is this many targets long.
_TARGETS_A_RUN = 10


@dataclass(frozen=True, slots=True)
class Probe:
    """One layout at one rate."""

    passed: bool
    cause: Cause | None  # of most misses
    cached_share: float
    split_share: float


@dataclass(frozen=True, slots=True)
class Goodput:
    layout: Layout
    rate: float  # requests a second; 0 if no rate is low enough
    at_rate: Probe | None
    gives_way: Cause | None  # just above it


@dataclass(frozen=True, slots=True)
class Course:
    """What every layout and rate of a comparison is judged on."""

    setup: Setup
    workload: Workload
    lead_in: int
    judged: int

    def probe(self, layout: Layout, rate: float, on_progress: OnProgress = lambda share: None) -> Probe:
        traffic = Loop(self.workload, rate, self.lead_in, self.judged)
        record = simulate(self.setup, layout, traffic, is_decided, on_progress)
        return Probe(
            record.passed,
            record.main_cause,
            record.cached_tokens / max(1, record.prompt_tokens),
            record.split_requests / len(record.first_tokens),
        )


def judged_seconds(targets: Targets) -> float:
    return max(_JUDGED_SECONDS, _TARGETS_A_RUN * targets.first_token_ms / 1000)


class GoodputFinder:
    """`precision` is a ratio of rates, such as 1.01."""

    def __init__(self, probe: Callable[[Layout, float], Probe], precision: float) -> None:
        self._probe = probe
        self._precision = precision

    def on_grid(self, rate: float, origin: float) -> float:
        """Searches that start on one grid try the same rates, so that their results compare exactly."""
        return origin * self._precision ** round(math.log(rate / origin, self._precision))

    def find(self, layout: Layout, guess: float, stride_steps: int = 4) -> Goodput:
        return self._search(layout, guess, guess / _REACH, stride_steps)

    def best(self, family: Sequence[Layout], start: int, guess: float, stride: int = 1) -> Goodput:
        """Climbs through a family whose neighbours are alike. A rival starts just above the best so far."""
        found = {start: self.find(family[start], guess)}

        def rate_of(place: int) -> float:
            if place not in found:
                found[place] = self.challenge(family[place], max(each.rate for each in found.values()), guess)
            return found[place].rate

        return found[climb(rate_of, start, len(family), stride)]

    def challenge(self, layout: Layout, best_rate: float, guess: float) -> Goodput:
        """The rate is 0 unless it is above `best_rate`."""
        if not best_rate:
            return self.find(layout, guess)
        above = best_rate * self._precision
        return self._search(layout, above, above, stride_steps=2)

    def _search(self, layout: Layout, first: float, lowest: float, stride_steps: int) -> Goodput:
        stride, probes = self._precision**stride_steps, {}
        search = GoodputSearch(first, lowest, first * _REACH, stride, self._precision * 1.001)
        while rate := search.next_rate():
            probes[rate] = self._probe(layout, rate)
            search.shares[rate] = float(probes[rate].passed)
        gives_way = probes[search.lowest_miss].cause if search.lowest_miss else None
        return Goodput(layout, search.goodput, probes.get(search.goodput), gives_way)


def climb(score: Callable[[int], float], start: int, places: int, stride: int) -> int:
    """A place below `places` that scores no less than its neighbours. `score` should remember its answers."""
    best, direction = start, -1
    while stride:
        for way in direction, -direction:
            if 0 <= (place := best + way * stride) < places and score(best) < score(place):
                best, direction = place, way
                break
        else:
            stride //= 2
    return best
