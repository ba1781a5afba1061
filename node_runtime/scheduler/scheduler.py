"""Continuous batching. A sequence has known and computed tokens, and each step narrows the gap.

A chunked prefill, a prefix hit, a partial hand-off and a preemption differ only in how wide the gap is.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from kvrelay_common.cost_model.token_budget import TokenBudget
from kvrelay_proto.block_hash import extend_keys
from kvrelay_proto.v1.node_pb2 import FINISH_LENGTH, FINISH_NONE, FINISH_STOP
from node_runtime.kv_cache.block_pool import BlockPool
from node_runtime.scheduler.batch import NewToken, Outcome, ScheduledBatch
from node_runtime.scheduler.chunking import (
    Chunks,
    RecentTokens,
    Step,
    fill_alone,
    mixed_prefill,
    ride_along_budget,
)
from node_runtime.scheduler.output import MASK_LATE, NO_TOKEN, ModelRunnerOutput, SamplingSpec
from node_runtime.scheduler.policy import Policy
from node_runtime.scheduler.quota import Quota
from node_runtime.scheduler.sequence import Prefill, Purpose, Sequence, State

_by_turn = attrgetter("turn")
_BACKLOG_HORIZON = 32
# Once only those that passed a sequence are in its way, they have this long before they are preempted.
PASSER_GRACE_STEPS = 128


class Room(NamedTuple):
    slots: int
    blocks: int


_NO_ROOM = Room(0, 0)


@dataclass(slots=True)
class Totals:
    steps: int = 0
    prefill_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0


class Scheduler:
    """Call `plan`, run the batch, and call `update_from_output`. Batches in flight end in order."""

    def __init__(
        self,
        pool: BlockPool,
        policy: Policy,
        slots: int,
        step_tokens: int,
        clock: Callable[[], float],
        token_budget: TokenBudget | None = None,
    ) -> None:
        self.pool = pool
        self.policy = policy
        self.token_budget = token_budget
        self.totals = Totals()
        self.waiting: list[Sequence] = []  # by turn
        self.running: dict[Sequence, None] = {}  # an ordered set
        self.staging: set[Sequence] = set()
        self.quotas: set[Quota] = set()
        self.in_flight = 0
        # Sequences that only a mask keeps from running. The caller asks for those masks, and clears this.
        self.masks_wanted: dict[Sequence, None] = {}
        self._free_slots = list(reversed(range(slots)))
        self._waiting_to_stage = 0
        # Sequences admitted past one that did not fit, each with that one's arrival.
        self._passers: dict[Sequence, int] = {}
        self._too_little = _NO_ROOM  # nothing that is queued fits this, which saves searching at each step
        self._step_tokens = step_tokens
        self._streams_take_turns = slots > step_tokens
        self._clock = clock
        self._arrivals = itertools.count()
        self._tokens_arrived = 0
        self._riding = RecentTokens()
        self._landed_at = 0.0

    @property
    def spare_blocks(self) -> int:
        """Those that automatic work may take."""
        return self.pool.available - sum(quota.free_blocks for quota in self.quotas)

    @property
    def spare_slots(self) -> int:
        return len(self._free_slots) - sum(quota.free_slots for quota in self.quotas)

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence. The caller has checked that it fits the pool and the batch alone."""
        sequence.arrival, sequence.tokens_before = next(self._arrivals), self._tokens_arrived
        self._enqueue(sequence)
        self._tokens_arrived += max(1, sequence.queued_tokens)

    def end(self, sequence: Sequence) -> None:
        """Ends a sequence at any stage. Its blocks are freed once nothing can still write them."""
        if sequence.state is State.ENDED:
            return
        if sequence.state is State.WAITING and sequence in self.waiting:
            self._dequeue(sequence)
        self.running.pop(sequence, None)
        self.staging.discard(sequence)
        sequence.state = State.ENDED
        if not sequence.writers:
            self._vacate(sequence)
        for sibling in sequence.siblings:
            self.end(sibling)
        _notify(sequence)

    def pin(self, sequence: Sequence) -> list[int]:
        """Pins the cached blocks of a computed sequence, which may be another's copies of its own."""
        sequence.published = 0
        self._publish(sequence)
        blocks = self.pool.match(sequence.keys[: sequence.published])
        self.pool.pin(blocks)
        return blocks

    # Staging

    def admit_staging(self) -> None:
        """Staging takes no part in a step, so it need not wait for the next one to be planned."""
        self._admit(budget=0, prefilling=[])

    def begin_write(self, sequence: Sequence) -> None:
        sequence.writers += 1

    def end_write(self, sequence: Sequence) -> None:
        sequence.writers -= 1
        if not sequence.writers and sequence.state in (State.ENDED, State.FAILED):
            self._vacate(sequence)

    def prepare_keys(self, staging: Sequence) -> None:
        """Does the hashing of `confirm` ahead of it."""
        size = self.pool.block_size
        extend_keys(staging.keys, staging.root_key, staging.tokens, size, len(staging.tokens) // size)

    def confirm(self, staging: Sequence) -> None:
        """The lender has vouched for the copy, so the blocks may be used and shared."""
        staging.state = State.STAGED
        staging.computed = len(staging.tokens)
        self._publish(staging)
        _notify(staging)

    def merge(self, staging: Sequence) -> None:
        staging.state = State.MERGED

    def start(self, merged: Sequence, sequences: list[Sequence]) -> None:
        """Runs sequences that begin with the merged tokens, in its blocks and slots."""
        for sequence in sequences:
            # Without a first token, the last position is computed again for its logits.
            stepped = sequence.purpose is Purpose.STEP
            computed = min(merged.computed, len(sequence.tokens) - (not stepped))
            self._fork(merged, sequence, computed)
            sequence.computed = computed
            if not stepped and (sequence.generated == 0 or sequence.gap > 1):
                sequence.prefill = Prefill(cached_tokens=0)
            self._asks_for_mask(sequence)
        self.end(merged)

    def feed(self, sequence: Sequence, token: int, sampling: SamplingSpec, ahead: bool) -> None:
        """Gives a manual sequence its next token. With `ahead`, the token that this draws is computed too.

        The caller has checked for blocks, and that no step is in flight if the token is unexpected.
        """
        if not sequence.expects(token, sampling):
            del sequence.tokens[sequence.fed :]
            sequence.tokens.append(token)
            sequence.computed = sequence.scheduled = sequence.fed
            sequence.sampling, sequence.slot_loaded, sequence.blocks_loaded = sampling, False, 0
        sequence.fed += 1
        length = sequence.fed + ahead
        sequence.max_tokens = length - sequence.prompt_length + 1
        sequence.blocks += self.pool.allocate(max(0, self.pool.blocks_for(length) - len(sequence.blocks)))

    # Stepping

    def schedule(self) -> ScheduledBatch | None:
        """The next step, or None if there is nothing to run until something lands or arrives."""
        batch = ScheduledBatch(self._clock())
        if dirty := self.pool.take_dirty():  # in a step of their own, so that nobody is preempted for them
            batch.plan.zeroed_blocks = dirty
            self.in_flight += 1
            return batch
        gaps = self._make_room(batch)
        if gaps is None:
            return None
        # A prefill whose first token is being drawn is a stream already.
        decoding = [(each, 1) for each, gap in gaps if gap == 1 and (not each.prefill or each.pending_tokens)]
        prefilling = [each for each, gap in gaps if gap > 1 or (each.prefill and not each.pending_tokens)]
        chunks = []
        if prefilling or self.waiting:
            chunks = self._choose_chunks(decoding[: self._most_streams_beside_prompts()], prefilling)
        if self._streams_take_turns:
            self._take_turns(decoding, self._step_tokens - sum(count for _, count in chunks))
        for sequence, count in decoding + sorted(chunks, key=lambda chunk: chunk[1] > 1):
            self._schedule(batch, sequence, count)
        if not batch.rows:
            return None
        self.in_flight += 1
        return batch

    def update_from_output(self, batch: ScheduledBatch, result: ModelRunnerOutput) -> Outcome:
        """Takes in a finished step. Results for sequences that have ended meanwhile are dropped."""
        outcome, plan = Outcome(), batch.plan
        began, self._landed_at = max(batch.planned_at, self._landed_at), self._clock()
        self.in_flight -= 1
        self.totals.steps += 1
        # First, so that what these rows wrote is neither cached nor lent.
        void = self._drop_bad_rows(batch, result, outcome)
        for row, logprobs in result.prompt_logprobs.items():
            if batch.rows[row].state is State.RUNNING:
                outcome.prompt_logprobs.append((batch.rows[row], plan.starts[row] + 1, logprobs))
        for sequence, start, count in zip(batch.rows, plan.starts, plan.counts, strict=True):
            if sequence.state is State.RUNNING and sequence not in void:
                sequence.computed = start + count
                self._publish(sequence)
                if sequence.prefill:
                    self._account_chunk(sequence, sequence.prefill, count, began, outcome)
        for sibling in batch.forks:
            if sibling.state is State.RUNNING:
                sibling.computed = sibling.prompt_length
        for sample_index, (sequence, token) in enumerate(
            zip(batch.sampled_sequences, result.tokens, strict=True)
        ):
            if sequence.state is State.RUNNING and sequence not in void:
                outcome.tokens.append(self._append(sequence, token, sample_index))
        for sequence in itertools.chain(batch.rows, batch.forks):
            self.end_write(sequence)
        self.pool.release(batch.copy_sources + plan.zeroed_blocks)
        self.totals.generated_tokens += len(outcome.tokens)
        return outcome

    def _drop_bad_rows(
        self, batch: ScheduledBatch, result: ModelRunnerOutput, outcome: Outcome
    ) -> set[Sequence]:
        """Stops the sequences whose rows have failed. Returns those that go on as if they had had no row."""
        plan, overflowed, void = batch.plan, result.overflowed_rows, set[Sequence]()
        outcome.has_sound_row = len(overflowed) < len(batch.rows)
        if not (overflowed or batch.forks or min(result.tokens, default=0) < 0):
            return void
        for row, sequence, token in zip(
            plan.sample_rows, batch.sampled_sequences, result.tokens, strict=True
        ):
            is_guess = sequence.purpose is Purpose.STEP and plan.starts[row] >= sequence.fed
            if sequence.state is not State.RUNNING:
                continue
            if token == MASK_LATE:  # a step that was launched behind this one is then late too
                sequence.masks_keep_up = False
            elif is_guess and (token < 0 or row in overflowed):
                # Its client may never feed that token, so it fails only if it does.
                sequence.max_tokens = sequence.fed - sequence.prompt_length + 1
            else:
                continue
            sequence.scheduled = sequence.computed
            sequence.pending_tokens -= 1
            void.add(sequence)
        for row in overflowed:
            sequence, start = batch.rows[row], plan.starts[row]
            written = slice(start // self.pool.block_size, self.pool.blocks_for(start + plan.counts[row]))
            self.pool.taint(sequence.blocks[written])
            if sequence not in void:
                self._fail(sequence, outcome)
        for row, sequence, token in zip(
            plan.sample_rows, batch.sampled_sequences, result.tokens, strict=True
        ):
            if batch.rows[row].overflowed:  # a fork shares the fate of the prompt, whichever chunk failed
                self._fail(sequence, outcome)
            elif token == NO_TOKEN and sequence.state is State.RUNNING and sequence not in void:
                outcome.failed.append(sequence)
                self.end(sequence)
        return void

    def _fail(self, sequence: Sequence, outcome: Outcome) -> None:
        """Its watcher hears nothing yet, so that no lease ends before the request knows the cause."""
        if sequence.state is State.RUNNING:
            del self.running[sequence]
            sequence.state, sequence.overflowed, sequence.computed = State.FAILED, True, 0
            outcome.overflowed.append(sequence)

    def _most_streams_beside_prompts(self) -> int:
        """Streams that could fill every step leave prompts a quarter, or every other step of one token."""
        if not self._streams_take_turns:
            return self._step_tokens
        return self._step_tokens - max(1, self._step_tokens // 4) or self._planned_steps % 2

    def _take_turns(self, decoding: Chunks, rows: int) -> None:
        """Keeps the first `rows` streams for this step, and sends them to the back for the next."""
        if len(decoding) > rows:
            del decoding[rows:]
            for sequence, _ in decoding:
                self.running[sequence] = self.running.pop(sequence)

    def _choose_chunks(self, decoding: Chunks, prefilling: list[Sequence]) -> Chunks:
        rows, context = self._decode_load(decoding)
        # Staging for a manual client may lie here for ever.
        has_streams = rows > 0 or any(not each.quota for each in self.staging)
        step = Step(self._step_tokens, rows, context, self.token_budget)
        if has_streams:
            budget = ride_along_budget(step)
        else:
            budget = self.policy.prefill_budget(self._step_tokens, self._backlog(prefilling))
        prefilling.sort(key=_by_turn)
        if admitted := self._admit(budget, prefilling):
            prefilling = sorted(prefilling + admitted, key=_by_turn)
        if not prefilling:
            return []
        if has_streams:
            usual = self._riding.mean(self.totals.steps)
            chunks = mixed_prefill(step, prefilling, budget, self._backlog(prefilling), usual)
            self._riding.add(sum(count for _, count in chunks))
            return chunks
        return fill_alone(prefilling, budget, least=max(1, self._step_tokens // 4))

    def _decode_load(self, decoding: Chunks) -> tuple[int, int]:
        """The step's decoding rows, and the tokens that they read."""
        return len(decoding), sum([sequence.scheduled for sequence, _ in decoding])

    def _backlog(self, prefilling: list[Sequence]) -> int:
        """Prompt tokens still to compute. A long queue is counted only as far as it matters."""
        queued = (each for each in self.waiting[:_BACKLOG_HORIZON] if each.purpose is not Purpose.STAGE)
        return sum(each.gap for each in prefilling) + sum(each.queued_tokens for each in queued)

    def _enqueue(self, sequence: Sequence) -> None:
        cached = len(self._cached_blocks(sequence)) * self.pool.block_size
        sequence.queued_tokens = len(sequence.tokens) - cached
        sequence.blocks_wanted, sequence.delayed_from = self.pool.blocks_for(sequence.queued_tokens), None
        self._too_little = _NO_ROOM
        bisect.insort(self.waiting, sequence, key=_by_turn)
        self._waiting_to_stage += sequence.purpose is Purpose.STAGE

    def _dequeue(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        self._waiting_to_stage -= sequence.purpose is Purpose.STAGE

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        size, length = self.pool.block_size, len(sequence.tokens)
        # A draw needs the last position's logits, and scoring needs every position's.
        reusable = 0 if sequence.scores_prompt else length - (sequence.sampling is not None)
        extend_keys(sequence.keys, sequence.root_key, sequence.tokens, size, length // size)
        return self.pool.match(sequence.keys[: reusable // size])

    def _make_room(self, batch: ScheduledBatch) -> list[tuple[Sequence, int]] | None:
        """Gives each running sequence blocks for its gap, preempting if need be, and returns the gaps."""
        if self._passers and not self._preempt_passers():
            return None
        while True:
            gaps = [(each, gap) for each in self.running if (gap := each.gap) and not each.awaits_mask]
            size = self.pool.block_size
            needy = [
                (sequence, gap)
                for sequence, gap in gaps
                if sequence.shares_tail or sequence.scheduled + gap > len(sequence.blocks) * size
            ]
            needed = sum(self._missing(each, gap) + self._must_copy(each) for each, gap in needy)
            if not needed or needed <= self.spare_blocks:
                break
            if self.in_flight:
                return None  # a victim's blocks are no use while a step may write them
            # A prefill has had all its blocks since its admission, and may have lent some out.
            self._preempt(self.policy.victim([s for s in self.running if s.purpose is Purpose.GENERATE]))
        for sequence, gap in needy:
            sequence.blocks += self.pool.allocate(self._missing(sequence, gap))
        return gaps

    def _missing(self, sequence: Sequence, gap: int) -> int:
        return max(0, self.pool.blocks_for(sequence.scheduled + gap) - len(sequence.blocks))

    def _must_copy(self, sequence: Sequence) -> bool:
        index = sequence.scheduled // self.pool.block_size
        return (
            sequence.shares_tail
            and index < len(sequence.blocks)
            and not self.pool.is_writable(sequence.blocks[index])
        )

    def _admit(self, budget: int, prefilling: list[Sequence]) -> list[Sequence]:
        """Admits in turn until one must wait, then those that may pass it. Returns those with work to do.

        Each gets what is left of the budget after those of `prefilling` whose turn comes before its own.
        """
        admitted: list[Sequence] = []
        if not self.waiting:
            return admitted
        promised, ahead = self._promised_blocks(), prefilling[::-1]

        def has_budget(sequence: Sequence) -> bool:
            nonlocal budget
            while budget > 0 and ahead and ahead[-1].turn < sequence.turn:
                budget -= ahead.pop().gap
            return budget > 0 or sequence.purpose is Purpose.STAGE

        def enter(sequence: Sequence) -> None:
            nonlocal budget
            if self._enter(sequence):
                admitted.append(sequence)
                budget -= sequence.gap

        def is_spent() -> bool:
            return budget <= 0 and not self._waiting_to_stage

        blocked: dict[Quota | None, Sequence] = {}  # each manual client has a queue of its own, in effect
        for sequence in list(self.waiting):
            if is_spent() or (None in blocked and not self.quotas):
                break  # a long queue must not slow every step
            if sequence.state is not State.WAITING or sequence.quota in blocked:
                continue
            if not has_budget(sequence):
                if not sequence.quota:
                    blocked[None] = sequence
            elif self._asks_for_mask(sequence):
                continue
            elif self._place(sequence, promised):
                enter(sequence)
            elif sequence.over_quota:
                self.end(sequence)
            else:
                blocked[sequence.quota] = sequence
        if is_spent() or not (first := blocked.get(None)) or not self.spare_slots:
            return admitted
        if self._fits(first, promised):  # it waits only for a step's tokens, so its room is kept
            kept = Room(first.slots_wanted, first.blocks_wanted + self.policy.headroom(1))
        elif self._waits_only_for_passers(first, promised):
            return admitted
        else:
            kept = _NO_ROOM
        for sequence in self._small_enough(first, promised, kept):
            is_ready = has_budget(sequence) and not self._asks_for_mask(sequence)
            if is_ready and self._place(sequence, promised + kept.blocks):
                if kept is _NO_ROOM:
                    self._passers[sequence] = first.arrival
                enter(sequence)
            if is_spent():
                break
        return admitted

    def _asks_for_mask(self, sequence: Sequence) -> bool:
        """A queued sequence takes no room until its grammar has been compiled and replayed."""
        if awaits := sequence.awaits_mask:
            self.masks_wanted[sequence] = None
        return awaits

    def _small_enough(self, first: Sequence, promised: int, kept: Room) -> Iterator[Sequence]:
        """The automatic sequences behind `first` that may fit beside `kept`, in turn."""

        def room_left() -> Room:
            slots, blocks = self._room(promised)
            return Room(slots - kept.slots, blocks - kept.blocks)

        slots, blocks = room = room_left()
        if slots <= self._too_little.slots and blocks <= self._too_little.blocks:
            return
        found = False
        for sequence in list(self.waiting):
            if sequence.slots_wanted > slots or sequence.blocks_wanted > blocks or sequence.quota:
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
        """Until then, passing it costs it nothing: it would wait for the older work anyway."""
        passers = self._passers_of(first)
        if self._automatic_sequences() == sum(not each.ended for each in passers):
            return True  # any other blocks are lent out, perhaps by passers that have ended
        return bool(passers) and self._fits(first, promised, without=passers)

    def _passers_of(self, first: Sequence) -> list[Sequence]:
        return [sequence for sequence, passed in self._passers.items() if passed == first.arrival]

    def _preempt_passers(self) -> bool:
        """Admits the first in the queue in place of overdue passers. False if a step must land first."""
        first = next((each for each in self.waiting if not each.quota), None)
        if not first or not (passers := self._passers_of(first)):
            return True
        promised = self._promised_blocks()
        if self._fits(first, promised) or not self._fits(first, promised, without=passers):
            first.delayed_from = None
            return True
        if first.delayed_from is None:
            first.delayed_from = self._planned_steps
        outranks = all(each.priority > first.priority for each in passers)
        if not outranks and self._planned_steps < first.delayed_from + PASSER_GRACE_STEPS:
            return True
        # A prefill ends by itself, and staging soon runs or ends.
        if any(each.purpose is not Purpose.GENERATE or each.ended for each in passers):
            return True
        if self.in_flight:
            return False
        while not self._place(first, self._promised_blocks()):
            if not (passers := self._passers_of(first)):
                return True
            self._preempt(self.policy.victim(passers))
        self._enter(first)
        self._asks_for_mask(first)
        return True

    @property
    def _planned_steps(self) -> int:
        return self.totals.steps + self.in_flight

    def _promised_blocks(self) -> int:
        """Blocks that `_schedule` is about to take for copies."""
        return sum(self._must_copy(each) for each in self.running if each.shares_tail)

    def _room(self, promised: int, leaving: int = 0) -> Room:
        """What an automatic sequence may take."""
        headroom = self.policy.headroom(self._automatic_sequences() - leaving)
        return Room(self.spare_slots, self.spare_blocks - promised - headroom)

    def _fits(self, sequence: Sequence, promised: int, without: Collection[Sequence] = ()) -> bool:
        """Whether an automatic sequence could be placed, once those of `without` had left."""
        slots, blocks = self._room(promised, leaving=sum(not each.ended for each in without))
        if sequence.slots_wanted > slots + sum(len(each.slots) for each in without):
            return False
        hits = self._count_blocks_wanted(sequence)
        if without and sequence.blocks_wanted > blocks:
            blocks += len(self.pool.freed_by(each.blocks for each in without).difference(hits))
        return sequence.blocks_wanted <= blocks

    def _count_blocks_wanted(self, sequence: Sequence) -> list[int]:
        """Brings `blocks_wanted` up to date, and returns the cached blocks that it allows for."""
        pool, hits = self.pool, self._cached_blocks(sequence)
        sequence.blocks_wanted = pool.blocks_for(len(sequence.tokens)) - len(hits) + pool.unheld(hits)
        return hits

    def _place(self, sequence: Sequence, promised: int) -> bool:
        """Takes slots, cached blocks, and fresh blocks for all the known tokens; or nothing."""
        pool, quota = self.pool, sequence.quota
        if quota:
            room = Room(min(quota.free_slots, len(self._free_slots)), pool.available - promised)
        else:
            room = self._room(promised)
        if sequence.slots_wanted > room.slots:
            # A prefill gives its slot back by itself. Staging would wait for its own client.
            sequence.over_quota = bool(quota) and sequence.purpose is Purpose.STAGE
            return False
        hits = self._count_blocks_wanted(sequence)
        fresh = pool.blocks_for(len(sequence.tokens)) - len(hits)
        if quota:
            sequence.over_quota = fresh + len(quota.held_blocks().union(hits)) > quota.blocks
        if sequence.over_quota or sequence.blocks_wanted > room.blocks:
            return False
        if quota:
            quota.slots_in_use += sequence.slots_wanted
        pool.hold(hits)
        sequence.blocks = hits + pool.allocate(fresh)
        sequence.slots = [self._free_slots.pop() for _ in range(sequence.slots_wanted)]
        sequence.published = len(hits)
        sequence.computed = sequence.scheduled = len(hits) * pool.block_size
        return True

    def _enter(self, sequence: Sequence) -> bool:
        """Takes a placed sequence from the queue. Returns whether it has work for a step."""
        self._dequeue(sequence)
        stages = sequence.purpose is Purpose.STAGE
        if stages:
            sequence.state = State.RESERVED
            self.staging.add(sequence)
        else:
            sequence.state = State.RUNNING
            sequence.prefill = Prefill(cached_tokens=sequence.computed)
            self.running[sequence] = None
        _notify(sequence)
        if sequence.state is State.RUNNING and sequence.gap:
            return True
        if not stages:
            self.end(sequence)  # it draws nothing, and all of it was cached
        return False

    def _automatic_sequences(self) -> int:
        if not self.quotas:
            return len(self.running) + len(self.staging)
        return sum(not sequence.quota for sequence in itertools.chain(self.running, self.staging))

    def _schedule(self, batch: ScheduledBatch, sequence: Sequence, count: int) -> None:
        if sequence.shares_tail:
            self._unshare_tail(batch, sequence)
        batch.add_row(sequence, count)
        if sequence.sampling and sequence.scheduled == len(sequence.tokens) + sequence.pending_tokens:
            batch.add_sample(sequence)
            for sibling in sequence.siblings:
                self._fork(sequence, sibling, sequence.scheduled)
                batch.add_fork(sibling)
            if sequence.siblings:
                sequence.siblings, sequence.slots_wanted, sequence.shares_tail = [], 1, True

    def _unshare_tail(self, batch: ScheduledBatch, sequence: Sequence) -> None:
        if self._must_copy(sequence):
            index = sequence.scheduled // self.pool.block_size
            source, (target,) = sequence.blocks[index], self.pool.allocate(1)
            batch.plan.copies.append((source, target))
            batch.copy_sources.append(source)
            sequence.blocks[index] = target
            sequence.blocks_loaded = min(sequence.blocks_loaded, index)
        sequence.shares_tail = False

    def _fork(self, parent: Sequence, child: Sequence, tokens: int) -> None:
        """Runs `child` on the KV of the parent's first `tokens`, in slots that the parent kept for it."""
        child.blocks = parent.blocks[: self.pool.blocks_for(tokens)]
        self.pool.hold(child.blocks)
        child.slots = [parent.slots.pop() for _ in range(child.slots_wanted)]
        child.keys = parent.keys[:]
        child.published = min(parent.published, tokens // self.pool.block_size)
        child.scheduled = tokens
        child.shares_tail = True
        child.arrival, child.tokens_before = parent.arrival, parent.tokens_before
        child.state = State.RUNNING
        self.running[child] = None
        if parent in self._passers:
            self._passers[child] = self._passers[parent]

    def _preempt(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self._vacate(sequence)
        sequence.state = State.WAITING
        sequence.computed = sequence.scheduled = sequence.published = sequence.blocks_loaded = 0
        sequence.slot_loaded = sequence.shares_tail = sequence.masks_keep_up = False
        self._enqueue(sequence)
        self.totals.preemptions += 1

    def _vacate(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        self._free_slots += sequence.slots
        self._passers.pop(sequence, None)
        if sequence.quota:
            sequence.quota.slots_in_use -= len(sequence.slots)
        sequence.blocks, sequence.slots = [], []

    def _publish(self, sequence: Sequence) -> None:
        # What was computed ahead of a manual client may yet be overwritten.
        full = min(sequence.computed, sequence.fed or sequence.computed) // self.pool.block_size
        if full > sequence.published:
            extend_keys(sequence.keys, sequence.root_key, sequence.tokens, self.pool.block_size, full)
            for index in range(sequence.published, full):
                self.pool.publish(sequence.blocks[index], sequence.keys[index])
            sequence.published = full

    def _account_chunk(
        self, sequence: Sequence, prefill: Prefill, count: int, began: float, outcome: Outcome
    ) -> None:
        if prefill.started_at is None:
            prefill.started_at = began
        prefill.computed_tokens += count
        self.totals.prefill_tokens += count
        _notify(sequence)
        if sequence.computed == len(sequence.tokens):
            prefill.seconds = self._landed_at - prefill.started_at
            sequence.prefill = None
            outcome.prefills.append((sequence, prefill))
            if sequence.sampling is None:
                self.end(sequence)

    def _append(self, sequence: Sequence, token: int, sample_index: int) -> NewToken:
        assert sequence.sampling is not None
        position = sequence.generated
        sequence.pending_tokens -= 1
        sequence.tokens.append(token)
        if sequence.purpose is Purpose.STEP:
            return NewToken(sequence, position, token, FINISH_NONE, sample_index)
        if token in sequence.sampling.stop_token_ids:
            finish = FINISH_STOP
        else:
            finish = FINISH_LENGTH if position + 1 >= sequence.max_tokens else FINISH_NONE
        if finish or sequence.purpose is Purpose.PREFILL:
            self.end(sequence)
        return NewToken(sequence, position, token, finish, sample_index)


def _notify(sequence: Sequence) -> None:
    if sequence.watcher:
        sequence.watcher(sequence)
