"""One trace on one number of nodes, with one pair of targets: each policy at its best."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.bench.load.workload import Workload
from kvrelay.plan.estimate import Estimate
from kvrelay.plan.goodput import Course, Goodput, GoodputFinder, Probe, judged_seconds
from kvrelay.plan.setup import Layout, Setup

PRECISION = 1.02
_LEAD_IN_SECONDS = 10.0
_CHUNK_TOKENS = (128, 256, 384, 512, 640, 768, 1024, 1152, 1536, 2048, 4096, 8192)
_MOST_RATIOS = 32


@dataclass(frozen=True, slots=True)
class Cell:
    never: Goodput  # with the best fixed chunk size, or with the product's own pace if that is better
    always: Goodput
    auto: Goodput  # it may choose to have no prompt node
    least_loaded: Goodput | None  # auto, blind to the caches. None if no prompts begin alike

    @property
    def lead(self) -> float | None:
        rival = max(self.never.rate, self.always.rate)
        return self.auto.rate / rival if rival else None


def course_for(setup: Setup, workload: Workload, nodes: int, length: float) -> Course:
    """Whole laps are judged, so that every policy and rate sees the same requests."""
    rate, count = Estimate.of(setup, workload.requests).rate(nodes), len(workload.requests)
    laps = max(1, round(rate * length * judged_seconds(setup.targets) / count))
    return Course(setup, workload, round(rate * length * _LEAD_IN_SECONDS), laps * count)


def compare(
    course: Course, nodes: int, probe: Callable[[Layout, float], Probe], smaller: Cell | None
) -> Cell:
    """The searches start from the results for a `smaller` cluster, if there are any."""
    setup, finder = course.setup, GoodputFinder(probe, PRECISION)
    estimate = Estimate.of(setup, course.workload.requests)
    origin = estimate.rate(nodes)
    hints = (smaller.never, smaller.always, smaller.auto) if smaller else (None, None, None)
    small_never, small_always, small_auto = hints

    def guess(hint: Goodput | None, otherwise: float) -> float:
        rate = hint.rate * nodes / hint.layout.nodes if hint else 0.0
        return finder.on_grid(rate or otherwise or origin, origin)

    def best_ratio(family: list[Layout], hint: Goodput | None, like: int, rate: float) -> Goodput:
        count = round(hint.layout.prompt_nodes * nodes / hint.layout.nodes) if hint else 0
        start = min(range(len(family)), key=lambda place: abs(family[place].prompt_nodes - (count or like)))
        return finder.best(family, start, guess(hint, rate))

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
    never = finder.best(chunked, start, guess(small_never, 0.8 * origin), 1 if smaller else 2)
    never = or_unsplit(never)
    always = best_ratio(ratios("always"), small_always, estimate.prompt_nodes(nodes), never.rate)
    rival = max(never.rate, always.rate)
    auto = or_unsplit(best_ratio(ratios("auto"), small_auto, always.layout.prompt_nodes, rival))
    if not course.workload.shares_prefixes:
        return Cell(never, always, auto, None)
    like = auto.layout.prompt_nodes or always.layout.prompt_nodes
    blind = best_ratio(ratios("auto", cache_aware=False), None, like, 0.8 * auto.rate)
    return Cell(never, always, auto, or_unsplit(blind, cache_aware=False))


def _chunk_on_target(setup: Setup) -> float:
    """With a third of the step left for reading KV."""
    return setup.profile.costs.tokens_within(setup.targets.inter_token_ms / 1000 * 2 / 3)
