"""One load on one number of GPUs, with one pair of targets: each policy at its best."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from kvrelay.tools.plan.estimate import LoadEstimate
from kvrelay.tools.plan.goodput import Goodput, GoodputFinder, Probe, Scenario
from kvrelay.tools.plan.run_length import judged_seconds, lead_in_seconds
from kvrelay.tools.plan.setup import PoolSizes, Setup
from kvrelay.tools.plan.shortlist import Shortlist

_LEAD_IN_SECONDS, _JUDGED_SECONDS = 10.0, 20.0  # at least
_MOST_RATIOS = 32
_CHUNK_TOKENS = (64, 128, 256, 384, 512, 640, 768, 1024, 1152, 1536, 2048, 4096, 8192)

# Runs a scenario on some pools at a rate.
Prober = Callable[[Scenario, PoolSizes, float], Probe]


class Best(NamedTuple):
    setup: Setup
    goodput: Goodput

    @property
    def rate(self) -> float:
        return self.goodput.rate


@dataclass(frozen=True, slots=True)
class Contest:
    """Finds the highest goodput on some GPUs. Every run is judged on the same whole laps of the load."""

    scenario: Scenario
    gpus: int
    probe: Prober
    precision: float
    origin: float  # the estimated rate, from which all searches take their grid of rates

    @classmethod
    def of(
        cls, shortlist: Shortlist, gpus: int, probe: Prober, precision: float, length: float = 1.0
    ) -> Contest:
        setup, workload = (shortlist.split or shortlist.unsplit)[0], shortlist.workload
        estimate = LoadEstimate.of(setup, workload.requests)
        rate = estimate.rate(gpus)
        judged = length * rate * max(_JUDGED_SECONDS, judged_seconds(estimate, setup.targets))
        lead_in = round(length * rate * max(_LEAD_IN_SECONDS, lead_in_seconds(estimate)))
        lap = len(workload.requests)
        scenario = Scenario(setup, workload, lead_in, lap * math.ceil(judged / lap))
        return cls(scenario, gpus, probe, precision, rate)

    def best_pools(
        self,
        setups: Sequence[Setup],
        split: str,
        rival: Best | None = None,
        cache_aware: bool = True,
        guess: float = 0.0,
    ) -> Best | None:
        """The best ratio of the best setup, or else `rival` if none beats it."""
        for setup in setups:
            family = [
                each for each in setup.family(self.gpus, split) if each.prompt_nodes or split == "never"
            ]
            family = [dataclasses.replace(each, cache_aware=cache_aware) for each in family]
            if family := family[:: max(1, len(family) // _MOST_RATIOS)]:
                estimate = LoadEstimate.of(setup, self.scenario.workload.requests)
                rival = self.best_in(setup, family, estimate.best_place(setup, family), rival, guess)
        return rival

    def best_in(
        self,
        setup: Setup,
        family: Sequence[PoolSizes],
        start: int,
        rival: Best | None = None,
        guess: float = 0.0,
    ) -> Best:
        scenario = dataclasses.replace(self.scenario, setup=setup)
        finder = GoodputFinder(lambda pools, rate: self.probe(scenario, pools, rate), self.precision)
        guess = finder.on_grid(guess or 0.8 * self.origin, self.origin)
        found = finder.best(family, start, guess, rival.rate if rival else 0.0)
        return rival if rival and rival.rate >= found.rate else Best(setup, found)


@dataclass(frozen=True, slots=True)
class Cell:
    never: Best  # with the best fixed chunk size, or with kvrelay's token budget if that is better
    always: Best | None  # None if the GPUs hold only one node
    auto: Best  # it may choose to have no prompt node
    least_loaded: Best | None  # auto, blind to the caches, if it was asked for and some prompts begin alike

    @property
    def lead(self) -> float | None:
        rival = max(self.never.rate, self.always.rate if self.always else 0.0)
        return self.auto.rate / rival if rival else None


def compare(contest: Contest, shortlist: Shortlist, with_least_loaded: bool) -> Cell:
    def auto(cache_aware: bool, guess: float) -> Best | None:
        split = contest.best_pools(shortlist.split, "auto", None, cache_aware, guess)
        return contest.best_pools(shortlist.unsplit, "never", split, cache_aware, guess)

    never = paced = contest.best_pools(shortlist.unsplit, "never", guess=contest.origin / 2)
    assert never and paced
    for setup in sorted(shortlist.unsplit, key=lambda each: each is not paced.setup):
        # The layout that is best when paced climbs to its best size, and the others must then beat it.
        chunked = _best_chunks(contest, setup, None if setup is paced.setup else never, paced.rate)
        never = max(never, chunked, key=attrgetter("rate"))
    always = contest.best_pools(shortlist.split, "always")
    best = auto(True, always.rate if always else 0.0) or paced
    is_blind_too = with_least_loaded and shortlist.workload.shares_prefixes
    return Cell(never, always, best, auto(False, 0.8 * best.rate) if is_blind_too else None)


def _best_chunks(contest: Contest, setup: Setup, rival: Best | None, guess: float) -> Best:
    profile = setup.profile
    sizes = [size for size in _CHUNK_TOKENS if size <= profile.step_tokens] or [profile.step_tokens]
    # The search starts where a third of the step is left for reading KV.
    step_seconds = setup.targets.inter_token_ms / 1000 / profile.parallel.pipeline
    on_target = profile.costs.tokens_within(step_seconds * 2 / 3)
    start = min(range(len(sizes)), key=lambda place: abs(sizes[place] - on_target))
    family = [PoolSizes(0, contest.gpus // profile.devices, "never", size) for size in sizes]
    return contest.best_in(setup, family, start, rival, guess)
