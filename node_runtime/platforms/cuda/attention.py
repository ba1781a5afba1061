"""Launches one layer's attention: the KV write, then the decoding rows and the prefilling ones."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from node_runtime.models.base import AttentionLayer, Model
from node_runtime.models.forward_batch import SlotTables
from node_runtime.models.kv_pool import KVPool
from node_runtime.platforms.cuda.attention_kernels import (
    TILE_PARTS,
    decode_kernel,
    join_parts_kernel,
    join_tiles_kernel,
    prefill_kernel,
)
from node_runtime.platforms.cuda.layer_kernels import rotate_and_store
from node_runtime.platforms.cuda.pdl import is_hopper, multiprocessors, pdl_options, runs_gluon
from node_runtime.platforms.cuda.side_stream import side_by_side
from node_runtime.platforms.cuda.step_inputs import EXTRA_PARTS, StepInputs

_SMALLEST_TILE = 16  # of a GEMM in Triton
# A decoding row with so short a window takes less time than the launch that would join its parts.
_LONGEST_UNSPLIT_WINDOW = 128
# A smaller step may have too few prefill tiles to fill the device, and then splits their contexts.
_LEAST_UNSPLIT_TOKENS = 512
_JOINED_FEATURES = 512  # by one program
# The Hopper kernel's query tile, and its key tile for each size of head.
_HOPPER_QUERIES = 128
_HOPPER_KEYS = {64: 128, 128: 128, 256: 64}
# A row with drafts attends in pieces of up to so many queries a KV head, each of which reads its context.
_DRAFT_QUERIES = 32
# EXTRA_PARTS fill the device if a token's keys have so many features. A narrow head still takes a program.
_FILLING_FEATURES, _LEAST_HEAD_FEATURES = 1024, 128


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None

    def options(self) -> dict[str, int | None]:
        return {
            "QUERY_TILE": self.queries,
            "KEY_TILE": self.keys,
            "num_warps": self.warps,
            "num_stages": self.stages,
            "maxnreg": self.registers,
        }


def choose_tilings(
    kv_heads: int, group: int, vector_bytes: int, exact: bool, fp8: bool, hopper: bool
) -> tuple[Tiling, Tiling]:
    """For decoding and for prefilling. float32 and wide heads need smaller tiles to fit shared memory."""
    least = max(_SMALLEST_TILE, triton.next_power_of_2(group))
    if hopper and not (exact or fp8) and least <= 64:
        # Few KV heads make few programs, each of which must then keep more reads in flight.
        deep = Tiling(least, 32, 4, 5)
        if vector_bytes == 128:
            return Tiling(least, 128, 4, 2), Tiling(128, 64, 8, 3, registers=128)
        if vector_bytes == 512:
            return deep if kv_heads < 8 else Tiling(least, 32, 2, 3), Tiling(128, 64, 8, 3)
        if vector_bytes == 1024:
            return deep, Tiling(64, 32, 8, 2)
    if vector_bytes > 1024:
        return Tiling(least, 16, 4, 1), Tiling(least, 16, 4, 1)
    if exact or vector_bytes > 256:
        return Tiling(least, 32, 4, 1), Tiling(max(least, 32), 32, 4, 1)
    if fp8:
        # Widening takes registers, and is quickest where one warp has a tile to itself.
        return Tiling(least, 32, 1, 5), Tiling(max(least, 128), 128, 8, 3)
    # With so few registers two prefill programs share a multiprocessor, and hide each other's latency.
    return Tiling(least, 64, 4, 2), Tiling(max(least, 128), 64, 8, 3, registers=128)


class _LayerPlan(NamedTuple):
    """What all launches on one layer's pages have in common."""

    pages: Tensor
    cache_group: int
    block_table: Tensor
    constants: dict[str, Any]
    decode: Tiling
    prefill: Tiling
    hopper_pages: Any = None  # `pages` for TMA, if the Hopper kernel prefills this layer

    @property
    def tile_tokens(self) -> int:
        return int(self.prefill.queries // self.constants["GROUP"])

    def decode_tiling(self, row_tokens: int) -> Tiling:
        queries = triton.next_power_of_2(row_tokens * self.constants["GROUP"])
        if queries <= self.decode.queries:
            return self.decode
        return self.decode._replace(queries=queries, warps=4, stages=min(self.decode.stages, 2))


def _has_short_window(layer: AttentionLayer) -> bool:
    return 0 < layer.window <= _LONGEST_UNSPLIT_WINDOW


def _new_partials(like: Tensor, vectors: int, head_dim: int) -> tuple[Tensor, Tensor]:
    """For parts of contexts: each query head's output, and the logarithm of its softmax's total."""
    outputs = like.new_empty(vectors, head_dim, dtype=torch.float32)
    return outputs, outputs.new_empty(vectors)


class PagedAttention:
    def __init__(
        self, model: Model, kv_pool: KVPool, tables: SlotTables, most_drafts: int = 0, most_rows: int = 0
    ) -> None:
        """`most_rows` is for steps that have more decoding rows than there are slots."""
        self._model = model
        self._slot_tokens = tables.tokens.shape[1]
        self._query_heads = len(model.shard.query_heads)
        self._plans = {layer.index: self._plan(layer, kv_pool, tables) for layer in model.attention_layers}
        self.tile_tokens = max(plan.tile_tokens for plan in self._plans.values())
        memory, widest = kv_pool.bytes, max(layer.head_dim for layer in model.attention_layers)
        if runs_gluon(memory.device):
            from node_runtime.platforms.cuda import hopper_prefill

            self._hopper_kernel = hopper_prefill.hopper_prefill_kernel
            for layer in filter(self._suits_hopper_kernel, model.attention_layers):
                plan = self._plans[layer.index]
                self._plans[layer.index] = plan._replace(
                    hopper_pages=hopper_prefill.describe_pages(plan.pages)
                )
        fitting = (
            min(_DRAFT_QUERIES, plan.prefill.queries) // plan.constants["GROUP"]
            for plan in self._plans.values()
        )
        self.row_tokens = max(1, min(most_drafts + 1, *fitting))
        features = (
            each.kv_heads * max(each.head_dim, _LEAST_HEAD_FEATURES) for each in model.attention_layers
        )
        self.part_factor = max(1, _FILLING_FEATURES // max(features))
        parts = max(len(tables.tokens), most_rows) + EXTRA_PARTS * self.part_factor
        self._partials = _new_partials(memory, parts * self.row_tokens * self._query_heads, widest)

    def _plan(self, layer: AttentionLayer, kv_pool: KVPool, tables: SlotTables) -> _LayerPlan:
        pages, block_table = kv_pool.pages(layer.index), tables.blocks[kv_pool.group(layer.index)]
        _, _, kv_heads, block_size, head_dim = pages.shape
        group, dtype = self._query_heads // kv_heads, self._model.embeddings.dtype
        dim_tile = max(_SMALLEST_TILE, triton.next_power_of_2(head_dim))
        constants = {
            "KV_HEADS": kv_heads,
            "GROUP": group,
            "HEAD_DIM": head_dim,
            "DIM_TILE": dim_tile,
            "BLOCK_SIZE": block_size,
            "BLOCK_STRIDE": pages.stride(0),
            "TABLE_WIDTH": block_table.shape[1],
            "WINDOW": layer.window,
            "SOFTCAP": layer.softcap,
            "SCALE": layer.scale or head_dim**-0.5,
            **pdl_options(pages),
            # Launched early, their long programs would be spread unevenly over a device that is still busy.
            "launch_pdl": False,
        }
        tilings = choose_tilings(
            kv_heads,
            group,
            dim_tile * dtype.itemsize,
            dtype == torch.float32,
            pages.dtype != dtype,
            is_hopper(pages.device),
        )
        return _LayerPlan(pages, kv_pool.group(layer.index), block_table, constants, *tilings)

    def _suits_hopper_kernel(self, layer: AttentionLayer) -> bool:
        """With a short window, the plain kernel's smaller tiles of keys waste less."""
        plan = self._plans[layer.index]
        return (
            plan.pages.itemsize == 2
            and plan.constants["BLOCK_SIZE"] <= _HOPPER_KEYS.get(layer.head_dim, 0)
            and (plan.prefill.queries, plan.tile_tokens) == (_HOPPER_QUERIES, self.tile_tokens)
            and not (layer.softcap or _has_short_window(layer))
        )

    def __call__(self, inputs: StepInputs, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        model, plan, shape = self._model, self._plans[layer.index], inputs.shape
        rope_table = model.rope_table if layer.rope_table is None else layer.rope_table
        rotate_and_store(
            qkv, plan.pages, plan.block_table, plan.cache_group, self._slot_tokens, inputs, layer, rope_table,
            model.config.norm_epsilon,
        )  # fmt: skip
        # The rows of padding tokens stay unwritten. No later operation mixes rows.
        result = qkv.new_empty(shape.tokens, self._query_heads * layer.head_dim)
        self.attend(inputs, layer, qkv, result)
        return result

    def attend(self, inputs: StepInputs, layer: AttentionLayer, qkv: Tensor, result: Tensor) -> None:
        """The queries are rotated, and the step's keys and values are in the pool."""
        shape = inputs.shape
        # Decoding is memory-bound, and prefill is not.
        with side_by_side(qkv.device, bool(shape.decode_rows and shape.prefill_tiles)) as aside:
            if shape.decode_rows:
                with aside:
                    self._decode(inputs, layer, qkv, result)
            if shape.prefill_tiles:
                self._prefill(inputs, layer, qkv, result)

    def _decode(self, inputs: StepInputs, layer: AttentionLayer, qkv: Tensor, result: Tensor) -> None:
        plan, shape = self._plans[layer.index], inputs.shape
        splits, row_tokens = not _has_short_window(layer), shape.row_tokens or 1
        decode_kernel[(shape.parts * layer.kv_heads,)](
            qkv, plan.pages, plan.block_table, layer.kv_scales, layer.sinks, inputs.parts, result,
            *self._partials, TOKEN_STRIDE=qkv.stride(0), SPLITS=splits, ROW_TOKENS=row_tokens,
            **plan.constants, **plan.decode_tiling(row_tokens).options(),
        )  # fmt: skip
        if splits:
            join_parts_kernel[(shape.split_rows * row_tokens * self._query_heads,)](
                inputs.split_rows, result, *self._partials, self._query_heads, layer.head_dim,
                plan.constants["DIM_TILE"], row_tokens, num_warps=1, **pdl_options(qkv),
            )  # fmt: skip

    def _prefill(self, inputs: StepInputs, layer: AttentionLayer, qkv: Tensor, result: Tensor) -> None:
        plan, tiles = self._plans[layer.index], inputs.shape.prefill_tiles
        tile_heads = self.tile_tokens * self._query_heads
        parts = (
            TILE_PARTS if inputs.shape.tokens < _LEAST_UNSPLIT_TOKENS and not _has_short_window(layer) else 0
        )
        if plan.hopper_pages:
            parts = min(parts, multiprocessors(qkv.device) // layer.kv_heads)
        partials = _new_partials(qkv, parts * tile_heads, layer.head_dim) if parts > 1 else self._partials
        work = (inputs.tiles, tiles, parts, result, *partials)
        if plan.hopper_pages:
            shared = ("KV_HEADS", "GROUP", "HEAD_DIM", "BLOCK_SIZE", "TABLE_WIDTH", "WINDOW", "SCALE")
            self._hopper_kernel[(min(max(tiles, parts) * layer.kv_heads, multiprocessors(qkv.device)),)](
                qkv, plan.hopper_pages, plan.block_table, layer.sinks, *work, TOKEN_STRIDE=qkv.stride(0),
                KEY_TILE=_HOPPER_KEYS[layer.head_dim], **{name: plan.constants[name] for name in shared},
            )  # fmt: skip
        else:
            pieces = triton.cdiv(self.tile_tokens, plan.tile_tokens)
            prefill_kernel[(max(tiles, parts) * pieces * layer.kv_heads,)](
                qkv, plan.pages, plan.block_table, layer.kv_scales, layer.sinks, *work, **plan.constants,
                TOKEN_STRIDE=qkv.stride(0), TILE_TOKENS=self.tile_tokens, **plan.prefill.options(),
            )  # fmt: skip
        if parts > 1:
            dim_tile = plan.constants["DIM_TILE"]
            head_tile = max(1, _JOINED_FEATURES // dim_tile)
            join_tiles_kernel[(triton.cdiv(tile_heads, head_tile), min(tiles, parts // 2))](
                inputs.tiles, tiles, parts, result, *partials, self._query_heads, layer.head_dim, dim_tile,
                layer.window, self.tile_tokens, head_tile, **pdl_options(qkv),
            )  # fmt: skip
