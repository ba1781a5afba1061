"""Assigns each sequence that has a grammar to a worker process, which computes its token masks.

Requests with the same grammar start in a shared worker, which does only quick work. A request whose masks
are slow moves to a dedicated worker, and so does each request of a worker that dies. A sequence whose mask
was late, or whose masks are slow, is not scheduled until its mask has arrived.
"""

from __future__ import annotations

import itertools
import signal
from collections.abc import Callable, Iterable
from typing import Any

from kvrelay_proto.errors import Reason, RelayError
from node_runtime.grammar import mask_worker
from node_runtime.grammar.draft_masks import DraftMasks
from node_runtime.grammar.mask_worker import COMPILED, INVALID, MASKS, OVER_BUDGET
from node_runtime.grammar.step_masks import StepMasks, StepsInFlight
from node_runtime.grammar.worker_client import ForkServer, GrammarRow, RowResult, Vocabulary, WorkerClient
from node_runtime.scheduler.batch import NewToken, ScheduledBatch
from node_runtime.scheduler.output import MASK_LATE, ModelRunnerOutput
from node_runtime.scheduler.sequence import Sequence, State

# Requests share a worker up to this many rows. One request's rows are always in one worker.
_ROWS_PER_WORKER = 4
_MAX_IDLE_WORKERS = 16  # they keep their grammars compiled
_MAX_COMPILES_PER_GRAMMAR = 4
_MAX_RESTARTS = 2
_STACK_OVERFLOW_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL)


class MaskPool:
    """It runs on the event loop. `wake` asks for a step, and `fail` ends a sequence's request."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        slots: int,
        wake: Callable[[], None],
        fail: Callable[[Sequence, RelayError], None],
    ) -> None:
        self.server = ForkServer(vocabulary)
        self._max_rows = 2 * slots  # the batch, and as many that are next in the queue
        self._rows_for_the_first = max(1, slots // 4)
        self._wake = wake
        self._fail = fail
        self._rows: dict[Sequence, GrammarRow] = {}
        self._row_numbers = itertools.count()
        self._workers: dict[str, list[WorkerClient]] = {}  # by grammar
        self._idle: dict[WorkerClient, None] = {}  # an ordered set, oldest first
        self._steps = StepsInFlight()

    def close(self) -> None:
        self._steps.release_all()
        for worker in [each for workers in self._workers.values() for each in workers]:
            self._stop(worker)
        self.server.close()

    # Sequences

    def start(self, sequences: Iterable[Sequence]) -> None:
        """Asks for their first masks. A queued one may be put off, and the scheduler then names it again."""
        compiling: set[tuple[str, str]] = set()
        queued = (each.standing for each in self._rows if each.state is State.WAITING)
        best_queued = min(queued, default=None)
        for sequence in sequences:
            if sequence in self._rows or sequence.ended or not sequence.sampling:
                continue
            may_wait = sequence.state is State.WAITING
            # One that goes before all those does not wait for a row, or it could not displace any stream.
            goes_first = best_queued is not None and sequence.standing < best_queued
            if may_wait and len(self._rows) >= self._max_rows + goes_first * self._rows_for_the_first:
                continue
            grammar = sequence.sampling.grammar
            if may_wait and (grammar, sequence.team) in compiling:
                continue
            if worker := self._worker_for(sequence, grammar, may_wait):
                self._open(sequence, worker)
            else:
                compiling.add((grammar, sequence.team))
        self._flush()

    def forget(self, sequence: Sequence) -> None:
        row = self._rows.pop(sequence, None)
        if row and row.worker:
            self._leave(row.worker, [row])
            self._steps.release_complete()

    # Steps

    def on_planned(self, batch: ScheduledBatch) -> None:
        wanted, plan = {}, batch.plan
        for sample_index, index in enumerate(plan.sample_rows if self._rows else ()):
            # Choices that fork here sample their first tokens under their parent's mask.
            if row := self._rows.get(sequence := batch.rows[index]):
                wanted[sample_index] = row, plan.starts[index] + plan.counts[index] - sequence.prompt_length
        plan.masks = masks = StepMasks(wanted, len(wanted) == len(plan.sample_rows)) if wanted else None
        self._steps.add(masks)
        if masks and any(plan.sample_rows[sample_index] in plan.drafts for sample_index in wanted):
            plan.draft_masks = masks.after_drafts = DraftMasks(wanted, self._steps.patience(masks))

    def on_result(self, batch: ScheduledBatch, result: ModelRunnerOutput) -> None:
        """Marks the samples whose masks were late. Call it before the scheduler is updated."""
        if result.accepted and (following := self._steps.following):
            plan, rejected = batch.plan, {}
            for sample_index, accepted in result.accepted.items():
                index = plan.sample_rows[sample_index]
                rejected[batch.rows[index]] = plan.drafts[index].length - len(accepted)
            following.move_back(rejected)
        if masks := self._steps.oldest:
            for sample_index in masks.late_samples:
                result.tokens[sample_index] = MASK_LATE
                if row := self._rows.get(batch.sampled_sequences[sample_index]):
                    row.was_late = True

    def on_finished(self, tokens: list[NewToken], seconds: float) -> None:
        """Call it after the scheduler's update, with the step's new tokens and its time on the device."""
        if self._steps.finish_oldest(seconds):
            self._advance(tokens)
        self._steps.start_deadline()

    def _advance(self, tokens: list[NewToken]) -> None:
        window = self._steps.window_seconds
        for token in tokens:
            sequence = token.sequence
            if sequence.masked is None or sequence.ended:
                continue
            if row := self._rows.get(sequence):
                assert row.worker
                keeps_up = row.worker.recent_seconds < window and token.position >= sequence.careful_until
                row.was_late, sequence.masks_keep_up = False, keeps_up
                row.worker.advance(row, token.token_id)
            else:  # it has just forked
                assert sequence.sampling
                if worker := self._worker_for(sequence, sequence.sampling.grammar, may_wait=False):
                    self._open(sequence, worker)
        self._flush()

    # Assigning rows to workers

    def _worker_for(self, sequence: Sequence, grammar: str, may_wait: bool) -> WorkerClient | None:
        # Teams share no worker, or a quick start would tell one what another has asked for.
        workers = [each for each in self._workers.get(grammar, []) if each.team == sequence.team]
        for worker in workers:
            if worker.rows_of(sequence.request):
                return worker
        for worker in workers:
            fits = not worker.rows or worker.load + sequence.slots_wanted <= _ROWS_PER_WORKER
            if fits and not worker.is_dedicated:
                self._idle.pop(worker, None)
                return worker
        if may_wait and sum(not each.is_compiled for each in workers) >= _MAX_COMPILES_PER_GRAMMAR:
            return None
        return self._new_worker(grammar, sequence.team, is_dedicated=False)

    def _new_worker(self, grammar: str, team: str, is_dedicated: bool) -> WorkerClient:
        worker = WorkerClient(self.server, grammar, team, is_dedicated, self._on_message)
        self._workers.setdefault(grammar, []).append(worker)
        return worker

    def _open(self, sequence: Sequence, worker: WorkerClient) -> None:
        row = self._rows.setdefault(sequence, GrammarRow(sequence, next(self._row_numbers)))
        sequence.masks_keep_up = False
        worker.add(row)

    def _leave(self, worker: WorkerClient, rows: list[GrammarRow]) -> None:
        for row in rows:
            worker.remove(row)
        if worker.rows:
            return
        if worker.is_busy or worker.is_dedicated:
            self._stop(worker)
            return
        worker.flush()
        self._idle[worker] = None
        if len(self._idle) > _MAX_IDLE_WORKERS:
            self._stop(next(iter(self._idle)))

    def _move_to_dedicated_worker(self, worker: WorkerClient, request: object) -> None:
        rows, dedicated = (
            worker.rows_of(request),
            self._new_worker(worker.grammar, worker.team, is_dedicated=True),
        )
        self._leave(worker, rows)
        for row in rows:
            self._open(row.sequence, dedicated)
        dedicated.flush()

    def _flush(self) -> None:
        for workers in self._workers.values():
            for worker in workers:
                worker.flush()

    def _stop(self, worker: WorkerClient) -> None:
        worker.close()
        self._idle.pop(worker, None)
        workers = self._workers[worker.grammar]
        workers.remove(worker)
        if not workers:
            del self._workers[worker.grammar]

    # The workers' messages

    def _on_message(self, worker: WorkerClient, kind: int, *fields: Any) -> None:
        if kind == MASKS:
            self._take_masks(worker, *fields)
        elif kind == COMPILED:
            self._wake()
        elif kind == INVALID:
            self._fail_rows(self._discard(worker), Reason.BAD_REQUEST, fields[0])
        else:
            self._on_exit(worker, *fields)
        self._steps.release_complete()

    def _take_masks(self, worker: WorkerClient, results: list[RowResult]) -> None:
        for row, position, result, forced in results:
            if row.worker is not worker:  # an earlier result has moved or ended its request
                continue
            if result == OVER_BUDGET and not worker.is_dedicated:
                self._move_to_dedicated_worker(worker, row.sequence.request)
            elif result == OVER_BUDGET:
                self._fail_rows([row], Reason.BAD_REQUEST, _too_slow_message())
            elif isinstance(result, str):
                self._fail_rows([row], Reason.BAD_REQUEST, result)
            elif isinstance(result, list):
                row.preview = position, result[0], result[1]
            else:
                row.latest = position, result or row.latest[1]
                row.sequence.masked = position
                if forced:
                    row.sequence.forced = position, forced
                if not row.sequence.masks_keep_up:
                    self._wake()

    def _on_exit(self, worker: WorkerClient, signal_number: int) -> None:
        """Each request goes on in a dedicated worker, unless its grammar was clearly the cause."""
        rows = self._discard(worker)
        if cause := _grammar_fault(worker, signal_number):
            self._fail_rows(rows, Reason.BAD_REQUEST, cause)
        dedicated: dict[int, WorkerClient] = {}  # by request
        for row in rows:
            if row.sequence.ended:
                continue
            if row.restarts >= _MAX_RESTARTS:
                message = "the node's grammar workers keep exiting. Check its log and its free memory."
                self._fail_rows([row], Reason.INTERNAL_ERROR, message)
                continue
            row.restarts += 1
            if (request := id(row.sequence.request)) not in dedicated:
                dedicated[request] = self._new_worker(worker.grammar, worker.team, is_dedicated=True)
            self._open(row.sequence, dedicated[request])
        self._flush()

    def _discard(self, worker: WorkerClient) -> list[GrammarRow]:
        """Stops a worker that has failed, and returns the rows that it had."""
        self._stop(worker)
        rows = list(worker.rows.values())
        for row in rows:
            worker.remove(row)
        return rows

    def _fail_rows(self, rows: list[GrammarRow], reason: Reason, message: str) -> None:
        for row in rows:
            self._fail(row.sequence, RelayError(reason, message, "grammar"))


def _grammar_fault(worker: WorkerClient, signal_number: int) -> str | None:
    """Why the worker's requests must fail, if they are to blame for its exit."""
    if worker.is_compiled and not worker.is_dedicated:
        return None  # any request that it has served may be the cause, even one that has been cancelled
    if signal_number in _STACK_OVERFLOW_SIGNALS:
        return "the grammar is nested too deeply. Simplify it."
    if signal_number != signal.SIGPROF:
        return None
    if worker.is_compiled:
        return _too_slow_message()
    return f"compiling the grammar takes over {mask_worker.COMPILE_SECONDS:g} s. Simplify it."


def _too_slow_message() -> str:
    milliseconds = mask_worker.DEDICATED_LIMITS.token_seconds * 1000
    return (
        f"the grammar is too slow: its masks take more than {milliseconds:g} ms of CPU time a token. "
        "Remove ambiguous rules and nested repetition, or ask for fewer tokens."
    )
