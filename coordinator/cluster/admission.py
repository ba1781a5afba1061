"""Bounds the requests that one node has from this coordinator. The others wait here for their turn.

A burst, a mass disconnect or a node's death then costs the nodes a bounded number of calls.
"""

from __future__ import annotations

import heapq
from collections import Counter
from typing import Protocol

# Beyond a full batch, so that the node always has a queue to choose from.
QUEUED_ON_NODE = 256


class Admittable(Protocol):
    @property
    def queue_order(self) -> tuple[int, int]:
        """Its priority, and its place in the order of arrival. Lower goes first."""

    def start(self) -> None:
        """Called when it has been admitted."""


class AdmissionWindow:
    def __init__(self, max_num_seqs: int) -> None:
        self._size = max_num_seqs + QUEUED_ON_NODE
        self._admitted: set[Admittable] = set()
        self._priorities: Counter[int] = Counter()  # of those admitted
        self.waiting: dict[tuple[int, int], Admittable] = {}  # by priority and arrival
        self._heap: list[tuple[int, int]] = []  # it may hold stale entries

    def enter(self, attempt: Admittable) -> None:
        self.waiting[attempt.queue_order] = attempt
        heapq.heappush(self._heap, attempt.queue_order)
        self._admit()

    def leave(self, attempt: Admittable) -> None:
        if attempt in self._admitted:
            self._admitted.remove(attempt)
            self._priorities -= {attempt.queue_order[0]: 1}  # type: ignore[arg-type]
            self._admit()
        elif self.waiting.get(attempt.queue_order) is attempt:
            del self.waiting[attempt.queue_order]
            if len(self._heap) > 2 * len(self.waiting):
                self._heap = sorted(self.waiting)

    def close(self) -> None:
        """Admits nothing more, because the node has gone."""
        self._size = 0

    def _admit(self) -> None:
        while self._heap:
            queue_order = self._heap[0]
            if queue_order in self.waiting and not self._has_room(queue_order[0]):
                return
            heapq.heappop(self._heap)
            if attempt := self.waiting.pop(queue_order, None):
                self._admitted.add(attempt)
                self._priorities[queue_order[0]] += 1
                attempt.start()

    def _has_room(self, priority: int) -> bool:
        """An urgent request may exceed the window, so that it passes the others in the node's own queue."""
        admitted = len(self._admitted)
        return admitted < self._size or (admitted < 2 * self._size and priority < max(self._priorities))
