"""The proposers that have weights. Each writes its drafts into the slots' table of tokens, on the device.

A drafter's cache lies in the same blocks as the model's. By the end of a step it is written for every block
that the step has filled, so it is cached, handed off and tiered with no code of its own.
"""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from node_runtime.kv_cache.spec import CacheLayer
from node_runtime.models.base import AttentionLayer, ForwardContext, Linear, Model
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.config import ModelConfig
from node_runtime.models.drafters.base import Drafter
from node_runtime.models.forward_batch import ForwardBatch, SlotTables
from node_runtime.models.kv_pool import KVPool
from node_runtime.models.shard import Shard
from node_runtime.platforms.base import Device, ForwardPass, StepKinds
from node_runtime.scheduler.output import SchedulerOutput, Speculation

# Takes logits, slots and positions. It stores a token at each, and returns them.
SampleDrafts = Callable[[Tensor, np.ndarray, np.ndarray], Tensor]


@dataclasses.dataclass(frozen=True, slots=True)
class Binding:
    """What a proposer runs on."""

    device: Device
    target: Model
    pool: KVPool
    tables: SlotTables
    speculation: Speculation


@dataclasses.dataclass(slots=True)
class _DrafterPass:
    """One way of running a drafter, as a Model that a device can bind."""

    config: ModelConfig
    shard: Shard
    cache_layers: Sequence[CacheLayer]
    attention_layers: list[AttentionLayer]
    embeddings: Tensor
    rope_table: Tensor | None
    head: Linear
    may_wait_for_device: bool
    run: Callable[[Tensor, ForwardContext], Tensor]
    layers_run: int = 0
    expert_use: Tensor | None = None

    def forward(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        return self.run(token_ids, context)

    def for_warm_up(self) -> Model:
        return self


class Proposer(ABC):
    def __init__(self, binding: Binding) -> None:
        self._device, self._tokens = binding.device, binding.tables.tokens
        self._speculation = binding.speculation
        self._passes: list[ForwardPass] = []

    def prepare(self, progress: Callable[[str], None]) -> None:
        for forward in self._passes:
            forward.prepare(lambda phrase: progress(f"{phrase} for the drafter"))

    @abstractmethod
    def begin_step(self, plan: SchedulerOutput) -> None:
        """Call it once the plan's slots are loaded."""

    @abstractmethod
    def propose(
        self, slots: np.ndarray, starts: np.ndarray, lengths: np.ndarray, sample: SampleDrafts
    ) -> None:
        """Drafts so many tokens after each row's newest, which is at `starts`."""

    @abstractmethod
    def end_step(self, batch: ForwardBatch) -> None:
        """Brings the drafter's cache up to date, once the model has run the batch and sampled."""


class DraftModelProposer(Proposer):
    """A smaller model with the same tokenizer. A row without drafts is computed only as it fills a block."""

    def __init__(self, binding: Binding, model: CausalLM) -> None:
        super().__init__(binding)
        speculation, last_token = binding.speculation, model.config.vocab_size - 1
        # Models of one family pad their vocabularies to different sizes.
        missing = binding.target.config.vocab_size - model.config.vocab_size

        def run(token_ids: Tensor, context: ForwardContext) -> Tensor:
            return model.forward(token_ids.clamp(max=last_token) if missing > 0 else token_ids, context)

        def head(hidden: Tensor) -> Tensor:
            logits = model.head(hidden)
            return functional.pad(logits, (0, missing), value=-torch.inf).contiguous() if missing else logits

        parts = model.cache_layers, model.attention_layers, model.embeddings, model.rope_table
        bound = _DrafterPass(model.config, model.shard, *parts, head, model.may_wait_for_device, run)
        kinds = StepKinds(speculation.most_drafts, speculation.most_verified, graphs_prompts=False)
        self._forward = self._device.bind(bound, binding.pool, binding.tables, speculation.step_tokens, kinds)
        self._passes.append(self._forward)
        self._block_size = binding.pool.block_size
        self._computed = np.full(len(self._tokens), -1)  # by slot; -1 until its first row

    def begin_step(self, plan: SchedulerOutput) -> None:
        computed, (slots, starts) = self._computed, np.array((plan.slots, plan.starts), np.int64)
        computed[[load.slot for load in plan.loads]] = -1
        # Only the full blocks of a hit or a hand-off are sure to have the drafter's part.
        edges = starts - starts % self._block_size
        computed[slots] = np.where(computed[slots] < 0, edges, np.minimum(computed[slots], starts))

    def propose(
        self, slots: np.ndarray, starts: np.ndarray, lengths: np.ndarray, sample: SampleDrafts
    ) -> None:
        if (starts + 1 - self._computed[slots]).sum() > self._speculation.most_verified:
            self._catch_up(slots, starts)
        for depth in range(lengths.max()):
            own, ends = slots[lengths > depth], starts[lengths > depth] + depth + 1
            batch = self._batch_up_to(own, ends)
            hidden = self._forward.run(batch)
            sample(self._forward.logits(hidden, batch.first_tokens + batch.counts - 1), own, ends)

    def end_step(self, batch: ForwardBatch) -> None:
        fills_block = batch.ends - batch.ends % self._block_size > self._computed[batch.slots]
        self._catch_up(batch.slots[fills_block], batch.ends[fills_block])

    def _catch_up(self, slots: np.ndarray, ends: np.ndarray) -> None:
        while (missing := ends - self._computed[slots]).any():
            before = missing.cumsum() - missing
            counts = np.clip(self._speculation.step_tokens - before, 0, missing)
            own = slots[counts > 0]
            self._forward.run(self._batch_up_to(own, self._computed[own] + counts[counts > 0]))

    def _batch_up_to(self, slots: np.ndarray, ends: np.ndarray) -> ForwardBatch:
        batch = ForwardBatch(slots, self._computed[slots], ends - self._computed[slots])
        batch.has_short_rows = len(slots) < batch.size <= self._speculation.most_verified
        self._computed[slots] = ends
        return batch


class _HiddenStateProposer(Proposer):
    """A Drafter. The target leaves its hidden states in `features`."""

    def __init__(
        self, binding: Binding, drafter: Drafter, features: Tensor, tables: SlotTables, rows: int
    ) -> None:
        """The drafter reads its tokens from `tables`, and a pass has up to so many `rows`."""
        super().__init__(binding)
        self._drafter, self._features = drafter, features
        self._fused = features[:0]  # those of the last step
        # The states that the next pass takes. Graphs hold its address.
        self._states = features.new_zeros(rows, drafter.config.hidden_size)
        layers = drafter.cache_layers()
        attention = [each for each in layers if isinstance(each, AttentionLayer)]
        waits = any(each.may_wait_for_device for each in drafter.walk())
        parts = (
            drafter.config,
            drafter.shard,
            layers,
            attention,
            binding.target.embeddings,
            drafter.rope_table,
        )

        def bind(
            run: Callable[[Tensor, ForwardContext], Tensor], tokens: int, kinds: StepKinds
        ) -> ForwardPass:
            model = _DrafterPass(*parts, self._head, waits, run)
            self._passes.append(self._device.bind(model, binding.pool, tables, tokens, kinds))
            return self._passes[-1]

        # Writing is queued while the target's forward pass runs, so it needs no graphs.
        eager = StepKinds(graphs_streams=False, graphs_prompts=False, only_stores=True)
        self._writer = bind(self._write_cache, binding.speculation.step_tokens, eager)
        self._forward = bind(self._run, rows, StepKinds(most_rows=rows, graphs_prompts=False))

    def begin_step(self, plan: SchedulerOutput) -> None:
        """A prompt that samples nothing has no next token, and must not get that of the slot's last user."""
        for load in plan.loads:
            self._tokens[load.slot, len(load.tokens)].zero_()

    def end_step(self, batch: ForwardBatch) -> None:
        stored = ForwardBatch(batch.slots, batch.starts, batch.counts)
        stored.only_stores = True
        self._fused = self._writer.run(stored)

    def _write_cache(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        fused = self._drafter.fuse(self._features[: len(token_ids)])
        self._drafter.write_cache(token_ids, fused, context)
        return fused

    def _run(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        return self._drafter.forward(token_ids, self._states[: len(token_ids)], context)

    def _head(self, states: Tensor) -> Tensor:
        """For the device's warm-up."""
        return self._drafter.logits_after(states, self._tokens.new_zeros(len(states)))


class TokenProposer(_HiddenStateProposer):
    """MTP and EAGLE-3, which take a pass for each draft."""

    def __init__(self, binding: Binding, drafter: Drafter, features: Tensor) -> None:
        tokens, speculation = binding.tables.tokens, binding.speculation
        # An entry takes the token after its own position. The table has a spare word for this view.
        shifted = dataclasses.replace(
            binding.tables, tokens=tokens.as_strided(tokens.shape, tokens.stride(), 1)
        )
        super().__init__(binding, drafter, features, shifted, min(len(tokens), speculation.most_verified))
        # Each slot's last few fused states, by position. Only the next step knows the last accepted one.
        self._kept = speculation.most_drafts + 2
        self._recent = features.new_zeros(len(tokens) * self._kept, drafter.config.hidden_size)

    def propose(
        self, slots: np.ndarray, starts: np.ndarray, lengths: np.ndarray, sample: SampleDrafts
    ) -> None:
        order = np.argsort(-lengths, kind="stable")  # so that the rows of each pass lead those of the last
        slots, starts, lengths = slots[order], starts[order], lengths[order]
        places = self._device.upload(self._places(slots, starts - 1))
        torch.index_select(self._recent, 0, places, out=self._states[: len(slots)])
        for depth, rows in enumerate(_rows_by_depth(lengths)):
            own, positions = slots[:rows], starts[:rows] + depth + 1
            states = self._forward.run(ForwardBatch(own, positions - 2, np.ones_like(own)))
            sample(self._drafter.logits(states), own, positions)
            if depth + 1 < lengths[0]:
                self._states[:rows].copy_(states[:rows])

    def end_step(self, batch: ForwardBatch) -> None:
        super().end_step(batch)
        slots, positions, fused = batch.token_slots, batch.positions, self._fused[: batch.size]
        if batch.counts.max() > self._kept:
            last = np.flatnonzero(positions >= batch.ends.repeat(batch.counts) - self._kept)
            slots, positions, fused = (
                slots[last],
                positions[last],
                fused.index_select(0, self._device.upload(last)),
            )
        self._recent.index_copy_(0, self._device.upload(self._places(slots, positions)), fused)

    def _places(self, slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return slots * self._kept + positions % self._kept


class BlockProposer(_HiddenStateProposer):
    """DFlash and DSpark, whose one pass gives the states of all drafts."""

    def __init__(self, binding: Binding, drafter: Drafter, features: Tensor) -> None:
        super().__init__(binding, drafter, features, binding.tables, binding.speculation.most_verified)

    def propose(
        self, slots: np.ndarray, starts: np.ndarray, lengths: np.ndarray, sample: SampleDrafts
    ) -> None:
        order, drafter = np.argsort(-lengths, kind="stable"), self._drafter
        slots, starts, lengths = slots[order], starts[order], lengths[order]
        skipped = int(not drafter.drafts_from_anchor)
        blocks = ForwardBatch(slots, starts, lengths + skipped)
        places = blocks.token_slots * self._tokens.shape[1] + blocks.positions
        masks = np.delete(places, blocks.first_tokens)
        self._tokens.view(-1).index_fill_(0, self._device.upload(masks), drafter.mask_token_id)
        # Each token attends as a decoding row whose context can then be the whole block.
        batch = ForwardBatch(blocks.token_slots, blocks.positions, np.ones_like(blocks.positions))
        if not drafter.is_causal:
            batch.ends = blocks.ends.repeat(blocks.counts)
        states = self._forward.run(batch)
        previous = self._tokens.view(-1).index_select(0, self._device.upload(places[blocks.first_tokens]))
        for depth, rows in enumerate(_rows_by_depth(lengths)):
            own, positions = slots[:rows], starts[:rows] + depth + 1
            picked = states.index_select(0, self._device.upload(blocks.first_tokens[:rows] + skipped + depth))
            previous = sample(drafter.logits_after(picked, previous[:rows]), own, positions).clamp(min=0)


def _rows_by_depth(lengths: np.ndarray) -> Iterator[int]:
    """How many rows have a first draft, a second, and so on."""
    return (int((lengths > depth).sum()) for depth in range(lengths.max()))
