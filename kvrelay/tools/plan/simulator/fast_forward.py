"""Skips the scheduling of uneventful decode steps, for callers to whom the sampled tokens do not matter.

A stream's step is uneventful unless it takes a new block, outgrows a window or samples the last token.
Between such events the stream is fast-forwarded: it is in no batch, and only counts towards each step's load.
Simulating a step then costs as much as its events, not its rows, and a run of steps with no events costs as
much as one.
"""

from __future__ import annotations

import heapq
import itertools
from array import array
from collections.abc import Callable

from kvrelay_common.cost_model.model import StepLoad
from kvrelay_common.cost_model.token_budget import TokenBudget
from kvrelay_proto.block_hash import TOKEN_TYPECODE
from node_runtime.kv_cache.manager import KVCacheManager
from node_runtime.scheduler.batch import ScheduledBatch
from node_runtime.scheduler.chunking import Chunks, DecodeLoad
from node_runtime.scheduler.policy import SchedulingPolicy
from node_runtime.scheduler.scheduler import Scheduler
from node_runtime.scheduler.sequence import Purpose, Sequence

# The token that every simulated stream samples.
SIMULATED_TOKEN = 0
_ONE_TOKEN = array(TOKEN_TYPECODE, [SIMULATED_TOKEN])


class FastForwardScheduler(Scheduler):
    """Before each step, ask for `uneventful_steps`. Then `skip_steps`, or `schedule` one.

    A stream's first two tokens, and its last, are always in a batch. With several `stages`, a stream is in
    one of every so many steps.
    """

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
        self.forwarded: dict[Sequence, int] = {}  # each with the first step that it skipped
        self.forwarded_context = 0.0  # the KV that they read for their next tokens
        self.context_growth = 0.0  # how much that grows with each step
        self.last_forwarded = StepLoad(0, 0, 0)  # their part of the batch scheduled last
        self._context_of: Callable[[int], float] = token_budget.costs.context if token_budget else float
        self._read_limits = [each.tokens for each in token_budget.costs.read_limits] if token_budget else []
        self._step = 0
        self._due: list[tuple[int, int, Sequence]] = []  # a heap, by the step of each one's next event
        self._order = itertools.count()
        self._must_wait = False  # for the steps in flight, before a preemption
        self._has_priorities = False

    @property
    def num_active(self) -> int:
        return super().num_active + len(self.forwarded)

    def add(self, sequence: Sequence) -> None:
        self._has_priorities |= bool(sequence.priority)
        super().add(sequence)

    def uneventful_steps(self) -> int:
        """How many of the next steps hold only fast-forwarded streams, if nothing arrives."""
        due, running = self._due, self.running
        if running and not self._streams_take_turns:
            for sequence in [each for each in running if not (each.prefill or each.kv.shares_tail)]:
                self._try_forwarding(sequence)
        while due and due[0][0] <= self._step:
            self._rejoin(heapq.heappop(due)[2])
        if not due or self.waiting or any(sequence.gap for sequence in running):
            return 0
        return due[0][0] - self._step

    def forwarded_load(self) -> StepLoad:
        """The fast-forwarded streams' part of the next step."""
        streams = len(self.forwarded)
        rows = -(-streams // self.stages)
        return StepLoad(rows, rows, streams and round(self.forwarded_context * rows / streams))

    def skip_steps(self, steps: int) -> None:
        """Takes that many of the uneventful steps."""
        self._step += steps
        self.forwarded_context += steps * self.context_growth
        self.counters.steps += steps

    def schedule(self) -> ScheduledBatch | None:
        if self._has_priorities and self.waiting:
            most_urgent = self.waiting[0].priority
            if any(each.priority > most_urgent for each in (*self.forwarded, *self.running)):
                self._rejoin_all()  # a displacement chooses among all the streams
        batch = super().schedule()
        if batch is None:
            if self._must_wait or not self.forwarded:
                return None
            batch = ScheduledBatch(self._clock())
            self.in_flight += 1
        self.last_forwarded = self.forwarded_load()
        self._step += 1
        self.forwarded_context += self.context_growth
        return batch

    def end(self, sequence: Sequence) -> None:
        if sequence in self.forwarded:
            self._rejoin_all()
        super().end(sequence)

    def _try_forwarding(self, sequence: Sequence) -> None:
        steps = min(sequence.kv.capacity, sequence.final_length - 1)
        for limit in self._read_limits:
            if sequence.scheduled < limit < steps:
                steps = limit
        steps -= sequence.scheduled
        if (
            steps > 1
            and sequence.scheduled > sequence.prompt_length
            and sequence.gap == 1
            and sequence.purpose is Purpose.GENERATE
            and sequence.sampling
            and not sequence.stop_token_ids
        ):
            del self.running[sequence]
            self.forwarded[sequence] = self._step
            self.forwarded_context += self._context_of(sequence.scheduled)
            self.context_growth += self._growth_of(sequence)
            heapq.heappush(self._due, (self._step + steps * self.stages, next(self._order), sequence))

    def _rejoin(self, sequence: Sequence) -> None:
        steps, since_token = divmod(self._step - self.forwarded.pop(sequence), self.stages)
        growth = self._growth_of(sequence)
        self.context_growth -= growth
        if steps:
            sequence.tokens += _ONE_TOKEN * steps
            sequence.computed = sequence.scheduled = sequence.scheduled + steps
            self.counters.generated_tokens += steps
            self.kv_cache.cache_blocks(sequence, sequence.computed)
        self.forwarded_context -= self._context_of(sequence.scheduled) + since_token * growth
        self.running[sequence] = None

    def _growth_of(self, sequence: Sequence) -> float:
        if not self._read_limits:
            return 1 / self.stages
        return (self._context_of(sequence.scheduled + 1) - self._context_of(sequence.scheduled)) / self.stages

    def _rejoin_all(self) -> None:
        self._due.clear()
        for sequence in list(self.forwarded):
            self._rejoin(sequence)

    def _make_room(self) -> list[tuple[Sequence, int]] | None:
        gaps = super()._make_room()
        self._must_wait = gaps is None
        return gaps

    def _preempt(self, sequence: Sequence) -> None:
        if self.forwarded:
            self._rejoin_all()  # the victim is then chosen again, from all the streams
        else:
            super()._preempt(sequence)

    def _decode_load(self, decoding: Chunks) -> DecodeLoad:
        load, forwarded = super()._decode_load(decoding), self.forwarded_load()
        return load._replace(rows=load.rows + forwarded.rows, context=load.context + forwarded.context)
