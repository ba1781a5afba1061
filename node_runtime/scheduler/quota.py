"""A manual client's share of a node.

Such a client may sit on KV for as long as it likes. Its share is therefore kept from automatic work in
full, used or not, and neither kind ever waits for the other's blocks or slots.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol


class Holder(Protocol):
    """A sequence, a lease or a pinned prefix."""

    @property
    def blocks(self) -> Sequence[int]: ...

    @property
    def ended(self) -> bool: ...


@dataclass(eq=False, slots=True)
class Quota:
    blocks: int
    slots: int
    slots_in_use: int = 0
    holders: list[Holder] = field(default_factory=list)

    def held_blocks(self) -> set[int]:
        self.holders = [holder for holder in self.holders if holder.blocks or not holder.ended]
        return set().union(*(holder.blocks for holder in self.holders))

    @property
    def free_blocks(self) -> int:
        return self.blocks - len(self.held_blocks())

    @property
    def free_slots(self) -> int:
        return self.slots - self.slots_in_use
