"""The few sizes to which steps are padded, so that each can be prepared before serving."""

from __future__ import annotations

import bisect

from node_runtime.models.forward_batch import StepSize
from node_runtime.platforms.cuda.step_inputs import StepShape

# A larger step keeps the device busy for longer than the host needs to launch the next.
MOST_GRAPHED_TOKENS = 1280
# Each prefilling row may end in a tile that is not full. A step with more of them runs without a graph.
_GRAPHED_PREFILL_ROWS = 32


def padded_sizes(largest: int) -> list[int]:
    """The sizes are close together while GEMMs are memory-bound, and then multiples of their tiles."""
    sizes = [1, 2, 4, 8, *range(16, 256, 16), *range(256, 512, 32), *range(512, largest, 128)]
    return [*(size for size in sizes if size < largest), largest]


def pad(size: int, sizes: list[int]) -> int:
    return sizes[bisect.bisect_left(sizes, size)]


class StepShapes:
    def __init__(
        self,
        max_tokens: int,
        max_rows: int,
        tile_tokens: int,
        chunk_tokens: int = 0,
        most_short: int = 0,
        row_tokens: int = 1,
        part_factor: int = 1,
    ) -> None:
        """`chunk_tokens` is the size of the recurrent layers' chunks, if the model has such layers.

        A step of short rows has up to `most_short` tokens, and the last two are as in StepShape.
        """
        self._row_tokens, self._part_factor = row_tokens, part_factor
        self.token_sizes = padded_sizes(max_tokens)
        self._decode_sizes = padded_sizes(min(max_rows, max_tokens))
        self._mixed_sizes = [size for size in self.token_sizes if size >= min(16, max_tokens)]
        self._short_sizes = [size for size in self.token_sizes if 1 < size <= most_short]
        self._max_rows = max_rows
        self._tile_tokens = tile_tokens
        self._chunk_tokens = chunk_tokens

    def graphed(self, prompts: bool = True) -> list[StepShape]:
        """Largest first, so that the later graphs reuse its memory."""
        decoding = [self.exactly(size, size, 0, 0) for size in self._decode_sizes]
        mixed = [self._mixed(size) for size in self._mixed_sizes if prompts and size <= MOST_GRAPHED_TOKENS]
        return sorted([*decoding, *mixed, *map(self.short, self._short_sizes)], reverse=True)

    def short(self, tokens: int) -> StepShape:
        """For streams with their drafts."""
        size = pad(tokens, self._short_sizes)
        pieces, rows = min(size, self._max_rows + size // self._row_tokens), min(size, self._max_rows)
        states = rows if self._chunk_tokens else 0
        return StepShape(size, pieces, 0, states, 0, self._row_tokens, self._part_factor)

    def holding(self, tokens: int, decode_rows: int, prefill_tiles: int, chunks: int = 0) -> StepShape:
        if not prefill_tiles:
            size = pad(tokens, self._decode_sizes)
            return self.exactly(size, size, 0, 0)
        shape = self._mixed(pad(tokens, self._mixed_sizes))
        fits = prefill_tiles <= shape.prefill_tiles and chunks <= shape.state_chunks
        if shape.tokens <= MOST_GRAPHED_TOKENS and fits:
            return shape
        return self.exactly(shape.tokens, decode_rows, prefill_tiles, chunks)

    def shared(self, largest: StepSize) -> StepShape | None:
        """A graphed shape that holds the step of each replica, if there is one."""
        if not largest.prefill_rows:
            return self.holding(largest.tokens, largest.tokens, 0)
        tokens = pad(largest.tokens, self._mixed_sizes)
        fits = tokens <= MOST_GRAPHED_TOKENS and largest.prefill_rows <= _GRAPHED_PREFILL_ROWS
        return self._mixed(tokens) if fits and not largest.avoids_graph else None

    def exactly(self, tokens: int, decode_rows: int, prefill_tiles: int, chunks: int) -> StepShape:
        states = (decode_rows, chunks) if self._chunk_tokens else (0, 0)
        return StepShape(tokens, decode_rows, prefill_tiles, *states, part_factor=self._part_factor)

    def _mixed(self, tokens: int) -> StepShape:
        rows = min(tokens, _GRAPHED_PREFILL_ROWS)
        chunks = self._chunk_tokens and tokens // self._chunk_tokens + rows
        return self.exactly(tokens, min(tokens, self._max_rows), tokens // self._tile_tokens + rows, chunks)
