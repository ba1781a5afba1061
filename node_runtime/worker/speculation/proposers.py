"""The proposers that have weights. Each writes its drafts into the slots' table of tokens, on the device.

A drafter's cache lies in the same blocks as the model's. By the end of a step it is written for every block
that the step has filled, so it is cached, handed off and tiered with no code of its own.

Passes over the same rows are described to the device once, at the positions of the last. Each pass then only
sets the slots' offsets, and replays two graphs: the drafter's layers, and its head with the sampling.
"""

from __future__ import annotations

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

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
from node_runtime.worker.input_batch import InputBatch
from node_runtime.worker.sampling.shared_tokens import SharedTokens
from node_runtime.worker.speculation.draft_sampler import DraftSampler


@dataclasses.dataclass(frozen=True, slots=True)
class Binding:
    """What a proposer runs on."""

    device: Device
    target: Model
    pool: KVPool
    input_batch: InputBatch
    shared: SharedTokens
    speculation: Speculation


class DraftRows(NamedTuple):
    """The rows to draft for, with the most drafts first."""

    slots: np.ndarray
    starts: np.ndarray  # of their newest tokens
    lengths: np.ndarray
    slack: np.ndarray  # as in ForwardBatch

    def runs(self, first: int = 0) -> Iterator[tuple[DraftRows, range]]:
        """From the draft at depth `first` on: the rows that are left, and the depths that they all have."""
        lengths = self.lengths.tolist()
        for count in range(len(lengths), 0, -1):
            if (length := lengths[count - 1]) > first:
                yield DraftRows._make(each[:count] for each in self), range(first, length)
                first = length


@dataclasses.dataclass(slots=True)
class _DrafterPass:
    """One way of running a drafter, as a Model that a device can bind."""

    config: ModelConfig
    shard: Shard
    cache_layers: Sequence[CacheLayer]
    attention_layers: list[AttentionLayer]
    embeddings: Tensor
    rope_table: Tensor | None
    may_wait_for_device: bool
    run: Callable[[Tensor, ForwardContext], Tensor]
    layers_run: int = 0
    expert_use: Tensor | None = None

    @property
    def head(self) -> Linear:
        """The DraftSampler runs the real one."""
        return lambda states: states

    def forward(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        return self.run(token_ids, context)

    def for_warm_up(self) -> Model:
        return self


class Proposer(ABC):
    _forward: ForwardPass

    def __init__(
        self, binding: Binding, head: Callable[[Tensor, Tensor], Tensor], hidden_size: int, rows: int
    ) -> None:
        """`head` is as for DraftSampler, and a pass has up to so many `rows`."""
        input_batch = binding.input_batch
        self._device, self._speculation, self._tokens = (
            binding.device,
            binding.speculation,
            input_batch.tables.tokens,
        )
        self._step_offsets, self._offsets = input_batch.offsets, torch.zeros_like(input_batch.offsets)
        self._tables = dataclasses.replace(input_batch.tables, offsets=self._offsets)
        states = binding.target.embeddings.new_zeros(rows, hidden_size)
        self.sampler = DraftSampler(
            self._device, input_batch.sampler, binding.shared, head, states, self._offsets
        )
        self._passes: list[ForwardPass] = []

    def prepare(self, progress: Callable[[str], None]) -> None:
        for forward in self._passes:
            forward.prepare(lambda phrase: progress(f"{phrase} for the drafter"))
        self.sampler.prepare()

    def propose(self, batch: ForwardBatch, rows: np.ndarray) -> None:
        """Drafts all but the first token of these rows."""
        rows = rows[np.argsort(-batch.counts[rows], kind="stable")]
        self._draft(
            DraftRows(batch.slots[rows], batch.starts[rows], batch.counts[rows] - 1, batch.slack[rows])
        )
        self.sampler.uncount()

    @abstractmethod
    def begin_step(self, plan: SchedulerOutput) -> None:
        """Call it once the plan's slots are loaded."""

    @abstractmethod
    def end_step(self, batch: ForwardBatch, accepted: Tensor | None) -> None:
        """Brings the drafter's cache up to date, once the model has run the batch and sampled."""

    @abstractmethod
    def _draft(self, rows: DraftRows) -> None: ...

    def _step_back(self, positions: int) -> None:
        """What runs next is so many positions before those that were described."""
        torch.sub(self._step_offsets, positions, out=self._offsets)

    def _draft_one_by_one(self, rows: DraftRows, first: int, behind: int) -> None:
        """From depth `first` on. A pass runs `behind` the position of the token that it takes."""
        for own, depths in rows.runs(first):
            last, count = depths[-1], len(own.slots)
            batch = ForwardBatch(own.slots, own.starts + (last - behind), np.ones_like(own.slots))
            batch.slack = own.slack + (len(depths) - 1)
            self.sampler.plan(own.slots, own.starts + (last + 1))
            states = self.sampler.states[:count]
            for depth in depths:
                self._step_back(last - depth)
                states.copy_(self._forward.run(batch)[:count])
                self.sampler.sample()


class DraftModelProposer(Proposer):
    """A smaller model with the same tokenizer. A row without drafts is computed only as it fills a block."""

    def __init__(self, binding: Binding, model: CausalLM) -> None:
        speculation, last_token = binding.speculation, model.config.vocab_size - 1
        # Models of one family pad their vocabularies to different sizes.
        missing = binding.target.config.vocab_size - model.config.vocab_size

        def run(token_ids: Tensor, context: ForwardContext) -> Tensor:
            return model.forward(token_ids.clamp(max=last_token) if missing > 0 else token_ids, context)

        def head(hidden: Tensor, previous: Tensor) -> Tensor:
            logits = model.head(hidden)
            return functional.pad(logits, (0, missing), value=-torch.inf).contiguous() if missing else logits

        slots = len(binding.input_batch.tables.tokens)
        super().__init__(binding, head, model.config.hidden_size, min(slots, speculation.most_verified))
        parts = model.cache_layers, model.attention_layers, model.embeddings, model.rope_table
        bound = _DrafterPass(model.config, model.shard, *parts, model.may_wait_for_device, run)
        kinds = StepKinds(speculation.most_drafts, speculation.most_verified, graphs_prompts=False)
        self._forward = self._device.bind(bound, binding.pool, self._tables, speculation.step_tokens, kinds)
        self._passes.append(self._forward)
        self._block_size = binding.pool.block_size
        # By slot, in the positions of its latest plan: the tokens that the drafter has computed, or -1 until
        # its first row, and the end of that row. The slack says how much less both may be.
        self._computed, self._ends, self._slack = np.full((3, slots), -1)

    def begin_step(self, plan: SchedulerOutput) -> None:
        self._computed[[load.slot for load in plan.loads]] = -1
        slots, starts = np.array((plan.slots, plan.starts), np.int64)
        computed, slack = self._computed[slots], np.zeros_like(slots)
        slack[list(plan.unverified)] = list(plan.unverified.values())
        # Without exact positions, it is as far behind this row's start as it was behind the last row's end.
        is_exact = (slack == 0) & (self._slack[slots] == 0)
        known = np.where(is_exact, np.minimum(computed, starts), starts - (self._ends[slots] - computed))
        # Only the full blocks of a hit or a hand-off are sure to have the drafter's part.
        self._computed[slots] = np.where(computed < 0, starts - starts % self._block_size, known.clip(0))
        self._slack[slots] = slack

    def end_step(self, batch: ForwardBatch, accepted: Tensor | None) -> None:
        computed, rows = self._computed[batch.slots], batch.draft_rows
        self._ends[batch.slots] = batch.ends
        is_due = batch.ends - batch.ends % self._block_size > computed - batch.slack  # it may fill a block
        # After a grammar's drafts, the next step could not tell how far behind the drafter is.
        is_due[rows] |= computed[rows] <= batch.starts[rows]
        self._catch_up(batch.slots[is_due], batch.ends[is_due])

    def _draft(self, rows: DraftRows) -> None:
        slots, ends, sampler = rows.slots, rows.starts + 1, self.sampler
        if (ends - self._computed[slots]).sum() > self._speculation.most_verified:
            self._catch_up(slots, rows.starts)
        hidden, batch = self._run_up_to(slots, ends)
        newest = self._device.upload(batch.first_tokens + batch.counts - 1)
        torch.index_select(hidden, 0, newest, out=sampler.states[: len(slots)])
        sampler.plan(slots, ends)
        sampler.sample()
        self._draft_one_by_one(rows, first=1, behind=0)
        self._computed[slots] = rows.starts + rows.lengths

    def _catch_up(self, slots: np.ndarray, ends: np.ndarray) -> None:
        while (missing := ends - self._computed[slots]).any():
            before = missing.cumsum() - missing
            counts = np.clip(self._speculation.step_tokens - before, 0, missing)
            own = slots[counts > 0]
            self._run_up_to(own, self._computed[own] + counts[counts > 0])

    def _run_up_to(self, slots: np.ndarray, ends: np.ndarray) -> tuple[Tensor, ForwardBatch]:
        batch = ForwardBatch(slots, self._computed[slots], ends - self._computed[slots])
        batch.has_short_rows = len(slots) < batch.size <= self._speculation.most_verified
        batch.slack, self._computed[slots] = self._slack[slots], ends
        self._step_back(0)
        return self._forward.run(batch), batch


class _HiddenStateProposer(Proposer):
    """A Drafter. The target leaves its hidden states in `features`."""

    def __init__(
        self, binding: Binding, drafter: Drafter, features: Tensor, tokens: Tensor, rows: int
    ) -> None:
        """The drafter reads from the table `tokens`, and a pass has up to so many `rows`."""
        super().__init__(binding, drafter.logits_after, drafter.config.hidden_size, rows)
        self._drafter, self._features = drafter, features
        layers = drafter.cache_layers()
        attention = [each for each in layers if isinstance(each, AttentionLayer)]
        waits = any(each.may_wait_for_device for each in drafter.walk())
        parts = drafter.config, drafter.shard, layers, attention, binding.target.embeddings

        def bind(
            run: Callable[[Tensor, ForwardContext], Tensor], tables: SlotTables, size: int, kinds: StepKinds
        ) -> ForwardPass:
            model = _DrafterPass(*parts, drafter.rope_table, waits, run)
            tables = dataclasses.replace(tables, tokens=tokens)
            self._passes.append(self._device.bind(model, binding.pool, tables, size, kinds))
            return self._passes[-1]

        step_tokens, step_tables = binding.speculation.step_tokens, binding.input_batch.tables
        self._writer = bind(self._write_cache, step_tables, step_tokens, StepKinds(only_stores=True))
        self._forward = bind(self._run, self._tables, rows, StepKinds(most_rows=rows, graphs_prompts=False))

    def begin_step(self, plan: SchedulerOutput) -> None:
        """A prompt that samples nothing has no next token, and must not get that of the slot's last user."""
        for load in plan.loads:
            self._tokens[load.slot, len(load.tokens)].zero_()

    def _store(self, batch: ForwardBatch) -> Tensor:
        """Writes the cache for the step's tokens, and returns their fused states."""
        stored = copy.copy(batch)
        stored.only_stores, stored.has_short_rows, stored.largest_step = True, False, None
        return self._writer.run(stored)

    def _write_cache(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        fused = self._drafter.fuse(self._features[: len(token_ids)])
        self._drafter.write_cache(token_ids, fused, context)
        return fused

    def _run(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        return self._drafter.forward(token_ids, self.sampler.states[: len(token_ids)], context)


class TokenProposer(_HiddenStateProposer):
    """MTP and EAGLE-3, which take a pass for each draft."""

    def __init__(self, binding: Binding, drafter: Drafter, features: Tensor) -> None:
        tokens = binding.input_batch.tables.tokens
        # An entry takes the token after its own position. The table has a spare word for this view.
        following = tokens.as_strided(tokens.shape, tokens.stride(), 1)
        super().__init__(
            binding, drafter, features, following, min(len(tokens), binding.speculation.most_verified)
        )
        # By slot: the fused state from which its newest token was sampled.
        self._newest = features.new_zeros(len(tokens), drafter.config.hidden_size)

    def end_step(self, batch: ForwardBatch, accepted: Tensor | None) -> None:
        fused, rows = self._store(batch), batch.draft_rows
        last_tokens = batch.first_tokens + batch.counts - 1
        last_tokens[rows] = batch.first_tokens[rows]
        slots, picks = self._device.upload(np.array((batch.slots, last_tokens)))
        if accepted is not None:
            picks[rows[0] : rows[-1] + 1].add_(accepted)
        self._newest.index_copy_(0, slots, fused.index_select(0, picks))

    def _draft(self, rows: DraftRows) -> None:
        states = self.sampler.states[: len(rows.slots)]
        torch.index_select(self._newest, 0, self._device.upload(rows.slots), out=states)
        self._draft_one_by_one(rows, first=0, behind=1)


class BlockProposer(_HiddenStateProposer):
    """DFlash and DSpark, whose one pass gives the states of all drafts."""

    def __init__(self, binding: Binding, drafter: Drafter, features: Tensor) -> None:
        tokens = binding.input_batch.tables.tokens
        super().__init__(binding, drafter, features, tokens, binding.speculation.most_verified)
        self._places = binding.input_batch.sampler.places

    def end_step(self, batch: ForwardBatch, accepted: Tensor | None) -> None:
        self._store(batch)

    def _draft(self, rows: DraftRows) -> None:
        drafter, sampler, table = self._drafter, self.sampler, self._tokens.view(-1)
        skipped = int(not drafter.drafts_from_anchor)
        blocks = ForwardBatch(rows.slots, rows.starts, rows.lengths + skipped)
        # Each block's first token is its row's newest, and the others are masks.
        order = np.argsort(blocks.positions > blocks.starts.repeat(blocks.counts), kind="stable")
        places = self._places(blocks.token_slots[order], blocks.positions[order], self._step_offsets)
        count = len(rows.slots)
        torch.index_select(table, 0, places[:count], out=sampler.drafts[:count])
        table.index_fill_(0, places[count:], drafter.mask_token_id)
        # Each token attends as a decoding row whose context can then be the whole block.
        batch = ForwardBatch(blocks.token_slots, blocks.positions, np.ones_like(blocks.positions))
        if not drafter.is_causal:
            batch.ends = blocks.ends.repeat(blocks.counts)
        self._step_back(0)
        states = self._forward.run(batch)
        picks = self._device.upload(blocks.first_tokens + skipped + np.arange(rows.lengths[0])[:, None])
        for own, depths in rows.runs():
            count = len(own.slots)
            sampler.plan(own.slots, own.starts + depths.stop)
            for depth in depths:
                self._step_back(depths[-1] - depth)
                torch.index_select(states, 0, picks[depth, :count], out=sampler.states[:count])
                sampler.sample()
