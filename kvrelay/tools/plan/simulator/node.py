"""A node whose device only lets time pass. It schedules and finishes steps in the real step loop's order."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

from coordinator.routing.node_view import NodeView
from kvrelay.tools.plan.setup import Setup
from kvrelay.tools.plan.simulator.clock import Clock
from kvrelay.tools.plan.simulator.fast_forward import SIMULATED_TOKEN, FastForwardScheduler
from kvrelay.tools.plan.simulator.record import Record
from kvrelay_proto.block_hash import short_key
from node_runtime.kv_cache.groups import CacheGroup
from node_runtime.kv_cache.manager import KVCacheManager
from node_runtime.scheduler.batch import ScheduledBatch
from node_runtime.scheduler.output import ModelRunnerOutput
from node_runtime.scheduler.policy import SchedulingPolicy

_ROUNDING_SECONDS = 1e-9


class _SkippedSteps(NamedTuple):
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
    def __init__(
        self, view: NodeView, policy: SchedulingPolicy, setup: Setup, clock: Clock, record: Record
    ) -> None:
        profile = setup.profile
        self.view = view
        groups = [CacheGroup(window=each.window, state_blocks=each.state_blocks) for each in view.groups]
        self.kv_cache = KVCacheManager(groups, setup.kv_blocks, setup.block_size)
        self.pool = self.kv_cache.pool
        self.scheduler = FastForwardScheduler(
            self.kv_cache, policy, profile.max_num_seqs, profile.step_tokens, clock.read, view.token_budget
        )
        self.busy_seconds = 0.0
        # When its port has sent, and received, all that has been asked of it.
        self.sent_by = self.received_by = 0.0
        self._clock = clock
        self._record = record
        self._costs = profile.costs
        self._depth = profile.pipeline_depth
        self._turnaround = profile.turnaround_seconds
        self._in_flight: deque[tuple[float, ScheduledBatch | None]] = (
            deque()
        )  # uneventful steps have no batch
        self._skipping: _SkippedSteps | None = None
        self._alarm = math.inf

    def wake(self) -> None:
        """Call after any change that may let more work run, but never from within the scheduler."""
        now, in_flight, scheduler = self._clock.now, self._in_flight, self.scheduler
        if self._skipping:
            self._stop_skipping(self._skipping, now)
        while in_flight and in_flight[0][0] <= now:
            if batch := in_flight.popleft()[1]:
                self._update_from_output(batch)
        while len(in_flight) < self._depth:
            start = in_flight[-1][0] if in_flight else now
            if steps := scheduler.uneventful_steps():
                streams = len(scheduler.forwarded)
                seconds = self._costs.step_seconds(streams, streams, scheduler.forwarded_context)
                seconds += self._turnaround
                if steps > self._depth and not scheduler.in_flight:
                    self._skipping = _SkippedSteps(
                        start, seconds, scheduler.context_growth * self._costs.context_seconds, steps
                    )
                    self._set_alarm(self._skipping.end_of(steps - self._depth + 1))
                    return
                scheduler.skip_steps(1)
                batch = None
            elif batch := scheduler.schedule():
                streams, seconds = self._price(batch)
            else:
                break
            self.busy_seconds += seconds
            self._record.note_gaps(seconds, streams)
            in_flight.append((start + seconds, batch))
        scheduler.admit_staging()
        if in_flight:
            self._set_alarm(in_flight[0][0])

    def report_load(self) -> None:
        """A heartbeat."""
        pool = self.pool
        self.view.take_heartbeat(pool.total, pool.total - pool.available, self.view.max_num_seqs)

    def _price(self, batch: ScheduledBatch) -> tuple[int, float]:
        """The streams whose inter-token gap is this step, and its time. First gaps are timed elsewhere."""
        tokens, rows, context, pairs = self._costs.load(batch.plan.starts, batch.plan.counts)
        forwarded, their_context = self.scheduler.last_forwarded
        seconds = self._costs.step_seconds(
            tokens + forwarded, rows + forwarded, context + their_context, pairs
        )
        streams = forwarded
        for sequence in batch.sampled_sequences:
            streams += len(sequence.tokens) + sequence.pending_tokens > sequence.prompt_length + 2
        return streams, seconds + self._turnaround

    def _update_from_output(self, batch: ScheduledBatch) -> None:
        outcome = self.scheduler.update_from_output(
            batch, ModelRunnerOutput([SIMULATED_TOKEN] * len(batch.sampled_sequences))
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

    def _stop_skipping(self, skipped: _SkippedSteps, now: float) -> None:
        """Takes the steps that a real node would have scheduled by now."""
        self._skipping, in_flight = None, self._in_flight
        while in_flight and in_flight[0][0] <= now:
            in_flight.popleft()
        finished = skipped.steps_by(now)
        scheduled = min(skipped.steps, finished + self._depth - len(in_flight))
        self.scheduler.skip_steps(scheduled)
        for step in range(finished + 1, scheduled + 1):
            in_flight.append((skipped.end_of(step), None))
        seconds = skipped.end_of(scheduled) - skipped.start
        self.busy_seconds += seconds
        self._record.note_gaps(seconds / scheduled, scheduled * len(self.scheduler.forwarded))

    def _set_alarm(self, moment: float) -> None:
        if moment != self._alarm:
            self._alarm = moment
            self._clock.at(moment, self._on_alarm)

    def _on_alarm(self) -> None:
        if self._clock.now == self._alarm:
            self._alarm = math.inf
            self.wake()
