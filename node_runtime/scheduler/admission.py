"""The waiting queue: which sequences join the batch, and in which order.

Sequences are admitted in turn. When the first one does not fit, smaller ones may pass it for as long as it
would wait for older work anyway. Once only those passers are in its way, they are preempted after a grace.
"""

from __future__ import annotations

import bisect
from collections.abc import Collection, Iterator
from operator import attrgetter
from typing import NamedTuple, Protocol

from node_runtime.kv_cache.manager import KVCacheManager
from node_runtime.kv_cache.sequence_kv import PrefixHit
from node_runtime.scheduler.sequence import Purpose, Sequence, State
from node_runtime.scheduler.team_shares import TeamShares

PASSER_GRACE_STEPS = 128

by_turn = attrgetter("turn")
by_standing = attrgetter("priority", "account.rank")  # `Sequence.standing`, without a call for each


class Room(NamedTuple):
    slots: int
    blocks: int


_NO_ROOM = Room(0, 0)


class RunningBatch(Protocol):
    """What admission needs to know of the scheduler."""

    @property
    def spare_slots(self) -> int: ...

    @property
    def spare_blocks(self) -> int: ...

    @property
    def num_active(self) -> int: ...

    def headroom(self, active: int) -> int: ...

    def must_wait_for_mask(self, sequence: Sequence) -> bool: ...

    def awaits_adapter(self, sequence: Sequence) -> bool: ...


class PrefillBudget:
    """A step's prompt tokens. A queued sequence gets what the running prefills ahead of it leave."""

    def __init__(self, tokens: int, prefilling: list[Sequence]) -> None:
        self.left = tokens
        self._ahead = prefilling[::-1]

    def allows(self, sequence: Sequence) -> bool:
        """Ask about sequences in turn. Staging computes nothing, so it is always allowed."""
        while self.left > 0 and self._ahead and self._ahead[-1].turn < sequence.turn:
            self.left -= self._ahead.pop().gap
        return self.left > 0 or sequence.purpose is Purpose.STAGE

    def spend(self, admitted: Sequence) -> None:
        if admitted.state is State.RUNNING:
            self.left -= admitted.gap


class WaitingQueue:
    """`promised`, wherever it is taken, counts the blocks that the next step needs for copy-on-write."""

    def __init__(self, kv_cache: KVCacheManager, batch: RunningBatch, shares: TeamShares) -> None:
        self.sequences: list[Sequence] = []  # by turn
        # Sequences admitted past one that did not fit, each with that one's arrival.
        self.overtakers: dict[Sequence, int] = {}
        self._kv_cache = kv_cache
        self._batch = batch
        self._shares = shares
        self._num_staging = 0
        self._too_little = _NO_ROOM  # nothing that is queued fits this, which saves a search at each step

    def add(self, sequence: Sequence) -> None:
        sequence.blocks_wanted = self._kv_cache.sizes.blocks_held(sequence.queued_tokens)
        sequence.delayed_from = None
        self._too_little = _NO_ROOM
        bisect.insort(self.sequences, sequence, key=by_turn)
        self._num_staging += sequence.purpose is Purpose.STAGE
        sequence.account.waiting[sequence.priority] += 1

    def discard(self, sequence: Sequence) -> None:
        if sequence in self.sequences:
            self.sequences.remove(sequence)
            self._num_staging -= sequence.purpose is Purpose.STAGE
            sequence.account.waiting -= {sequence.priority: 1}  # type: ignore[arg-type]

    def reorder(self) -> bool:
        """Ranks the teams anew, and returns whether that has changed their order."""
        if has_changed := self._shares.is_shared and self._shares.rerank():
            self.sequences.sort(key=by_standing)  # it is stable, so each team's own order stays
        return has_changed

    def admissible(self, budget: PrefillBudget, promised: int) -> Iterator[tuple[Sequence, PrefixHit]]:
        """Yields sequences in turn until one must wait, and then those that may pass it.

        The caller admits each one before it asks for the next.
        """
        unseen = self.sequences[::-1]
        while unseen:
            sequence = unseen.pop()
            if self._is_spent(budget):
                return
            if sequence.state is not State.WAITING or self._batch.awaits_adapter(sequence):
                continue
            has_budget = budget.allows(sequence)
            if has_budget and self._batch.must_wait_for_mask(sequence):
                continue
            if not (has_budget and (hit := self.fit(sequence, promised))):
                yield from self._passing(sequence, budget, promised)
                return
            yield sequence, hit
            budget.spend(sequence)
            if self.reorder():
                unseen = self.sequences[::-1]

    def fit(self, sequence: Sequence, promised: int, without: Collection[Sequence] = ()) -> PrefixHit | None:
        """The sequence's prefix hit if there is room for it, once those of `without` have left."""
        if self._batch.awaits_adapter(sequence):
            return None
        leaving = sum(not each.ended for each in without)
        slots, blocks = self._room(promised, leaving)
        if sequence.slots_wanted > slots + sum(len(each.slots) for each in without):
            return None
        kv_cache = self._kv_cache
        hit = kv_cache.find_hit(sequence, sequence.reusable_tokens)
        sequence.blocks_wanted = kv_cache.blocks_to_allocate(len(sequence.tokens), hit)
        # Alone, it starts in any case. Choices whose states do not all fit the pool then take turns.
        if self._batch.num_active > leaving:
            sequence.blocks_wanted += kv_cache.blocks_to_fork(sequence.computing_choices)
        if without and sequence.blocks_wanted > blocks:
            blocks += kv_cache.blocks_freed_by((each.kv for each in without), kept=hit)
        return hit if sequence.blocks_wanted <= blocks else None

    def claimants(self, promised: int) -> Iterator[Sequence]:
        """Those that may displace others: the head, and if that has no room, the first of a team with none.

        A head whose team has its share waits for streams to end, and must not make a small team wait too.
        """
        if not (head := next(filter(self._is_ready, self.sequences), None)):
            return
        yield head
        if self._shares.is_shared:
            unserved = (each for each in self.sequences if each.slots_wanted and not each.account.slots)
            others = (each for each in unserved if each.team != head.team and each.priority == head.priority)
            if (other := next(filter(self._is_ready, others), None)) and not self.fit(head, promised):
                yield other

    def _is_ready(self, sequence: Sequence) -> bool:
        return not (sequence.awaits_mask or self._batch.awaits_adapter(sequence))

    def passers_of(self, first: Sequence) -> list[Sequence]:
        return [sequence for sequence, passed in self.overtakers.items() if passed == first.arrival]

    def overdue(self, step: int, promised: int) -> Sequence | None:
        """The first in the queue, if the sequences that overtook it should now be preempted."""
        if not self.sequences or not (overtakers := self.passers_of(first := self.sequences[0])):
            return None
        if self.fit(first, promised) or not self.fit(first, promised, without=overtakers):
            first.delayed_from = None
            return None
        if first.delayed_from is None:
            first.delayed_from = step
        is_more_urgent = all(each.priority > first.priority for each in overtakers)
        if not is_more_urgent and step < first.delayed_from + PASSER_GRACE_STEPS:
            return None
        # A prefill ends by itself, and staging soon runs or ends.
        are_streams = (
            each.purpose is Purpose.GENERATE and not (each.ended or each.loads) for each in overtakers
        )
        return first if all(are_streams) else None

    def _passing(
        self, first: Sequence, budget: PrefillBudget, promised: int
    ) -> Iterator[tuple[Sequence, PrefixHit]]:
        if self._is_spent(budget) or not self._batch.spare_slots:
            return
        if self.fit(first, promised):  # it waits only for a step's tokens, so its room is kept
            kept = Room(first.slots_wanted, first.blocks_wanted + self._batch.headroom(1))
        elif self._waits_only_for_passers(first, promised):
            return
        else:
            kept = _NO_ROOM
        for sequence in self._small_enough(first, promised, kept):
            is_ready = budget.allows(sequence) and not self._batch.must_wait_for_mask(sequence)
            if is_ready and (hit := self.fit(sequence, promised + kept.blocks)):
                if kept is _NO_ROOM:
                    self.overtakers[sequence] = first.arrival
                yield sequence, hit
                budget.spend(sequence)
            if self._is_spent(budget):
                return

    def _small_enough(self, first: Sequence, promised: int, kept: Room) -> Iterator[Sequence]:
        """The other queued sequences that may fit beside `kept`, in turn."""

        def room_left() -> Room:
            slots, blocks = self._room(promised)
            return Room(slots - kept.slots, blocks - kept.blocks)

        slots, blocks = room = room_left()
        if slots <= self._too_little.slots and blocks <= self._too_little.blocks:
            return
        found = False
        for sequence in list(self.sequences):
            if sequence.slots_wanted > slots or sequence.blocks_wanted > blocks:
                continue
            if sequence is not first and sequence.state is State.WAITING:
                found = True
                yield sequence
                slots, blocks = room_left()
                if slots <= 0:
                    return
        if not found:
            self._too_little = room

    def _waits_only_for_passers(self, first: Sequence, promised: int) -> bool:
        overtakers = self.passers_of(first)
        if self._batch.num_active == sum(not each.ended for each in overtakers):
            return True  # any other blocks are leased, perhaps by passers that have ended
        return bool(overtakers and self.fit(first, promised, without=overtakers))

    def _is_spent(self, budget: PrefillBudget) -> bool:
        """Once nothing more can be admitted the search stops, so that a long queue does not slow steps."""
        return budget.left <= 0 and not self._num_staging

    def _room(self, promised: int, leaving: int = 0) -> Room:
        batch = self._batch
        headroom = batch.headroom(batch.num_active - leaving)
        return Room(batch.spare_slots, batch.spare_blocks - promised - headroom)
