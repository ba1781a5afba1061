"""Queues a plan's work on the device."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from node_runtime.models.forward_batch import ForwardBatch
from node_runtime.platforms.base import Device, ForwardPass
from node_runtime.platforms.sampling import LOGPROB_CHUNK_ROWS
from node_runtime.scheduler.output import SchedulerOutput
from node_runtime.worker.input_batch import InputBatch
from node_runtime.worker.pending_step import PendingStep, StepOutputs
from node_runtime.worker.sampling.logprobs import PendingLogprobs


class StepLauncher:
    def __init__(self, device: Device, forward: ForwardPass, pool: torch.Tensor, slots: InputBatch) -> None:
        self._device = device
        self._forward = forward
        self._pool = pool
        self._slots = slots

    def launch(self, plan: SchedulerOutput) -> PendingStep:
        outputs = StepOutputs(plan.sample_rows)
        with self._device.step():
            loaded = [(load, self._slots.load(load)) for load in plan.loads]
            self._slots.write_blocks(plan.block_writes)
            for source, target in plan.copies:
                self._device.copy_block(self._pool, source, target)
            for block in plan.zeroed_blocks:
                self._device.zero_block(self._pool, block)
            if plan.slots:
                batch = ForwardBatch(plan.slots, plan.starts, plan.counts)
                hidden = self._forward.run(batch)
            for load, tokens in loaded:  # now that the device has work
                self._slots.sampler.load(load, tokens)
            if plan.slots:
                # A draw shows NaN at its own position, so a step that only decodes needs no more.
                if len(set(plan.sample_rows)) < batch.size:
                    sums = hidden[: batch.size].sum(1, dtype=torch.float32)
                    outputs.hidden_sums = self._device.download(sums), batch.first_tokens
                for row in plan.scored_rows:
                    outputs.prompt_logprobs[row] = list(self._score_prompt(hidden, batch, row))
                if plan.sample_rows:
                    self._sample(hidden, batch, plan, outputs)
            return PendingStep(outputs, self._device.fence())

    def _score_prompt(self, hidden: torch.Tensor, batch: ForwardBatch, row: int) -> Iterator[PendingLogprobs]:
        slot, start = int(batch.slots[row]), int(batch.starts[row])
        alternatives = self._slots.specs[slot].prompt_logprobs or 0
        end = min(int(batch.ends[row]), self._slots.prompt_lengths[slot] - 1)
        for first in range(start, end, LOGPROB_CHUNK_ROWS):
            count = min(LOGPROB_CHUNK_ROWS, end - first)
            tokens = batch.first_tokens[row] + first - start + np.arange(count)
            logits = self._forward.logits(hidden, tokens)[:count]
            following = self._slots.tables.tokens[slot, first + 1 : first + 1 + count].clone()
            yield PendingLogprobs(self._device, logits, following, [alternatives] * count)

    def _sample(
        self, hidden: torch.Tensor, batch: ForwardBatch, plan: SchedulerOutput, outputs: StepOutputs
    ) -> None:
        device, slots = self._device, self._slots
        rows, sample_slots = np.array((plan.sample_rows, plan.sample_slots), np.int64)
        logits = self._forward.logits(hidden, batch.first_tokens[rows] + batch.counts[rows] - 1)
        masks = plan.masks() if plan.masks else {}
        outputs.tokens = sampled = slots.sampler.sample(logits, sample_slots, batch.ends[rows], masks)

        for samples, index in self._in_slices(slots.wants_logprobs[sample_slots]):
            alternatives = [slots.specs[plan.sample_slots[sample]].logprobs or 0 for sample in samples]
            logprobs = PendingLogprobs(device, logits[index], sampled.on_device[index], alternatives)
            outputs.logprobs.append((samples, logprobs))
        for samples, index in self._in_slices(slots.wants_logits[sample_slots]):
            outputs.logits.append((samples, device.download(logits[index].float())))

    def _in_slices(self, chosen: np.ndarray) -> Iterator[tuple[list[int], torch.Tensor]]:
        """The indices of the chosen draws, on the host and on the device."""
        samples = np.flatnonzero(chosen)
        for first in range(0, len(samples), LOGPROB_CHUNK_ROWS):
            some = samples[first : first + LOGPROB_CHUNK_ROWS]
            yield some.tolist(), self._device.upload(some)
