"""Which LoRA adapters are in the device's slots, and so which queued sequences may join the batch.

The queue is served in its order. An adapter that has no slot takes the one that has been idle longest. If all
are in use, the one with the fewest sequences is closed to later arrivals until it has emptied. So a popular
adapter cannot keep another out for ever. Streams give their slot up at once if they are all less urgent, or
of teams that hold more than their share of the slots.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

from node_runtime.scheduler.sequence import Account, Purpose, Sequence, State


@dataclass(eq=False, slots=True)
class _Slot:
    index: int
    digest: str = ""
    is_filling: bool = False
    users: dict[Sequence, None] = field(default_factory=dict)  # an ordered set
    last_joined: int = 0


class _Holdings:
    """The slots that each team uses, or that a plan has set aside for it."""

    def __init__(self, slots: list[_Slot]) -> None:
        self._slots = slots
        self._promised: defaultdict[Account, set[_Slot]] = defaultdict(set)
        self._yielded: set[_Slot] = set()

    def promise(self, slot: _Slot, sequence: Sequence) -> None:
        self._promised[sequence.account].add(slot)

    def note_yield(self, slot: _Slot) -> None:
        self._yielded.add(slot)

    def yields(self, slot: _Slot, sequence: Sequence) -> bool:
        """Teams give way as they do for a place in the batch, so two never swap back."""
        if any(each.standing <= sequence.standing for each in slot.users):
            return False
        own = sequence.account
        for team in {each.account for each in slot.users if each.priority == sequence.priority}:
            left, held = self._count(team) - 1, self._count(own)
            if not (left / team.weight >= (held + 1) / own.weight or (left and not held)):
                return False
        return True

    def _count(self, team: Account) -> int:
        return sum(
            slot in self._promised[team]
            or (slot not in self._yielded and any(each.account is team for each in slot.users))
            for slot in self._slots
        )


class AdapterSlots:
    def __init__(self, count: int, on_host: Container[str], fill: Callable[[str, int], None]) -> None:
        """`fill` starts to copy an adapter from the host to a slot. Call `finish_fill` when it has."""
        self._slots = [_Slot(index) for index in range(count)]
        self._by_digest: dict[str, _Slot] = {}
        self._on_host = on_host
        self._fill = fill
        self._held_back: set[Sequence] = set()  # by a closed slot
        self._joins = itertools.count(1)

    def __contains__(self, digest: str) -> bool:
        return digest in self._by_digest

    @property
    def digests(self) -> list[str]:
        return list(self._by_digest)

    @property
    def in_use(self) -> list[str]:
        return [slot.digest for slot in self._slots if slot.users]

    @property
    def filling(self) -> list[str]:
        return [slot.digest for slot in self._slots if slot.is_filling]

    def plan(self, queue: Iterable[Sequence]) -> list[Sequence]:
        """Call before admitting from the queue, with its sequences in turn. Returns streams to preempt."""
        victims: list[Sequence] = []
        kept: set[_Slot] = set()  # for sequences further ahead
        closed: set[_Slot] = set()
        without_slot: set[str] = set()
        self._held_back, holdings = set(), _Holdings(self._slots)
        for sequence in queue:
            if not (digest := sequence.needed_adapter) or digest in without_slot:
                continue
            if slot := self._by_digest.get(digest):
                if slot in closed:
                    self._held_back.add(sequence)
                else:
                    kept.add(slot)
                    holdings.promise(slot, sequence)
                continue
            without_slot.add(digest)
            others = [each for each in self._slots if not (each in kept or each in closed or each.is_filling)]
            if not (others and digest in self._on_host):
                continue
            yielding = [each for each in others if holdings.yields(each, sequence)]
            # A closed slot's key only falls, so the choice does not go round in circles.
            slot = min(yielding or others, key=lambda each: (len(each.users), each.last_joined))
            holdings.promise(slot, sequence)
            if not slot.users:
                self._begin_fill(slot, digest)
                continue
            closed.add(slot)
            if yielding:  # a prefill ends by itself, and staging soon is a stream
                holdings.note_yield(slot)
                victims += filter(_is_stream, slot.users)
        return victims

    def allows(self, sequence: Sequence) -> bool:
        if not (digest := sequence.needed_adapter):
            return True
        slot = self._by_digest.get(digest)
        return slot is not None and not slot.is_filling and sequence not in self._held_back

    def acquire(self, sequence: Sequence) -> None:
        if digest := sequence.needed_adapter:
            slot = self._by_digest[digest]
            slot.users[sequence], slot.last_joined = None, next(self._joins)
            sequence.adapter_slot = slot.index

    def release(self, sequence: Sequence) -> None:
        """Call once no step in flight has the sequence."""
        if sequence.adapter_slot >= 0:
            del self._slots[sequence.adapter_slot].users[sequence]
            sequence.adapter_slot = -1

    def finish_fill(self, slot: int) -> None:
        self._slots[slot].is_filling = False

    def _begin_fill(self, slot: _Slot, digest: str) -> None:
        self._by_digest.pop(slot.digest, None)
        self._by_digest[digest] = slot
        slot.digest, slot.is_filling, slot.last_joined = digest, True, next(self._joins)
        self._fill(digest, slot.index)


def _is_stream(sequence: Sequence) -> bool:
    return sequence.purpose is Purpose.GENERATE and sequence.state is State.RUNNING
