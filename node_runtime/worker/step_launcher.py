"""Queues a step on the device: the updates of the input batch, the forward pass, and sampling."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from node_runtime.models.forward_batch import ForwardBatch
from node_runtime.models.kv_pool import KVPool
from node_runtime.platforms.base import Device, ForwardPass
from node_runtime.platforms.sampling import LOGPROB_CHUNK_ROWS
from node_runtime.scheduler.output import SchedulerOutput
from node_runtime.worker.input_batch import InputBatch
from node_runtime.worker.lora import RankLora
from node_runtime.worker.pending_step import PendingStep, StepOutputs
from node_runtime.worker.sampling.logprobs import PendingLogprobs
from node_runtime.worker.sampling.sampler import SampledTokens
from node_runtime.worker.sampling.shared_tokens import SharedTokens
from node_runtime.worker.speculation.proposers import Proposer
from node_runtime.worker.speculation.verifier import StepSamples, Verifier


class StepLauncher:
    def __init__(self, device: Device, forward: ForwardPass, pool: KVPool, input_batch: InputBatch) -> None:
        self._device = device
        self._forward = forward
        self._pool = pool
        self._input_batch = input_batch
        self.shared_tokens = SharedTokens(None, input_batch.sampler)
        self.verifier: Verifier | None = None
        self.proposer: Proposer | None = None
        self.lora: RankLora | None = None

    def launch(self, plan: SchedulerOutput) -> PendingStep:
        outputs = StepOutputs(plan.sample_rows)
        with self._device.step():
            if plan.sampled_tokens:
                self._input_batch.write_tokens(plan.sampled_tokens)
            loaded = [(load, self._input_batch.load(load)) for load in plan.loads]
            self._input_batch.write_blocks(plan.block_writes)
            if plan.copies:
                self._device.copy_blocks(self._pool, plan.copies)
            if plan.zeroed_blocks:
                self._device.zero_blocks(self._pool, plan.zeroed_blocks)
            if self.lora:
                self.lora.begin_step(plan)
            if self.proposer:
                self.proposer.begin_step(plan)
            if plan.slots:
                batch = ForwardBatch(plan.slots, plan.starts, plan.counts_with_drafts)
                self._input_batch.set_offsets(plan)
                if plan.unverified:
                    batch.slack[list(plan.unverified)] = list(plan.unverified.values())
                if plan.drafts:
                    self._write_drafts(plan, batch, outputs)
                hidden = self._run_forward(batch, outputs)
            else:
                self._run_without_rows(plan)
            for load, tokens in loaded:  # after the forward pass is queued, so that the device is busy
                self._input_batch.sampler.load(load, tokens)
            if plan.slots:
                # Sampling finds NaN at the sampled positions. Any others need this check.
                if len(set(plan.sample_rows)) < sum(plan.counts):
                    sums = hidden[: batch.size].sum(1, dtype=torch.float32)
                    outputs.hidden_sums = self._device.download(sums), batch.first_tokens
                for row in plan.scored_rows:
                    outputs.prompt_logprobs[row] = list(self._prompt_logprobs(hidden, batch, row))
                accepted = None
                if plan.drafts:
                    accepted = self._verify(hidden, batch, plan, outputs)
                    self._advance_states(batch, accepted)
                elif plan.sample_rows:
                    self._sample(hidden, batch, plan, outputs)
                if self.proposer:
                    self.proposer.end_step(batch, accepted)
            return PendingStep(outputs, self._device.fence())

    def _write_drafts(self, plan: SchedulerOutput, batch: ForwardBatch, outputs: StepOutputs) -> None:
        """Puts them into the table of tokens, from which the forward pass reads."""
        batch.draft_rows, batch.has_short_rows = np.array(list(plan.drafts)), max(plan.counts) == 1
        self._input_batch.write_drafts(plan)
        if rows := [row for row, drafts in plan.drafts.items() if not drafts.tokens]:
            assert self.proposer
            self.proposer.propose(batch, np.array(rows))
        if plan.draft_masks:
            assert self.verifier
            outputs.sent_drafts = self.verifier.send_drafts(batch)

    def _advance_states(self, batch: ForwardBatch, accepted: torch.Tensor) -> None:
        self._forward.advance_states(batch, accepted)

    def _run_forward(self, batch: ForwardBatch, outputs: StepOutputs) -> torch.Tensor:
        return self._forward.run(batch)

    def _run_without_rows(self, plan: SchedulerOutput) -> None:
        """A node of one rank has nothing more to do."""

    def _prompt_logprobs(
        self, hidden: torch.Tensor, batch: ForwardBatch, row: int
    ) -> Iterator[PendingLogprobs]:
        slot, start = int(batch.slots[row]), int(batch.starts[row])
        top_count = self._input_batch.specs[slot].prompt_logprobs
        end = min(int(batch.ends[row]), self._input_batch.prompt_lengths[slot] - 1)
        for first in range(start, end, LOGPROB_CHUNK_ROWS):
            count = min(LOGPROB_CHUNK_ROWS, end - first)
            tokens = batch.first_tokens[row] + first - start + np.arange(count)
            logits = self._forward.logits(hidden, tokens)[:count]
            following = self._input_batch.tables.tokens[slot, first + 1 : first + 1 + count].clone()
            yield PendingLogprobs(self._device, logits, following, [top_count] * count)

    def _sample(
        self, hidden: torch.Tensor, batch: ForwardBatch, plan: SchedulerOutput, outputs: StepOutputs
    ) -> None:
        rows, sample_slots = np.array((plan.sample_rows, plan.sample_slots), np.int64)
        logits = self._forward.logits(hidden, batch.first_tokens[rows] + batch.counts[rows] - 1)
        sampler, positions = self._input_batch.sampler, batch.ends[rows]

        def sample() -> torch.Tensor:
            return sampler.sample(logits, sample_slots, positions, plan.masks() if plan.masks else {})

        tokens = self.shared_tokens.sample(sample, sample_slots, positions, sampler.offsets)
        outputs.tokens = SampledTokens(tokens, self._device)
        self._send_scores(logits, tokens, sample_slots, outputs)

    def _verify(
        self, hidden: torch.Tensor, batch: ForwardBatch, plan: SchedulerOutput, outputs: StepOutputs
    ) -> torch.Tensor:
        """Samples in a step with drafts. Returns how many of each row's are accepted."""
        assert self.verifier
        samples = StepSamples(plan, batch)
        sampled, accepted, logits = self.verifier.verify(hidden, plan, samples, outputs.sent_drafts)
        outputs.sample_rows, outputs.tokens = samples.rows.tolist(), SampledTokens(sampled, self._device)
        outputs.verified = samples.grid, self._device.download(accepted)
        if logits is not None:
            self._send_scores(logits, sampled, samples.slots, outputs)
        return accepted

    def _send_scores(
        self, logits: torch.Tensor, sampled: torch.Tensor, sample_slots: np.ndarray, outputs: StepOutputs
    ) -> None:
        """Sends log probabilities and logits to the host, for the requests that asked."""
        device, input_batch = self._device, self._input_batch
        for samples, index in self._in_chunks(input_batch.wants_logprobs[sample_slots]):
            top_counts = [input_batch.specs[sample_slots[sample]].logprobs for sample in samples]
            logprobs = PendingLogprobs(device, logits[index], sampled[index], top_counts)
            outputs.logprobs.append((samples, logprobs))
        for samples, index in self._in_chunks(input_batch.wants_logits[sample_slots]):
            outputs.logits.append((samples, device.download(logits[index].float())))

    def _in_chunks(self, chosen: np.ndarray) -> Iterator[tuple[list[int], torch.Tensor]]:
        """The indices of the chosen samples, on the host and on the device."""
        samples = np.flatnonzero(chosen)
        for first in range(0, len(samples), LOGPROB_CHUNK_ROWS):
            some = samples[first : first + LOGPROB_CHUNK_ROWS]
            yield some.tolist(), self._device.upload(some)
