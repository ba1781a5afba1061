"""Carries plans from the scheduler to the device, and results back.

The scheduler lives on the event loop, so a cancellation or a lease is handled in the middle of a step,
and nothing needs a lock. The device has two threads, which see only plans and results: one launches
a step while the other waits for the one before.
"""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import Protocol

from kvrelay_proto.errors import NodeFault
from node_runtime.distributed.replicas import Replicas
from node_runtime.grammar.mask_pool import MaskPool
from node_runtime.profiling.marks import Marks
from node_runtime.scheduler.batch import ScheduledBatch, StepOutcome
from node_runtime.scheduler.output import ModelRunnerOutput, SchedulerOutput
from node_runtime.scheduler.scheduler import Scheduler
from node_runtime.step_costs.cost_estimator import StepCostEstimator


class PendingStep(Protocol):
    def result(self) -> ModelRunnerOutput: ...


class StepRunner(Protocol):
    @property
    def pipeline_depth(self) -> int: ...

    @property
    def layers_run(self) -> int:
        """Any number that grows while a step makes progress."""

    def launch(self, plan: SchedulerOutput) -> PendingStep: ...


class StepLoop:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: StepRunner,
        device_thread: Executor,
        deliver: Callable[[StepOutcome, ModelRunnerOutput], None],
        costs: StepCostEstimator | None = None,
        masks: MaskPool | None = None,
    ) -> None:
        self._masks = masks
        self._last_finish = 0.0
        self._costs = costs
        self._finished_at = 0.0
        self._follows_at_once = False
        self._scheduler = scheduler
        self._runner = runner
        self._device_thread = device_thread
        self._deliver = deliver
        self._loop = asyncio.get_running_loop()
        self._launched: queue.SimpleQueue[tuple[ScheduledBatch, PendingStep, float] | None] = (
            queue.SimpleQueue()
        )
        self._woken = False
        self._pauses = 0
        self._progress = 0, 0
        self._idle_in_flight = 0
        # Set if the node's replicas share experts, so that each must take part in every step of the others.
        self.lockstep: Replicas | None = None
        # Set if earlier pipeline stages can start on a plan before the device thread gets to it.
        self.send_ahead: Callable[[SchedulerOutput], None] | None = None
        self.stalled_seconds = 0.0
        self.marks = Marks()
        self.on_scheduled: Callable[[], None] | None = (
            None  # after each turn of scheduling, with or without a step
        )
        # After a failed step the KV cannot be trusted, so the node must end.
        self.failure: asyncio.Future[BaseException] = self._loop.create_future()
        threading.Thread(target=self._collect, name="kvrelay-collect", daemon=True).start()

    def wake(self) -> None:
        """Call after any change that may let more work run. Changes in one turn share a step."""
        if not self._woken:
            self._woken = True
            self._loop.call_soon(self._guarded, self._advance)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """No step is scheduled meanwhile. Those in flight finish, and their results are delivered."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            self.wake()

    def check_progress(self, elapsed: float, limit: float) -> None:
        """Call on a timer. Fails the loop if a step has shown no progress for `limit` seconds."""
        progress = self._scheduler.counters.steps, self._runner.layers_run
        stalled = self._scheduler.in_flight and progress == self._progress
        self._progress, self.stalled_seconds = progress, self.stalled_seconds + elapsed if stalled else 0.0
        if self.stalled_seconds >= limit and not self.failure.done():
            self.failure.set_result(NodeFault(f"a step made no progress for {limit:g} s (--stall-seconds)"))

    def close(self) -> None:
        self.failure.cancel()
        self._launched.put(None)
        if self._masks:
            self._masks.close()

    def _advance(self) -> None:
        self._woken = False
        scheduler = self._scheduler
        with self.marks.span("schedule"):
            depth = self._runner.pipeline_depth
            while scheduler.in_flight + self._idle_in_flight < depth and (batch := self._next_batch()):
                if self.lockstep and (batch.rows or batch.plan.is_idle):
                    self.lockstep.count_step(has_tokens=bool(batch.rows))
                if self.send_ahead:
                    self.send_ahead(batch.plan)
                self._device_thread.submit(self._launch, batch)
            scheduler.admit_staging()
            if self._masks and scheduler.masks_wanted:
                self._masks.start(scheduler.masks_wanted)
                scheduler.masks_wanted.clear()
            if self.on_scheduled:
                self.on_scheduled()

    def _next_batch(self) -> ScheduledBatch | None:
        if self._scheduler.must_finish_step and not self.lockstep:  # the other replicas would not wait
            return None
        if not self._pauses and (batch := self._scheduler.schedule()):
            if self._masks:
                self._masks.on_planned(batch)
            return batch
        if not (self.lockstep and self.lockstep.owes_step):
            return None
        scheduler = self._scheduler
        if scheduler.speculator and scheduler.in_flight and scheduler.speculator.must_wait(scheduler.running):
            return None  # an idle step now would leave its streams only every other step
        self._idle_in_flight += 1
        return ScheduledBatch(time.monotonic(), SchedulerOutput(is_idle=True))

    def _update_from_output(
        self, batch: ScheduledBatch, result: ModelRunnerOutput, launched_at: float, finished_at: float
    ) -> None:
        if batch.plan.is_idle:
            self._idle_in_flight -= 1
            self._finished_at, self._follows_at_once = finished_at, False
            self._advance()
            return
        with self.marks.span("deliver"):
            if self._masks:
                self._masks.on_result(batch, result)
            outcome = self._scheduler.update_from_output(batch, result)
            if self._masks:  # first, since the step in flight is waiting for these masks
                self._masks.on_finished(outcome.tokens, finished_at - max(launched_at, self._last_finish))
                self._last_finish = finished_at
            self._deliver(outcome, result)
        self._advance()
        if result.was_held_up:  # its time says nothing about its cost
            self._finished_at = finished_at
        elif self._costs and batch.rows:  # once the tokens and the next step are on their way
            self._loop.call_soon(
                self._guarded, self._observe_cost, self._costs, batch.plan, launched_at, finished_at
            )

    def _observe_cost(
        self, costs: StepCostEstimator, plan: SchedulerOutput, launched_at: float, finished_at: float
    ) -> None:
        """A step that was launched behind another has the device only from that one's end.

        In a pipeline, a step's cost is its time in one stage.
        """
        before_last_stage = (finished_at - launched_at) * (1 - 1 / self._scheduler.stages)
        began = max(launched_at + before_last_stage, self._finished_at)
        pause = max(0.0, launched_at - self._finished_at) if self._follows_at_once else None
        seconds = finished_at - began
        if plan.drafts and (speculator := self._scheduler.speculator):
            seconds = speculator.model_seconds(plan, costs.token_budget.costs, seconds)
        costs.observe(plan, seconds, pause)
        self._finished_at, self._follows_at_once = finished_at, self._scheduler.in_flight > 0
        self._scheduler.token_budget = costs.token_budget

    def _guarded(self, action: Callable[..., None], *arguments: object) -> None:
        if self.failure.done():
            return
        try:
            action(*arguments)
        except Exception as error:
            self.failure.set_result(error)

    def _launch(self, batch: ScheduledBatch) -> None:
        try:
            launched_at = time.perf_counter()
            with self.marks.step(batch):
                pending = self._runner.launch(batch.plan)
            self._launched.put((batch, pending, launched_at))
        except Exception as error:
            self._post(self.failure.set_result, error)

    def _collect(self) -> None:
        while launched := self._launched.get():
            batch, pending, launched_at = launched
            try:
                result = pending.result()
            except Exception as error:
                self._post(self.failure.set_result, error)
                return
            self._post(self._update_from_output, batch, result, launched_at, time.perf_counter())

    def _post(self, action: Callable[..., None], *arguments: object) -> None:
        if not self.failure.done():
            self._loop.call_soon_threadsafe(self._guarded, action, *arguments)
