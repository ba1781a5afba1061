"""What the router knows of a node: numbers only, so that routing can be tested and simulated."""

from __future__ import annotations

import bisect
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Work:
    """What one request asks of a node."""

    prefill_tokens: int = 0
    streams: int = 0
    context_tokens: int = 0
    blocks: int = 0


@dataclass(eq=False, slots=True)
class NodeView:
    epoch: int
    block_size: int
    max_model_len: int
    max_num_seqs: int
    # As the node last reported them.
    unpinned_blocks: int = 0
    blocks_in_use: int = 0
    cached_keys: set[int] = field(default_factory=set)
    # The epochs of the nodes that it can pull from.
    sources: set[int] = field(default_factory=set)
    # Work sent to it and not finished. Unlike a heartbeat, this is never behind a burst.
    prefill_tokens: int = 0
    streams: int = 0
    context_tokens: int = 0
    claimed_blocks: int = 0
    last_chosen: int = 0

    @property
    def token_limit(self) -> int:
        """The longest sequence that it could finish alone."""
        return min(self.max_model_len, self.unpinned_blocks * self.block_size)

    @property
    def spare_blocks(self) -> int:
        return self.unpinned_blocks - max(self.blocks_in_use, self.claimed_blocks)

    def cached_blocks(self, keys: list[int]) -> int:
        """A node evicts a prompt's last blocks first, so a binary search finds the end of what it has."""
        cached = self.cached_keys
        if not keys or keys[0] not in cached:
            return 0
        return bisect.bisect_left(keys, True, key=lambda key: key not in cached)

    def add(self, work: Work, times: int = 1) -> None:
        self.prefill_tokens += times * work.prefill_tokens
        self.streams += times * work.streams
        self.context_tokens += times * work.context_tokens
        self.claimed_blocks += times * work.blocks

    def remove(self, work: Work) -> None:
        self.add(work, -1)
