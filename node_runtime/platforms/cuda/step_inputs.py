"""Describes a batch to the kernels in one array, whose layout depends only on the step's shape.

Attention reads lists of work that the host has divided, so its grids are fixed for a shape and a graph
can replay any batch that fits. Entries that are all zero are padding.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from node_runtime.models.forward_batch import ForwardBatch, SlotTables

# Decoding rows are split along their context into at most this many more parts than there are rows,
# which fills the device when the batch is small or one context is much the longest. No row has more.
EXTRA_PARTS = 64
_SHORTEST_PART = 128
_TILES_TOGETHER = 4

# The words of an entry in each list.
PART_WORDS = 6  # context length, token, slot, part, parts, the first part's place among partial results
SPLIT_WORDS = 3  # parts, token, the first part's place among partial results
TILE_WORDS = 4  # tokens, first token, slot, first position
RUN_WORDS = 6  # tokens left in the row, first token, slot, first position, rows in the list, chunk's number
# Where a part may have several tokens, the word of its token has this added for each further one.
COUNT_UNIT = 1 << 16


class StepShape(NamedTuple):
    """The padded sizes of a step."""

    tokens: int
    decode_rows: int
    prefill_tiles: int
    # The lengths of the lists in StateRuns, for a model that has recurrent layers.
    state_steps: int = 0
    state_chunks: int = 0
    # Unless it is 0, every row attends as a decoding one does, in pieces of up to so many tokens.
    row_tokens: int = 0
    # It multiplies EXTRA_PARTS for a rank with few KV heads, since a part has a program for each head.
    part_factor: int = 1

    @property
    def extra_parts(self) -> int:
        return EXTRA_PARTS * self.part_factor

    @property
    def parts(self) -> int:
        return self.decode_rows + self.extra_parts if self.decode_rows else 0

    @property
    def split_rows(self) -> int:
        return min(self.decode_rows, self.extra_parts)

    def sections(self) -> list[slice]:
        """Where each field of StepInputs lies. Triton compiles anew for a pointer off 16 bytes."""
        lists = (self.parts * PART_WORDS, self.split_rows * SPLIT_WORDS, self.prefill_tiles * TILE_WORDS)
        sizes = (self.tokens, self.tokens, self.tokens, *lists)
        starts = itertools.accumulate((-(-size // 4) * 4 for size in sizes), initial=0)
        return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]

    def state_sections(self) -> tuple[slice, slice]:
        """Where each field of StateRuns lies, after those of StepInputs."""
        steps = -(-self.sections()[-1].stop // 4) * 4
        chunks = steps + -(-self.state_steps * RUN_WORDS // 4) * 4
        return (
            slice(steps, steps + self.state_steps * RUN_WORDS),
            slice(chunks, chunks + self.state_chunks * RUN_WORDS),
        )

    @property
    def words(self) -> int:
        return (self.state_sections() if self.state_steps or self.state_chunks else self.sections())[-1].stop


@dataclass(frozen=True, slots=True)
class StepInputs:
    """Views of the array on the device."""

    shape: StepShape
    token_places: torch.Tensor  # in the flattened table of tokens
    positions: torch.Tensor
    blocks: torch.Tensor  # where each token's KV goes, or -1 for padding
    parts: torch.Tensor
    split_rows: torch.Tensor
    tiles: torch.Tensor

    @classmethod
    def view(cls, words: torch.Tensor, shape: StepShape) -> StepInputs:
        return cls(shape, *(words[section] for section in shape.sections()))


class StateRuns(NamedTuple):
    """The recurrent layers' work, as views of the same array. In each list the rows' first runs lead."""

    steps: torch.Tensor  # one for each decoding row
    chunks: torch.Tensor  # of the prefilling rows

    @classmethod
    def view(cls, words: torch.Tensor, shape: StepShape) -> StateRuns:
        return cls(*(words[section] for section in shape.state_sections()))


def count_tiles(batch: ForwardBatch, tile_tokens: int) -> int:
    if batch.decode_rows == batch.size:
        return 0
    return int((-(-batch.counts[batch.decode_rows :] // tile_tokens)).sum())


def padding_only(shape: StepShape) -> np.ndarray:
    words = np.zeros(shape.words, np.int32)
    words[shape.sections()[2]] = -1
    return words


def describe(
    batch: ForwardBatch, shape: StepShape, tables: SlotTables, block_size: int, tile_tokens: int
) -> np.ndarray:
    words = padding_only(shape)
    token_places, positions, blocks, parts, split_rows, tiles = (words[each] for each in shape.sections())
    token_places[: batch.size] = batch.token_slots * tables.tokens.shape[1] + batch.positions
    positions[: batch.size] = batch.positions
    blocks[: batch.size] = tables.host_blocks[0][batch.token_slots, batch.positions // block_size]
    if batch.only_stores:
        return words
    if shape.row_tokens:
        rows, piece = spread(np.arange(len(batch.slots)), -(-batch.counts // shape.row_tokens))
        done = piece * shape.row_tokens
        counts = np.minimum(batch.counts[rows] - done, shape.row_tokens)
        tokens = batch.first_tokens[rows] + done + (counts - 1) * COUNT_UNIT
        ends = batch.starts[rows] + done + counts
        _divide_contexts(ends, tokens, batch.slots[rows], shape.extra_parts, parts, split_rows)
        return words
    if count := batch.decode_rows:
        _divide_contexts(
            batch.ends[:count], batch.first_tokens, batch.slots, shape.extra_parts, parts, split_rows
        )
    if batch.decode_rows < batch.size:
        _tile_prefills(batch, tiles, tile_tokens)
    return words


def describe_runs(batch: ForwardBatch, shape: StepShape, words: np.ndarray, chunk_tokens: int) -> None:
    """Adds the lists of StateRuns to what `describe` has made."""
    steps, chunks = (words[section] for section in shape.state_sections())
    if count := len(batch.slots) if shape.row_tokens else batch.decode_rows:
        describe_steps(batch, np.arange(count), steps)
    if count < len(batch.slots):
        prefilling = np.arange(batch.decode_rows, len(batch.slots))
        rows, chunk = spread(prefilling, -(-batch.counts[prefilling] // chunk_tokens))
        # The longest row's scan starts first.
        order = np.lexsort((-batch.counts[rows], chunk > 0))
        rows, done = rows[order], chunk[order] * chunk_tokens
        _write_entries(
            chunks,
            batch.counts[rows] - done,
            batch.first_tokens[rows] + done,
            batch.slots[rows],
            batch.starts[rows] + done,
            np.full(len(rows), len(prefilling)),
            order,
        )


def describe_steps(batch: ForwardBatch, rows: np.ndarray, runs: np.ndarray) -> None:
    """Lists rows that go through their states token by token."""
    columns = batch.counts[rows], batch.first_tokens[rows], batch.slots[rows], batch.starts[rows]
    _write_entries(runs, *columns, np.full(len(rows), len(rows)), rows)


def _divide_contexts(
    lengths: np.ndarray,
    tokens: np.ndarray,
    slots: np.ndarray,
    extra_parts: int,
    parts: np.ndarray,
    split_rows: np.ndarray,
) -> None:
    longest_part = max(_SHORTEST_PART, -(-int(lengths.sum()) // extra_parts))
    counts = np.minimum(-(-lengths // longest_part), EXTRA_PARTS)
    # The longest work starts first, so that the device does not end on it alone.
    order = np.argsort(-lengths // counts)
    rows, part = spread(order, counts[order])
    first_places = np.arange(len(rows)) - part
    _write_entries(parts, lengths[rows], tokens[rows], slots[rows], part, counts[rows], first_places)
    second_parts = np.flatnonzero(part == 1)
    _write_entries(split_rows, counts[rows[second_parts]], tokens[rows[second_parts]], second_parts - 1)


def _tile_prefills(batch: ForwardBatch, tiles: np.ndarray, tile_tokens: int) -> None:
    prefilling = np.arange(batch.decode_rows, len(batch.slots))
    rows, tile = spread(prefilling, -(-batch.counts[prefilling] // tile_tokens))
    # The longest work starts first. Runs of a row's tiles stay together, to share its KV in the cache.
    order = np.lexsort((-tile, rows, -((batch.starts[rows] // tile_tokens + tile) // _TILES_TOGETHER)))
    rows, offsets = rows[order], tile[order] * tile_tokens
    counts = np.minimum(batch.counts[rows] - offsets, tile_tokens)
    _write_entries(
        tiles, counts, batch.first_tokens[rows] + offsets, batch.slots[rows], batch.starts[rows] + offsets
    )


def spread(rows: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Repeats each row by its count, and numbers the repeats from 0."""
    repeated = rows.repeat(counts)
    return repeated, np.arange(len(repeated)) - (counts.cumsum() - counts).repeat(counts)


def _write_entries(words: np.ndarray, *columns: np.ndarray) -> None:
    words.reshape(-1, len(columns))[: len(columns[0])] = np.array(columns).T
