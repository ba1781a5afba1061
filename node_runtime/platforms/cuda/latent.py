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
from node_runtime.platforms.cuda.latent_plan import (
    RUN_TOKENS,
    RUN_WORDS,
    TILE_WORDS,
    PartLists,
    describe_pieces,
)
from node_runtime.platforms.cuda.pdl import is_hopper, pdl_options
from node_runtime.platforms.cuda.step_inputs import StepInputs, StepShape

_SMALLEST_TILE = 16  # of a GEMM in Triton
# So many tokens of context are expanded at a time.
_PIECE_TOKENS = 8192
# The absorbed kernel takes about so many times as long as the others over a multiplication.
_ABSORBED_COST = 1.5
# A step leaves its graph if expanding saves a layer so many multiplications, which take about as long as the
# host needs to launch that layer.
_LAUNCH_MULTIPLICATIONS = 1e11
_FEW_TOKENS = 128
_GATHER_FEATURES = 64
# Heads whose expanded keys fit the L2 cache together run side by side.
_MOST_HEADS_TOGETHER = 20
_INTERPRETED_PROCESSORS = 3


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    # For the absorbed kernel: its KEY_AXIS, the tiles that it prefetches, and programs a multiprocessor.
    key_axis: int = 1
    ahead: int = 0
    occupancy: int = 1

    def options(self) -> dict[str, int]:
        return {
            "QUERY_TILE": self.queries,
            "KEY_TILE": self.keys,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


class Tilings(NamedTuple):
    decode: Tiling
    prefill: Tiling  # absorbed
    expanded: Tiling


def choose_tilings(config: LatentConfig, heads: int, exact: bool, fp8: bool, hopper: bool) -> Tilings:
    """Hopper's were measured, for the published size of vector. The others fit 100 KB of shared memory."""
    if exact:
        return Tilings(Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1))
    if not hopper or (config.kv_rank, config.head_dim) != (512, 64):
        return Tilings(Tiling(16, 32, 4, 1, occupancy=2), Tiling(32, 16, 8, 1), Tiling(64, 32, 4, 1))
    wide = Tiling(64, 64, 8, 1 if fp8 else 2, ahead=2)
    narrow = Tiling(_tile(heads), 64, 4, 2, key_axis=0, ahead=2)
    return Tilings(narrow if heads <= 32 else wide, wide, Tiling(128, 64, 8, 2))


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


class AbsorbedAttention:
    """The absorbed kernel for one size of tile, with its list of work and its partial results."""

    def __init__(
        self,
        config: LatentConfig,
        heads: int,
        tiling: Tiling,
        tile_tokens: int,
        most_tiles: int,
        like: Tensor,
    ) -> None:
        if config.indexer:  # Triton shares the stages between loading the cache slots and their vectors
            tiling = tiling._replace(stages=2 * tiling.stages - 1)
        self._config, self._heads, self._tiling = config, heads, tiling
        self._queries = tile_tokens * heads
        self._lanes = -(-self._queries // tiling.queries)
        programs = max(1, _processors(like.device) * tiling.occupancy // self._lanes)
        self.lists = PartLists(
            programs, tile_tokens, tiling.keys, config.indexer.top_k if config.indexer else 0
        )
        self.words = like.new_zeros(self.lists.words(most_tiles + programs), dtype=torch.int32)
        self._first_parts, self._splits, self._parts = (self.words[each] for each in self.lists.sections())
        # Only a program's first and last parts can be partial.
        self._partials = (
            like.new_empty(2 * programs, self._queries, config.kv_rank),
            like.new_empty(2 * programs, self._queries, dtype=torch.float32),
        )

    def __call__(
        self,
        queries: Tensor,
        folded: Tensor,
        cache: tuple[Tensor, Tensor | None, Tensor],
        chosen: Tensor | None,
        tiles: int,
    ) -> None:
        """`cache` is the layer's pages, their scales and the block table."""
        config, lists, (pages, _, block_table) = self._config, self.lists, cache
        kernels.absorbed_kernel[(self._lanes, lists.programs)](
            queries,
            folded,
            *cache,
            chosen,
            self._first_parts,
            self._parts,
            *self._partials,
            SCALE=config.attention_scale,
            TOP_K=lists.top_k,
            TABLE_WIDTH=block_table.shape[1],
            TILE_TOKENS=lists.tile_tokens,
            KEY_AXIS=self._tiling.key_axis,
            AHEAD=self._tiling.ahead,
            THREADS=32 * self._tiling.warps,
            **_sizes(config, self._heads, pages),
            **self._tiling.options(),
            **pdl_options(queries),
        )
        kernels.join_kernel[(self._queries, min(tiles, lists.programs))](
            self._splits,
            folded,
            *self._partials,
            lists.tile_tokens,
            self._heads,
            config.kv_rank,
            _tile(config.kv_rank),
            **pdl_options(queries),
        )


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
        self._block_table = tables.blocks[0]
        like = tables.blocks.new_empty(0, dtype=dtype)
        fp8 = pool.numbers.dtype != dtype
        self.tilings = choose_tilings(config, heads, dtype == torch.float32, fp8, is_hopper(like.device))
        self.decode = AbsorbedAttention(config, heads, self.tilings.decode, 1, max_tokens, like)
        # Each token of a sparse model has keys of its own, so all attend as decoding ones do.
        self._prefill = None
        if not config.indexer:
            tile_tokens = max(1, self.tilings.prefill.queries // heads)
            self._prefill = AbsorbedAttention(
                config, heads, self.tilings.prefill, tile_tokens, max_tokens, like
            )

    def needs_host(self, batch: ForwardBatch) -> bool:
        """Whether the step is quicker outside a graph, where long prefills can expand."""
        return batch.decode_rows < batch.size and self._savings(batch).sum() > _LAUNCH_MULTIPLICATIONS

    def plan(self, batch: ForwardBatch, shape: StepShape, graphed: bool) -> LatentStep:
        """Sends the step's work to the device."""
        rows = np.arange(len(batch.slots))
        if graphed:
            return self._plan_absorbed(batch, rows, shape)
        expands = self._savings(batch) > 0
        pieces = describe_pieces(batch, rows[expands], _PIECE_TOKENS, self.tilings.expanded.queries)
        return self._plan_absorbed(batch, rows[~expands], shape)._replace(
            absorbed_tokens=int((batch.first_tokens + batch.counts)[~expands].max(initial=0)),
            longest=int(batch.ends.max()),
            pieces=[(self._upload(runs), self._upload(tiles)) for runs, tiles in pieces],
        )

    def plan_padding(self, shape: StepShape, graphed: bool) -> LatentStep:
        """A step without work, which launches all that a step of its shape can."""
        step = self._plan_absorbed(ForwardBatch([], [], []), np.arange(0), shape)
        if graphed:
            return step
        runs, tiles = (self._upload(np.zeros(words, np.int32)) for words in (RUN_WORDS, TILE_WORDS))
        return step._replace(pieces=[(runs, tiles)])

    def backends(self, inputs: StepInputs, step: LatentStep) -> dict[Any, Any]:
        """For ForwardContext.backends."""
        return {
            TorchLatentAttention: functools.partial(self._run, inputs, step),
            TorchIndexer: PagedIndexer(self._pool, self._tables, inputs, step.longest),
        }

    def _savings(self, batch: ForwardBatch) -> np.ndarray:
        """For each row, the multiplications that expanding would save a layer, or 0."""
        config = self._config
        pairs = batch.counts * (batch.starts + (batch.counts + 1) / 2)
        absorbed, expanded = 2 * config.kv_rank, config.nope_dim + config.value_dim
        saved = pairs * (_ABSORBED_COST * (absorbed + config.head_dim) - expanded - config.head_dim)
        saved -= batch.starts * config.kv_rank * expanded
        may_expand = batch.counts > 1
        if config.indexer:
            may_expand &= batch.ends <= config.indexer.top_k
        return self._heads * np.maximum(saved, 0) * may_expand

    def _plan_absorbed(self, batch: ForwardBatch, rows: np.ndarray, shape: StepShape) -> LatentStep:
        if self._prefill:
            decodes = rows < batch.decode_rows
            lists = [
                (self.decode, rows[decodes], shape.decode_rows),
                (self._prefill, rows[~decodes], shape.tokens if shape.prefill_tiles else 0),
            ]
        else:
            lists = [(self.decode, rows, shape.tokens)]
        absorbed = []
        for attention, own_rows, tiles in lists:
            if tiles:
                words = attention.lists.describe(batch, own_rows)
                self._upload(words, into=attention.words[: len(words)])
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
        cache = self._pages[layer.index], layer.kv_scales, self._block_table
        self.store(inputs, layer, queries, latents)
        # The rows of padding tokens stay unwritten. No later operation mixes rows.
        result = queries.new_empty(tokens, heads, config.value_dim)
        # Both ways use this in turn. Its size does not depend on the rows, so that a dummy step measures it.
        piece = _PIECE_TOKENS * (heads * layer.kv_up.shape[1] + latents.shape[1])
        scratch = queries.new_empty(max(tokens * heads * config.kv_rank, 0 if step.pieces is None else piece))
        if count := step.absorbed_tokens:
            key_up, value_up = layer.kv_up.split((config.nope_dim, config.value_dim), 1)
            few = count <= _FEW_TOKENS
            _head_gemm(queries, key_up, scratch, count, few)
            for attention, most_tiles in step.absorbed:
                attention(queries, scratch, cache, chosen, most_tiles)
            attended = scratch[: count * heads * config.kv_rank].view(count, heads, -1)
            _head_gemm(attended, value_up.mT, result, count, few)
        if step.pieces:
            log_totals = queries.new_empty(tokens, heads, dtype=torch.float32)
            context = scratch[: _PIECE_TOKENS * latents.shape[1]].view(_PIECE_TOKENS, 1, -1)
            expanded = scratch[context.numel() :]
            for runs, tiles in step.pieces:
                self.expand(layer, runs, context, expanded)
                self.attend_expanded(queries, context, expanded, tiles, result, log_totals)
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
            **_sizes(self._config, self._heads, pages),
            **pdl_options(queries),
        )

    def expand(self, layer: LatentLayer, runs: Tensor, context: Tensor, expanded: Tensor) -> None:
        """Gathers a piece's cached vectors into `context`, and derives every head's keys and values."""
        config, pages, count = self._config, self._pages[layer.index], len(runs) // RUN_WORDS
        kernels.gather_kernel[(-(-pages.shape[2] // _GATHER_FEATURES), count)](
            pages,
            layer.kv_scales,
            self._block_table,
            runs,
            context,
            self._block_table.shape[1],
            RUN_TOKENS,
            config.kv_rank,
            config.head_dim,
            pages.shape[1],
            pages.stride(0),
            _GATHER_FEATURES,
            **pdl_options(context),
        )
        _head_gemm(context, layer.kv_up.flatten(0, 1).T[None], expanded, count * RUN_TOKENS, few=False)

    def attend_expanded(
        self,
        queries: Tensor,
        context: Tensor,
        expanded: Tensor,
        tiles: Tensor,
        result: Tensor,
        log_totals: Tensor,
    ) -> None:
        config, heads = self._config, self._heads
        together = max(size for size in range(1, _MOST_HEADS_TOGETHER + 1) if heads % size == 0)
        nope_tile = max(_SMALLEST_TILE, 1 << config.nope_dim.bit_length() - 1)
        kernels.expanded_kernel[(together, len(tiles) // TILE_WORDS, heads // together)](
            queries,
            context,
            expanded,
            tiles,
            result,
            log_totals,
            SCALE=config.attention_scale,
            HEADS=heads,
            NOPE=config.nope_dim,
            RANK=config.kv_rank,
            ROPE=config.head_dim,
            VALUE=config.value_dim,
            NOPE_TILE=nope_tile,
            REST_TILE=_tile(config.nope_dim - nope_tile) if config.nope_dim > nope_tile else 0,
            ROPE_TILE=_tile(config.head_dim),
            VALUE_TILE=_tile(config.value_dim),
            **self.tilings.expanded.options(),
            **pdl_options(queries),
        )


def _head_gemm(states: Tensor, weight: Tensor, result: Tensor, tokens: int, few: bool) -> None:
    """The leading `tokens` of [token, head, input] times [head, input, output], into contiguous memory."""
    heads, inputs, outputs = weight.shape
    small = few or states.dtype == torch.float32
    token_tile, output_tile = (32, 32) if small else (128, 128)
    kernels.head_gemm_kernel[(-(-outputs // output_tile), heads, -(-tokens // token_tile))](
        states,
        weight,
        result,
        tokens,
        *states.stride()[:2],
        *weight.stride(),
        heads,
        inputs,
        outputs,
        token_tile,
        output_tile,
        64,
        num_warps=4 if small else 8,
        num_stages=5 if small else 3,
        **pdl_options(states),
    )


def _sizes(config: LatentConfig, heads: int, pages: Tensor) -> dict[str, int]:
    return {
        "HEADS": heads,
        "NOPE": config.nope_dim,
        "RANK": config.kv_rank,
        "ROPE": config.head_dim,
        "RANK_TILE": _tile(config.kv_rank),
        "ROPE_TILE": _tile(config.head_dim),
        "BLOCK_SIZE": pages.shape[1],
        "PAGE_STRIDE": pages.stride(0),
    }


def _processors(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETED_PROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count


def _tile(size: int) -> int:
    return max(_SMALLEST_TILE, triton.next_power_of_2(size))
