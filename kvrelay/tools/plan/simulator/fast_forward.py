"""Advances many uneventful decode steps at once, for callers to whom the tokens drawn do not matter.

A stream's step is uneventful unless it takes a new block or draws the last token. Between such steps the
stream cruises: it is in no batch, and only counts towards each step's load. A step then costs its events
and not its rows, and a run of steps without any costs as much as one.
"""

from __future__ import annotations

import heapq
import itertools
from array import array
from collections.abc import Callable

from kvrelay_common.cost_model.token_budget import TokenBudget
from kvrelay_proto.block_hash import TOKEN_TYPECODE
from node_runtime.kv_cache.block_pool import BlockPool
from node_runtime.scheduler.batch import ScheduledBatch
from node_runtime.scheduler.chunking import Chunks
from node_runtime.scheduler.policy import Policy
from node_runtime.scheduler.scheduler import Scheduler
from node_runtime.scheduler.sequence import Purpose, Sequence

# What every cruising stream draws.
CRUISE_TOKEN = 0
_ONE_TOKEN = array(TOKEN_TYPECODE, [CRUISE_TOKEN])


class FastForwardScheduler(Scheduler):
    """Before each step, ask for `uneventful_steps`. Then `coast` through some of them, or `plan` one.

    A stream's first two tokens, and its last, are always in a batch.
    """

    def __init__(
        self,
        pool: BlockPool,
        policy: Policy,
        slots: int,
        step_tokens: int,
        clock: Callable[[], float],
        token_budget: TokenBudget | None = None,
    ) -> None:
        super().__init__(pool, policy, slots, step_tokens, clock, token_budget)
        self.cruising: dict[Sequence, int] = {}  # each with the first step that it sat out
        self.cruising_context = 0  # the KV that they read in the next step
        self.last_cruisers = 0, 0  # their number and context in the batch planned last
        self._step = 0
        self._due: list[tuple[int, int, Sequence]] = []  # a heap, by the step of each one's next event
        self._order = itertools.count()
        self._held_up = False

    def uneventful_steps(self) -> int:
        """How many of the next steps hold only cruising streams, if nothing arrives."""
        due, running = self._due, self.running
        if running and not self._streams_take_turns:
            for sequence in [each for each in running if not (each.prefill or each.shares_tail)]:
                self._try_cruising(sequence)
        while due and due[0][0] <= self._step:
            self._rejoin(heapq.heappop(due)[2])
        if not due or self.waiting or any(sequence.gap for sequence in running):
            return 0
        return due[0][0] - self._step

    def coast(self, steps: int) -> None:
        """Takes that many of the uneventful steps."""
        self._step += steps
        self.cruising_context += steps * len(self.cruising)
        self.totals.steps += steps

    def schedule(self) -> ScheduledBatch | None:
        batch = super().schedule()
        if batch is None:
            if self._held_up or not self.cruising:
                return None
            batch = ScheduledBatch(self._clock())
            self.in_flight += 1
        self.last_cruisers = len(self.cruising), self.cruising_context
        self._step += 1
        self.cruising_context += len(self.cruising)
        return batch

    def end(self, sequence: Sequence) -> None:
        if sequence in self.cruising:
            self._rejoin_all()
        super().end(sequence)

    def _try_cruising(self, sequence: Sequence) -> None:
        steps = min(len(sequence.blocks) * self.pool.block_size, sequence.final_length - 1)
        steps -= sequence.scheduled
        if (
            steps > 1
            and sequence.scheduled > sequence.prompt_length
            and sequence.gap == 1
            and sequence.purpose is Purpose.GENERATE
            and sequence.sampling
            and not sequence.sampling.stop_token_ids
        ):
            del self.running[sequence]
            self.cruising[sequence] = self._step
            self.cruising_context += sequence.scheduled
            heapq.heappush(self._due, (self._step + steps, next(self._order), sequence))

    def _rejoin(self, sequence: Sequence) -> None:
        steps = self._step - self.cruising.pop(sequence)
        if steps:
            sequence.tokens += _ONE_TOKEN * steps
            sequence.computed = sequence.scheduled = sequence.scheduled + steps
            self.totals.generated_tokens += steps
            self._publish(sequence)
        self.cruising_context -= sequence.scheduled
        self.running[sequence] = None

    def _rejoin_all(self) -> None:
        self._due.clear()
        for sequence in list(self.cruising):
            self._rejoin(sequence)

    def _make_room(self, batch: ScheduledBatch) -> list[tuple[Sequence, int]] | None:
        gaps = super()._make_room(batch)
        self._held_up = gaps is None
        return gaps

    def _preempt(self, sequence: Sequence) -> None:
        if self.cruising:
            self._rejoin_all()  # the victim is then chosen again, from all the streams
        else:
            super()._preempt(sequence)

    def _decode_load(self, decoding: Chunks) -> tuple[int, int]:
        rows, context = super()._decode_load(decoding)
        return rows + len(self.cruising), context + self.cruising_context

    def _automatic_sequences(self) -> int:
        return super()._automatic_sequences() + len(self.cruising)
