"""Verifies drafts. Each position of a row is sampled as a step of its own would sample it.

A draft is accepted if it is the token that was sampled before it. A sample is a function of seed, choice and
position, so the text is that of plain decoding, whatever was drafted. The number of rejected drafts stays on
the device, where it moves the next step's row back.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from node_runtime.models.base import Model
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.forward_batch import ForwardBatch
from node_runtime.models.hybrid_config import RecurrentLayer
from node_runtime.platforms.base import Device, ForwardPass
from node_runtime.platforms.cuda.shapes import pad
from node_runtime.platforms.sampling import SAMPLE_WORDS
from node_runtime.scheduler.output import SchedulerOutput, Speculation
from node_runtime.worker.input_batch import InputBatch
from node_runtime.worker.sampling.sampler import SampledTokens
from node_runtime.worker.sampling.shared_tokens import SharedTokens

# For each logit: the head's result, and the sampler's copy in float32.
_GRAPH_BYTES_A_LOGIT = 8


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


class Verified(NamedTuple):
    """It is on the device, where the next step may overwrite it."""

    sampled: Tensor  # one token a sample
    accepted: Tensor  # one count a row with drafts
    logits: Tensor | None = None  # only if a request wants scores


class _Graph(NamedTuple):
    replay: Callable[[], object]
    words: Tensor  # the samples' settings, their tokens' places in the batch, and the table of rows
    picks: Tensor  # the second of those
    rows: int


class Verifier:
    """It never waits for the device, unless a row with drafts has a grammar."""

    def __init__(
        self,
        device: Device,
        model: Model,
        forward: ForwardPass,
        input_batch: InputBatch,
        shared: SharedTokens,
        speculation: Speculation,
    ) -> None:
        self._device, self._model, self._forward, self._shared = device, model, forward, shared
        self._input_batch, self._sampler = input_batch, input_batch.sampler
        self._tokens = input_batch.tables.tokens
        self._most_drafts = speculation.most_drafts
        self._sizes = [size for size in device.padded_sizes(speculation.most_verified) if size > 1]
        self._graphs: dict[int, _Graph] = {}
        self._matches: Callable[[Tensor, Tensor], Tensor] = operator.eq

    @staticmethod
    def reserved_bytes(device: Device, speculation: Speculation, model: Model) -> int:
        """Beyond a step's working memory: the graphs' logits, and the inputs that recurrent layers keep."""
        logits = model.config.vocab_size * _GRAPH_BYTES_A_LOGIT if device.uses_graphs else 0
        mixers = (each for each in model.cache_layers if isinstance(each, RecurrentLayer))
        inputs = sum(sum(each.qkv_sizes) + 2 * len(each.value_heads) for each in mixers)
        return speculation.most_verified * (logits + inputs * model.embeddings.itemsize)

    def prepare(self) -> None:
        """Captures the head, the sampling and the comparison with the drafts, for each number of samples."""
        if not (self._sizes and self._device.uses_graphs) or self._shared.has_collectives:
            return
        # A generic model's head is transformers' own code, which may upload or wait, and so break a capture.
        if not isinstance(self._model, CausalLM):
            return
        most, no_slots = self._sizes[-1], np.zeros(0, np.int64)
        self._hidden = self._model.embeddings.new_zeros(most, self._model.config.hidden_size)
        self._sampled, self._accepted = self._tokens.new_zeros(most), self._tokens.new_zeros(most)
        for size in reversed(self._sizes):  # so that the later graphs reuse the first one's memory
            rows = min(size // 2, len(self._tokens))
            settings, table = self._sampler.describe(no_slots, no_slots, size), self._padding(rows)
            words = self._device.upload(np.concatenate((settings.ravel(), np.zeros(size, np.int32), *table)))
            records, picks, on_device = words.split((size * SAMPLE_WORDS, size, table.size))
            run = functools.partial(self._run_graphed, records.view(size, -1), on_device.view(table.shape))
            run()  # a capture cannot compile
            self._graphs[size] = _Graph(self._device.capture(run), words, picks, rows)

    def send_drafts(self, batch: ForwardBatch) -> SampledTokens:
        """The batch's tokens, for the grammars. Sent before the forward pass, they arrive while that runs."""
        places = self._sampler.places(batch.token_slots, batch.positions, self._sampler.offsets)
        return SampledTokens(self._tokens.view(-1).index_select(0, places), self._device)

    def verify(
        self, hidden: Tensor, plan: SchedulerOutput, samples: StepSamples, sent: SampledTokens | None
    ) -> Verified:
        """`sent` is the result of `send_drafts`, if a row with drafts has a grammar."""
        slots, sampler = samples.slots, self._sampler
        # Penalties and bad words depend on the tokens before, so such a row takes a round a position.
        rounds = samples.depths * sampler.is_adjusted(slots)
        if self._graphs and not (plan.masks or rounds.any() or self._input_batch.wants_scores(slots)):
            return self._replay(hidden, samples)
        logits = self._forward.logits(hidden, samples.tokens)
        table = self._describe_rows(samples, self._padding(len(samples.firsts), int(samples.lengths.max())))

        def sample() -> Tensor:
            return self._sample(logits, samples, rounds, _masks(plan, samples, sent))

        sampled, accepted = self._accept(
            self._device.upload(table),
            lambda: self._shared.sample(sample, slots, samples.positions, sampler.offsets),
        )
        if len(counted := np.flatnonzero(rounds)):
            upload = self._device.upload
            owners = upload(samples.rows[samples.firsts].searchsorted(samples.rows[counted]))
            is_rejected = upload(rounds[counted]) > accepted.index_select(0, owners)
            sampler.uncount(slots[counted], sampled.index_select(0, upload(counted)), is_rejected)
        return Verified(sampled, accepted, logits)

    def accept_by(self, matches: Callable[[Tensor, Tensor], Tensor]) -> None:
        """For benchmarks. It replaces the comparison of samples with drafts, which are [depth, row]."""
        self._matches = matches
        with self._device.step():
            self.prepare()

    def _replay(self, hidden: Tensor, samples: StepSamples) -> Verified:
        count = len(samples.slots)
        graph = self._graphs[size := pad(count, self._sizes)]
        settings = self._sampler.describe(samples.slots, samples.positions, size)
        picks = np.zeros(size, np.int32)
        picks[:count] = samples.tokens
        table = self._describe_rows(samples, self._padding(graph.rows))
        self._device.upload(np.concatenate((settings.ravel(), picks, table.ravel())), into=graph.words)
        torch.index_select(hidden, 0, graph.picks, out=self._hidden[:size])
        self._sampler.ban_bad_words(samples.slots, samples.positions, self._sampler.offsets)
        graph.replay()
        return Verified(self._sampled[:count], self._accepted[: len(samples.firsts)])

    def _run_graphed(self, records: Tensor, table: Tensor) -> None:
        logits, offsets = self._model.head(self._hidden[: len(records)]), self._input_batch.offsets
        sampled, accepted = self._accept(
            table, lambda: self._sampler.sample_uploaded(logits, records, offsets)
        )
        self._sampled[: len(sampled)].copy_(sampled)
        self._accepted[: len(accepted)].copy_(accepted)

    def _padding(self, rows: int, depth: int = 0) -> np.ndarray:
        """A table with a column for each row with drafts, whose rejections go to a slot beyond the last.

        Its lines are the slot, the number of drafts, the row's samples, and its drafts' places.
        """
        table = np.zeros((2 * (depth or self._most_drafts) + 3, rows), np.int32)
        table[0] = len(self._tokens)
        return table

    def _describe_rows(self, samples: StepSamples, table: np.ndarray) -> np.ndarray:
        own, grid = table[:, : len(samples.firsts)], samples.grid.T
        own[0], own[1] = samples.slots[samples.firsts], samples.lengths
        own[2:][: len(grid)] = grid
        places = samples.slots * self._tokens.shape[1] + samples.positions - 1
        # Deeper drafts than any row has are read anywhere in the row, and are never counted.
        own[len(table) // 2 + 2 :] = places[samples.firsts]
        own[len(table) // 2 + 2 :][: len(grid) - 1] = places[grid[1:]]
        return table

    def _accept(self, table: Tensor, sample: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        slots, lengths, depth = table[0], table[1], len(table) // 2 - 1
        grid, places = table[2 : depth + 3], table[depth + 3 :]
        places = places + self._input_batch.offsets.index_select(0, slots)
        drafts = self._tokens.view(-1).index_select(0, places.view(-1)).view(places.shape)
        sampled = sample()  # it overwrites the drafts
        in_order = sampled.index_select(0, grid.view(-1)).view(grid.shape)
        # A failed sample is left to the next step, in which it fails again if its draft was right.
        is_right = self._matches(in_order[:-1], drafts) & (in_order[1:] >= 0)
        accepted = torch.minimum(is_right.int().cumprod(0).sum(0), lengths).int()
        self._input_batch.rejected.index_copy_(0, slots.long(), lengths - accepted)
        return sampled, accepted

    def _sample(
        self, logits: Tensor, samples: StepSamples, rounds: np.ndarray, masks: dict[int, bytes]
    ) -> Tensor:
        if not rounds.any():
            return self._sampler.sample(logits, samples.slots, samples.positions, masks)
        sampled = self._tokens.new_empty(len(rounds))
        for number in range(rounds.max() + 1):
            own = np.flatnonzero(rounds == number)
            own_masks = {place: masks[each] for place, each in enumerate(own.tolist()) if each in masks}
            index = self._device.upload(own)
            tokens = self._sampler.sample(
                logits.index_select(0, index), samples.slots[own], samples.positions[own], own_masks
            )
            sampled.index_copy_(0, index, tokens)
        return sampled


def _masks(plan: SchedulerOutput, samples: StepSamples, sent: SampledTokens | None) -> dict[int, bytes]:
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
