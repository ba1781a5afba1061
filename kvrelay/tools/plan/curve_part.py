"""Finds some of the goodput curve's points, here or in a child process."""

from __future__ import annotations

import dataclasses
import os
import queue
from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import TypeAdapter

from kvrelay.launch.child import Child, Parent, Report
from kvrelay.tools.plan.goodput import Goodput, GoodputFinder, Scenario
from kvrelay.tools.plan.setup import PoolSizes
from kvrelay.tools.plan.simulator.record import Cause
from kvrelay_proto.errors import Reason, RelayError

_PRECISION = 1.03


@dataclass(frozen=True, slots=True)
class CurvePart:
    scenario: Scenario
    family: list[PoolSizes]
    guess: float

    def points(self) -> Iterator[Goodput]:
        """Each search starts from its neighbour's result."""
        finder, guess, stride_steps = GoodputFinder(self.scenario.probe, _PRECISION), self.guess, 2
        for pools in self.family:
            point = finder.find(pools, guess, stride_steps)
            yield dataclasses.replace(point, at_rate=None)
            guess, stride_steps = point.rate or guess, 1


class PartInChild:
    """Runs a part in a child process, which starts on it at once."""

    def __init__(self, part: CurvePart) -> None:
        self._family = part.family
        self._child = Child(__name__, {})
        self._child.tell(TypeAdapter(CurvePart).dump_python(part, mode="json"))  # too long for its arguments

    def points(self) -> Iterator[Goodput]:
        for pools, report in zip(self._family, self._child.reports(), strict=False):
            if ending := report.get("exited"):
                raise RelayError(Reason.INTERNAL_ERROR, f"a simulation's process has died: {ending}.")
            gives_way = report["gives_way"] and Cause[report["gives_way"]]
            yield Goodput(pools, report["rate"], None, gives_way, report["share_above"])

    def close(self) -> None:
        self._child.kill()
        self._child.stop()


def main() -> None:
    parent, told = Parent(), queue.SimpleQueue[Report]()
    parent.when_gone(lambda: os._exit(0), told.put)
    for point in TypeAdapter(CurvePart).validate_python(told.get()).points():
        gives_way = point.gives_way and point.gives_way.name
        parent.report(rate=point.rate, gives_way=gives_way, share_above=point.share_above)


if __name__ == "__main__":
    main()
