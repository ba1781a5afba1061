"""Continuous batching. A sequence has known and computed tokens, and each step narrows the gap.

A chunked prefill, a prefix hit, a partial hand-off and a preemption differ only in how wide the gap is.
The waiting queue decides who joins the batch, and the KV cache manager finds the blocks.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection

from kvrelay_common.cost_model.token_budget import TokenBudget
from node_runtime.kv_cache.block_pool import Entry
from node_runtime.kv_cache.manager import KVCacheManager
from node_runtime.kv_cache.sequence_kv import PrefixHit
from node_runtime.kv_cache.tiers import TierCopy
from node_runtime.scheduler.adapter_slots import AdapterSlots
from node_runtime.scheduler.admission import PrefillBudget, WaitingQueue, by_turn
from node_runtime.scheduler.batch import ScheduledBatch, StepOutcome
from node_runtime.scheduler.chunking import (
    Chunks,
    DecodeLoad,
    RecentTokens,
    fill_alone,
    mixed_prefill,
    mixed_prefill_budget,
    prompt_backlog,
)
from node_runtime.scheduler.displacement import Claim, next_claim, preemption_order
from node_runtime.scheduler.output import Drafts, ModelRunnerOutput
from node_runtime.scheduler.policy import SchedulingPolicy
from node_runtime.scheduler.results import SchedulerStats, StepResults
from node_runtime.scheduler.sequence import Prefill, Purpose, Sequence, State
from node_runtime.scheduler.shared_prefill import awaits_prefill
from node_runtime.scheduler.speculation import Speculator
from node_runtime.scheduler.team_shares import TeamShares
from node_runtime.scheduler.tier_scheduling import TierScheduling


class Scheduler:
    """Call `schedule`, run the batch, and call `update_from_output`. Batches in flight finish in order."""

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
        """With several pipeline `stages`, a stream's next step is scheduled only once it has its token."""
        self.stages = stages
        self.kv_cache = kv_cache
        self.policy = policy
        self.token_budget = token_budget
        self.speculator: Speculator | None = None
        self.adapters: AdapterSlots | None = None
        self.counters = SchedulerStats()
        self.shares = TeamShares()
        self.queue = WaitingQueue(kv_cache, self, self.shares)
        self.running: dict[Sequence, None] = {}  # an ordered set
        self.staging: set[Sequence] = set()
        self.loading: set[Sequence] = set()
        self.in_flight = 0
        # Sequences that only a mask keeps from running. The caller asks for those masks, and clears this.
        self.masks_wanted: dict[Sequence, None] = {}
        self._num_slots = slots
        self._free_slots = list(reversed(range(slots)))
        self._tiers = TierScheduling(kv_cache, step_tokens, lambda: self.token_budget)
        self._is_hybrid = kv_cache.is_hybrid
        self._step_tokens = step_tokens
        self._streams_take_turns = slots > step_tokens
        self._clock = clock
        self._arrivals = itertools.count()
        self._tokens_arrived = 0
        self._recent_prefill = RecentTokens()
        self._results = StepResults(self, clock)

    @property
    def waiting(self) -> list[Sequence]:
        return self.queue.sequences

    @property
    def spare_blocks(self) -> int:
        return self.kv_cache.available

    @property
    def spare_slots(self) -> int:
        return len(self._free_slots)

    @property
    def num_active(self) -> int:
        """The admitted sequences, which compete for the spare blocks."""
        return len(self.running) + len(self.staging) + len(self.loading)

    @property
    def must_finish_step(self) -> bool:
        """Whether no step should be launched ahead now. A pipeline's stages would stand idle without."""
        return self.shares.is_step_long and self.in_flight > 0 and self.stages == 1

    def headroom(self, active: int) -> int:
        return self.policy.headroom(active) * self.kv_cache.sizes.paged_groups

    def must_wait_for_mask(self, sequence: Sequence) -> bool:
        """Asks for the mask if so. A sequence takes no room until its grammar is compiled and replayed."""
        if awaits := sequence.awaits_mask:
            self.masks_wanted[sequence] = None
        return awaits

    def awaits_adapter(self, sequence: Sequence) -> bool:
        return self.adapters is not None and not self.adapters.allows(sequence)

    # Sequences

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence. The caller has checked that it fits the pool and the batch alone."""
        sequence.arrival, sequence.tokens_before = next(self._arrivals), self._tokens_arrived
        self.shares.join(sequence)
        self._count_uncached(sequence)
        self._enqueue(sequence)
        self._tokens_arrived += max(1, sequence.queued_tokens)

    def end(self, sequence: Sequence) -> None:
        """Ends a sequence at any stage. Its blocks are freed once nothing can still write them."""
        if sequence.state is State.ENDED:
            return
        if sequence.state is State.WAITING:
            self._dequeue(sequence)
        self.running.pop(sequence, None)
        self.staging.discard(sequence)
        self.loading.discard(sequence)
        sequence.state = State.ENDED
        if self.speculator:
            self.speculator.forget(sequence)
        if not sequence.writers:
            self._free(sequence)
        for sibling in sequence.siblings:
            self.end(sibling)
        sequence.notify()

    def fork(self, parent: Sequence, child: Sequence, tokens: int) -> None:
        """Runs `child` on the KV of the parent's first `tokens`, in slots that the parent kept for it."""
        self.kv_cache.fork(parent.kv, child.kv, tokens)
        child.slots = [parent.slots.pop() for _ in range(child.slots_wanted)]
        child.scheduled = tokens
        if self.adapters:
            self.adapters.acquire(child)
        child.arrival, child.tokens_before = parent.arrival, parent.tokens_before
        child.account, child.state = parent.account, State.RUNNING
        self.running[child] = None
        if parent in self.queue.overtakers:
            self.queue.overtakers[child] = self.queue.overtakers[parent]

    # Staging: blocks that a KV transfer fills

    def admit_staging(self) -> None:
        """Staging takes no part in a step, so it need not wait for the next one to be scheduled."""
        if self.waiting:
            self.queue.reorder()
            if self.adapters:
                self.adapters.plan(self.queue.sequences)
            self._admit(budget=0, prefilling=[])

    def admit_at_once(self, sequence: Sequence) -> bool:
        """For a queued sequence that is all cached, and so delays nobody. False if there is no room."""
        if hit := self.queue.fit(sequence, self._promised_blocks()):
            self._place(sequence, hit)
        return hit is not None

    def begin_write(self, sequence: Sequence) -> None:
        sequence.writers += 1

    def end_write(self, sequence: Sequence) -> None:
        sequence.writers -= 1
        if not sequence.writers and sequence.state in (State.ENDED, State.FAILED):
            self._free(sequence)

    def confirm(self, staging: Sequence) -> None:
        """The sender has confirmed the copy, so the blocks may be used and shared."""
        staging.state = State.STAGED
        self.shares.charge(staging, len(staging.tokens) - staging.computed)
        staging.computed = len(staging.tokens)
        self.kv_cache.cache_blocks(staging, staging.computed)
        staging.notify()

    def merge(self, staging: Sequence) -> None:
        staging.state = State.MERGED

    def start(self, merged: Sequence, sequences: list[Sequence]) -> None:
        """Runs sequences that begin with the merged tokens, in its blocks and slots."""
        for sequence in sequences:
            # Without a first token, the last position is computed again for its logits.
            if self.kv_cache.states and len(sequence.tokens) == merged.computed:
                self.add(sequence)  # a state cannot step back, so it starts from the prefix cache
                continue
            sequence.computed = min(merged.computed, len(sequence.tokens) - 1)
            self.fork(merged, sequence, sequence.computed)
            if sequence.generated == 0 or sequence.gap > 1:
                sequence.prefill = Prefill(cached_tokens=0)
            if sequence.gap == 1:  # one row delays nobody, so it passes every prompt
                sequence.tokens_before = 0
            self.must_wait_for_mask(sequence)
        self.end(merged)

    # The tiers

    def finish_copy(self, copy: TierCopy, seconds: float, failed: Collection[Entry] = ()) -> None:
        """A sequence whose load has failed is queued again, and then hits what did load."""
        if not (sequence := self._tiers.finish(copy, seconds, failed)):
            return
        self.end_write(sequence)
        if sequence.state is State.LOADING and not sequence.loads:
            self.loading.remove(sequence)
            if sequence.prefill:
                self._run(sequence, sequence.prefill)
            else:
                self._requeue(sequence)

    # Scheduling a step

    def schedule(self) -> ScheduledBatch | None:
        """The next step, or None if there is nothing to run until a step finishes or work arrives."""
        speculator = self.speculator
        if speculator and self.in_flight and speculator.must_wait(self.running):
            return None
        batch = ScheduledBatch(self._clock())
        # Zeroing has a step of its own, so that no sequence is preempted for the blocks that it frees.
        if self.kv_cache.pool.dirty:
            self.kv_cache.zero_dirty_blocks(batch.block_work())
            self.in_flight += 1
            return batch
        if self.shares.is_shared:
            self.shares.advance(self.running)
            self.queue.reorder()
        gaps = self._make_room()
        if gaps is not None and self.queue.sequences and (claim := self._next_claim()):
            gaps = self._make_room() if self._displace(claim) else None
        if gaps is None:
            return None
        # A prefill whose first token is being sampled is a stream already.
        decoding = [(each, 1) for each, gap in gaps if gap == 1 and (not each.prefill or each.pending_tokens)]
        prefilling = [each for each, gap in gaps if gap > 1 or (each.prefill and not each.pending_tokens)]
        if self.stages > 1:  # the streams are divided among steps, so that every stage has one to run
            self._take_turns(decoding, -(-(len(decoding) + self._streams_in_flight()) // self.stages))
        chunks = []
        if prefilling or self.waiting:
            chunks = self._choose_chunks(decoding[: self._max_streams_beside_prompts()], prefilling)
            if self._is_hybrid:
                if not self._tiers.has_room_now(
                    sum(self.kv_cache.blocks_for_chunk(count) for _, count in chunks)
                ):
                    chunks = []
                fit, spare = self.kv_cache.fit_chunk, self._unneeded_blocks
                chunks = [(each, count) for each, most in chunks if (count := fit(each, most, spare))]
        if self._streams_take_turns:
            self._take_turns(decoding, self._step_tokens - sum(count for _, count in chunks))
        # With states, earlier stages wait for the verdict on drafts, and would hold up every other stream.
        stalls = self.stages > 1 and self.kv_cache.states and len(self.running) > 1
        drafts = {}
        if speculator and not stalls:
            drafts = speculator.draft(decoding, chunks, self.token_budget, self._may_borrow)
        for sequence, count in decoding + sorted(chunks, key=lambda chunk: chunk[1] > 1):
            self._add_row(batch, sequence, count, drafts.get(sequence))
        if not batch.rows:
            return None
        self.shares.note_chunks(chunks)
        self.in_flight += 1
        return batch

    def _make_room(self) -> list[tuple[Sequence, int]] | None:
        """Gives each running sequence blocks for its gap, preempting if need be, and returns the gaps.

        Returns None if the steps in flight must finish first, since they may write a victim's blocks, or if
        the victim's blocks are being swapped out.
        """
        while self.adapters and (victims := self.adapters.plan(self.queue.sequences)):
            if self.in_flight:
                return None
            for victim in victims:
                self._preempt(victim)
        if self.queue.overtakers and not self._preempt_passers():
            return None
        kv_cache = self.kv_cache
        while True:
            gaps = [(each, gap) for each in self.running if (gap := each.gap) and not each.awaits_mask]
            if self.stages > 1:
                gaps = [(each, gap) for each, gap in gaps if not each.pending_tokens]
            elif self.speculator and self.in_flight:
                gaps = self.speculator.runnable(gaps)
            needy = [
                (each.kv, each.scheduled, each.scheduled + gap)
                for each, gap in gaps
                if each.scheduled + gap > each.kv.capacity or each.kv.shares_tail
            ]
            if not needy:
                return gaps
            needed = sum(
                kv_cache.blocks_to_grow(kv, end) + kv_cache.blocks_to_copy(kv, start)
                for kv, start, end in needy
            )
            if not needed or needed <= self.spare_blocks:
                break
            if self.in_flight:
                return None
            # A prefill has had all its blocks since its admission, and may have leased some.
            streams = [each for each in self.running if each.purpose is Purpose.GENERATE]
            self._preempt(max(streams, key=preemption_order))
        if needed and not self._tiers.has_room_now(needed):
            return None
        for kv, _, end in needy:
            kv_cache.grow(kv, end)
        return gaps

    def _preempt_passers(self) -> bool:
        """Admits the queue's head by preempting those that overtook it. False if a step must end first."""
        if not (first := self.queue.overdue(self._scheduled_steps, self._promised_blocks())):
            return True
        if self.in_flight:
            return False
        while not (hit := self.queue.fit(first, self._promised_blocks())):
            if not (overtakers := self.queue.passers_of(first)):
                return True
            self._preempt(max(overtakers, key=preemption_order))
        self._place(first, hit)
        self.must_wait_for_mask(first)
        return True

    def _next_claim(self) -> Claim | None:
        active = [*self.running, *self.staging]
        return next_claim(self.queue, active, self.kv_cache, self._num_slots, self._promised_blocks)

    def _displace(self, claim: Claim | None) -> bool:
        """Admits queued sequences in place of their victims. False if a step must end first."""
        tokens = self._step_tokens  # there is no hurry to make room for more than one step can compute
        while claim:
            first, victims, passed = claim
            if self.in_flight and not all(each.is_staging for each in victims):
                return False
            for victim in victims:
                if victim.is_staging:
                    victim.displaced = True
                    self.end(victim)
                else:
                    self._preempt(victim)
            hit = self.queue.fit(first, self._promised_blocks())
            if not (hit and self._tiers.has_room_for(first, hit)):
                break
            if passed:
                self.queue.overtakers[first] = passed.arrival
            self._place(first, hit)
            self.queue.reorder()
            tokens -= 0 if first.is_staging else first.gap
            claim = self._next_claim() if tokens > 0 else None
        return True

    def _choose_chunks(self, decoding: Chunks, prefilling: list[Sequence]) -> Chunks:
        load = self._decode_load(decoding)
        has_streams = load.rows > 0 or self._expects_streams()
        if has_streams:
            budget = mixed_prefill_budget(load)
        else:
            budget = self.policy.prefill_budget(self._step_tokens, prompt_backlog(prefilling, self.waiting))
        prefilling.sort(key=by_turn)
        if self.waiting and (admitted := self._admit(budget, prefilling)):
            prefilling = sorted(prefilling + admitted, key=by_turn)
        if not prefilling:
            return []
        if self.shares.is_shared:
            prefilling = self.shares.for_next_step(prefilling, budget)
        if has_streams:
            usual = self._recent_prefill.mean(self.counters.steps)
            chunks = mixed_prefill(load, prefilling, budget, prompt_backlog(prefilling, self.waiting), usual)
            self._recent_prefill.add(sum(count for _, count in chunks))
            return chunks
        return fill_alone(prefilling, budget, least=max(1, self._step_tokens // 4))

    def _decode_load(self, decoding: Chunks) -> DecodeLoad:
        lengths, budget = [sequence.scheduled for sequence, _ in decoding], self.token_budget
        context = budget.costs.total_context(lengths) if budget else sum(lengths)
        return DecodeLoad(self._step_tokens, len(decoding), context, budget)

    def _expects_streams(self) -> bool:
        """Whether a hand-off may start to decode during the next step, or streams will queue behind it."""
        return bool(self.staging) or (self.stages > 1 and self._streams_in_flight() > 0)

    def _streams_in_flight(self) -> int:
        return sum(each.pending_tokens > 0 and each.purpose is not Purpose.PREFILL for each in self.running)

    def _max_streams_beside_prompts(self) -> int:
        """If streams could fill every step, prompts get a quarter of it, or every other one-token step."""
        if not self._streams_take_turns:
            return self._step_tokens
        return self._step_tokens - max(1, self._step_tokens // 4) or self._scheduled_steps % 2

    def _take_turns(self, decoding: Chunks, rows: int) -> None:
        """Keeps the first `rows` streams for this step, and sends them to the back for the next."""
        if len(decoding) > rows:
            del decoding[rows:]
            for sequence, _ in decoding:
                self.running[sequence] = self.running.pop(sequence)

    def _add_row(self, batch: ScheduledBatch, sequence: Sequence, count: int, drafts: Drafts | None) -> None:
        kv, written = sequence.kv, count + drafts.length if drafts else count
        # This comes first, so that a state is not saved from the target of a copy.
        if self._is_hybrid and (written > 1 or not sequence.scheduled % self.kv_cache.block_size):
            self.kv_cache.prepare_row(sequence, written, batch.block_work(), self._unneeded_blocks)
        if kv.shares_tail:
            self.kv_cache.copy_on_write(kv, sequence.scheduled, batch.block_work())
        if kv.changed_from is not None:
            batch.write_tables(sequence, self.kv_cache.take_table_changes(kv))
        batch.add_row(sequence, count, drafts)
        if sequence.sampling and sequence.scheduled == len(sequence.tokens) + sequence.pending_tokens:
            batch.add_sample(sequence)
            if sequence.siblings:
                for sibling in sequence.siblings:
                    self.fork(sequence, sibling, sequence.scheduled)
                    batch.add_fork(sibling)
                sequence.siblings, sequence.slots_wanted = [], 1

    @property
    def _scheduled_steps(self) -> int:
        return self.counters.steps + self.in_flight

    # Joining and leaving the batch

    def _count_uncached(self, sequence: Sequence) -> None:
        sequence.queued_tokens = len(sequence.tokens) - self._tiers.first_hit(sequence).tokens

    def _enqueue(self, sequence: Sequence) -> None:
        self.queue.add(sequence)

    def _dequeue(self, sequence: Sequence) -> None:
        self.queue.discard(sequence)

    def _admit(self, budget: int, prefilling: list[Sequence]) -> list[Sequence]:
        """Returns those of the admitted sequences that have tokens to compute."""
        admitted, promised = [], self._promised_blocks()
        for sequence, hit in self.queue.admissible(PrefillBudget(budget, prefilling), promised):
            is_coming = awaits_prefill(sequence, hit, self.running, self.kv_cache)
            if is_coming or self._tiers.awaits_another_load(sequence, hit):
                self.queue.overtakers.pop(sequence, None)
            elif not self._tiers.has_room_for(sequence, hit):
                self.queue.overtakers.pop(sequence, None)
                break
            elif self._place(sequence, hit):
                admitted.append(sequence)
        return admitted

    def _promised_blocks(self) -> int:
        """Blocks that the next step will take for copy-on-write."""
        sharing = (each for each in self.running if each.kv.shares_tail)
        return sum(self.kv_cache.blocks_to_copy(each.kv, each.scheduled) for each in sharing)

    def _unneeded_blocks(self) -> int:
        """Blocks that a step may borrow, for a longer chunk or a saved state."""
        return self.spare_blocks - self._promised_blocks()

    def _may_borrow(self, blocks: int) -> bool:
        return blocks <= self._unneeded_blocks() and self._tiers.has_room_now(blocks)

    def _place(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """Gives a queued sequence slots, and blocks for its known tokens. Returns whether it needs a step."""
        self.kv_cache.allocate(sequence.kv, len(sequence.tokens), hit)
        if for_forks := self.kv_cache.blocks_to_fork(sequence.computing_choices):
            self.kv_cache.reserve_for_forks(sequence.kv, max(0, min(for_forks, self._unneeded_blocks())))
        sequence.slots = [self._free_slots.pop() for _ in range(sequence.slots_wanted)]
        sequence.account.slots += sequence.slots_wanted
        if self.adapters:
            self.adapters.acquire(sequence)
        self._dequeue(sequence)
        self._tiers.begin_load(sequence, hit)
        host_tokens, disk_tokens = map(hit.tokens_of, (hit.host_blocks, hit.disk_blocks))
        prefill = Prefill(hit.tokens, host_tokens=host_tokens, disk_tokens=disk_tokens)
        if sequence.purpose is Purpose.STAGE:  # its load runs beside its transfer
            self._take_hit(sequence, prefill)
            sequence.state = State.RESERVED
            self.staging.add(sequence)
            sequence.notify()
            return False
        sequence.prefill = prefill
        if sequence.loads:
            sequence.state = State.LOADING
            self.loading.add(sequence)
            return False
        self._run(sequence, sequence.prefill)
        return not sequence.ended

    def _take_hit(self, sequence: Sequence, prefill: Prefill) -> None:
        sequence.computed = sequence.scheduled = prefill.cached_tokens
        if sequence.slots:  # or else it only moves a prefix between two caches
            self.counters.cached_tokens += prefill.cached_tokens
            if tiers := self.kv_cache.tiers:
                tiers.count_hit(prefill.host_tokens, prefill.disk_tokens)

    def _run(self, sequence: Sequence, prefill: Prefill) -> None:
        self._take_hit(sequence, prefill)
        sequence.state = State.RUNNING
        self.running[sequence] = None
        sequence.notify()
        if not sequence.gap:
            self.end(sequence)  # it samples nothing, and all of it was cached

    def _preempt(self, sequence: Sequence) -> None:
        del self.running[sequence]
        blocks, tokens = sequence.kv.blocks, sequence.computed
        self._requeue(sequence)
        self._tiers.swap_or_drop(blocks, tokens)
        self.counters.preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        self._free(sequence)
        sequence.state = State.WAITING
        sequence.computed = sequence.scheduled = 0
        sequence.slot_loaded = sequence.masks_keep_up = False
        self._count_uncached(sequence)
        self._enqueue(sequence)

    def _free(self, sequence: Sequence) -> None:
        self.kv_cache.free(sequence.kv)
        self._free_slots += sequence.slots
        sequence.account.slots -= len(sequence.slots)
        sequence.slots = []
        if self.adapters:
            self.adapters.release(sequence)
        self.queue.overtakers.pop(sequence, None)

    # A finished step

    def update_from_output(self, batch: ScheduledBatch, result: ModelRunnerOutput) -> StepOutcome:
        """Takes in a finished step. Results for sequences that have ended meanwhile are dropped."""
        self.in_flight -= 1
        outcome, overrun = self._results.take(batch, result)
        if self.shares.is_shared:
            self.shares.charge_step(batch, outcome)
        for sequence in overrun:
            self._preempt(sequence)
        return outcome
