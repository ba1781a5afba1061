"""Verifies drafts. Each position of a row is sampled as a step of its own would sample it.

A draft is accepted if it is the token that was sampled before it. A sample is a function of seed, choice and
position, so the text is that of plain decoding, whatever was drafted.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from node_runtime.models.forward_batch import ForwardBatch
from node_runtime.platforms.base import Device
from node_runtime.scheduler.output import SchedulerOutput
from node_runtime.worker.input_batch import InputBatch
from node_runtime.worker.sampling.sampler import SampledTokens


class StepSamples:
    """The samples of a step with drafts: the plan's own, and then one after each draft, row by row."""

    def __init__(self, plan: SchedulerOutput, batch: ForwardBatch) -> None:
        rows, slots = np.array((plan.sample_rows, plan.sample_slots), np.int64)
        known = np.array(plan.counts)[rows]
        # One entry a row with drafts.
        self.firsts = rows.searchsorted(batch.draft_rows)
        self.lengths = batch.counts[batch.draft_rows] - 1
        offsets = len(rows) + self.lengths.cumsum() - self.lengths
        # Each row's samples in the order of their positions. A shorter row repeats its last.
        depths = np.minimum(np.arange(self.lengths.max() + 1), self.lengths[:, None])
        self.grid = np.where(depths > 0, offsets[:, None] + depths - 1, self.firsts[:, None])
        # One entry a sample.
        origins = np.concatenate((np.arange(len(rows)), self.firsts.repeat(self.lengths)))
        self.depths = np.zeros(len(origins), np.int64)  # the drafts before it
        self.depths[self.grid] = depths
        self.rows, self.slots = rows[origins], slots[origins]
        self.tokens = batch.first_tokens[self.rows] + known[origins] + self.depths - 1  # in the batch
        self.positions = batch.positions[self.tokens] + 1


class Verifier:
    """It never waits for the device, unless a row with drafts has a grammar."""

    def __init__(self, device: Device, input_batch: InputBatch) -> None:
        self._device = device
        self._sampler = input_batch.sampler
        self._tokens = input_batch.tables.tokens

    def send_drafts(self, batch: ForwardBatch) -> SampledTokens:
        """The batch's tokens, for the grammars. Sent before the forward pass, they arrive while that runs."""
        return SampledTokens(self._read(batch.token_slots, batch.positions), self._device)

    def masks(
        self, plan: SchedulerOutput, samples: StepSamples, sent: SampledTokens | None
    ) -> dict[int, bytes]:
        """By sample. A sample that gets none fails, so its row's accepted drafts end before it."""
        masks = plan.masks() if plan.masks else {}
        constrained = [number for number, first in enumerate(samples.firsts.tolist()) if first in masks]
        if not (constrained and sent and plan.draft_masks):
            return masks
        tokens, firsts = sent.all(), samples.firsts[constrained]
        rows = zip(firsts.tolist(), samples.tokens[firsts] + 1, samples.lengths[constrained], strict=True)
        found = plan.draft_masks({first: tokens[start : start + length] for first, start, length in rows})
        for first, *after in samples.grid[constrained].tolist():
            masks.update(zip(after, found.get(first, ()), strict=False))
        return masks

    def verify(self, logits: Tensor, samples: StepSamples, masks: dict[int, bytes]) -> tuple[Tensor, Tensor]:
        """Returns each sample's token, and how many of each row's drafts are accepted."""
        upload, is_adjusted = self._device.upload, self._sampler.is_adjusted(samples.slots)
        after = samples.grid[:, 1:].ravel()
        drafts = self._read(samples.slots[after], samples.positions[after] - 1)  # sampling overwrites them
        sampled = self._sample(logits, samples, samples.depths * is_adjusted, masks)
        in_order = sampled.index_select(0, upload(samples.grid.ravel())).view(samples.grid.shape)
        # A failed sample is left to the next step, in which it fails again if its draft was right.
        is_right = self.matches(in_order[:, :-1], drafts.view(len(in_order), -1)) & (in_order[:, 1:] >= 0)
        accepted = torch.minimum(is_right.int().cumprod(1).sum(1), upload(samples.lengths)).int()
        if len(counted := np.flatnonzero(is_adjusted & (samples.depths > 0))):
            owners = upload(samples.rows[samples.firsts].searchsorted(samples.rows[counted]))
            is_rejected = upload(samples.depths[counted]) > accepted.index_select(0, owners)
            tokens = sampled.index_select(0, upload(counted))
            self._sampler.uncount(samples.slots[counted], tokens, is_rejected)
        return sampled, accepted

    def matches(self, sampled: Tensor, drafts: Tensor) -> Tensor:
        return sampled == drafts

    def _read(self, slots: np.ndarray, positions: np.ndarray) -> Tensor:
        places = self._device.upload(slots * self._tokens.shape[1] + positions)
        return self._tokens.view(-1).index_select(0, places)

    def _sample(
        self, logits: Tensor, samples: StepSamples, rounds: np.ndarray, masks: dict[int, bytes]
    ) -> Tensor:
        """Penalties and bad words depend on the tokens before, so such a row takes a round a position."""
        if not rounds.any():
            return self._sampler.sample_on_device(logits, samples.slots, samples.positions, masks)
        sampled = self._tokens.new_empty(len(rounds))
        for number in range(rounds.max() + 1):
            own = np.flatnonzero(rounds == number)
            own_masks = {place: masks[each] for place, each in enumerate(own.tolist()) if each in masks}
            index = self._device.upload(own)
            tokens = self._sampler.sample_on_device(
                logits.index_select(0, index), samples.slots[own], samples.positions[own], own_masks
            )
            sampled.index_copy_(0, index, tokens)
        return sampled
