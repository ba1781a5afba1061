"""Divides a step's latent attention into lists of work for the kernels. It runs on the host.

A row attends in one of two ways. Absorbed, its queries are projected to the latent's space and read the cache
as it is, which suits few queries. Expanded, its context is projected to each head's keys and values, which
takes up to 3.4 times fewer multiplications for each query, but a launch for each piece of context.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from node_runtime.models.forward_batch import ForwardBatch
from node_runtime.platforms.cuda.step_inputs import spread

# The words of an entry in each list.
PART_WORDS = 7  # tokens, first token, slot, first position, first key, end of the keys, partial's place or -1
SPLIT_WORDS = 4  # tokens, first token, the first part's place among partial results, parts
RUN_WORDS = 3  # tokens, slot, first position
# tokens, first token, the first key's place in the piece, first position counted from that key, keys, and
# whether an earlier piece has begun these tokens
TILE_WORDS = 6

RUN_TOKENS = 128  # a multiple of every tile of keys
# Beginning a part takes about as long as this many tiles of keys.
_PART_COST = 1


class PartLists(NamedTuple):
    """The layout of the absorbed kernel's work, in one array. All zeros is no work.

    A fixed number of programs share it equally, so a graph can replay any batch. A tile of query tokens is
    split along its context where one program's share ends.
    """

    programs: int
    tile_tokens: int
    key_tile: int
    top_k: int = 0

    def sections(self) -> tuple[slice, slice, slice]:
        """Each program's first part, the tiles that are split, and the parts. They start on 16 bytes."""
        splits = (self.programs + 4) // 4 * 4
        parts = splits + self.programs * SPLIT_WORDS
        return slice(0, splits), slice(splits, parts), slice(parts, None)

    def words(self, parts: int) -> int:
        return self.sections()[2].start + parts * PART_WORDS

    def describe(self, batch: ForwardBatch, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return np.zeros(self.words(0), np.int32)
        rows, tile = spread(rows, -(-batch.counts[rows] // self.tile_tokens))
        done = tile * self.tile_tokens
        counts = np.minimum(batch.counts[rows] - done, self.tile_tokens)
        tokens, positions = batch.first_tokens[rows] + done, batch.starts[rows] + done
        # An offset may shorten a context. Only its last part must change then, and none may become empty.
        lengths, least = positions + counts, np.maximum(positions - batch.slack[rows], 0) + counts
        if self.top_k:
            lengths, least = np.minimum(lengths, self.top_k), np.minimum(least, self.top_k)

        # All tiles' keys are laid end to end, in tiles of keys, and each program takes `share` of them.
        costs = -(-least // self.key_tile)
        ends = (costs + _PART_COST).cumsum()
        begins, share = ends - costs, -(-ends[-1] // self.programs)
        first_programs = begins // share
        part_counts = (ends - 1) // share - first_programs + 1
        tiles, part = spread(np.arange(len(rows)), part_counts)
        programs = first_programs[tiles] + part
        first_keys = (programs * share - begins[tiles]) * self.key_tile
        is_partial = part_counts[tiles] > 1
        places = np.where(is_partial, is_partial.cumsum() - 1, -1)

        words = np.zeros(self.words(len(tiles)), np.int32)
        first_parts, splits, parts = (words[section] for section in self.sections())
        first_parts[:] = programs.searchsorted(np.arange(len(first_parts)))
        parts[:] = _entries(
            counts[tiles],
            tokens[tiles],
            batch.slots[rows[tiles]],
            positions[tiles],
            np.maximum(first_keys, 0),
            np.where(part + 1 < part_counts[tiles], first_keys + share * self.key_tile, lengths[tiles]),
            places,
        )
        split = tiles[part == 1]
        entries = _entries(counts[split], tokens[split], places[part == 1] - 1, part_counts[split])
        splits[: len(entries)] = entries
        return words


def describe_pieces(
    batch: ForwardBatch, rows: np.ndarray, piece_tokens: int, tile_tokens: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Lays the contexts of rows that expand end to end, in whole runs, and cuts that into pieces.

    Returns for each piece its runs of context, and the tiles of queries that attend to them.
    """
    run_rows, run = spread(rows, -(-batch.ends[rows] // RUN_TOKENS))
    pieces, piece_runs = [], piece_tokens // RUN_TOKENS
    for first in range(0, len(run), piece_runs):
        owners, positions = run_rows[first : first + piece_runs], run[first : first + piece_runs] * RUN_TOKENS
        runs = _entries(
            np.minimum(batch.ends[owners] - positions, RUN_TOKENS), batch.slots[owners], positions
        )
        present, first_runs, run_counts = np.unique(owners, return_index=True, return_counts=True)
        which, tile = spread(np.arange(len(present)), -(-batch.counts[present] // tile_tokens))
        row, done, first_keys = present[which], tile * tile_tokens, positions[first_runs[which]]
        counts = np.minimum(batch.counts[row] - done, tile_tokens)
        offsets = batch.starts[row] + done - first_keys
        keys = np.minimum(offsets + counts, run_counts[which] * RUN_TOKENS)
        # The longest work starts first. Tiles that lie before the piece have none.
        order = np.argsort(-keys, kind="stable")[: (keys > 0).sum()]
        columns = counts, batch.first_tokens[row] + done, first_runs[which] * RUN_TOKENS, offsets, keys
        tiles = _entries(*(column[order] for column in (*columns, first_keys > 0)))
        pieces.append((runs, tiles))
    return pieces


def _entries(*columns: np.ndarray) -> np.ndarray:
    return np.array(columns, np.int32).T.ravel()
