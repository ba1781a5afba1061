"""Admission control: queues work until the library has slots and blocks for it.

The library sets aside a request's blocks up to max_tokens, and queues what does not fit. A hand-off that
waited in that queue could ask for KV that the prompt node has since freed, so the waiting is done here.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from dataclasses import dataclass, field

# This comes before any request's own priority, which has 32 bits.
URGENT = -(2**32)


@dataclass(eq=False, slots=True)
class Allocation:
    priority: int
    slots: int
    blocks: int
    team: str
    weight: float
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    released: bool = False

    @property
    def held_blocks(self) -> int:
        return self.blocks if self.granted.is_set() and not self.released else 0


class AdmissionQueue:
    """Grants allocations strictly in turn, so that small ones cannot starve a large one.

    The turn goes by priority, then to the team with the fewest slots for its weight, and then by arrival.
    """

    def __init__(self, slots: int, blocks: int) -> None:
        self.running = 0
        self.waiting = 0
        self._free_slots, self._free_blocks = slots, blocks
        self._queue: list[Allocation] = []  # by arrival
        self._slots_by_team: Counter[str] = Counter()

    def allocate(
        self, slots: int, blocks: int, priority: int, team: str = "", weight: float = 1.0
    ) -> Allocation:
        allocation = Allocation(priority, slots, blocks, team, weight)
        self._queue.append(allocation)
        self.waiting += slots
        self._grant()
        return allocation

    def release(self, allocation: Allocation) -> None:
        if allocation.released:
            return
        allocation.released = True
        if allocation.granted.is_set():
            self.running -= allocation.slots
            self._free_slots += allocation.slots
            self._free_blocks += allocation.blocks
            self._slots_by_team[allocation.team] -= allocation.slots
        else:
            self._queue.remove(allocation)
            self.waiting -= allocation.slots
        self._grant()

    def _grant(self) -> None:
        while self._queue:
            first = min(self._queue, key=self._turn)
            if first.slots > self._free_slots or first.blocks > self._free_blocks:
                return
            self._queue.remove(first)
            self._free_slots -= first.slots
            self._free_blocks -= first.blocks
            self._slots_by_team[first.team] += first.slots
            self.waiting -= first.slots
            self.running += first.slots
            first.granted.set()

    def _turn(self, allocation: Allocation) -> tuple[int, float]:
        return allocation.priority, self._slots_by_team[allocation.team] / allocation.weight
