"""A node whose device only lets time pass. It schedules and finishes steps in the real step loop's order."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from kvrelay.tools.plan.setup import Drafting
from kvrelay.tools.plan.simulator.clock import Clock
from kvrelay.tools.plan.simulator.record import Record
from kvrelay.tools.plan.simulator.replica import SimulatedReplica
from kvrelay_common.cost_model.model import StepLoad
from kvrelay_common.cost_model.profile import CostProfile
from node_runtime.scheduler.batch import ScheduledBatch

# One step's batches. A replica whose step is uneventful has none.
_Batches = list[tuple[SimulatedReplica, ScheduledBatch]]

_ROUNDING_SECONDS = 1e-9
_BATCH_EFFORT, _QUIET_EFFORT = 0.15, 0.015


class _SkippedSteps(NamedTuple):
    """A run of uneventful steps. Each reads a little more KV than the last."""

    start: float
    first_seconds: float
    growth_seconds: float
    steps: int
    replicas: list[SimulatedReplica]  # those that have streams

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
    """Replicas that step together. A step is timed through the first stage, and its output comes later."""

    def __init__(
        self,
        replicas: list[SimulatedReplica],
        profile: CostProfile,
        clock: Clock,
        record: Record,
        drafting: Drafting,
    ) -> None:
        self.busy_seconds = 0.0
        self._replicas = replicas
        for replica in replicas:
            replica.wake = self.wake
        self._clock = clock
        self._record = record
        self._costs = profile.costs
        self._shared_curve = np.array(
            [(0, 0), *zip(profile.costs.curve_tokens, profile.shared_seconds, strict=False)]
        ).T
        self._depth = profile.pipeline_depth
        self._stages = profile.parallel.pipeline
        self._drafting, self._step_tokens = drafting if self._stages == 1 else Drafting(), profile.step_tokens
        self._turnaround = profile.turnaround_seconds / self._stages
        self._in_flight: deque[tuple[float, _Batches]] = deque()  # by their ends in the first stage
        self._outputs_at = deque([0.0] * self._stages, self._stages)  # of the last step of each microbatch
        self._skipping: _SkippedSteps | None = None
        self._alarm = math.inf

    def wake(self) -> None:
        now, in_flight = self._clock.now, self._in_flight
        if self._skipping:
            self._stop_skipping(self._skipping, now)
        while in_flight and in_flight[0][0] <= now:
            for replica, batch in in_flight.popleft()[1]:
                replica.update_from_output(batch)
        while len(in_flight) < self._depth and self._launch(in_flight[-1][0] if in_flight else now):
            pass
        for replica in self._replicas:
            replica.after_scheduling()
        if in_flight and not self._skipping:
            self._set_alarm(in_flight[0][0])

    def _launch(self, start: float) -> bool:
        """Schedules one step, or a run of uneventful ones. Returns whether another may follow now."""
        batches: _Batches = []
        quiet: list[SimulatedReplica] = []
        loads, streams, uneventful = [], 0, 0
        for replica in self._replicas:
            scheduler = replica.scheduler
            if steps := scheduler.uneventful_steps():
                uneventful = min(uneventful, steps) if quiet else steps
                quiet.append(replica)
                loads.append(load := scheduler.forwarded_load())
                streams += load.rows
            elif batch := scheduler.schedule():
                batches.append((replica, batch))
                load, its_streams = replica.load_of(batch)
                loads.append(load)
                streams += its_streams
        if not loads:
            return False
        # A simulated step gives one token a stream, so drafts shorten it to their time for a token.
        share, budget = 1.0, self._replicas[0].scheduler.token_budget
        if self._drafting.draft_acceptance and budget:
            share = max(self._drafting.time_share(budget, load, self._step_tokens) for load in loads)
        seconds = share * self._seconds(loads)
        self._record.effort += _BATCH_EFFORT * len(batches) + _QUIET_EFFORT * len(quiet)
        if uneventful > self._depth and not any(each.scheduler.in_flight for each in self._replicas):
            growth = share * max(each.scheduler.context_growth for each in quiet) / self._stages
            self._skipping = _SkippedSteps(
                start, seconds, growth * self._costs.context_seconds, uneventful, quiet
            )
            self._set_alarm(self._skipping.end_of(uneventful - self._depth + 1))
            return False
        for replica in quiet:
            replica.scheduler.skip_steps(1)
        self.busy_seconds += seconds
        if self._stages == 1:
            self._record.note_gaps(seconds, streams)
            self._in_flight.append((start + seconds, batches))
        else:
            self._through_stages(start, seconds, batches, streams)
        return True

    def _seconds(self, loads: list[StepLoad]) -> float:
        """Every layer waits for the replica with the most tokens, and for that with the most attention."""
        costs = self._costs
        if len(self._replicas) == 1:
            return costs.step_seconds(*loads[0]) + self._turnaround
        sizes = [load.tokens for load in loads]
        largest = costs.padded(max(sizes))
        as_if_even, shared = np.interp((largest, sum(sizes) / len(self._replicas)), *self._shared_curve)
        slowest = max(costs.step_seconds(largest, rows, context, pairs) for _, rows, context, pairs in loads)
        return slowest - float(as_if_even - shared) + self._turnaround

    def _through_stages(self, start: float, seconds: float, batches: _Batches, streams: int) -> None:
        """A stream's step waits for its last token, and no step passes another in a later stage."""
        last_round, last_step = self._outputs_at[0], self._outputs_at[-1]
        if streams:
            start = max(start, last_round)
        output_at = max(start + self._stages * seconds, last_step + seconds)
        self._outputs_at.append(output_at)
        self._record.note_gaps(output_at - max(last_round, start - seconds * self._stages), streams)
        self._in_flight.append((start + seconds, []))

        def take_outputs() -> None:
            for replica, batch in batches:
                replica.update_from_output(batch)
            self.wake()

        if batches:
            self._clock.at(output_at, take_outputs)

    def _stop_skipping(self, skipped: _SkippedSteps, now: float) -> None:
        """Takes the steps that a real node would have scheduled by now."""
        self._skipping, in_flight, stages = None, self._in_flight, self._stages
        while in_flight and in_flight[0][0] <= now:
            in_flight.popleft()
        finished = skipped.steps_by(now)
        scheduled, streams = min(skipped.steps, finished + self._depth - len(in_flight)), 0
        for replica in skipped.replicas:
            replica.scheduler.skip_steps(scheduled)
            streams += len(replica.scheduler.forwarded)
        for step in range(finished + 1, scheduled + 1):
            in_flight.append((skipped.end_of(step), []))
        end, seconds = skipped.end_of(scheduled), skipped.end_of(scheduled) - skipped.start
        self._outputs_at.extend(end + stage * seconds / scheduled for stage in range(stages))
        self.busy_seconds += seconds
        self._record.note_gaps(stages * seconds / scheduled, scheduled * streams // stages)

    def _set_alarm(self, moment: float) -> None:
        if moment != self._alarm:
            self._alarm = moment
            self._clock.at(moment, self._on_alarm)

    def _on_alarm(self) -> None:
        if self._clock.now == self._alarm:
            self._alarm = math.inf
            self.wake()
