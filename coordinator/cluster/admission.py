"""Bounds the requests that one node has from this coordinator. The others wait here for their turn.

A burst, a mass disconnect or a node's death then costs the nodes a bounded number of calls.
"""

from __future__ import annotations

import heapq
from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

# Beyond a full batch, so that the node always has a queue to choose from.
QUEUED_ON_NODE = 256


class Admittable(Protocol):
    @property
    def queue_order(self) -> tuple[int, int]:
        """Its priority, and its place in the order of arrival. Lower goes first."""

    @property
    def team(self) -> str: ...

    @property
    def team_weight(self) -> float: ...

    def start(self) -> None:
        """Called when it has been admitted."""


@dataclass(slots=True)
class _TeamQueue:
    weight: float
    admitted: int = 0
    waiting: int = 0
    heap: list[tuple[int, int]] = field(default_factory=list)  # it may hold stale entries


class AdmissionWindow:
    """Teams share it by weight, so that each has requests on the node, which divides the tokens."""

    def __init__(self, max_num_seqs: int) -> None:
        self._size = max_num_seqs + QUEUED_ON_NODE
        self._admitted: set[Admittable] = set()
        self._priorities: Counter[int] = Counter()  # of those admitted
        self.waiting: dict[tuple[int, int], Admittable] = {}  # by priority and arrival
        self._teams: dict[str, _TeamQueue] = {}  # that have any request here

    def enter(self, attempt: Admittable) -> None:
        team = self._teams.setdefault(attempt.team, _TeamQueue(attempt.team_weight))
        team.weight = attempt.team_weight
        team.waiting += 1
        self.waiting[attempt.queue_order] = attempt
        heapq.heappush(team.heap, attempt.queue_order)
        self._admit()

    def leave(self, attempt: Admittable) -> None:
        if was_admitted := attempt in self._admitted:
            team = self._teams[attempt.team]
            team.admitted -= 1
            self._admitted.remove(attempt)
            self._priorities -= {attempt.queue_order[0]: 1}  # type: ignore[arg-type]
        elif self.waiting.get(attempt.queue_order) is attempt:
            team = self._teams[attempt.team]
            team.waiting -= 1
            del self.waiting[attempt.queue_order]
            if len(team.heap) > 2 * team.waiting:
                team.heap = sorted({each for each in team.heap if each in self.waiting})
        else:
            return
        if not (team.admitted or team.waiting):
            del self._teams[attempt.team]
        if was_admitted:
            self._admit()

    def close(self) -> None:
        """Admits nothing more, because the node has gone."""
        self._size = 0

    def _admit(self) -> None:
        while self.waiting:
            team = min((each for each in self._teams.values() if each.waiting), key=self._turn)
            if not self._has_room(team, priority=team.heap[0][0]):
                return
            attempt = self.waiting.pop(heapq.heappop(team.heap))
            team.waiting -= 1
            team.admitted += 1
            team.weight = attempt.team_weight
            self._admitted.add(attempt)
            self._priorities[attempt.queue_order[0]] += 1
            attempt.start()

    def _turn(self, team: _TeamQueue) -> tuple[int, float, int]:
        while team.heap[0] not in self.waiting:
            heapq.heappop(team.heap)
        priority, arrival = team.heap[0]
        return priority, team.admitted / team.weight, arrival

    def _has_room(self, team: _TeamQueue, priority: int) -> bool:
        """An urgent request, or a team below its share, may exceed the window to reach the node's queue."""
        admitted = len(self._admitted)
        if admitted < self._size or (admitted < 2 * self._size and priority < max(self._priorities)):
            return True
        return team.admitted < self._size * (team.weight / sum(each.weight for each in self._teams.values()))
