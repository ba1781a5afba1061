"""What a soak did, what became of its requests, and whether that is a pass."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

HUNG_SECONDS = 300.0

_FAILURES = (
    *("wrong", "lost", "hung", "blocks_leaked", "slots_leaked", "orphans"),
    *("unexpected_exits", "false_deaths", "faults_missed"),
)
_FLAT_MEBIBYTES = 64
# A process keeps much of the memory that it has once needed. This allows 32 KiB a request of a full queue.
_FULL_QUEUE_MEBIBYTES = 128
_MOST_MESSAGES = 50


class Halt(Exception):
    """The soak cannot go on. The cause is in the counters."""


@dataclass(slots=True)
class SoakCounters:
    # Of the ordinary requests.
    finished: int = 0
    cancelled: int = 0
    recovered: int = 0
    moved: int = 0
    near_ties: int = 0
    # Those that were seen to take effect, and what they did.
    faults: Counter[str] = field(default_factory=Counter)
    effects: Counter[str] = field(default_factory=Counter)
    # These must all be 0.
    wrong: int = 0
    lost: int = 0
    hung: int = 0
    blocks_leaked: int = 0
    slots_leaked: int = 0  # nodes that could not take a full batch while idle
    orphans: int = 0  # requests that outlived their clients, and processes that outlived their nodes
    unexpected_exits: int = 0
    false_deaths: int = 0  # healthy nodes that were declared dead
    faults_missed: int = 0  # that were tried and did not take effect
    # What the coordinator's resident memory grew by in the round in which its queue first filled.
    full_queue_mib: int = 0
    # Resident memory at the end, over that after the undisturbed run, less full_queue_mib.
    memory_growth_mib: dict[str, int] = field(default_factory=dict)
    seconds: int = 0
    complaints: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        flat = all(growth <= _FLAT_MEBIBYTES for growth in self.memory_growth_mib.values())
        flat &= self.full_queue_mib <= _FULL_QUEUE_MEBIBYTES
        return flat and not any(getattr(self, failure) for failure in _FAILURES)

    def fail(self, failure: str, message: str, count: int = 1) -> None:
        setattr(self, failure, getattr(self, failure) + count)
        if count and len(self.complaints) < _MOST_MESSAGES:
            self.complaints.append(f"{failure}: {message}")

    def halt(self, failure: str, message: str) -> Halt:
        self.fail(failure, message)
        return Halt(message)

    async def wait_until(self, condition: Callable[[], object], what: str) -> None:
        """Halts the soak if `what` does not come about."""
        deadline = time.monotonic() + HUNG_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                raise self.halt("hung", f"waited {HUNG_SECONDS:g} s for {what}")
            await asyncio.sleep(0.02)
