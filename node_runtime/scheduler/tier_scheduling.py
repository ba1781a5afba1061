"""What the tiers ask of the scheduler: to wait for loads and saves, and to weigh a copy against computing."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

from kvrelay_common.cost_model.token_budget import TokenBudget
from node_runtime.kv_cache.block_pool import Entry
from node_runtime.kv_cache.manager import KVCacheManager
from node_runtime.kv_cache.sequence_kv import PrefixHit, SequenceKV
from node_runtime.kv_cache.tiers import TierCopy
from node_runtime.scheduler.sequence import Sequence


class TierScheduling:
    """On a node without tiers, nothing ever waits."""

    def __init__(
        self, kv_cache: KVCacheManager, step_tokens: int, budget: Callable[[], TokenBudget | None]
    ) -> None:
        self._kv_cache = kv_cache
        self._step_tokens = step_tokens
        self._budget = budget
        self._loads: dict[SequenceKV, Sequence] = {}  # staging's too, and those of ended sequences

    def first_hit(self, sequence: Sequence) -> PrefixHit:
        """For a sequence that is being queued. It decides whether that one will use the disk."""
        hit, tiers = self._kv_cache.find_hit(sequence, sequence.reusable_tokens), self._kv_cache.tiers
        if tiers and hit.disk_blocks:
            start = hit.tokens - hit.tokens_of(hit.disk_blocks)
            if tiers.gives_up_disk(hit.disk_blocks, self._prefill_seconds(start, hit.tokens)):
                sequence.kv.skips_disk = True
                return self._kv_cache.find_hit(sequence, sequence.reusable_tokens)
        return hit

    def has_room_now(self, blocks: int) -> bool:
        """Whether taking these blocks evicts nothing that is on its way to the host tier."""
        return not (tiers := self._kv_cache.tiers) or tiers.make_room(blocks)

    def has_room_for(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """The same, for an admission."""
        if not (tiers := self._kv_cache.tiers):
            return True
        return tiers.make_room(self._kv_cache.new_blocks(len(sequence.tokens), hit), hit, sequence.kv.keys)

    def awaits_another_load(self, sequence: Sequence, hit: PrefixHit) -> bool:
        tiers = self._kv_cache.tiers
        return tiers is not None and tiers.is_being_loaded(hit, sequence.kv.keys)

    def begin_load(self, sequence: Sequence, hit: PrefixHit) -> None:
        """Call it when the hit has been allocated."""
        if hit.blocks_to_load:
            self._loads[sequence.kv] = sequence
            sequence.loads = bool(hit.host_blocks) + bool(hit.disk_blocks)
            sequence.writers += sequence.loads

    def finish(self, copy: TierCopy, seconds: float, failed: Collection[Entry]) -> Sequence | None:
        """Returns the sequence that the copy has loaded for, if any. A failure takes its `prefill` away."""
        assert self._kv_cache.tiers
        self._kv_cache.tiers.finish(copy, seconds, failed)
        if not copy.kv:
            return None
        sequence = self._loads[copy.kv]
        sequence.loads -= 1
        if failed:
            sequence.prefill = None
        if not sequence.loads:
            del self._loads[copy.kv]
        return sequence

    def swap_or_drop(self, blocks: list[int], tokens: int) -> None:
        """A preempted stream's blocks stay cached, and so are saved before their eviction: the swap."""
        tiers = self._kv_cache.tiers
        if tiers and self._prefill_seconds(0, tokens) < tiers.swap_seconds(len(blocks)):
            self._kv_cache.pool.demote(reversed(blocks))

    def _prefill_seconds(self, start: int, end: int) -> float:
        budget = self._budget()
        return budget.costs.prefill_seconds(start, end - start, self._step_tokens) if budget else math.inf
