"""How many of the pool's blocks a sequence takes, in all cache groups together."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Protocol

# A prefill is sure of window blocks for a chunk of this size. It takes more while the pool can spare them.
ASSURED_CHUNK_TOKENS = 256
# Stands for the length of a sequence that the pool does not limit.
_ANY_LENGTH = 1 << 30


class GroupShape(Protocol):
    """A node's cache group, or its description in a layout or a cost profile."""

    @property
    def window(self) -> int: ...

    @property
    def state_blocks(self) -> int: ...


def first_live_block(window: int, tokens: int, block_size: int) -> int:
    """The first table entry that is kept once `tokens` are computed. The last can be computed again."""
    return max(0, tokens - window) // block_size if window else 0


class CacheSizes:
    def __init__(self, groups: Sequence[GroupShape], block_size: int) -> None:
        self.groups = groups
        self.block_size = block_size
        self.windows = [group.window for group in groups if group.window]
        self.state_blocks = sum(group.state_blocks for group in groups)
        self.paged_groups = len(groups) - bool(self.state_blocks)
        self.full_groups = self.paged_groups - len(self.windows)

    def table_length(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def entry_blocks(self, group: int) -> int:
        """The blocks that one key stands for in a group."""
        return self.groups[group].state_blocks or 1

    def window_span(self, window: int) -> int:
        """The blocks of one group that a prefill needs to go on: its window, one behind it, and a chunk."""
        return self.table_length(window) + 1 + self.table_length(ASSURED_CHUNK_TOKENS)

    def blocks_held(self, tokens: int, first_block: int = 0) -> int:
        """What a sequence keeps once `tokens` are computed. Pages before `first_block` are not counted."""
        length = self.table_length(tokens)
        blocks = self.state_blocks + self.full_groups * max(0, length - first_block)
        for window in self.windows:
            blocks += max(0, length - max(first_live_block(window, tokens, self.block_size), first_block))
        return blocks

    def blocks_for(self, tokens: int) -> int:
        """Enough to compute `tokens` alone, while it also holds the window and the state of a prefix hit."""
        length = self.table_length(tokens)
        blocks = self.full_groups * length + 2 * self.state_blocks
        for window in self.windows:
            blocks += min(length, self.table_length(window) + 1 + self.window_span(window))
        return blocks

    def tokens_in(self, blocks: int) -> int:
        """The longest sequence that fits so many blocks."""
        if self.full_groups == len(self.groups):
            return blocks // self.full_groups * self.block_size
        lengths = range(self.block_size, _ANY_LENGTH + 1, self.block_size)
        return bisect.bisect_right(lengths, blocks, key=self.blocks_for) * self.block_size
