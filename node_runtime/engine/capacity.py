"""How a node's blocks and slots are divided among automatic work, quotas and pinned prefixes.

Work is refused here if it could never run, because it would block the queue for ever.
"""

from __future__ import annotations

from collections.abc import Callable

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2
from node_runtime.scheduler.quota import Quota, QuotaScheduler
from node_runtime.scheduler.sequence import Purpose, Sequence


class NodeCapacity:
    def __init__(
        self, scheduler: QuotaScheduler, max_num_seqs: int, max_model_len: int, is_shared: Callable[[], bool]
    ) -> None:
        """While `is_shared`, a session of automatic work is attached, and half the node is kept for it."""
        self.blocks_being_pinned = 0
        self._scheduler = scheduler
        self._kv_cache = scheduler.kv_cache
        self._max_num_seqs = max_num_seqs
        self._max_model_len = max_model_len
        self._is_shared = is_shared

    @property
    def manual_blocks(self) -> int:
        return sum(quota.blocks for quota in self._scheduler.quotas)

    @property
    def manual_slots(self) -> int:
        return sum(quota.slots for quota in self._scheduler.quotas)

    @property
    def automatic_blocks(self) -> int:
        """A manual client's pins count twice here, which errs on the safe side."""
        pool = self._kv_cache.pool
        return max(0, pool.total - pool.pinned - self.blocks_being_pinned - self.manual_blocks)

    @property
    def automatic_slots(self) -> int:
        return self._max_num_seqs - self.manual_slots

    def grant_quota(self, manual: node_pb2.ManualClient) -> Quota:
        quota = Quota(manual.blocks or max(1, self._kv_cache.pool.total // 4), manual.slots or 1)
        slots = self._scheduler.spare_slots
        if self._is_shared():
            slots = min(slots, self.automatic_slots - self._max_num_seqs // 2)
        if quota.slots > slots:
            raise RelayError(
                Reason.NO_FREE_BLOCKS,
                f"the node can spare {max(0, slots)} batch slots, not {quota.slots}. "
                "Ask for fewer, or raise --max-num-seqs.",
            )
        self.check_can_set_aside(quota.blocks, at_once=True)
        self._scheduler.quotas.add(quota)
        return quota

    def release_quota(self, quota: Quota) -> None:
        self._scheduler.quotas.discard(quota)

    def check_fit(self, sequences: list[Sequence], quota: Quota | None = None) -> None:
        """Refuses sequences that could not finish even alone."""
        room = self._kv_cache.sizes.tokens_in(quota.blocks if quota else self.automatic_blocks)
        slots = quota.slots if quota else self.automatic_slots
        for sequence in sequences:
            if quota and sequence.purpose is Purpose.GENERATE:
                raise RelayError(Reason.BAD_REQUEST, "a manual client generates with StepDecoder.")
            if sequence.slots_wanted > slots:
                raise RelayError(
                    Reason.BAD_REQUEST,
                    f"{sequence.slots_wanted} choices do not fit {slots} batch slots. "
                    "Ask for fewer, or raise --max-num-seqs.",
                )
            asked = f"{sequence.prompt_length} prompt tokens and {sequence.max_tokens} new ones"
            if sequence.final_length > room:
                raise RelayError(
                    Reason.TOO_LONG,
                    f"This model's maximum context length is {room} tokens on this node, so {asked} can "
                    "never fit its KV pool. Ask for fewer, release a prefix, or raise --kv-blocks.",
                )
            if sequence.prompt_length + sequence.sample_limit > self._max_model_len:
                raise RelayError(
                    Reason.TOO_LONG,
                    f"This model's maximum context length is {self._max_model_len} tokens, but "
                    f"{asked} make {sequence.prompt_length + sequence.max_tokens}. "
                    "Ask for fewer, or raise --max-model-len.",
                )

    def check_can_set_aside(self, blocks: int, at_once: bool = False) -> None:
        """For a pin or a quota. Each sequence that has been accepted must still fit alone afterwards."""
        kv_cache, scheduler, total = self._kv_cache, self._scheduler, self._kv_cache.pool.total
        left, kept = self.automatic_blocks - blocks, (total + 1) // 2 if self._is_shared() else 0
        if left < kept:
            raise RelayError(
                Reason.NO_FREE_BLOCKS,
                f"{blocks} KV blocks cannot be set aside: prefixes and quotas may take {total - kept} "
                f"of the {total}, and have {total - self.automatic_blocks}. "
                "Release a prefix, ask for less, or raise --kv-blocks.",
            )
        if (at_once and blocks > scheduler.spare_blocks) or any(
            kv_cache.sizes.blocks_for(each.final_length) > left for each in scheduler.automatic_sequences()
        ):
            raise RelayError(
                Reason.NO_FREE_BLOCKS, "live requests need those blocks. Try again when they have ended."
            )
