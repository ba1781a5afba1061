"""Holds a prompt's blocks, in every cache group, for the one node that will read them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Protocol

from kvrelay_common.cache_sizes import first_live_block
from node_runtime.kv_cache.manager import KVCacheManager
from node_runtime.kv_cache.sequence_kv import NO_BLOCK, BlockTables, SequenceKV, all_blocks

# A reader that renews but copies nothing keeps the blocks for this many lease times at most.
STALL_TERMS = 3


class LeasedPrefill(Protocol):
    kv: SequenceKV
    prompt_length: int
    computed: int

    @property
    def ended(self) -> bool: ...


class Lease:
    """Holds each block from the moment that it is finished until the lease ends. It never starts again.

    Of a window it holds only the blocks that are live at the prompt's end, and it holds the state last.
    """

    def __init__(
        self,
        kv_cache: KVCacheManager,
        seconds: float,
        clock: Callable[[], float],
        waits_for_reader: bool = False,
    ) -> None:
        self.seconds = seconds
        self.tables: BlockTables = [[] for _ in kv_cache.groups]  # as far as the prompt is finished
        self.num_blocks = 0  # the length of each table of pages
        self.complete = False
        self.claimed = False
        self.ended = False
        self.on_offer: Callable[[], None] | None = None
        self._kv_cache = kv_cache
        self._clock = clock
        self._waits_for_reader = waits_for_reader
        # There is no deadline until the prefill ends or a reader comes.
        self._deadline = math.inf
        self._first_block = 0  # the reader has the pages before it
        self._to_copy = 0  # the blocks that it has been offered, in all groups
        self._copied = 0
        self._progress_at = 0.0

    @property
    def blocks(self) -> list[int]:
        return all_blocks(self.tables)

    def blocks_to_copy(self, first_block: int) -> BlockTables:
        """By group, for a reader that has the pages before `first_block`. Each list grows only at its end."""
        return self._kv_cache.blocks_from(self.tables, first_block)

    def follow(self, sequence: LeasedPrefill) -> None:
        """Offers the blocks that the prefill has finished since the last call."""
        if self.ended or self.complete:
            return
        if sequence.ended:
            self.end()
        else:
            self.offer(sequence.kv, sequence.computed, sequence.prompt_length)

    def offer(self, kv: SequenceKV, tokens: int, total: int) -> None:
        """Holds the blocks of the first `tokens` of `total`. A partial block counts only at the end.

        No step may then be in flight that takes a state beyond `total`.
        """
        kv_cache, held, size = self._kv_cache, self.num_blocks, self._kv_cache.block_size
        if self._copied >= self._to_copy:
            self._progress_at = self._clock()  # until now there was nothing to copy
        self.complete = tokens >= total
        self.num_blocks = finished = kv_cache.sizes.table_length(tokens) if self.complete else tokens // size
        for group, table, source in zip(kv_cache.groups, self.tables, kv.tables, strict=True):
            if kv_cache.states and group.state_blocks:
                blocks = kv_cache.states.current(kv) if self.complete else []
            else:
                first = min(max(held, first_live_block(group.window, total, size)), finished)
                table += [NO_BLOCK] * (first - held)
                blocks = source[first:finished]
            kv_cache.pool.hold(blocks)
            table += blocks
        self._count_offered()
        if self.complete and not (self.claimed or self._waits_for_reader):
            self._deadline = self._clock() + self.seconds
        if self.on_offer:
            self.on_offer()

    def claim(self, first_block: int) -> bool:
        if self.claimed or not self.holds():
            return False
        self.claimed = True
        self._first_block, self._progress_at = first_block, self._clock()
        self._count_offered()
        self.renew(0)
        return True

    def renew(self, copied: int) -> None:
        """`copied` counts the blocks that the reader has copied, in all groups."""
        if not self.holds():
            return
        now = self._clock()
        awaits_prefill = copied >= self._to_copy and not self.complete
        if awaits_prefill or copied > self._copied:
            self._progress_at = now
        self._copied = max(self._copied, copied)
        self._deadline = min(now + self.seconds, self._progress_at + STALL_TERMS * self.seconds)

    def is_whole(self) -> bool:
        """Whether it has held every block until now, so that a finished read counts."""
        return self.holds() and self.complete

    def holds(self) -> bool:
        """Whether the lease is still valid. One that is overdue ends here."""
        if self._clock() >= self._deadline:
            self.end()
        return not self.ended

    def end(self) -> None:
        if not self.ended:
            self.ended, self.on_offer = True, None
            self._kv_cache.pool.release(self.blocks)
            self.tables, self.num_blocks = [[] for _ in self.tables], 0

    def _count_offered(self) -> None:
        self._to_copy = sum(map(len, self.blocks_to_copy(self._first_block)))
