"""Admission control: queues work until the library has slots and blocks for it.

The library sets aside a request's blocks up to max_tokens, and queues what does not fit. A hand-off that
waited in that queue could ask for KV that the prompt node has since freed, so the waiting is done here.
"""

from __future__ import annotations

import asyncio
import heapq
import itertools
from dataclasses import dataclass, field

# This comes before any request's own priority, which has 32 bits.
URGENT = -(2**32)


@dataclass(order=True, slots=True)
class Allocation:
    priority: int
    arrival: int
    slots: int = field(compare=False)
    blocks: int = field(compare=False)
    granted: asyncio.Event = field(compare=False, default_factory=asyncio.Event)
    released: bool = field(compare=False, default=False)

    @property
    def held_blocks(self) -> int:
        return self.blocks if self.granted.is_set() and not self.released else 0


class AdmissionQueue:
    """Grants allocations strictly by priority and arrival, so that small ones cannot starve a large one."""

    def __init__(self, slots: int, blocks: int) -> None:
        self.running = 0
        self.waiting = 0
        self._free_slots, self._free_blocks = slots, blocks
        self._queue: list[Allocation] = []
        self._arrivals = itertools.count()

    def allocate(self, slots: int, blocks: int, priority: int) -> Allocation:
        allocation = Allocation(priority, next(self._arrivals), slots, blocks)
        heapq.heappush(self._queue, allocation)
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
        else:
            self.waiting -= allocation.slots
        self._grant()

    def _grant(self) -> None:
        while self._queue:
            first = self._queue[0]
            if not first.released:
                if first.slots > self._free_slots or first.blocks > self._free_blocks:
                    return
                self._free_slots -= first.slots
                self._free_blocks -= first.blocks
                self.waiting -= first.slots
                self.running += first.slots
                first.granted.set()
            heapq.heappop(self._queue)
