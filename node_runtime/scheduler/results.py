"""Takes a finished step's results into its sequences: what is computed, cached, sampled and ended."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from node_runtime.kv_cache.manager import KVCacheManager
from node_runtime.scheduler.bad_rows import drop_bad_rows
from node_runtime.scheduler.batch import NewToken, ScheduledBatch, StepOutcome
from node_runtime.scheduler.output import Drafts, ModelRunnerOutput
from node_runtime.scheduler.sequence import Prefill, Purpose, Sequence, State
from node_runtime.scheduler.speculation import Speculator

# A late mask costs a model with states a recomputation, so the stream then waits for this many masks.
_CAREFUL_TOKENS = 64


@dataclass(slots=True)
class SchedulerStats:
    steps: int = 0
    prefill_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    cached_tokens: int = 0  # in the pool or a tier


class _Scheduler(Protocol):
    kv_cache: KVCacheManager
    running: dict[Sequence, None]
    counters: SchedulerStats
    speculator: Speculator | None

    def end(self, sequence: Sequence) -> None: ...

    def end_write(self, sequence: Sequence) -> None: ...


class StepResults:
    def __init__(self, scheduler: _Scheduler, clock: Callable[[], float]) -> None:
        self._scheduler = scheduler
        self._kv_cache = scheduler.kv_cache
        self._clock = clock
        self._finished_at = 0.0

    def take(self, batch: ScheduledBatch, result: ModelRunnerOutput) -> tuple[StepOutcome, list[Sequence]]:
        """Also returns the streams to preempt, since their states have moved on past a dropped row."""
        outcome, plan, scheduler, kv_cache = StepOutcome(), batch.plan, self._scheduler, self._kv_cache
        began, self._finished_at = max(batch.planned_at, self._finished_at), self._clock()
        scheduler.counters.steps += 1
        # First, so that what these rows wrote is neither cached nor leased.
        skipped = drop_bad_rows(scheduler, batch, result, outcome)
        if batch.work:
            kv_cache.finish_step(batch.work)
        for row, logprobs in result.prompt_logprobs.items():
            if batch.rows[row].state is State.RUNNING:
                outcome.prompt_logprobs.append((batch.rows[row], plan.starts[row] + 1, logprobs))
        starts = plan.starts[:] if plan.unverified else plan.starts
        for row in plan.unverified:  # the step before may have rejected drafts that the plan counted
            starts[row] = batch.rows[row].computed
        for sequence, start, count in zip(batch.rows, starts, plan.counts, strict=True):
            if sequence.state is State.RUNNING and sequence not in skipped:
                sequence.computed = start + count
                # A reader of pages need not wait for the caching. A state is final only after it.
                if sequence.prefill and not kv_cache.states:
                    sequence.notify()
                if sequence.computed - sequence.kv.cached >= kv_cache.block_size:
                    kv_cache.cache_blocks(sequence, min(sequence.computed, sequence.draft_start))
                if sequence.prefill:
                    self._finish_chunk(sequence, sequence.prefill, count, began, outcome)
        for sibling in batch.forks:
            if sibling.state is State.RUNNING:
                sibling.computed = sibling.prompt_length
        for index, (sequence, token) in enumerate(zip(batch.sampled_sequences, result.tokens, strict=True)):
            if sequence.state is State.RUNNING and sequence not in skipped:
                outcome.tokens.append(self._append(sequence, token, index))
                if index in result.accepted:
                    self._accept(
                        sequence, plan.drafts[plan.sample_rows[index]], result.accepted[index], outcome
                    )
        for sequence in itertools.chain(batch.rows, batch.forks):
            scheduler.end_write(sequence)
        overrun = [
            each for each in skipped if each.kv.state and each.state is State.RUNNING and not each.writers
        ]
        for sequence in overrun:
            sequence.careful_until = sequence.generated + _CAREFUL_TOKENS
        scheduler.counters.generated_tokens += len(outcome.tokens)
        return outcome, overrun

    def _accept(
        self, sequence: Sequence, drafts: Drafts, samples: list[tuple[int, int]], outcome: StepOutcome
    ) -> None:
        """The sequence has its row's first token. Each further one is taken as if a step had given it."""
        before, kv_cache, speculator = len(outcome.tokens), self._kv_cache, self._scheduler.speculator
        sequence.count_drafts(len(samples) - drafts.length)
        sequence.unverified -= len(samples)
        for index, token in samples:
            if sequence.ended:
                break
            sequence.computed = len(sequence.tokens)
            if sequence.computed - sequence.kv.cached >= kv_cache.block_size:
                kv_cache.cache_blocks(sequence, sequence.computed)
            outcome.tokens.append(self._append(sequence, token, index))
        accepted = len(outcome.tokens) - before
        outcome.verified.append((sequence, drafts.length, accepted))
        assert speculator
        speculator.observe_drafts(sequence, drafts, accepted)

    def _finish_chunk(
        self, sequence: Sequence, prefill: Prefill, count: int, began: float, outcome: StepOutcome
    ) -> None:
        if prefill.started_at is None:
            prefill.started_at = began
        prefill.computed_tokens += count
        self._scheduler.counters.prefill_tokens += count
        if self._kv_cache.states:
            sequence.notify()
        if sequence.computed == len(sequence.tokens):
            prefill.seconds = self._finished_at - prefill.started_at
            sequence.prefill = None
            outcome.prefills.append((sequence, prefill))
            if sequence.sampling is None:
                self._scheduler.end(sequence)

    def _append(self, sequence: Sequence, token: int, sample_index: int) -> NewToken:
        position = sequence.generated
        sequence.pending_tokens -= 1
        sequence.tokens.append(token)
        finish = sequence.finish_reason(token, position)
        if finish or sequence.purpose is Purpose.PREFILL:
            self._scheduler.end(sequence)
        return NewToken(sequence, position, token, finish, sample_index)
