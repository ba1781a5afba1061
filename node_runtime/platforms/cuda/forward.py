"""The forward pass over the Triton kernels, replayed from a CUDA graph where one fits the step."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from node_runtime.models.base import AttentionLayer, ForwardContext, Model
from node_runtime.models.forward_batch import ForwardBatch, SlotTables, StepSize
from node_runtime.models.hybrid_config import recurrent_config
from node_runtime.models.kv_pool import KVPool
from node_runtime.models.latent_config import LatentConfig
from node_runtime.platforms.base import Device, StepKinds
from node_runtime.platforms.cuda.attention import PagedAttention
from node_runtime.platforms.cuda.latent import LatentStep, PagedLatentAttention
from node_runtime.platforms.cuda.position_offsets import move_step
from node_runtime.platforms.cuda.recurrent import PagedRecurrence
from node_runtime.platforms.cuda.shapes import StepShapes, pad, padded_sizes
from node_runtime.platforms.cuda.state_rollback import StateRollback
from node_runtime.platforms.cuda.step_inputs import (
    StateRuns,
    StepInputs,
    StepShape,
    count_tiles,
    describe,
    describe_runs,
    padding_only,
)
from node_runtime.platforms.sampling import LOGPROB_CHUNK_ROWS

log = logging.getLogger(__name__)

# Beside a larger step of the model, the launches that store a drafter's cache take no time.
_MOST_GRAPHED_STORES = 256


class _Graph(NamedTuple):
    replay: Callable[[], object]
    words: torch.Tensor
    hidden: torch.Tensor


class TritonForwardPass:
    def __init__(
        self,
        device: Device,
        model: Model,
        pool: KVPool,
        tables: SlotTables,
        max_tokens: int,
        kinds: StepKinds,
    ) -> None:
        self._device = device
        self._kinds = kinds
        self._model = model
        self._tables = tables
        self._block_size = pool.block_size
        rows = max(len(tables.tokens), kinds.most_rows)
        self._attention = None
        if model.attention_layers:
            self._attention = PagedAttention(
                model, pool, tables, kinds.most_drafts, max(rows, kinds.most_verified)
            )
        sizes = recurrent_config(model.config)
        self._recurrence = sizes and PagedRecurrence(sizes, model.embeddings.dtype, pool, tables.blocks)
        self._rollback = None
        if self._recurrence and kinds.most_verified:
            self._rollback = StateRollback(device, self._recurrence, kinds.most_verified)
        self._chunk_tokens = self._recurrence.tiling.tokens if self._recurrence else 0
        self._tile_tokens = self._attention.tile_tokens if self._attention else self._chunk_tokens
        self._latent = None
        if isinstance(config := model.config, LatentConfig):
            heads, dtype = len(model.shard.query_heads), model.embeddings.dtype
            self._latent = PagedLatentAttention(config, heads, dtype, pool, tables, max_tokens, device.upload)
            self._tile_tokens = max_tokens  # it divides its own work
        parts = (self._attention.row_tokens, self._attention.part_factor) if self._attention else (1, 1)
        self._shapes = StepShapes(
            max_tokens, rows, self._tile_tokens, self._chunk_tokens, kinds.most_verified, *parts
        )
        self._logit_sizes = padded_sizes(max(rows, kinds.most_verified, LOGPROB_CHUNK_ROWS))
        self._graphed_shapes = self._shapes_to_graph() if device.uses_graphs else []
        self._graphs: dict[StepShape, _Graph] = {}
        self._last_replay: tuple[ForwardBatch, _Graph] | None = None

    def prepare(self, progress: Callable[[str], None]) -> None:
        if not self._kinds.only_stores:
            self._run_padding(self._model, self._shapes.exactly(1, decode_rows=1, prefill_tiles=1, chunks=1))
        if self._kinds.most_verified:
            self._run_padding(self._model, self._shapes.short(2))
        if self._rollback:
            self._rollback.compile()
        # cuBLAS picks and loads kernels for each size of GEMM.
        few_layers = self._model.for_warm_up()
        sizes = {*self._shapes.token_sizes, *(shape.tokens for shape in self._graphed_shapes)}
        # Largest first: in any other order torch keeps a new piece of memory for each larger size.
        for tokens in sorted(sizes, reverse=True):
            hidden = self._run_padding(few_layers, StepShape(tokens, 0, 0))
        for rows in () if self._kinds.only_stores else self._logit_sizes:
            self.logits(hidden, np.zeros(rows, np.int64))
        if self._graphed_shapes and self._can_capture():
            torch.cuda.empty_cache()  # graphs cannot use what torch has kept
            progress("capturing CUDA graphs")
            self._capture()

    def run(self, batch: ForwardBatch) -> torch.Tensor:
        if self._last_replay and self._last_replay[0] is batch:  # its description is still on the device
            self._last_replay[1].replay()
            return self._last_replay[1].hidden
        self._last_replay, tile_tokens, chunk_tokens = None, self._tile_tokens, self._chunk_tokens
        shape = self._shape_of(batch)
        if largest := batch.largest_step:  # NCCL needs all ranks to replay the same graph, or none
            shared = self._shapes.shared(largest)
            captured = shared and self._graphs.get(shared)
            shape = shared if shared and captured else shape
        else:
            captured = self._graphs.get(shape) if shape.row_tokens or not self.avoids_graph(batch) else None
        words = describe(batch, shape, self._tables, self._block_size, tile_tokens)
        if chunk_tokens:
            describe_runs(batch, shape, words, chunk_tokens)
        is_fixed = captured is not None or batch.only_stores  # then no row expands
        latent = self._latent.plan(batch, shape, graphed=is_fixed) if self._latent else None
        if captured is None:
            return self._forward(self._model, self._device.upload(words), shape, latent)
        self._device.upload(words, into=captured.words)
        captured.replay()
        self._last_replay = batch, captured
        return captured.hidden

    def avoids_graph(self, batch: ForwardBatch) -> bool:
        """Whether it cannot replay a graph that is for prompts."""
        holds_back = self._rollback and len(batch.draft_rows)
        return bool(holds_back or (self._latent and self._latent.needs_host(batch)))

    def advance_states(self, batch: ForwardBatch, accepted: torch.Tensor) -> None:
        if self._rollback:
            self._rollback.advance(batch, accepted)

    def replay_idle(self, largest: StepSize) -> bool:
        """Replays the graph that the other replicas do, on padding. False if they replay none."""
        if (shape := self._shapes.shared(largest)) is None or shape not in self._graphs:
            return False
        if self._latent:
            self._latent.plan_padding(shape, graphed=True)
        self._device.upload(padding_only(shape), into=self._graphs[shape].words)
        self._graphs[shape].replay()
        return True

    def logits(self, hidden: torch.Tensor, tokens: np.ndarray) -> torch.Tensor:
        rows = pad(len(tokens), self._logit_sizes)
        if rows == hidden.shape[0] and np.array_equal(tokens, np.arange(len(tokens))):
            return self._model.head(hidden)
        padded = np.zeros(rows, np.int64)
        padded[: len(tokens)] = tokens
        return self._model.head(hidden.index_select(0, self._device.upload(padded)))

    def _shapes_to_graph(self) -> list[StepShape]:
        if not self._kinds.only_stores:
            return self._shapes.graphed(self._kinds.graphs_prompts)
        return [
            StepShape(size, 0, 0) for size in self._shapes.token_sizes[::-1] if size <= _MOST_GRAPHED_STORES
        ]

    def _shape_of(self, batch: ForwardBatch) -> StepShape:
        if batch.has_short_rows:
            return self._shapes.short(batch.size)
        if batch.only_stores:
            return StepShape(pad(batch.size, self._shapes.token_sizes), 0, 0)
        chunks = self._chunk_tokens and count_tiles(batch, self._chunk_tokens)
        return self._shapes.holding(
            batch.size, batch.decode_rows, count_tiles(batch, self._tile_tokens), chunks
        )

    def _forward(
        self, model: Model, words: torch.Tensor, shape: StepShape, latent: LatentStep | None
    ) -> torch.Tensor:
        if self._tables.offsets is not None:
            words = move_step(words, shape, self._tables, self._block_size)
        inputs = StepInputs.view(words, shape)
        token_ids = self._tables.tokens.view(-1).index_select(0, inputs.token_places)
        attention = functools.partial(self._attend, inputs)
        context = ForwardContext(attention, inputs.positions, inputs.blocks)
        if self._rollback and shape.row_tokens:
            context.backends.update(self._rollback.backends(StateRuns.view(words, shape).steps))
        elif self._recurrence:
            context.backends.update(self._recurrence.backends(StateRuns.view(words, shape)))
        if self._latent and latent:
            context.backends.update(self._latent.backends(inputs, latent))
        return model.forward(token_ids, context)

    def _attend(self, inputs: StepInputs, layer: AttentionLayer, qkv: torch.Tensor) -> torch.Tensor:
        assert self._attention
        return self._attention(inputs, layer, qkv)

    def _run_padding(self, model: Model, shape: StepShape) -> torch.Tensor:
        latent = self._latent.plan_padding(shape, graphed=False) if self._latent else None
        return self._forward(model, self._device.upload(padding_only(shape)), shape, latent)

    def _can_capture(self) -> bool:
        if self._model.may_wait_for_device:
            for shape in (self._graphed_shapes[0], self._graphed_shapes[-1]):
                if place := _first_host_sync(functools.partial(self._run_padding, self._model, shape)):
                    log.warning("running without CUDA graphs: the model waits for the device at %s", place)
                    return False
        return True

    def _capture(self) -> None:
        """The graphs share their input and their output, as only one runs at a time."""
        largest = self._graphed_shapes[0]
        all_words = self._tables.blocks.new_zeros(max(shape.words for shape in self._graphed_shapes))
        all_hidden = self._model.embeddings.new_empty(largest.tokens, self._model.config.hidden_size)

        def run(words: torch.Tensor, shape: StepShape, latent: LatentStep | None) -> None:
            all_hidden[: shape.tokens].copy_(self._forward(self._model, words, shape, latent))

        for shape in self._graphed_shapes:
            words = self._device.upload(padding_only(shape), into=all_words[: shape.words])
            latent = self._latent.plan_padding(shape, graphed=True) if self._latent else None
            replay = self._device.capture(functools.partial(run, words, shape, latent))
            self._graphs[shape] = _Graph(replay, words, all_hidden[: shape.tokens])
        if self._rollback:
            self._rollback.capture()


def _first_host_sync(run: Callable[[], object]) -> str | None:
    """The file and line at which `run` first waits for the device, if it does.

    A graph cannot capture such a wait, and a capture that fails leaves torch's state broken.
    """
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # The mode holds for the whole process, so "error" would break other threads.
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    waits = (each for each in caught if "called a synchronizing" in str(each.message))
    return next((f"{each.filename}:{each.lineno}" for each in waits), None)
