"""Manual clients' quotas, on top of the scheduler.

A manual client may hold KV for as long as it likes. Its quota is therefore kept from automatic work in
full, used or not, and neither kind of work ever waits for the other's blocks or slots.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from kvrelay_common.cost_model.token_budget import TokenBudget
from node_runtime.kv_cache.manager import KVCacheManager
from node_runtime.kv_cache.sequence_kv import PrefixHit
from node_runtime.scheduler.admission import PrefillBudget, by_turn
from node_runtime.scheduler.policy import SchedulingPolicy
from node_runtime.scheduler.scheduler import Scheduler
from node_runtime.scheduler.sequence import Purpose, Sequence, State


class Holder(Protocol):
    """A lease or a pinned prefix."""

    @property
    def blocks(self) -> list[int]: ...

    @property
    def ended(self) -> bool: ...


@dataclass(eq=False, slots=True)
class Quota:
    blocks: int
    slots: int
    sequences: set[Sequence] = field(default_factory=set)  # until their blocks and slots are freed
    holders: list[Holder] = field(default_factory=list)

    def held_blocks(self) -> set[int]:
        self.holders = [holder for holder in self.holders if not holder.ended]
        own = (sequence.kv.blocks for sequence in self.sequences)
        return set().union(*own, *(holder.blocks for holder in self.holders))

    @property
    def reserved_blocks(self) -> int:
        return sum(sequence.kv.reserved for sequence in self.sequences)

    @property
    def free_blocks(self) -> int:
        """A prefill's windows may briefly go beyond the quota, into blocks that nothing else needs."""
        return max(0, self.blocks - len(self.held_blocks()) - self.reserved_blocks)

    @property
    def free_slots(self) -> int:
        return self.slots - sum(len(sequence.slots) for sequence in self.sequences)


class QuotaScheduler(Scheduler):
    """Hides the quotas' room from the waiting queue, and admits manual sequences from a queue of its own."""

    def __init__(
        self,
        kv_cache: KVCacheManager,
        policy: SchedulingPolicy,
        slots: int,
        step_tokens: int,
        clock: Callable[[], float],
        token_budget: TokenBudget | None = None,
        stages: int = 1,
    ) -> None:
        super().__init__(kv_cache, policy, slots, step_tokens, clock, token_budget, stages)
        self.quotas: set[Quota] = set()
        self._quota_of: dict[Sequence, Quota] = {}
        self._manual_queue: list[Sequence] = []  # by turn

    def charge(self, sequence: Sequence, quota: Quota) -> None:
        """Counts a sequence against a quota. Call it before the sequence is added or forked."""
        self._quota_of[sequence] = quota
        quota.sequences.add(sequence)
        sequence.keeps_order = True

    def automatic_sequences(self) -> Iterator[Sequence]:
        live = itertools.chain(self.queue.sequences, self.running, self.staging, self.loading)
        return (sequence for sequence in live if sequence not in self._quota_of)

    @property
    def waiting(self) -> list[Sequence]:
        return self._manual_queue + self.queue.sequences if self._manual_queue else self.queue.sequences

    @property
    def spare_blocks(self) -> int:
        return self.kv_cache.available - sum(quota.free_blocks for quota in self.quotas)

    @property
    def spare_slots(self) -> int:
        return len(self._free_slots) - sum(quota.free_slots for quota in self.quotas)

    @property
    def num_active(self) -> int:
        manual = sum(
            each in self.running or each in self.staging or each in self.loading for each in self._quota_of
        )
        return super().num_active - manual

    def _expects_streams(self) -> bool:
        """A manual client's staging may never start."""
        return any(each not in self._quota_of for each in self.staging)

    def _enqueue(self, sequence: Sequence) -> None:
        if sequence in self._quota_of:
            bisect.insort(self._manual_queue, sequence, key=by_turn)
        else:
            super()._enqueue(sequence)

    def _dequeue(self, sequence: Sequence) -> None:
        if sequence in self._manual_queue:
            self._manual_queue.remove(sequence)
        else:
            super()._dequeue(sequence)

    def _free(self, sequence: Sequence) -> None:
        super()._free(sequence)
        # It is never preempted, but it is queued again if a load from the disk fails.
        if sequence.state is not State.LOADING and (quota := self._quota_of.pop(sequence, None)):
            quota.sequences.remove(sequence)

    def _admit(self, budget: int, prefilling: list[Sequence]) -> list[Sequence]:
        if not self._manual_queue:
            return super()._admit(budget, prefilling)
        admitted = self._admit_manual(PrefillBudget(budget, prefilling))
        return admitted + super()._admit(budget, sorted(prefilling + admitted, key=by_turn))

    def _admit_manual(self, budget: PrefillBudget) -> list[Sequence]:
        """A sequence that must wait for room holds up only the later ones of its own client."""
        admitted, blocked, promised = [], set(), self._promised_blocks()
        for sequence in list(self._manual_queue):
            if sequence.state is not State.WAITING or (quota := self._quota_of[sequence]) in blocked:
                continue
            if not budget.allows(sequence) or self.must_wait_for_mask(sequence):
                continue
            if hit := self._fit_quota(sequence, quota, promised):
                if self._place(sequence, hit):
                    admitted.append(sequence)
                budget.spend(sequence)
            elif sequence.over_quota:
                self.end(sequence)
            else:
                blocked.add(quota)
        return admitted

    def _fit_quota(self, sequence: Sequence, quota: Quota, promised: int) -> PrefixHit | None:
        """The sequence's prefix hit if it fits now. Sets `over_quota` if only its client could make room."""
        if sequence.slots_wanted > min(quota.free_slots, len(self._free_slots)):
            sequence.over_quota = sequence.purpose is Purpose.STAGE  # a prefill frees its slot by itself
            return None
        kv_cache, tokens = self.kv_cache, len(sequence.tokens)
        hit = kv_cache.find_hit(sequence, sequence.reusable_tokens)
        held = len(quota.held_blocks().union(hit.blocks)) + quota.reserved_blocks
        if held + kv_cache.new_blocks(tokens, hit) > quota.blocks:
            # A hybrid model's prefill gives some of its blocks back by itself.
            is_prefilling = any(each.prefill and not each.ended for each in quota.sequences)
            sequence.over_quota = not (kv_cache.is_hybrid and is_prefilling)
            return None
        return hit if kv_cache.blocks_to_allocate(tokens, hit) <= kv_cache.available - promised else None
