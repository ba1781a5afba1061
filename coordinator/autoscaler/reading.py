"""What the autoscaler knows of the cluster at one moment: numbers only."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from coordinator.observability.load import Load


@dataclass(frozen=True, slots=True)
class Pool:
    ready: int = 0
    starting: int = 0  # restarting and pending ones too
    pending: int = 0  # they wait for resources
    draining: int = 0
    failed: int = 0
    turnable: int = 0  # ready, and able to take the other role
    removable: int = 0  # by the launcher
    has_room: bool = False  # for one more, now

    @property
    def size(self) -> int:
        return self.ready + self.starting


@dataclass(frozen=True, slots=True)
class Reading:
    load: Load
    pools: Mapping[str, Pool]
    has_launcher: bool = True
    launcher_waits_for_room: bool = False  # a node that does not fit stays pending
