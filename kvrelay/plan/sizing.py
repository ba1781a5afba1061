"""Searches for the smallest pools that serve a workload on target."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.bench.load.summary import Targets
from kvrelay.bench.load.workload import Workload
from kvrelay.plan.estimate import Estimate
from kvrelay.plan.goodput import Course, Goodput, GoodputFinder, Probe, climb, judged_seconds
from kvrelay.plan.setup import Layout, Setup
from kvrelay.plan.simulator.cluster import OnProgress, is_decided, is_hopeless, simulate
from kvrelay.plan.simulator.record import Record
from kvrelay.plan.simulator.traffic import Replay

MOST_NODES = 1024
# The goodput curve is for the planned pools. Small ones have few ratios, so it is then for more nodes.
_CURVE_NODES, _CURVE_NODES_IN_BUDGET = 4, 8
_CURVE_POINTS = 8
_CURVE_PRECISION = 1.03
_FEWEST_JUDGED = 500
_LEAD_IN_SECONDS = 8.0
# A run's length goes with the first-token target, so the curve's is at most this.
_LONGEST_TARGET_MS = 6000.0
# With each request alone, the cache stands in for that of many nodes.
_POOLS_OF_CACHE = 64

# Is given the name of each run, and returns what its progress is told to.
Announce = Callable[[str], OnProgress]


@dataclass(frozen=True, slots=True)
class Sizing:
    # None if no size meets the targets. The record is then that of the nearest miss.
    layout: Layout | None
    record: Record
    # Whether they are missed even by requests that each have a node to themselves.
    beyond_hardware: bool
    curve: list[Goodput]
    # Pools that were simulated in place of a search.
    given: Layout | None = None


class Sizer:
    def __init__(
        self, setup: Setup, workload: Workload, split: str, most_nodes: int | None, announce: Announce
    ) -> None:
        self._setup, self._workload, self._split = setup, workload, split
        self._budget = most_nodes
        self._announce = announce
        self._estimate = Estimate.of(setup, workload.requests)
        self._records: dict[Layout, Record] = {}

    def size(self) -> Sizing:
        limit = min(self._budget or MOST_NODES, MOST_NODES)
        nodes = min(limit, max(1, math.ceil((self._workload.rate or 0) / self._estimate.rate(1))))
        layout, too_few = self._passing_layout(nodes), 0
        if not layout and not (alone := self._each_alone()).passed:
            return Sizing(None, alone, True, [])
        while not layout and nodes < limit:
            too_few, nodes = nodes, min(limit, math.ceil(nodes * (2 if too_few else 1.25)))
            layout = self._passing_layout(nodes)
        if not layout:
            tried = [each for each in self._records if each.nodes == limit]
            nearest = max(tried, key=lambda each: self._records[each].on_target)
            curve = self._curve(limit) if limit < MOST_NODES else []
            return Sizing(None, self._replay(nearest, lambda record: False), False, curve)
        while layout.nodes - too_few > 1:
            nodes = (too_few + layout.nodes) // 2 if too_few else layout.nodes * 3 // 4
            if smaller := self._passing_layout(nodes):
                layout = smaller
            else:
                too_few = nodes
        roomier = min(self._budget, _CURVE_NODES_IN_BUDGET) if self._budget else _CURVE_NODES
        curve = self._curve(max(layout.nodes, roomier))
        # Of the layouts of this size that pass, the one with the most to spare.
        for point in sorted(curve, key=lambda each: -each.rate)[:2]:
            if point.layout.nodes == layout.nodes and self._record(point.layout).passed:
                layout = point.layout
                break
        return Sizing(layout, self._records[layout], False, curve)

    def try_out(self, layout: Layout) -> Sizing:
        record = self._replay(layout, lambda record: False)
        return Sizing(layout if record.passed else None, record, False, [], given=layout)

    def _passing_layout(self, nodes: int) -> Layout | None:
        family = self._family(nodes)

        def score(place: int) -> float:
            """A run that was nearer to passing got further before it was stopped."""
            passed = any(self._records[each].passed for each in family if each in self._records)
            return 0 if passed else self._record(family[place]).on_target

        if family:
            score(0)
        if len(family) > 1:
            start = self._estimate.prompt_nodes(nodes) - family[0].prompt_nodes
            climb(score, start, len(family), max(1, nodes // 8))
        return next((each for each in family if each in self._records and self._records[each].passed), None)

    def _family(self, nodes: int) -> list[Layout]:
        counts = {"never": range(1), "always": range(1, nodes), "auto": range(nodes)}[self._split]
        return [Layout.of(nodes, count, self._split) for count in counts]

    def _record(self, layout: Layout) -> Record:
        if layout not in self._records:
            self._records[layout] = self._replay(layout, is_hopeless)
        return self._records[layout]

    def _replay(self, layout: Layout, stop_if: Callable[[Record], bool]) -> Record:
        on_progress = self._announce(f"replaying on {layout.prompt_nodes} + {layout.decode_nodes} nodes")
        return simulate(self._setup, layout, Replay(self._workload), stop_if, on_progress)

    def _each_alone(self) -> Record:
        profile = self._setup.profile
        roomy = profile.model_copy(update={"kv_blocks": profile.kv_blocks * _POOLS_OF_CACHE})
        setup = dataclasses.replace(self._setup, profile=roomy) if self._workload.shares_prefixes else None
        traffic = Replay(Workload(self._workload.requests, concurrency=1))
        on_progress = self._announce("replaying one request at a time")
        return simulate(setup or self._setup, Layout.of(1, 0, "never"), traffic, is_decided, on_progress)

    def _curve(self, nodes: int) -> list[Goodput]:
        course, family = self._course(nodes), self._family(nodes)
        if not course.workload.rate:
            return []

        def probe(layout: Layout, rate: float) -> Probe:
            name = f"goodput of {layout.prompt_nodes} + {layout.decode_nodes} nodes: {rate:.3g} a second"
            return course.probe(layout, rate, self._announce(name))

        finder, curve, guess = GoodputFinder(probe, _CURVE_PRECISION), [], 0.8 * self._estimate.rate(nodes)
        for layout in family[:: max(1, math.ceil(len(family) / _CURVE_POINTS))]:
            curve.append(finder.find(layout, guess, stride_steps=2))
            guess = curve[-1].rate or guess
        return curve

    def _course(self, nodes: int) -> Course:
        targets, rate = self._setup.targets, self._estimate.rate(nodes)
        targets = Targets(min(targets.first_token_ms, _LONGEST_TARGET_MS), targets.inter_token_ms)
        judged = max(_FEWEST_JUDGED, round(rate * judged_seconds(targets)))
        setup = dataclasses.replace(self._setup, targets=targets)
        return Course(setup, _busiest(self._workload, judged), round(rate * _LEAD_IN_SECONDS), judged)


def _busiest(workload: Workload, count: int) -> Workload:
    """The `count` requests in a row that bring the most tokens a second."""
    requests = workload.requests
    tokens = [0, *itertools.accumulate(each.prompt_tokens + each.output_tokens for each in requests)]

    def pace(first: int) -> float:
        seconds = requests[first + count - 1].arrival - requests[first].arrival
        return (tokens[first + count] - tokens[first]) / seconds if seconds else 0.0

    first = max(range(len(requests) - count + 1), key=pace, default=0)
    return Workload(requests[first : first + count])
