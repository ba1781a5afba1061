"""The rows of a finished step whose results cannot be used: late masks, failed drafts, NaN and no token."""

from __future__ import annotations

from typing import Protocol

from node_runtime.kv_cache.manager import KVCacheManager
from node_runtime.scheduler.batch import ScheduledBatch, StepOutcome
from node_runtime.scheduler.output import MASK_LATE, NO_TOKEN, ModelRunnerOutput
from node_runtime.scheduler.sequence import Sequence, State


class _Scheduler(Protocol):
    kv_cache: KVCacheManager
    running: dict[Sequence, None]

    def end(self, sequence: Sequence) -> None: ...


def drop_bad_rows(
    scheduler: _Scheduler, batch: ScheduledBatch, result: ModelRunnerOutput, outcome: StepOutcome
) -> set[Sequence]:
    """Stops the sequences whose rows have failed. Returns those that go on as if they had had no row."""
    plan, overflowed, skipped = batch.plan, result.overflowed_rows, set[Sequence]()
    outcome.has_sound_row = len(overflowed) < len(batch.rows)
    # These were launched behind a row whose drafts overflowed, and which will be computed again.
    stale = {row for row in plan.unverified if not batch.rows[row].slot_loaded}
    if not (overflowed or stale or batch.forks or min(result.tokens, default=0) < 0):
        return skipped
    samples = list(zip(plan.sample_rows, batch.sampled_sequences, result.tokens, strict=True))
    for row, sequence, token in samples:
        if sequence.state is not State.RUNNING:
            continue
        if token == MASK_LATE:  # a step that was launched behind this one is then late too
            sequence.masks_keep_up = False
        elif row in overflowed and row in plan.drafts:  # the row alone may well be sound
            sequence.drafts_overflowed, sequence.slot_loaded = True, False
            sequence.kv.changed_from = 0
        elif plan.starts[row] >= sequence.draft_start and (token < 0 or row in overflowed):
            sequence.compute_up_to(sequence.draft_start)  # it fails only if that draft is accepted
        elif row not in stale:
            continue
        if drafts := plan.drafts.get(row):
            sequence.count_drafts(-drafts.length)
        sequence.scheduled = sequence.computed
        sequence.pending_tokens -= 1
        skipped.add(sequence)
    counts = plan.counts_with_drafts
    for row in overflowed:
        sequence, start = batch.rows[row], plan.starts[row]
        first = max(start - plan.unverified.get(row, 0), min(start, sequence.computed))
        scheduler.kv_cache.taint(sequence.kv, first, start + counts[row])
        if sequence not in skipped:
            scheduler.kv_cache.discard(sequence.kv)
            _fail(scheduler, sequence, outcome)
    for row, sequence, token in samples:
        if batch.rows[row].overflowed:  # a fork fails with its prompt, whichever chunk overflowed
            _fail(scheduler, sequence, outcome)
        elif token == NO_TOKEN and sequence.state is State.RUNNING and sequence not in skipped:
            outcome.failed.append(sequence)
            scheduler.end(sequence)
    return skipped


def _fail(scheduler: _Scheduler, sequence: Sequence, outcome: StepOutcome) -> None:
    """Its watcher is not called yet, so that no lease ends before the request knows the cause."""
    if sequence.state is State.RUNNING:
        del scheduler.running[sequence]
        sequence.state, sequence.overflowed, sequence.computed = State.FAILED, True, 0
        outcome.overflowed.append(sequence)
