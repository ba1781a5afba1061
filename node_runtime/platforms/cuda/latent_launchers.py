"""Chooses and launches the kernels for each of latent attention's two ways, absorbed and expanded."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from node_runtime.models.latent_config import LatentConfig
from node_runtime.platforms.cuda import latent_kernels as kernels
from node_runtime.platforms.cuda.latent_plan import RUN_TOKENS, RUN_WORDS, TILE_WORDS, PartLists
from node_runtime.platforms.cuda.pdl import multiprocessors, pdl_options, runs_gluon

_SMALLEST_TILE = 16  # of a GEMM in Triton
# The parts, features and warps of a program that joins. A few tiles have many parts each.
_JOIN_FEW, _JOIN_MANY = (64, 64, 4), (4, 512, 2)
_FEW_TILES = 8
_GATHER_FEATURES = 64
# Heads whose expanded keys fit the L2 cache together run side by side.
_MOST_HEADS_TOGETHER = 20
_INTERPRETED_PROCESSORS = 3


class LatentCache(NamedTuple):
    """One layer's."""

    pages: Tensor
    kv_scales: Tensor | None
    block_table: Tensor


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int = 4
    stages: int = 1
    occupancy: int = 1  # how many programs of the absorbed kernel fit a multiprocessor
    gluon: bool = False  # whether it is for a hopper_* kernel, which fixes the other fields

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


def choose_tilings(config: LatentConfig, like: Tensor) -> Tilings:
    """`like` has the model's dtype and device. The plain kernels' tiles fit 100 KB of shared memory."""
    if like.dtype == torch.float32:
        return Tilings(Tiling(16, 16), Tiling(16, 16), Tiling(16, 16))
    tilings = Tilings(Tiling(16, 32, stages=3, occupancy=2), Tiling(32, 16, warps=8), Tiling(64, 32))
    if runs_gluon(like.device) and (config.kv_rank, config.head_dim) == (512, 64):
        tilings = tilings._replace(decode=Tiling(64, 64, gluon=True), prefill=Tiling(64, 64, gluon=True))
        if keys := {(128, 128): 128, (192, 256): 64}.get((config.nope_dim, config.value_dim)):
            return tilings._replace(expanded=Tiling(128, keys, gluon=True))
    return tilings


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
        self._config, self._heads, self._tiling = config, heads, tiling
        self._queries = tile_tokens * heads
        self._lanes = -(-self._queries // tiling.queries)
        programs = max(1, _processors(like.device) * tiling.occupancy // self._lanes)
        top_k = config.indexer.top_k if config.indexer else 0
        self.lists = PartLists(programs, tile_tokens, tiling.keys, top_k)
        self.words = like.new_zeros(self.lists.words(most_tiles + programs), dtype=torch.int32)
        self._first_parts, self._splits, self._parts = (self.words[each] for each in self.lists.sections())
        # Only a program's first and last parts can be partial.
        self._partials = (
            like.new_empty(2 * programs, self._queries, config.kv_rank),
            like.new_empty(2 * programs, self._queries, dtype=torch.float32),
        )

    def __call__(
        self, queries: Tensor, folded: Tensor, cache: LatentCache, chosen: Tensor | None, most_tiles: int
    ) -> None:
        """Replaces the `folded` queries that `words` lists by their outputs."""
        config, lists = self._config, self.lists
        rows = cache.block_table if chosen is None else chosen
        kernel, options = kernels.absorbed_kernel, layer_sizes(config, self._heads, cache.pages)
        if self._tiling.gluon:
            from node_runtime.platforms.cuda.hopper_absorbed import hopper_absorbed_kernel as kernel

            options = {name: options[name] for name in ("HEADS", "NOPE", "BLOCK_SIZE", "PAGE_STRIDE")}
        else:
            options |= self._tiling.options()
        kernel[(self._lanes, lists.programs)](
            queries,
            folded,
            cache.pages,
            cache.kv_scales,
            rows,
            self._first_parts,
            self._parts,
            *self._partials,
            SCALE=config.attention_scale,
            ROW_WIDTH=rows.shape[1],
            SPARSE=chosen is not None,
            TILE_TOKENS=lists.tile_tokens,
            **options,
            **pdl_options(queries),
        )
        part_tile, features, warps = _JOIN_FEW if most_tiles <= _FEW_TILES else _JOIN_MANY
        kernels.join_kernel[(self._queries, min(most_tiles, lists.programs), -(-config.kv_rank // features))](
            self._splits,
            folded,
            *self._partials,
            lists.tile_tokens,
            self._heads,
            config.kv_rank,
            part_tile,
            features,
            num_warps=warps,
            **pdl_options(queries),
        )


class ExpandedAttention:
    def __init__(self, config: LatentConfig, heads: int, tiling: Tiling, device: torch.device) -> None:
        self._config, self._heads, self.tiling, self._processors = config, heads, tiling, _processors(device)
        self._together = max(size for size in range(1, _MOST_HEADS_TOGETHER + 1) if heads % size == 0)

    def expand(
        self, cache: LatentCache, kv_up: Tensor, runs: Tensor, context: Tensor, expanded: Tensor
    ) -> None:
        """Gathers a piece's cached vectors into `context`, and derives every head's keys and values."""
        config, pages, count = self._config, cache.pages, len(runs) // RUN_WORDS
        kernels.gather_kernel[(-(-pages.shape[2] // _GATHER_FEATURES), count)](
            *cache,
            runs,
            context,
            cache.block_table.shape[1],
            RUN_TOKENS,
            config.kv_rank,
            config.head_dim,
            pages.shape[1],
            pages.stride(0),
            _GATHER_FEATURES,
            **pdl_options(context),
        )
        head_gemm(context[:, None], kv_up.flatten(0, 1).T[None], expanded, count * RUN_TOKENS, few=False)

    def attend(
        self,
        queries: Tensor,
        context: Tensor,
        expanded: Tensor,
        tiles: Tensor,
        result: Tensor,
        log_totals: Tensor,
    ) -> None:
        config, heads, tiling, count = self._config, self._heads, self.tiling, len(tiles) // TILE_WORDS
        sizes = {"HEADS": heads, "NOPE": config.nope_dim, "RANK": config.kv_rank, "VALUE": config.value_dim}
        if tiling.gluon:
            from node_runtime.platforms.cuda.hopper_expanded import boxes_of, hopper_expanded_kernel

            hopper_expanded_kernel[(min(count * heads, self._processors),)](
                boxes_of(queries, tiling.queries // 2),
                boxes_of(context, tiling.keys),
                boxes_of(expanded, tiling.keys),
                tiles,
                count,
                result,
                log_totals,
                SCALE=config.attention_scale,
                TOGETHER=self._together,
                KEY_TILE=tiling.keys,
                **sizes,
            )
            return
        nope_tile = max(_SMALLEST_TILE, 1 << config.nope_dim.bit_length() - 1)
        kernels.expanded_kernel[(self._together, count, heads // self._together)](
            queries,
            context,
            expanded,
            tiles,
            result,
            log_totals,
            SCALE=config.attention_scale,
            ROPE=config.head_dim,
            NOPE_TILE=nope_tile,
            REST_TILE=_tile(config.nope_dim - nope_tile) if config.nope_dim > nope_tile else 0,
            ROPE_TILE=_tile(config.head_dim),
            VALUE_TILE=_tile(config.value_dim),
            **sizes,
            **tiling.options(),
            **pdl_options(queries),
        )


def head_gemm(states: Tensor, weight: Tensor, result: Tensor, tokens: int, few: bool) -> None:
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


def layer_sizes(config: LatentConfig, heads: int, pages: Tensor) -> dict[str, int]:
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
    return multiprocessors(device) if device.type == "cuda" else _INTERPRETED_PROCESSORS


def _tile(size: int) -> int:
    return max(_SMALLEST_TILE, triton.next_power_of_2(size))
