"""Goodput against the ratio of the pools, on the load's busiest stretch."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
from collections.abc import Sequence

from kvrelay.tools.loadgen.summary import Targets
from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.plan.curve_part import CurvePart, PartInChild
from kvrelay.tools.plan.estimate import LoadEstimate
from kvrelay.tools.plan.goodput import Goodput, Scenario
from kvrelay.tools.plan.run_length import judged_seconds, lead_in_seconds, longest_first_token_ms
from kvrelay.tools.plan.setup import PoolSizes, Setup
from kvrelay.tools.plan.simulator.cluster import OnProgress

_POINTS = 8
_FEWEST_JUDGED = 500
# A run is about this many requests for each node, within these seconds. Long outputs lengthen it.
_REQUESTS_A_NODE = 500
_SHORTEST_SECONDS, _USUAL_SECONDS, _LONGEST_SECONDS = 5.0, 20.0, 60.0
_LEAD_IN_SHARE = 0.4
# A shorter run would be over before a child process had started.
_REQUESTS_WORTH_A_PROCESS = 1000


class Curve:
    """If there is a core to spare, child processes start on it at once."""

    def __init__(
        self, setup: Setup, workload: Workload, estimate: LoadEstimate, gpus: int, family: Sequence[PoolSizes]
    ) -> None:
        scenario, guess = _scenario(setup, workload, estimate, gpus), 0.8 * estimate.rate(gpus)
        self.gpus = gpus
        self.targets = scenario.setup.targets  # a loose first-token target would take long runs
        family = list(family[:: max(1, math.ceil(len(family) / _POINTS))]) if scenario.workload.rate else []
        self._count = len(family)
        # Always two parts, so that the results do not depend on the machine. Each starts from the middle.
        halves = family[: self._count // 2][::-1], family[self._count // 2 :]
        self._parts = [CurvePart(scenario, half, guess) for half in halves if half]
        is_apart = scenario.judged >= _REQUESTS_WORTH_A_PROCESS and (os.cpu_count() or 1) > 1
        self._children = [PartInChild(part) for part in self._parts if is_apart]

    def points(self, on_progress: OnProgress) -> list[Goodput]:
        """Blocks until all are found."""
        points = []
        for part in self._children or self._parts:
            for point in part.points():
                points.append(point)
                on_progress(len(points) / self._count)
        return sorted(points, key=lambda point: point.pools.prompt_nodes)

    def close(self) -> None:
        while self._children:
            self._children.pop().close()


def _scenario(setup: Setup, workload: Workload, estimate: LoadEstimate, gpus: int) -> Scenario:
    node_rate = estimate.rate(setup.profile.devices)
    affordable = min(max(_SHORTEST_SECONDS, _REQUESTS_A_NODE / node_rate), _LONGEST_SECONDS)
    first_token_ms = min(setup.targets.first_token_ms, round(longest_first_token_ms(affordable), -2))
    targets, rate = Targets(first_token_ms, setup.targets.inter_token_ms), estimate.rate(gpus)
    usual = min(_USUAL_SECONDS, affordable)
    judged = max(_FEWEST_JUDGED, round(rate * max(usual, judged_seconds(estimate, targets))))
    lead_in = round(rate * max(_LEAD_IN_SHARE * usual, lead_in_seconds(estimate)))
    return Scenario(dataclasses.replace(setup, targets=targets), busiest(workload, judged), lead_in, judged)


def busiest(workload: Workload, count: int) -> Workload:
    """The `count` requests in a row that bring the most tokens a second."""
    requests = workload.requests
    tokens = [0, *itertools.accumulate(each.prompt_tokens + each.output_tokens for each in requests)]

    def tokens_per_second(first: int) -> float:
        seconds = requests[first + count - 1].arrival - requests[first].arrival
        return (tokens[first + count] - tokens[first]) / seconds if seconds else 0.0

    first = max(range(len(requests) - count + 1), key=tokens_per_second, default=0)
    return Workload(requests[first : first + count])
