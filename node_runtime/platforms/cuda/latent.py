"""Launches one layer's latent attention: the cache write, the absorbed rows, and then the expanded ones."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from node_runtime.models.forward_batch import ForwardBatch, SlotTables
from node_runtime.models.kv_pool import KVPool
from node_runtime.models.latent_config import INNER_EPSILON, LatentConfig, LatentLayer
from node_runtime.models.torch_latent_attention import TorchIndexer, TorchLatentAttention
from node_runtime.platforms.cuda import latent_kernels as kernels
from node_runtime.platforms.cuda.indexer import MOST_SCORES, PagedIndexer
from node_runtime.platforms.cuda.latent_launchers import (
    AbsorbedAttention,
    ExpandedAttention,
    LatentCache,
    choose_tilings,
    head_gemm,
    layer_sizes,
)
from node_runtime.platforms.cuda.latent_plan import (
    RUN_WORDS,
    TILE_WORDS,
    describe_pieces,
)
from node_runtime.platforms.cuda.pdl import pdl_options
from node_runtime.platforms.cuda.position_offsets import move_latent_parts
from node_runtime.platforms.cuda.step_inputs import StepInputs, StepShape

# So many tokens of context are expanded at a time.
_PIECE_TOKENS = 8192
# A step leaves its graph if expanding saves a layer so many multiplications, which take about as long as the
# host needs to launch that layer.
_LAUNCH_MULTIPLICATIONS = 1e11
_FEW_TOKENS = 128


def working_bytes(config: LatentConfig, heads: int, tokens: int, itemsize: int) -> int:
    """At most so much is in use while a layer runs in a graph, its projections included."""
    features = heads * (config.nope_dim + config.head_dim + config.kv_rank + config.value_dim)
    if not (indexer := config.indexer):
        return tokens * features * itemsize
    scores = min(tokens * config.max_positions, MOST_SCORES)
    return (
        tokens * ((features + indexer.heads * indexer.head_dim) * itemsize + 8 * indexer.top_k) + 4 * scores
    )


class LatentStep(NamedTuple):
    """What the host knows of a step beyond its shape. In a graph, it follows from the shape alone."""

    # For each list of absorbed work that runs: at most how many tiles it has.
    absorbed: list[tuple[AbsorbedAttention, int]]
    absorbed_tokens: int  # the later tokens are expanded or padding
    longest: int
    # The runs and tiles of each piece. It is None in a graph, which cannot expand.
    pieces: list[tuple[Tensor, Tensor]] | None


class PagedLatentAttention:
    """All of such a model's caches keep every token, so they share the first block table."""

    def __init__(
        self,
        config: LatentConfig,
        heads: int,
        dtype: torch.dtype,
        pool: KVPool,
        tables: SlotTables,
        max_tokens: int,
        upload: Callable[..., Tensor],
    ) -> None:
        self._config, self._heads, self._pool, self._tables, self._upload = (
            config,
            heads,
            pool,
            tables,
            upload,
        )
        self._pages = {entry.layer: pool.pages(entry.layer) for entry in pool.plan.entries}
        like = tables.blocks.new_empty(0, dtype=dtype)
        tilings = choose_tilings(config, like)
        self.expanded = ExpandedAttention(config, heads, tilings.expanded, like.device)
        self.decode = AbsorbedAttention(config, heads, tilings.decode, 1, max_tokens, like)
        # Each token of a sparse model has keys of its own, so all attend as decoding ones do.
        self._prefill = None
        if not config.indexer:
            tile_tokens = max(1, tilings.prefill.queries // heads)
            self._prefill = AbsorbedAttention(config, heads, tilings.prefill, tile_tokens, max_tokens, like)
        # Where the host puts each list of work. With offsets, the kernel reads a moved copy of that.
        self._planned = {
            each: each.words if tables.offsets is None else torch.zeros_like(each.words)
            for each in filter(None, (self.decode, self._prefill))
        }

    def needs_host(self, batch: ForwardBatch) -> bool:
        """Whether the step is quicker outside a graph, where long prefills can expand."""
        return batch.decode_rows < batch.size and self._savings(batch).sum() > _LAUNCH_MULTIPLICATIONS

    def plan(self, batch: ForwardBatch, shape: StepShape, graphed: bool) -> LatentStep:
        """Sends the step's work to the device."""
        rows = np.arange(len(batch.slots))
        if graphed:
            return self._plan_absorbed(batch, rows, shape)
        expands = self._savings(batch) > 0
        pieces = describe_pieces(batch, rows[expands], _PIECE_TOKENS, self.expanded.tiling.queries)
        return self._plan_absorbed(batch, rows[~expands], shape)._replace(
            absorbed_tokens=int((batch.first_tokens + batch.counts)[~expands].max(initial=0)),
            longest=int(batch.ends.max()),
            pieces=[(self._upload(runs), self._upload(tiles)) for runs, tiles in pieces],
        )

    def plan_padding(self, shape: StepShape, graphed: bool) -> LatentStep:
        """A step without work, which launches all that a step of its shape can."""
        widest = shape if graphed else StepShape(shape.tokens, shape.tokens, 1)
        step = self._plan_absorbed(ForwardBatch([], [], []), np.arange(0), widest)
        if graphed:
            return step
        runs, tiles = (self._upload(np.zeros(words, np.int32)) for words in (RUN_WORDS, TILE_WORDS))
        return step._replace(pieces=[(runs, tiles)])

    def backends(self, inputs: StepInputs, step: LatentStep) -> dict[Any, Any]:
        """For ForwardContext.backends. Call it as the pass begins."""
        if (offsets := self._tables.offsets) is not None:
            for attention, _ in step.absorbed:
                move_latent_parts(self._planned[attention], attention.words, attention.lists, offsets)
        return {
            TorchLatentAttention: functools.partial(self._run, inputs, step),
            TorchIndexer: PagedIndexer(self._pool, self._tables, inputs, step.longest),
        }

    def _savings(self, batch: ForwardBatch) -> np.ndarray:
        """For each row, the multiplications that expanding would save a layer, or 0."""
        config = self._config
        pairs = batch.counts * (batch.starts + (batch.counts + 1) / 2)
        absorbed, expanded = 2 * config.kv_rank, config.nope_dim + config.value_dim
        saved = pairs * (absorbed - expanded)
        saved -= batch.starts * config.kv_rank * expanded
        may_expand = (batch.counts > 1) & (batch.slack == 0)
        if config.indexer:
            may_expand &= batch.ends <= config.indexer.top_k
        return self._heads * np.maximum(saved, 0) * may_expand

    def _plan_absorbed(self, batch: ForwardBatch, rows: np.ndarray, shape: StepShape) -> LatentStep:
        if self._prefill:
            decodes = rows < batch.decode_rows
            lists = [
                (self.decode, rows[decodes], shape.decode_rows),
                (
                    self._prefill,
                    rows[~decodes],
                    shape.tokens if shape.prefill_tiles or shape.row_tokens else 0,
                ),
            ]
        else:
            lists = [(self.decode, rows, shape.tokens)]
        absorbed = []
        for attention, own_rows, tiles in lists:
            if tiles:
                words = attention.lists.describe(batch, own_rows)
                self._upload(words, into=self._planned[attention][: len(words)])
                absorbed.append((attention, tiles))
        return LatentStep(absorbed, shape.tokens, self._tables.tokens.shape[1], None)

    def _run(
        self,
        inputs: StepInputs,
        step: LatentStep,
        layer: LatentLayer,
        queries: Tensor,
        latents: Tensor,
        chosen: Tensor | None,
    ) -> Tensor:
        config, heads, tokens = self._config, self._heads, len(queries)
        cache = LatentCache(self._pages[layer.index], layer.kv_scales, self._tables.blocks[0])
        self.store(inputs, layer, queries, latents)
        # The rows of padding tokens stay unwritten. No later operation mixes rows.
        result = queries.new_empty(tokens, heads, config.value_dim)
        # Both ways use this in turn. Its size does not depend on the rows, so that a dummy step measures it.
        piece = _PIECE_TOKENS * (heads * layer.kv_up.shape[1] + latents.shape[1])
        scratch = queries.new_empty(max(tokens * heads * config.kv_rank, 0 if step.pieces is None else piece))
        if count := step.absorbed_tokens:
            key_up, value_up = layer.kv_up.split((config.nope_dim, config.value_dim), 1)
            few = count <= _FEW_TOKENS
            head_gemm(queries, key_up, scratch, count, few)
            for attention, most_tiles in step.absorbed:
                attention(queries, scratch, cache, chosen, most_tiles)
            attended = scratch[: count * heads * config.kv_rank].view(count, heads, -1)
            head_gemm(attended, value_up.mT, result, count, few)
        if step.pieces:
            log_totals = queries.new_empty(tokens, heads, dtype=torch.float32)
            context = scratch[: _PIECE_TOKENS * latents.shape[1]].view(_PIECE_TOKENS, -1)
            expanded = scratch[context.numel() : piece].view(_PIECE_TOKENS, -1)
            for runs, tiles in step.pieces:
                self.expanded.expand(cache, layer.kv_up, runs, context, expanded)
                self.expanded.attend(queries, context, expanded, tiles, result, log_totals)
        return result.flatten(1)

    def store(self, inputs: StepInputs, layer: LatentLayer, queries: Tensor, latents: Tensor) -> None:
        pages = self._pages[layer.index]
        kernels.store_kernel[(len(queries),)](
            queries,
            latents,
            pages,
            layer.kv_scales,
            inputs.positions,
            inputs.blocks,
            layer.rope_table,
            layer.kv_norm,
            LATENTS_STRIDE=latents.stride(0),
            EPSILON=INNER_EPSILON,
            INTERLEAVED=self._config.interleaved_rope,
            HEAD_TILE=triton.next_power_of_2(self._heads),
            **layer_sizes(self._config, self._heads, pages),
            **pdl_options(queries),
        )
