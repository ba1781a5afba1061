"""LoRA as two kernels after each GEMM, whatever the adapters, their ranks and the GEMM's projections.

The host sorts a step's tokens into tiles of one adapter each. The kernels read those, and each adapter's
ranks, from fixed addresses, so a CUDA graph replays any mix. Shrink multiplies by A, and expand by B.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from node_runtime.models.lora_slots import ENTRY_WORDS, MATRIX_ALIGNMENT, AddLora, LoraSlots, Projection
from node_runtime.platforms.cuda.pdl import pdl_options, pdl_wait
from node_runtime.platforms.cuda.step_inputs import spread
from node_runtime.settings import EngineSettings

# The least that a tensor core multiplies, of tokens and of a rank.
_SIDE = tl.constexpr(16)
# A tile is its adapter's slot, and then its tokens. What is unused is -1.
_TILE_WORDS = tl.constexpr(1 + _SIDE.value)
_ENTRY_WORDS, _MATRIX_ALIGNMENT = tl.constexpr(ENTRY_WORDS), tl.constexpr(MATRIX_ALIGNMENT)
# A span of outputs is its projection, its first output in the result and in B, and B's outputs.
_SPAN_WORDS = tl.constexpr(4)


class Tiling(NamedTuple):
    inputs: int  # that shrink multiplies at a time
    most_splits: int  # programs that share one projection's inputs; expand adds up their sums
    outputs: int  # of a program of expand
    shrink_warps: int = 4
    shrink_stages: int = 3
    expand_warps: int = 4


# By the most tokens. Few tokens make few tiles, so their inputs are split to fill the device.
# These follow from the card's sizes, and have not been measured.
TILINGS = {256: Tiling(inputs=256, most_splits=8, outputs=256), math.inf: Tiling(256, 1, 256)}


@triton.jit
def _read_tile(
    tiles: tl.tensor, entries: tl.tensor, projection: tl.tensor, SLOT_WORDS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The program's slot, tokens, rank and entry. No kernel writes these, so it need not wait for any."""
    tile = tiles + tl.program_id(1) * _TILE_WORDS
    slot, tokens = tl.load(tile).to(tl.int64), tl.load(tile + 1 + tl.arange(0, _SIDE)).to(tl.int64)
    entry = entries + tl.maximum(slot, 0) * SLOT_WORDS + projection * _ENTRY_WORDS
    return slot, tokens, tl.where(slot >= 0, tl.load(entry), 0).to(tl.int32), entry


@triton.jit
def _multiple(number: tl.tensor, OF: tl.constexpr) -> tl.tensor:
    """Tells the compiler that it is one, so that loads are vectorised."""
    return number // OF * OF


@triton.jit
def _shrink_kernel(
    states: tl.tensor,
    sums: tl.tensor,
    weights: tl.tensor,
    entries: tl.tensor,
    tiles: tl.tensor,
    STATES_STRIDE: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
    SLOT_WORDS: tl.constexpr,
    INPUTS: tl.constexpr,
    PROJECTIONS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLIT_INPUTS: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`sums` is [token, projection, split, MAX_RANK], in float32."""
    projection, split = tl.program_id(0) // SPLITS, tl.program_id(0) % SPLITS
    slot, tokens, rank, entry = _read_tile(tiles, entries, projection, SLOT_WORDS)
    a = weights + slot * SLOT_SIZE + _multiple(tl.load(entry + 1), _MATRIX_ALIGNMENT)
    pdl_wait(PDL)
    is_token = (tokens >= 0)[:, None]
    for first_rank in range(0, rank, _SIDE):
        ranks = first_rank + tl.arange(0, _SIDE)
        total = tl.zeros([_SIDE, _SIDE], tl.float32)
        for first in range(0, SPLIT_INPUTS, INPUT_TILE):
            inputs = (split * SPLIT_INPUTS + first + tl.arange(0, INPUT_TILE))[None, :]
            vectors = tl.load(
                states + tokens[:, None] * STATES_STRIDE + inputs, is_token & (inputs < INPUTS), 0.0
            )
            rows = tl.load(
                a + ranks[:, None] * INPUTS + inputs, (ranks < rank)[:, None] & (inputs < INPUTS), 0.0
            )
            total = tl.dot(vectors, rows.T, total, input_precision="ieee")
        places = ((tokens * PROJECTIONS + projection) * SPLITS + split) * MAX_RANK
        tl.store(sums + places[:, None] + ranks[None, :], total, is_token)


@triton.jit
def _expand_kernel(
    sums: tl.tensor,
    result: tl.tensor,
    weights: tl.tensor,
    entries: tl.tensor,
    tiles: tl.tensor,
    spans: tl.tensor,
    RESULT_STRIDE: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
    SLOT_WORDS: tl.constexpr,
    PROJECTIONS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    OUTPUT_MULTIPLE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """It reads the first rows of B while shrink still runs."""
    span = spans + tl.program_id(0) * _SPAN_WORDS
    projection = tl.load(span)
    slot, tokens, rank, entry = _read_tile(tiles, entries, projection, SLOT_WORDS)
    first_output = _multiple(tl.load(span + 1), OUTPUT_MULTIPLE)
    outputs = (_multiple(tl.load(span + 2), OUTPUT_MULTIPLE) + tl.arange(0, OUTPUT_TILE))[None, :]
    width = _multiple(tl.load(span + 3), OUTPUT_MULTIPLE)
    b = weights + slot * SLOT_SIZE + _multiple(tl.load(entry + 2), _MATRIX_ALIGNMENT) + outputs
    ranks, inside = tl.arange(0, _SIDE), outputs < width
    rows = tl.load(b + ranks[:, None] * width, (ranks < rank)[:, None] & inside, 0.0)
    pdl_wait(PDL)
    if rank > 0:
        is_token = (tokens >= 0)[:, None]
        places = result + tokens[:, None] * RESULT_STRIDE + first_output + tl.arange(0, OUTPUT_TILE)[None, :]
        before = tl.load(places, is_token & inside, 0.0)
        own_sums = sums + ((tokens * PROJECTIONS + projection) * SPLITS * MAX_RANK)[:, None] + ranks[None, :]
        shrunk = _add_splits(own_sums, is_token, SPLITS, MAX_RANK)
        total = tl.dot(shrunk.to(rows.dtype), rows, input_precision="ieee")
        for first_rank in range(_SIDE, rank, _SIDE):
            later = (first_rank + ranks)[:, None]
            later_rows = tl.load(b + later * width, (later < rank) & inside, 0.0)
            later_shrunk = _add_splits(own_sums + first_rank, is_token, SPLITS, MAX_RANK)
            total = tl.dot(later_shrunk.to(rows.dtype), later_rows, total, input_precision="ieee")
        tl.store(places, before.to(tl.float32) + total, is_token & inside)


@triton.jit
def _add_splits(
    sums: tl.tensor, is_token: tl.tensor, SPLITS: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    """They are added in one order, unlike by atomics, so a step's result is repeatable."""
    total = tl.load(sums, is_token, 0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(sums + split * STRIDE, is_token, 0.0)
    return total


class TritonLoraSlots(LoraSlots):
    def __init__(self, settings: EngineSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        assert settings.max_num_batched_tokens
        self._max_rank = triton.cdiv(settings.max_lora_rank, _SIDE.value) * _SIDE.value
        shape = self._most_tiles(settings.max_num_batched_tokens), _TILE_WORDS.value
        self._tiles = torch.full(shape, -1, dtype=torch.int32, device=device)
        self._used_tiles = 0

    def allocate(self, dtype: torch.dtype) -> None:
        super().allocate(dtype)
        shape = len(self.weights), len(self._projections), ENTRY_WORDS
        self._table = torch.zeros(shape, dtype=torch.int64, device=self._device)

    def _write_entries(self, slot: int, entries: np.ndarray) -> None:
        self._table[slot].copy_(torch.from_numpy(entries))

    def begin_step(self, token_slots: np.ndarray, upload: Callable[..., Tensor]) -> None:
        tokens = np.argsort(token_slots, kind="stable")[np.count_nonzero(token_slots < 0) :]
        slots, counts = np.unique(token_slots[tokens], return_counts=True)
        _, places = spread(slots, counts)  # of each token, among its adapter's
        is_first = places % _SIDE.value == 0
        # The last step's further tiles are cleared, because a padded step reads them too.
        earlier, self._used_tiles = self._used_tiles, int(is_first.sum())
        tiles = np.full((max(earlier, self._used_tiles), _TILE_WORDS.value), -1, np.int32)
        tiles[: self._used_tiles, 0] = token_slots[tokens[is_first]]
        tiles[is_first.cumsum() - 1, 1 + places % _SIDE.value] = tokens
        if len(tiles):
            upload(tiles, into=self._tiles[: len(tiles)])

    def _most_tiles(self, tokens: int) -> int:
        """Each adapter's last tile may have a single token."""
        adapters = min(tokens, self._settings.max_loras)
        return adapters + (tokens - adapters) // _SIDE.value

    def _bind(self, first: int, projections: list[Projection]) -> AddLora:
        count, inputs = len(projections), len(projections[0].columns)
        multiple = math.gcd(16, *(size for each in projections for size in (each.first_output, each.outputs)))
        spans = {each.outputs: self._spans(projections, each.outputs) for each in TILINGS.values()}

        def add_lora(states: Tensor, result: Tensor) -> None:
            tokens, states = len(states), states if states.stride(1) == 1 else states.contiguous()
            tiling = next(each for most, each in TILINGS.items() if tokens <= most)
            split_inputs = triton.cdiv(inputs, tiling.inputs * tiling.most_splits) * tiling.inputs
            splits = triton.cdiv(inputs, split_inputs)
            # The self-check may run more tokens than a step has.
            tiles = min(self._most_tiles(tokens), len(self._tiles))
            sums = states.new_empty(tokens, count, splits, self._max_rank, dtype=torch.float32)
            adapters = self.weights, self._table[:, first:], self._tiles
            slot_sizes = self.weights.stride(0), self._table.stride(0)
            _shrink_kernel[(count * splits, tiles)](
                states, sums, *adapters, states.stride(0), *slot_sizes, inputs, count, self._max_rank,
                splits, split_inputs, tiling.inputs,
                num_warps=tiling.shrink_warps, num_stages=tiling.shrink_stages, **pdl_options(states),
            )  # fmt: skip
            _expand_kernel[(len(spans[tiling.outputs]), tiles)](
                sums, result, *adapters, spans[tiling.outputs], result.stride(0), *slot_sizes, count,
                self._max_rank, splits, multiple, tiling.outputs,
                num_warps=tiling.expand_warps, num_stages=1, **pdl_options(states),
            )  # fmt: skip

        return add_lora

    def _spans(self, projections: list[Projection], size: int) -> Tensor:
        spans = [
            (place, each.first_output + start, start, each.outputs)
            for place, each in enumerate(projections)
            for start in range(0, each.outputs, size)
        ]
        return torch.tensor(spans, dtype=torch.int32, device=self._device)
