"""Steps across ranks. All compute the scores, and only rank 0 draws, so they cannot disagree.

A step's last sum needs every rank's part, which each queues after its KV. So when a step has ended on
rank 0, its KV is written on all, and no rank has to report.
"""

from __future__ import annotations

import numpy as np
import torch

from node_runtime.distributed.group import RankGroup
from node_runtime.models.forward_batch import ForwardBatch
from node_runtime.platforms.base import Device, ForwardPass
from node_runtime.scheduler.output import SchedulerOutput
from node_runtime.worker.input_batch import InputBatch
from node_runtime.worker.launcher import StepLauncher
from node_runtime.worker.pending_step import PendingStep, StepOutputs


class _RankLauncher(StepLauncher):
    def __init__(
        self, ranks: RankGroup, device: Device, forward: ForwardPass, pool: torch.Tensor, slots: InputBatch
    ) -> None:
        super().__init__(device, forward, pool, slots)
        self._ranks = ranks

    def launch(self, plan: SchedulerOutput) -> PendingStep:
        self._ranks.broadcast_plan(plan)
        pending = super().launch(plan)
        if not plan.slots:  # no layer runs, so no sum waits for the others
            self._ranks.all_reduce_min(0)
        return pending


class _LeadingLauncher(_RankLauncher):
    def _sample(
        self, hidden: torch.Tensor, batch: ForwardBatch, plan: SchedulerOutput, outputs: StepOutputs
    ) -> None:
        super()._sample(hidden, batch, plan, outputs)
        assert outputs.tokens
        # The others add zeros. As in this rank's own table, 0 stands in for a draw that failed.
        self._ranks.all_reduce(outputs.tokens.on_device[: len(plan.sample_rows)].clamp(min=0))


class _FollowingLauncher(_RankLauncher):
    def _sample(
        self, hidden: torch.Tensor, batch: ForwardBatch, plan: SchedulerOutput, outputs: StepOutputs
    ) -> None:
        tokens = self._slots.tables.tokens
        rows, slots = np.array((plan.sample_rows, plan.sample_slots), np.int64)
        self._forward.logits(hidden, batch.first_tokens[rows] + batch.counts[rows] - 1)  # for rank 0
        places = self._device.upload(slots * tokens.shape[1] + batch.ends[rows])
        tokens.put_(places, self._ranks.all_reduce(tokens.new_zeros(len(rows))))


def step_launcher(
    ranks: RankGroup | None, device: Device, forward: ForwardPass, pool: torch.Tensor, slots: InputBatch
) -> StepLauncher:
    if not ranks:
        return StepLauncher(device, forward, pool, slots)
    return (_FollowingLauncher if ranks.rank else _LeadingLauncher)(ranks, device, forward, pool, slots)
