"""A node whose device only lets time pass. It plans and lands steps in the order of the real step loop."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

from coordinator.routing.node_view import NodeView
from kvrelay.tools.plan.setup import Setup
from kvrelay.tools.plan.simulator.clock import Clock
from kvrelay.tools.plan.simulator.fast_forward import CRUISE_TOKEN, FastForwardScheduler
from kvrelay.tools.plan.simulator.record import Record
from kvrelay_common.cost_model.model import StepLoad
from kvrelay_proto.block_hash import short_key
from node_runtime.kv_cache.block_pool import BlockPool
from node_runtime.scheduler.batch import ScheduledBatch
from node_runtime.scheduler.output import ModelRunnerOutput
from node_runtime.scheduler.policy import Policy

_ROUNDING_SECONDS = 1e-9


class _Coast(NamedTuple):
    """A run of uneventful steps. Each reads a little more KV than the last."""

    start: float
    first_seconds: float
    growth_seconds: float
    steps: int

    def end_of(self, steps: int) -> float:
        return self.start + steps * (self.first_seconds + self.growth_seconds * (steps - 1) / 2)

    def steps_by(self, moment: float) -> int:
        elapsed = moment - self.start + _ROUNDING_SECONDS
        if elapsed <= 0:
            return 0
        linear = self.first_seconds - self.growth_seconds / 2
        root = math.sqrt(linear * linear + 2 * self.growth_seconds * elapsed)
        return min(self.steps, int(2 * elapsed / (linear + root)))


class SimulatedNode:
    def __init__(self, view: NodeView, policy: Policy, setup: Setup, clock: Clock, record: Record) -> None:
        profile = setup.profile
        self.view = view
        self.pool = BlockPool(setup.kv_blocks, setup.block_size)
        self.scheduler = FastForwardScheduler(
            self.pool, policy, profile.max_num_seqs, profile.step_tokens, clock.read, view.token_budget
        )
        self.busy_seconds = 0.0
        # When its port has sent, and received, all that has been asked of it.
        self.sent_by = self.received_by = 0.0
        self._clock = clock
        self._record = record
        self._costs = profile.costs
        self._depth = profile.pipeline_depth
        self._turnaround = profile.turnaround_seconds
        self._flying: deque[tuple[float, ScheduledBatch | None]] = deque()  # uneventful steps have no batch
        self._coast: _Coast | None = None
        self._alarm = math.inf

    def wake(self) -> None:
        """Call after any change that may let more work run, but never from within the scheduler."""
        now, flying, scheduler = self._clock.now, self._flying, self.scheduler
        if self._coast:
            self._leave_coast(self._coast, now)
        while flying and flying[0][0] <= now:
            if batch := flying.popleft()[1]:
                self._update_from_output(batch)
        while len(flying) < self._depth:
            start = flying[-1][0] if flying else now
            if steps := scheduler.uneventful_steps():
                streams = len(scheduler.cruising)
                seconds = self._costs.step_seconds(streams, streams, scheduler.cruising_context)
                seconds += self._turnaround
                if steps > self._depth and not scheduler.in_flight:
                    self._coast = _Coast(start, seconds, streams * self._costs.context_seconds, steps)
                    self._set_alarm(self._coast.end_of(steps - self._depth + 1))
                    return
                scheduler.coast(1)
                batch = None
            elif batch := scheduler.schedule():
                streams, seconds = self._price(batch)
            else:
                break
            self.busy_seconds += seconds
            self._record.note_gaps(seconds, streams)
            flying.append((start + seconds, batch))
        if scheduler.waiting:
            scheduler.admit_staging()
        if flying:
            self._set_alarm(flying[0][0])

    def report_load(self) -> None:
        """A heartbeat."""
        pool = self.pool
        self.view.take_heartbeat(pool.total, pool.total - pool.available, self.view.max_num_seqs)

    def _price(self, batch: ScheduledBatch) -> tuple[int, float]:
        """The gaps that the step makes, and its time. A stream's first gap is timed by itself."""
        tokens, rows, context, pairs = StepLoad.of(batch.plan.starts, batch.plan.counts)
        cruisers, their_context = self.scheduler.last_cruisers
        seconds = self._costs.step_seconds(tokens + cruisers, rows + cruisers, context + their_context, pairs)
        streams = cruisers
        for sequence in batch.sampled_sequences:
            streams += len(sequence.tokens) + sequence.pending_tokens > sequence.prompt_length + 2
        return streams, seconds + self._turnaround

    def _update_from_output(self, batch: ScheduledBatch) -> None:
        outcome = self.scheduler.update_from_output(
            batch, ModelRunnerOutput([CRUISE_TOKEN] * len(batch.sampled_sequences))
        )
        if changes := self.pool.take_changes():
            keys = self.view.cached_keys
            for key, cached in changes.items():
                (keys.add if cached else keys.discard)(short_key(key))
        for sequence, prefill in outcome.prefills:
            sequence.request.on_prefill(self, prefill)
        for token in outcome.tokens:
            if token.position < 2 or token.finish:
                token.sequence.request.on_token(token)

    def _leave_coast(self, coast: _Coast, now: float) -> None:
        """Takes the steps that a real node would have planned by now."""
        self._coast, flying = None, self._flying
        while flying and flying[0][0] <= now:
            flying.popleft()
        landed = coast.steps_by(now)
        planned = min(coast.steps, landed + self._depth - len(flying))
        self.scheduler.coast(planned)
        for step in range(landed + 1, planned + 1):
            flying.append((coast.end_of(step), None))
        seconds = coast.end_of(planned) - coast.start
        self.busy_seconds += seconds
        self._record.note_gaps(seconds / planned, planned * len(self.scheduler.cruising))

    def _set_alarm(self, moment: float) -> None:
        if moment != self._alarm:
            self._alarm = moment
            self._clock.at(moment, self._ring)

    def _ring(self) -> None:
        if self._clock.now == self._alarm:
            self._alarm = math.inf
            self.wake()
