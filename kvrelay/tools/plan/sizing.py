"""Searches for the smallest pools that serve a workload on target."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvrelay.tools.loadgen.summary import Targets
from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.plan.curve import Curve
from kvrelay.tools.plan.estimate import LoadEstimate
from kvrelay.tools.plan.goodput import Goodput, climb
from kvrelay.tools.plan.run_length import lasting_traffic
from kvrelay.tools.plan.setup import Layout, Setup
from kvrelay.tools.plan.simulator.cluster import OnProgress, is_decided, is_hopeless, simulate
from kvrelay.tools.plan.simulator.record import Cause, Record
from kvrelay.tools.plan.simulator.traffic import Loop, Replay

MOST_NODES = 1024
# The goodput curve is for the planned pools. Small ones have few ratios, so it is then for more nodes.
_CURVE_NODES, _CURVE_NODES_IN_BUDGET = 4, 8
# More would take longer, and add no ratio to it.
_MOST_CURVE_NODES = 16
# With each request alone, the cache stands in for that of many nodes.
_POOLS_OF_CACHE = 64

# Is called with the name of each run, and returns the callback for that run's progress.
Announce = Callable[[str], OnProgress]


@dataclass(frozen=True, slots=True)
class Sizing:
    # None if no size meets the targets. The record is then that of the nearest miss.
    layout: Layout | None
    record: Record
    # Whether they are missed even by requests that each have a node to themselves.
    beyond_hardware: bool
    split: str
    # Whether the load was repeated, because it is too short to show what the pools can keep up.
    was_repeated: bool = False
    curve: list[Goodput] = dataclasses.field(default_factory=list)
    curve_targets: Targets | None = None
    # Pools that were simulated in place of a search.
    given: Layout | None = None


class Sizer:
    def __init__(
        self, setup: Setup, workload: Workload, split: str, most_nodes: int | None, announce: Announce
    ) -> None:
        self._setup, self._workload, self._split = setup, workload, split
        self._budget = most_nodes
        self._announce = announce
        self._estimate = LoadEstimate.of(setup, workload.requests)
        self._traffic = lasting_traffic(workload, self._estimate, setup.targets)
        self._records: dict[Layout, Record] = {}
        self._curves: dict[int, Curve] = {}  # by nodes

    def size(self, with_curve: bool = True) -> Sizing:
        try:
            return self._search(with_curve)
        finally:
            self._end_curves()

    def try_out(self, layout: Layout) -> Sizing:
        record = self._replay(layout, lambda record: False)
        return dataclasses.replace(self._sizing(layout if record.passed else None, record), given=layout)

    def _search(self, with_curve: bool) -> Sizing:
        limit = min(self._budget or MOST_NODES, MOST_NODES)
        nodes = min(limit, max(1, math.ceil((self._workload.rate or 0) / self._estimate.rate(1))))
        roomier = min(self._budget, _CURVE_NODES_IN_BUDGET) if self._budget else _CURVE_NODES
        if with_curve and nodes <= roomier:
            self._begin_curve(roomier)  # probably the one that is wanted, so it is found beside the search
        layout, too_few = self._passing_layout(nodes), 0
        if not layout and not (alone := self._each_alone()).passed:
            return Sizing(None, alone, True, self._split)
        while not layout and nodes < limit:
            too_few, nodes = nodes, min(limit, math.ceil(nodes * (2 if too_few else 1.25)))
            layout = self._passing_layout(nodes)
        if not (layout := layout or self._passing_if_always_split(limit)):
            nearest = self._nearest_miss(limit)
            assert nearest
            curve = self._curve(limit) if with_curve and limit < MOST_NODES else []
            return self._sizing(None, self._replay(nearest, lambda record: False), curve)
        while layout.nodes - too_few > 1:
            nodes = (too_few + layout.nodes) // 2 if too_few else layout.nodes * 3 // 4
            if smaller := self._passing_layout(nodes):
                layout = smaller
            else:
                too_few = nodes
        while smaller := self._passing_if_always_split(layout.nodes - 1):
            layout = smaller
        curve = self._curve(max(layout.nodes, roomier)) if with_curve else []
        # Of the layouts of this size that pass, the one with the most to spare.
        for point in sorted(curve, key=lambda each: -each.rate)[:2]:
            if point.layout.nodes == layout.nodes and self._record(point.layout).passed:
                layout = point.layout
                break
        return self._sizing(layout, self._records[layout], curve)

    def _sizing(self, layout: Layout | None, record: Record, curve: Sequence[Goodput] = ()) -> Sizing:
        targets = self._curves[curve[0].layout.nodes].targets if curve else None
        was_repeated = isinstance(self._traffic, Loop)
        return Sizing(layout, record, False, self._split, was_repeated, list(curve), targets)

    def _passing_if_always_split(self, nodes: int) -> Layout | None:
        """`auto` leaves some prompt tokens to the decode nodes. That may be why their steps are slow."""
        nearest = self._nearest_miss(nodes)
        may_help = not nearest or self._records[nearest].main_cause is Cause.DECODE_STEPS
        return self._passing_layout(nodes, "always") if self._split == "auto" and may_help else None

    def _nearest_miss(self, nodes: int) -> Layout | None:
        tried = (each for each in self._records if each.nodes == nodes)
        return max(tried, key=lambda each: self._records[each].on_target, default=None)

    def _passing_layout(self, nodes: int, split: str | None = None) -> Layout | None:
        family = _family(nodes, split or self._split)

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

    def _record(self, layout: Layout) -> Record:
        if layout not in self._records:
            self._records[layout] = self._replay(layout, is_hopeless)
        return self._records[layout]

    def _replay(self, layout: Layout, stop_if: Callable[[Record], bool]) -> Record:
        on_progress = self._announce(f"replaying on {layout.prompt_nodes} + {layout.decode_nodes} nodes")
        return simulate(self._setup, layout, self._traffic, stop_if, on_progress)

    def _each_alone(self) -> Record:
        profile = self._setup.profile
        roomy = profile.model_copy(update={"kv_blocks": profile.kv_blocks * _POOLS_OF_CACHE})
        setup = dataclasses.replace(self._setup, profile=roomy) if self._workload.shares_prefixes else None
        traffic = Replay(Workload(self._workload.requests, concurrency=1))
        on_progress = self._announce("replaying one request at a time")
        layout = Layout(1, 1, "always") if self._split == "always" else Layout(0, 1, "never")
        return simulate(setup or self._setup, layout, traffic, is_decided, on_progress)

    def _begin_curve(self, nodes: int) -> Curve:
        if nodes not in self._curves:
            self._end_curves()
            self._curves[nodes] = Curve(
                self._setup, self._workload, self._estimate, nodes, _family(nodes, self._split)
            )
        return self._curves[nodes]

    def _curve(self, nodes: int) -> list[Goodput]:
        curve = self._begin_curve(min(nodes, _MOST_CURVE_NODES))
        return curve.points(self._announce("finding the goodput of each ratio"))

    def _end_curves(self) -> None:
        while self._curves:
            self._curves.popitem()[1].close()


def _family(nodes: int, split: str) -> list[Layout]:
    counts = {"never": range(1), "always": range(1, nodes), "auto": range(nodes)}[split]
    return [Layout.of(nodes, count, split) for count in counts]
