"""Finds the layouts, pools and step size that give some GPUs their highest goodput, in few runs."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.tools.plan.estimate import LoadEstimate, prefills_of
from kvrelay.tools.plan.goodput import REACH, Goodput, GoodputFinder, Probe, Scenario
from kvrelay.tools.plan.setup import PoolSizes, Setup
from kvrelay.tools.plan.simulator.record import Cause, Record
from kvrelay.tools.plan.simulator.traffic import Loop

_MOST_RATIOS = 32
# Steps of every size are tried on so many layouts. The others get the largest, and the token budget.
_FINALISTS = 3
_CHUNK_TOKENS = (64, 128, 256, 384, 512, 640, 768, 1024, 1152, 1536, 2048, 4096)
# The misses that more prompt nodes relieve, and those that larger steps do.
_NEED_PROMPT_NODES = (Cause.PROMPT_POOL, Cause.DECODE_PREFILL)
_NEED_LARGER_STEPS = (Cause.DECODE_PREFILL, Cause.DECODE_ROOM)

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
    """Every run is judged on the same requests."""

    scenario: Scenario
    gpus: int
    probe: Prober
    precision: float
    origin: float  # the estimated rate, from which all searches take their grid of rates

    def best_unsplit(self, setups: Sequence[Setup], guess: float) -> Best:
        """With kvrelay's token budget and routing, or with fixed steps or least-loaded routing if better.

        The target is a mean gap. Short steps can meet it, and so can rare long ones, where those between do
        not. The longest are tried first, because they are the quickest to simulate.
        """

        def sizes(setup: Setup) -> list[PoolSizes]:
            most, nodes = setup.profile.step_tokens, self.gpus // setup.profile.devices
            smaller = (each for each in _CHUNK_TOKENS if each < most)
            return [PoolSizes(0, nodes, "never", each) for each in (*smaller, most)]

        first_rate = self._on_grid(guess)
        setups = sorted(
            setups, key=lambda each: -self._probe(each, sizes(each)[-1], first_rate).share_on_target
        )
        best, nearness = None, [0.0] * len(setups)
        for is_paced, (place, setup) in itertools.product((False, True), enumerate(setups)):
            pools = PoolSizes(0, sizes(setup)[0].nodes, "never") if is_paced else sizes(setup)[-1]
            found = self._search(setup, [pools], 0, (), best, guess)
            best, nearness[place] = _better(best, found), max(nearness[place], found.goodput.share_above)
        assert best
        ranked = sorted(zip(setups, nearness, strict=True), key=lambda each: -each[1])
        for setup, _ in ranked[:_FINALISTS]:
            family, profile = sizes(setup), setup.profile
            # Short steps start where a third of one is left for reading KV.
            step_seconds = setup.targets.inter_token_ms / 1000 / profile.parallel.pipeline
            on_target = profile.costs.tokens_within(step_seconds * 2 / 3)
            short = min(
                range(len(family)), key=lambda place: abs((family[place].chunk_tokens or 0) - on_target)
            )
            best = _better(best, self._search(setup, family, short, _NEED_LARGER_STEPS, best, guess))
            best = _better(best, self._search(setup, family[-2::-1] or family, 0, (), best, guess))
        if self.scenario.workload.shares_prefixes:
            blind = dataclasses.replace(best.goodput.pools, cache_aware=False)
            best = _better(best, self._search(best.setup, [blind], 0, (), best, guess))
        return best

    def best_pools(
        self,
        setups: Sequence[Setup],
        split: str,
        guess: float,
        rival: Best | None = None,
        cache_aware: bool = True,
        hint: Best | None = None,
    ) -> Best | None:
        """The best ratio of the best setup, or else `rival` if none beats it. It starts at `hint`."""
        for setup in sorted(setups, key=lambda each: not hint or each is not hint.setup):
            family = [
                dataclasses.replace(each, cache_aware=cache_aware)
                for each in setup.family(self.gpus, split)
                if each.prompt_nodes or split == "never"
            ]
            if not (family := family[:: max(1, len(family) // _MOST_RATIOS)]):
                continue
            if hint and hint.setup is setup:
                start = [each.prompt_nodes for each in family].index(hint.goodput.pools.prompt_nodes)
            else:
                start = LoadEstimate.of(setup, self.scenario.workload.requests).best_place(setup, family)
            rival = _better(rival, self._search(setup, family, start, _NEED_PROMPT_NODES, rival, guess))
        return rival

    def _search(
        self,
        setup: Setup,
        family: Sequence[PoolSizes],
        start: int,
        later: Container[Cause],
        rival: Best | None,
        guess: float,
    ) -> Best:
        """The rate is 0 unless it is above the rival's."""
        finder = GoodputFinder(functools.partial(self._probe, setup), self.precision)
        # Where one layout has no goodput at all, the next is first tried at the lowest rate.
        to_beat = (rival.rate or self._on_grid(guess / REACH)) if rival else 0.0
        return Best(setup, finder.best(family, start, self._on_grid(guess), to_beat, later))

    def _on_grid(self, rate: float) -> float:
        """Searches that start on one grid try the same rates, so that their results compare exactly."""
        return self.origin * self.precision ** round(math.log(rate / self.origin, self.precision))

    def _probe(self, setup: Setup, pools: PoolSizes, rate: float) -> Probe:
        scenario = dataclasses.replace(self.scenario, setup=setup)
        if is_out_of_reach(scenario, pools, rate):
            return Probe(False, Cause.PROMPT_POOL if pools.prompt_nodes else Cause.DECODE_PREFILL, 0, 0)
        return self.probe(scenario, pools, rate)


def _better(rival: Best | None, found: Best) -> Best:
    return rival if rival and rival.rate >= found.rate else found


def is_out_of_reach(scenario: Scenario, pools: PoolSizes, rate: float) -> bool:
    """Whether the pools cannot compute enough prompts in time, even if that is all that they do.

    It takes the cheapest prompts, a cache that forgets nothing, and the most efficient steps.
    """
    setup = scenario.setup
    if pools.split == "auto":
        return False
    profile, nodes = (setup.prompt, pools.prompt_nodes) if pools.prompt_nodes else (setup.decode, pools.nodes)
    costs = profile.costs
    arrivals = list(
        itertools.islice(Loop(scenario.workload, rate, 0, scenario.judged).arrivals(), scenario.judged)
    )
    token_seconds = min(
        costs.gemm_seconds(size) / size for size in (*costs.curve_tokens, profile.step_tokens)
    )
    lap = prefills_of([each.request for each in arrivals if not each.lap])
    seconds = [
        count * token_seconds + costs.pairs(cached, count) * costs.pair_seconds for cached, count in lap
    ]
    cheapest = sorted(itertools.islice(itertools.cycle(seconds), scenario.judged))
    available = arrivals[-1].moment + setup.targets.first_token_ms / 1000
    return math.fsum(cheapest[: Record(scenario.judged, setup.on_target).needed]) > (
        available * nodes * profile.parallel.data
    )
