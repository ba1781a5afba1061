"""Updates a node's cost model, and so its token budget, from every step that it serves."""

from __future__ import annotations

import math
import statistics
from collections import deque

from kvrelay_common.cost_model.messages import encode_token_budget
from kvrelay_common.cost_model.model import StepLoad
from kvrelay_common.cost_model.token_budget import DEFAULT_ITL_SLO_MS, LEAST_MARGIN, TokenBudget
from kvrelay_proto.v1 import node_pb2
from node_runtime.scheduler.output import SchedulerOutput
from node_runtime.step_costs.fit import StepFit

_KEPT_STEPS = 2048
_JUDGED_STEPS = 256
_REVISE_SECONDS = 0.1
_LEAST_NOISE, _MOST_NOISE = 0.03, 0.3
_MOST_MARGIN = 0.3
# With fewer steps than this, the worst overrun is an outlier and not a percentile.
_STEPS_FOR_MARGIN = 64


class StepCostEstimator:
    def __init__(self, fit: StepFit, own_target_ms: float | None = None) -> None:
        """A target of the node's own comes before any coordinator's."""
        self.token_budget = TokenBudget(fit.model(), (own_target_ms or DEFAULT_ITL_SLO_MS) / 1000)
        self.median_error: float | None = None  # of recent predictions, each made before its step
        self._steps: deque[tuple[StepLoad, float]] = deque(maxlen=_KEPT_STEPS)
        self._timed_steps = 0
        self._turnarounds: deque[float] = deque(maxlen=_JUDGED_STEPS)
        self._fit = fit
        self._has_own_target = own_target_ms is not None
        self._errors: deque[float] = deque(maxlen=_JUDGED_STEPS)
        self._overruns: deque[float] = deque(maxlen=_JUDGED_STEPS)  # of steps with both streams and prompts
        self._unrevised_seconds = 0.0

    def set_itl_target(self, itl_slo_ms: float) -> None:
        if 0 < itl_slo_ms < math.inf and not self._has_own_target:
            self.token_budget = TokenBudget(
                self.token_budget.costs, itl_slo_ms / 1000, self.token_budget.margin
            )

    def observe(self, plan: SchedulerOutput, seconds: float, turnaround: float | None = None) -> None:
        """`turnaround` is how long the device waited for this step, if it followed the last at once."""
        if turnaround is not None:
            self._turnarounds.append(turnaround)
        # Prompt logprobs need the logits of every position, which the cost model leaves out.
        if plan.scored_rows or seconds <= 0:
            return
        load = self.token_budget.costs.load(plan.starts, plan.counts_with_drafts)
        predicted = self.token_budget.costs.step_seconds(*load)
        self._steps.append((load, seconds))
        self._timed_steps += 1
        self._errors.append(abs(predicted / seconds - 1))
        if load.pairs and plan.counts[0] == 1:
            self._overruns.append(1 - predicted / seconds)
        self._fit.take_step(load, seconds, min(max(self.median_error or 0, _LEAST_NOISE), _MOST_NOISE))
        self._unrevised_seconds += seconds
        if self._unrevised_seconds >= _REVISE_SECONDS or self.median_error is None:
            self._revise()

    def report(self) -> node_pb2.GetStepCostsReply:
        self._revise()
        return node_pb2.GetStepCostsReply(
            costs=encode_token_budget(self.token_budget),
            steps=(node_pb2.TimedStep(**load._asdict(), seconds=seconds) for load, seconds in self._steps),
            timed_steps=self._timed_steps,
            turnaround_seconds=statistics.median(self._turnarounds or [0.0]),
        )

    def _revise(self) -> None:
        self._unrevised_seconds = 0.0
        self.median_error = statistics.median(self._errors) if self._errors else None
        margin = LEAST_MARGIN
        if (count := len(self._overruns)) >= _STEPS_FOR_MARGIN:
            margin = min(max(margin, sorted(self._overruns)[-2 - count // 100]), _MOST_MARGIN)
        self.token_budget = TokenBudget(self._fit.model(), self.token_budget.target_seconds, margin)
