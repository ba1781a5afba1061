"""Queues one rank's part of a step, in a node of several ranks."""

from __future__ import annotations

import dataclasses
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, runtime_checkable

import torch

from node_runtime.distributed.group import RankGroup
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.forward_batch import ForwardBatch, StepSize
from node_runtime.models.hybrid_config import recurrent_config
from node_runtime.models.kv_pool import KVPool
from node_runtime.platforms.base import Device, ForwardPass
from node_runtime.scheduler.output import ModelRunnerOutput, SchedulerOutput
from node_runtime.worker.input_batch import InputBatch
from node_runtime.worker.pending_step import PendingStep, StepOutputs
from node_runtime.worker.sampling.shared_tokens import SharedTokens
from node_runtime.worker.step_launcher import StepLauncher


@runtime_checkable
class _ReplaysGraphs(Protocol):
    """A forward pass whose graphs hold the replicas' collectives."""

    def avoids_graph(self, batch: ForwardBatch) -> bool: ...

    def replay_idle(self, largest: StepSize) -> bool: ...


class RankLauncher(StepLauncher):
    """A step's collectives lead from every rank of a replica to its first, and follow their KV writes.

    So once a step has ended on that rank, its KV is written on all, and none has to report.
    """

    def __init__(
        self,
        ranks: RankGroup,
        model: CausalLM,
        device: Device,
        forward: ForwardPass,
        pool: KVPool,
        input_batch: InputBatch,
    ) -> None:
        super().__init__(device, forward, pool, input_batch)
        self.shared_tokens = SharedTokens(ranks, input_batch.sampler)
        self._ranks = ranks
        self._model = model
        self._graphs = forward if isinstance(forward, _ReplaysGraphs) else None

    def _run_forward(self, batch: ForwardBatch, outputs: StepOutputs) -> torch.Tensor:
        if not self._ranks.exchanges_tokens:
            return self._run_stage(batch)
        avoids_graph = bool(self._graphs and self._graphs.avoids_graph(batch))
        own = StepSize(batch.size, len(batch.slots) - batch.decode_rows, avoids_graph)
        with self._ranks.in_lockstep(own) as largest:
            batch.largest_step = largest
            outputs.was_held_up = largest.prefill_rows > 0 and largest.tokens > 2 * batch.size
            return self._run_stage(batch)

    def _run_without_rows(self, plan: SchedulerOutput) -> None:
        if not plan.is_idle:
            self._ranks.follow_other_ranks()  # no layer runs, so no other collective does this
            return
        with self._ranks.in_lockstep(StepSize(0, 0)) as largest:
            if largest.tokens and not (self._graphs and self._graphs.replay_idle(largest)):
                self._model.run_idle()

    def _advance_states(self, batch: ForwardBatch, accepted: torch.Tensor) -> None:
        """Earlier stages wait for the verdict, and the step ends only once their states have advanced."""
        waits = self._ranks.layout.pipeline > 1 and recurrent_config(self._model.config)
        if waits:
            self._ranks.pass_back(accepted)
        super()._advance_states(batch, accepted)
        if waits:
            self._ranks.follow_other_ranks()

    def _run_stage(self, batch: ForwardBatch) -> torch.Tensor:
        """The stages' exchanges are outside the graphs, so the stages need not replay the same ones."""
        if self._ranks.place.stage:
            self._ranks.receive_from_previous_stage(self._model.embeddings[: batch.size])
        hidden = self._forward.run(batch)
        self._ranks.send_to_next_stage(hidden[: batch.size])
        return hidden


class DriverLauncher(RankLauncher):
    """A replica's first rank, which sends the others their plans."""

    def launch(self, plan: SchedulerOutput) -> PendingStep:
        self._ranks.broadcast_plan(plan)
        return super().launch(plan)


class PipelineDriverLauncher(DriverLauncher):
    """The earlier stages get sampled tokens through the host, with a later plan.

    Receiving them on the device would stop a stage until the pipeline had emptied. So a token can be
    computed only once the result that has it has been read.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sampled: deque[tuple[int, int, int]] = deque()
        self._sender = ThreadPoolExecutor(1, thread_name_prefix="kvrelay-plans")
        self._sends_ahead = False

    def send_ahead(self, plan: SchedulerOutput) -> None:
        """Starts the earlier stages while this one is still busy. Once called, call it for every plan."""
        self._sends_ahead = True
        # A send fails only if a worker has ended, which its supervisor reports.
        self._sender.submit(self._ranks.broadcast_plan, self._with_sampled_tokens(plan))

    def launch(self, plan: SchedulerOutput) -> PendingStep:
        if not self._sends_ahead:
            self._ranks.broadcast_plan(self._with_sampled_tokens(plan))
        pending = RankLauncher.launch(self, plan)

        def note_tokens(result: ModelRunnerOutput) -> None:
            for sample, (row, slot) in enumerate(zip(plan.sample_rows, plan.sample_slots, strict=True)):
                tokens = [result.tokens[sample], *(token for _, token in result.accepted.get(sample, ()))]
                for position, token in enumerate(tokens, plan.starts[row] + plan.counts[row]):
                    self._sampled.append((slot, position, max(token, 0)))

        pending.on_result = note_tokens
        return pending

    def _with_sampled_tokens(self, plan: SchedulerOutput) -> SchedulerOutput:
        tokens = [self._sampled.popleft() for _ in range(len(self._sampled))]
        return dataclasses.replace(plan, sampled_tokens=tokens)


class StageLauncher(RankLauncher):
    """A rank of an earlier stage, which has no logits."""

    def launch(self, plan: SchedulerOutput) -> PendingStep:
        return super().launch(dataclasses.replace(plan, sample_rows=[], sample_slots=[], scored_rows=[]))

    def _verify(
        self, hidden: torch.Tensor, batch: ForwardBatch, plan: SchedulerOutput, outputs: StepOutputs
    ) -> torch.Tensor:
        """Room for what the last stage may pass back."""
        return self._input_batch.rejected.new_zeros(len(plan.drafts))


def launcher_class(ranks: RankGroup) -> type[RankLauncher]:
    if not ranks.is_worker:
        return PipelineDriverLauncher if ranks.layout.pipeline > 1 else DriverLauncher
    return RankLauncher if ranks.place.stage == ranks.layout.pipeline - 1 else StageLauncher
