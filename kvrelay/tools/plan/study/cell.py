"""One trace on one number of nodes, with one pair of targets: each policy at its best."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.plan.estimate import LoadEstimate
from kvrelay.tools.plan.goodput import Goodput, GoodputFinder, Probe, Scenario
from kvrelay.tools.plan.run_length import judged_seconds, lead_in_seconds
from kvrelay.tools.plan.setup import Layout, Setup

PRECISION = 1.01
_LEAD_IN_SECONDS, _JUDGED_SECONDS = 10.0, 20.0  # at least
_CHUNK_TOKENS = (128, 256, 384, 512, 640, 768, 1024, 1152, 1536, 2048, 4096, 8192)
_MOST_RATIOS = 32


@dataclass(frozen=True, slots=True)
class Cell:
    never: Goodput  # with the best fixed chunk size, or with kvrelay's token budget if that is better
    always: Goodput
    auto: Goodput  # it may choose to have no prompt node
    least_loaded: Goodput | None  # auto, blind to the caches. None if no prompts begin alike

    @property
    def lead(self) -> float | None:
        rival = max(self.never.rate, self.always.rate)
        return self.auto.rate / rival if rival else None


def scenario_for(setup: Setup, workload: Workload, nodes: int, length: float) -> Scenario:
    """Whole laps are judged, so that every policy and rate sees the same requests."""
    estimate, count = LoadEstimate.of(setup, workload.requests), len(workload.requests)
    rate = estimate.rate(nodes) * length
    laps = math.ceil(rate * max(_JUDGED_SECONDS, judged_seconds(estimate, setup.targets)) / count)
    lead_in = round(rate * max(_LEAD_IN_SECONDS, lead_in_seconds(estimate)))
    return Scenario(setup, workload, lead_in, laps * count)


def compare(
    scenario: Scenario, nodes: int, probe: Callable[[Layout, float], Probe], smaller: Cell | None
) -> Cell:
    """The searches start from the best layouts of a `smaller` cluster, if there is one."""
    setup, finder = scenario.setup, GoodputFinder(probe, PRECISION)
    estimate = LoadEstimate.of(setup, scenario.workload.requests)
    origin = estimate.rate(nodes)
    hints = (smaller.never, smaller.always, smaller.auto) if smaller else (None, None, None)
    small_never, small_always, small_auto = hints

    def best_ratio(family: list[Layout], like: float, rate: float) -> Goodput:
        start = min(range(len(family)), key=lambda place: abs(family[place].prompt_nodes - like))
        return finder.best(family, start, finder.on_grid(rate or origin, origin))

    def scaled(hint: Goodput | None) -> float:
        return hint.layout.prompt_nodes * nodes / hint.layout.nodes if hint else 0

    def ratios(split: str, cache_aware: bool = True) -> list[Layout]:
        step = max(1, nodes // _MOST_RATIOS)
        counts = range(step, nodes, step)
        return [Layout(each, nodes - each, split, cache_aware=cache_aware) for each in counts]

    def or_unsplit(found: Goodput, cache_aware: bool = True) -> Goodput:
        unsplit = finder.challenge(Layout(0, nodes, "never", cache_aware=cache_aware), found.rate, origin)
        return unsplit if unsplit.rate > found.rate else found

    chunked = [Layout(0, nodes, "never", size) for size in _CHUNK_TOKENS if size <= setup.profile.step_tokens]
    chunked = chunked or [Layout(0, nodes, "never", setup.profile.step_tokens)]
    size = (small_never and small_never.layout.chunk_tokens) or _chunk_on_target(setup)
    start = min(range(len(chunked)), key=lambda place: abs((chunked[place].chunk_tokens or 0) - size))
    never = finder.best(chunked, start, finder.on_grid(0.8 * origin, origin))
    never = or_unsplit(never)
    always = best_ratio(ratios("always"), scaled(small_always) or estimate.prompt_nodes(nodes), never.rate)
    rival = max(never.rate, always.rate)
    auto = or_unsplit(best_ratio(ratios("auto"), scaled(small_auto) or always.layout.prompt_nodes, rival))
    if not scenario.workload.shares_prefixes:
        return Cell(never, always, auto, None)
    like = auto.layout.prompt_nodes or always.layout.prompt_nodes
    blind = best_ratio(ratios("auto", cache_aware=False), like, 0.8 * auto.rate)
    return Cell(never, always, auto, or_unsplit(blind, cache_aware=False))


def _chunk_on_target(setup: Setup) -> float:
    """With a third of the step left for reading KV."""
    return setup.profile.costs.tokens_within(setup.targets.inter_token_ms / 1000 * 2 / 3)
