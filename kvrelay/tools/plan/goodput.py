"""Finds the highest rate at which pools keep enough requests on target, and the best pools of a family."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvrelay.tools.loadgen.goodput import GoodputSearch
from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.plan.setup import PoolSizes, Setup
from kvrelay.tools.plan.simulator.cluster import OnProgress, is_decided, simulate
from kvrelay.tools.plan.simulator.record import Cause, Record
from kvrelay.tools.plan.simulator.traffic import Loop

# A search gives up this far from its guess.
_REACH = 32
# Bursts make goodput noisy, so the search stops only at pools that beat this many on each side.
_NEIGHBOURS = 2


@dataclass(frozen=True, slots=True)
class Probe:
    """One run, of some pools at one rate."""

    passed: bool
    cause: Cause | None  # of most misses
    cached_share: float
    split_share: float

    @classmethod
    def of(cls, record: Record) -> Probe:
        return cls(
            record.passed,
            record.main_cause,
            record.cached_tokens / max(1, record.prompt_tokens),
            record.split_requests / max(1, len(record.first_tokens)),
        )


@dataclass(frozen=True, slots=True)
class Goodput:
    pools: PoolSizes
    rate: float  # requests a second; 0 if no rate is low enough
    at_rate: Probe | None
    gives_way: Cause | None  # the cause of most misses just above that rate


@dataclass(frozen=True, slots=True)
class Scenario:
    """What all pools and rates of a comparison are judged on."""

    setup: Setup
    workload: Workload
    lead_in: int
    judged: int

    def run(self, pools: PoolSizes, rate: float, on_progress: OnProgress = lambda share: None) -> Record:
        traffic = Loop(self.workload, rate, self.lead_in, self.judged)
        return simulate(self.setup, pools, traffic, is_decided, on_progress)

    def probe(self, pools: PoolSizes, rate: float, on_progress: OnProgress = lambda share: None) -> Probe:
        return Probe.of(self.run(pools, rate, on_progress))


class GoodputFinder:
    """`precision` is a ratio of rates, such as 1.01."""

    def __init__(self, probe: Callable[[PoolSizes, float], Probe], precision: float) -> None:
        self._probe = probe
        self._precision = precision

    def on_grid(self, rate: float, origin: float) -> float:
        """Searches that start on one grid try the same rates, so that their results compare exactly."""
        return origin * self._precision ** round(math.log(rate / origin, self._precision))

    def find(self, pools: PoolSizes, guess: float, stride_steps: int = 8) -> Goodput:
        return self._search(pools, guess, guess / _REACH, stride_steps)

    def best(self, family: Sequence[PoolSizes], start: int, guess: float, to_beat: float = 0.0) -> Goodput:
        """Hill-climbs through a family. Each neighbour is first tried just above the best rate."""
        place, best, tried = start, self.challenge(family[start], to_beat, guess), {start}
        while rivals := [
            each for each in range(len(family)) if abs(each - place) <= _NEIGHBOURS and each not in tried
        ]:
            tried.add(rival := min(rivals, key=lambda each: abs(each - place)))
            if (found := self.challenge(family[rival], best.rate or to_beat, guess)).rate > best.rate:
                place, best = rival, found
        return best

    def challenge(self, pools: PoolSizes, best_rate: float, guess: float) -> Goodput:
        """The rate is 0 unless it is above `best_rate`."""
        if not best_rate:
            return self.find(pools, guess)
        above = best_rate * self._precision
        return self._search(pools, above, above, stride_steps=2)

    def _search(self, pools: PoolSizes, first: float, lowest: float, stride_steps: int) -> Goodput:
        stride, probes = self._precision**stride_steps, {}
        search = GoodputSearch(first, lowest, first * _REACH, stride, self._precision * 1.001)
        while rate := search.next_rate():
            probes[rate] = self._probe(pools, rate)
            search.shares[rate] = float(probes[rate].passed)
        gives_way = probes[search.lowest_miss].cause if search.lowest_miss else None
        return Goodput(pools, search.goodput, probes.get(search.goodput), gives_way)


def climb(score: Callable[[int], float], start: int, places: int, stride: int) -> int:
    """The index, below `places`, of a local maximum of `score`, which should cache its results."""
    best, direction = start, -1
    while stride:
        for way in direction, -direction:
            if 0 <= (place := best + way * stride) < places and score(best) < score(place):
                best, direction = place, way
                break
        else:
            stride //= 2
    return best
