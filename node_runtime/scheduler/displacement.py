"""Chooses the sequences that give up their room, when a queued one has more right to it."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from node_runtime.kv_cache.manager import KVCacheManager
from node_runtime.scheduler.admission import WaitingQueue, by_standing
from node_runtime.scheduler.sequence import Account, Purpose, Sequence, State

# The least urgent goes first, then the team that is furthest ahead, and then the newest, which loses least.
preemption_order = attrgetter("priority", "account.rank", "arrival")


class Claim(NamedTuple):
    sequence: Sequence
    victims: list[Sequence]
    passed: Sequence | None  # the queue's head, if that is another


def next_claim(
    queue: WaitingQueue,
    active: list[Sequence],
    kv_cache: KVCacheManager,
    slots: int,
    promised_blocks: Callable[[], int],
) -> Claim | None:
    """A queued sequence that does not fit, with the fewest that must leave for it and may."""

    def fits(sequence: Sequence, without: list[Sequence]) -> bool:
        return queue.fit(sequence, promised_blocks(), without) is not None

    def victims_of(first: Sequence) -> list[Sequence]:
        if not first.slots_wanted or fits(first, []):
            return []
        willing = list(_displaceable(first, active, kv_cache, slots))
        if not (willing and fits(first, willing)):
            return []
        count = bisect.bisect_left(range(len(willing)), True, 1, key=lambda n: fits(first, willing[:n]))
        return willing[:count]

    # Later sequences stand no better, so one team at one priority never gets past this.
    if not (active and queue.sequences) or max(map(by_standing, active)) <= queue.sequences[0].standing:
        return None
    head = None
    for sequence in queue.claimants(promised_blocks()):
        if victims := victims_of(sequence):
            return Claim(sequence, victims, head)
        head = sequence
    return None


def _displaceable(
    first: Sequence, active: list[Sequence], kv_cache: KVCacheManager, slots: int
) -> Iterator[Sequence]:
    """Those that may make room for `first`, in the order in which they should.

    A less urgent sequence always may. An equally urgent one may if its team is further ahead, and would still
    hold as much of the node for its weight as the team of `first`. So the two never swap back. A team that
    holds nothing may always take room for one request from a team that keeps some.
    """
    behind = (each for each in active if each.standing > first.standing and _can_leave(each))
    if not (candidates := sorted(behind, key=preemption_order, reverse=True)):
        return
    holdings = _Holdings(active, kv_cache, slots)
    holds_nothing = not holdings.share(first.account)
    holdings.add(first, first.slots_wanted)
    wanted = holdings.share(first.account)
    for sequence in candidates:
        holdings.remove(sequence)
        left = holdings.share(sequence.account)
        if sequence.priority > first.priority or left >= wanted or (left and holds_nothing):
            yield sequence
        else:
            holdings.add(sequence, len(sequence.slots))


def _can_leave(sequence: Sequence) -> bool:
    """A prefill soon ends by itself, and may have leased its blocks. A manual client's room is its own."""
    if sequence.keeps_order:
        return False
    if sequence.purpose is Purpose.STAGE:
        return sequence.state is State.RESERVED and bool(sequence.slots) and not sequence.writers
    return sequence.purpose is Purpose.GENERATE


class _Holdings:
    """The slots and blocks of each team. A block that sequences share counts for each."""

    def __init__(self, active: Iterable[Sequence], kv_cache: KVCacheManager, slots: int) -> None:
        self._blocks_held = kv_cache.sizes.blocks_held
        self._all_slots, self._all_blocks = slots, kv_cache.pool.total
        self._slots: defaultdict[Account, int] = defaultdict(int)
        self._blocks: defaultdict[Account, int] = defaultdict(int)
        for sequence in active:
            self.add(sequence, len(sequence.slots))

    def add(self, sequence: Sequence, slots: int) -> None:
        self._slots[sequence.account] += slots
        self._blocks[sequence.account] += self._blocks_held(len(sequence.tokens))

    def remove(self, sequence: Sequence) -> None:
        self._slots[sequence.account] -= len(sequence.slots)
        self._blocks[sequence.account] -= self._blocks_held(len(sequence.tokens))

    def share(self, account: Account) -> float:
        """Of whichever resource it holds more of, for its weight."""
        slots, blocks = self._slots[account] / self._all_slots, self._blocks[account] / self._all_blocks
        return max(slots, blocks) / account.weight
