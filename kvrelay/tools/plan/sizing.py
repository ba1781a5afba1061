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
from kvrelay.tools.plan.setup import PoolSizes, Setup
from kvrelay.tools.plan.simulator.cluster import OnProgress, is_decided, is_hopeless, simulate
from kvrelay.tools.plan.simulator.record import Cause, Record
from kvrelay.tools.plan.simulator.traffic import Loop, Replay
from kvrelay_common.cost_model.profile import CostProfile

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
    setup: Setup
    # None if no size meets the targets. The record is then that of the nearest miss.
    pools: PoolSizes | None
    record: Record
    # Whether they are missed even by requests that each have a node to themselves.
    beyond_hardware: bool
    split: str
    # Whether the load was repeated, because it is too short to show what the pools can keep up.
    was_repeated: bool = False
    curve: list[Goodput] = dataclasses.field(default_factory=list)
    curve_targets: Targets | None = None
    # Pools that were simulated in place of a search.
    given: PoolSizes | None = None

    @property
    def gpus(self) -> int | None:
        return self.setup.gpus(self.pools) if self.pools else None


class Sizer:
    """A size counts GPUs in steps of `Setup.gpu_step`, so it counts nodes if the pools' are alike."""

    def __init__(
        self, setup: Setup, workload: Workload, split: str, most_gpus: int | None, announce: Announce
    ) -> None:
        self._setup, self._workload, self._split = setup, workload, split
        self._step = setup.gpu_step
        self._node_size = max(setup.node_gpus) // self._step
        self._budget = most_gpus and most_gpus // self._step
        self._limit = min(filter(None, (self._budget, MOST_NODES * self._node_size)))
        self._announce = announce
        self._estimate = LoadEstimate.of(setup, workload.requests)
        self._traffic = lasting_traffic(workload, self._estimate, setup.targets)
        self._records: dict[PoolSizes, Record] = {}
        self._curve: Curve | None = None

    def size(self, with_curve: bool = True) -> Sizing:
        try:
            return self._search(with_curve)
        finally:
            self._end_curve()

    def try_out(self, pools: PoolSizes) -> Sizing:
        record = self._replay(pools, lambda record: False)
        return dataclasses.replace(self._sizing(pools if record.passed else None, record), given=pools)

    def why_not(self, largest: PoolSizes | None) -> Sizing:
        """For a load that no pools have served: whether the hardware or the budget is the reason."""
        if not (alone := self._each_alone()).passed or not largest:
            return Sizing(self._setup, None, alone, True, self._split)
        record = self._replay(largest, is_hopeless)
        return self._sizing(largest if record.passed else None, record)

    def _search(self, with_curve: bool) -> Sizing:
        limit, needed = self._limit, (self._workload.rate or 0) / self._estimate.rate(self._step)
        size = min(limit, max(self._setup.fewest_gpus(self._split) // self._step, math.ceil(needed)))
        roomier = _CURVE_NODES * self._node_size
        if self._budget:
            roomier = min(self._budget, _CURVE_NODES_IN_BUDGET * self._node_size)
        if with_curve and size <= roomier:
            self._begin_curve(roomier)  # probably the one that is wanted, so it is found beside the search
        pools, too_small = self._passing(size), 0
        if not pools and not (alone := self._each_alone()).passed:
            return Sizing(self._setup, None, alone, True, self._split)
        while not pools and size < limit:
            too_small, size = size, min(limit, math.ceil(size * (2 if too_small else 1.25)))
            pools = self._passing(size)
        if not (pools := pools or self._passing_if_always_split(limit)):
            nearest = self._nearest_miss(limit)
            assert nearest
            curve = self._points(limit) if with_curve and limit == self._budget else []
            return self._sizing(None, self._replay(nearest, lambda record: False), curve)
        pools = self._shrunk(pools, too_small)
        curve = self._points(max(self._size_of(pools), roomier)) if with_curve else []
        # Of the pools of this size that pass, those with the most to spare.
        for point in sorted(curve, key=lambda each: -each.rate)[:2]:
            if self._size_of(point.pools) == self._size_of(pools) and self._record(point.pools).passed:
                pools = point.pools
                break
        return self._sizing(pools, self._records[pools], curve)

    def _shrunk(self, pools: PoolSizes, too_small: int) -> PoolSizes:
        while (large := self._size_of(pools)) - too_small > 1:
            size = (too_small + large) // 2 if too_small else large * 3 // 4
            if smaller := self._passing(size):
                pools = smaller
            else:
                too_small = size
        while smaller := self._passing_if_always_split(self._size_of(pools) - 1):
            pools = smaller
        return pools

    def _size_of(self, pools: PoolSizes) -> int:
        return self._setup.gpus(pools) // self._step

    def _family(self, size: int, split: str | None = None) -> list[PoolSizes]:
        return self._setup.family(size * self._step, split or self._split)

    def _sizing(self, pools: PoolSizes | None, record: Record, curve: Sequence[Goodput] = ()) -> Sizing:
        targets = self._curve.targets if curve and self._curve else None
        was_repeated = isinstance(self._traffic, Loop)
        return Sizing(self._setup, pools, record, False, self._split, was_repeated, list(curve), targets)

    def _passing_if_always_split(self, size: int) -> PoolSizes | None:
        """`auto` leaves some prompt tokens to the decode nodes. That may be why their steps are slow."""
        nearest = self._nearest_miss(size)
        may_help = not nearest or self._records[nearest].main_cause is Cause.DECODE_STEPS
        return self._passing(size, "always") if self._split == "auto" and may_help else None

    def _nearest_miss(self, size: int) -> PoolSizes | None:
        tried = (each for each in self._family(size) + self._family(size, "always") if each in self._records)
        return max(tried, key=lambda each: self._records[each].on_target, default=None)

    def _passing(self, size: int, split: str | None = None) -> PoolSizes | None:
        family = self._family(size, split)

        def score(place: int) -> float:
            """A run that was nearer to passing got further before it was stopped."""
            passed = any(self._records[each].passed for each in family if each in self._records)
            return 0 if passed else self._record(family[place]).on_target

        if family and (len(family) == 1 or not family[0].prompt_nodes):
            score(0)
        if len(family) > 1:
            climb(
                score, self._estimate.best_place(self._setup, family), len(family), max(1, len(family) // 8)
            )
        return next((each for each in family if each in self._records and self._records[each].passed), None)

    def _record(self, pools: PoolSizes) -> Record:
        if pools not in self._records:
            self._records[pools] = self._replay(pools, is_hopeless)
        return self._records[pools]

    def _replay(self, pools: PoolSizes, stop_if: Callable[[Record], bool]) -> Record:
        on_progress = self._announce(f"replaying on {pools.prompt_nodes} + {pools.decode_nodes} nodes")
        return simulate(self._setup, pools, self._traffic, stop_if, on_progress)

    def _each_alone(self) -> Record:
        def roomy(profile: CostProfile) -> CostProfile:
            return profile.model_copy(update={"kv_blocks": profile.kv_blocks * _POOLS_OF_CACHE})

        setup = self._setup
        if self._workload.shares_prefixes:
            setup = dataclasses.replace(
                setup, profile=roomy(setup.decode), prompt_profile=roomy(setup.prompt)
            )
        traffic = Replay(Workload(self._workload.requests, concurrency=1))
        on_progress = self._announce("replaying one request at a time")
        is_split = self._split == "always" or (self._split == "auto" and self._setup.prompt_profile)
        pools = PoolSizes(1, 1, self._split) if is_split else PoolSizes(0, 1, "never")
        return simulate(setup, pools, traffic, is_decided, on_progress)

    def _begin_curve(self, size: int) -> Curve:
        gpus = size * self._step
        if not self._curve or self._curve.gpus != gpus:
            self._end_curve()
            self._curve = Curve(self._setup, self._workload, self._estimate, gpus, self._family(size))
        return self._curve

    def _points(self, size: int) -> list[Goodput]:
        curve = self._begin_curve(min(size, _MOST_CURVE_NODES * self._node_size))
        return curve.points(self._announce("finding the goodput of each ratio"))

    def _end_curve(self) -> None:
        if self._curve:
            self._curve.close()
