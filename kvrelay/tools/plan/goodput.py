"""Finds the highest rate at which pools keep enough requests on target, and the best pools of a family."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from kvrelay.tools.loadgen.goodput import GoodputSearch
from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.plan.setup import PoolSizes, Setup
from kvrelay.tools.plan.simulator.cluster import OnProgress, is_decided, simulate
from kvrelay.tools.plan.simulator.record import Cause, Record
from kvrelay.tools.plan.simulator.traffic import Loop

# A search gives up this far from its guess.
REACH = 32


@dataclass(frozen=True, slots=True)
class Probe:
    """One run, of some pools at one rate."""

    passed: bool
    cause: Cause | None  # of most misses
    cached_share: float
    split_share: float
    share_on_target: float = 0.0  # when the run was stopped

    @classmethod
    def of(cls, record: Record) -> Probe:
        return cls(
            record.passed,
            record.main_cause,
            record.cached_tokens / max(1, record.prompt_tokens),
            record.split_requests / max(1, len(record.first_tokens)),
            record.share_on_target,
        )


@dataclass(frozen=True, slots=True)
class Goodput:
    pools: PoolSizes
    rate: float  # requests a second; 0 if no rate is low enough
    at_rate: Probe | None
    gives_way: Cause | None  # the cause of most misses just above that rate
    share_above: float = 0.0  # of the requests that are on target there


@dataclass(frozen=True, slots=True)
class Scenario:
    """What all pools and rates of a comparison are judged on."""

    setup: Setup
    workload: Workload
    lead_in: int
    judged: int
    lead_in_seconds: float | None = None  # a slow rate then needs only a part of `lead_in`

    def run(self, pools: PoolSizes, rate: float, on_progress: OnProgress = lambda share: None) -> Record:
        lead_in = self.lead_in
        if self.lead_in_seconds is not None:
            lead_in = min(lead_in, math.ceil(rate * self.lead_in_seconds))
        traffic = Loop(self.workload, rate, lead_in, self.judged)
        return simulate(self.setup, pools, traffic, is_decided, on_progress)

    def probe(self, pools: PoolSizes, rate: float, on_progress: OnProgress = lambda share: None) -> Probe:
        return Probe.of(self.run(pools, rate, on_progress))


class GoodputFinder:
    """`precision` is a ratio of rates, such as 1.01."""

    def __init__(self, probe: Callable[[PoolSizes, float], Probe], precision: float) -> None:
        self._probe = probe
        self._precision = precision

    def find(self, pools: PoolSizes, guess: float, stride_steps: int = 8) -> Goodput:
        return self._search(pools, guess, guess / REACH, stride_steps)

    def best(
        self, family: Sequence[PoolSizes], start: int, guess: float, to_beat: float, later: Container[Cause]
    ) -> Goodput:
        """The best of a family, in which later members have fewer misses of the causes in `later`.

        The misses say on which side to go on. A new best is then also compared with both its neighbours,
        since bursts make goodput noisy. Each member is first tried just above the best rate so far.
        """
        tried: dict[int, Goodput] = {}

        def best_place() -> int:
            return max(tried, key=lambda place: tried[place].rate)

        def try_out(place: int) -> Cause | None:
            best_rate = max([to_beat, *(each.rate for each in tried.values())])
            tried[place] = self.challenge(family[place], best_rate, guess)
            return tried[place].gives_way

        low, high, place, stride = 0, len(family) - 1, start, 1
        while low <= high:
            if try_out(place) in later:
                low, place = place + 1, min(place + stride, (place + high + 2) // 2)
            else:
                high, place = place - 1, max(place - stride, (low + place - 1) // 2)
            stride *= 2
        while tried[place := best_place()].rate and (
            beside := [
                each for each in (place - 1, place + 1) if 0 <= each < len(family) and each not in tried
            ]
        ):
            try_out(beside[0])
        return tried[place]

    def challenge(self, pools: PoolSizes, best_rate: float, guess: float) -> Goodput:
        """The rate is 0 unless it is above `best_rate`."""
        if not best_rate:
            return self.find(pools, guess)
        above = best_rate * self._precision
        return self._search(pools, above, above, stride_steps=2)

    def _search(self, pools: PoolSizes, first: float, lowest: float, stride_steps: int) -> Goodput:
        stride, probes = self._precision**stride_steps, {}
        search = GoodputSearch(first, lowest, first * REACH, stride, self._precision * 1.001)
        while rate := search.next_rate():
            probes[rate] = self._probe(pools, rate)
            search.shares[rate] = float(probes[rate].passed)
        above = probes[search.lowest_miss] if search.lowest_miss else Probe(True, None, 0, 0, 1.0)
        return Goodput(pools, search.goodput, probes.get(search.goodput), above.cause, above.share_on_target)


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
