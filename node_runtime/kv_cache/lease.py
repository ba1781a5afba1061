"""Holds a prompt's blocks, in every cache group, for the one node that will read them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Protocol

from node_runtime.kv_cache.manager import BlockTables, KVCacheManager, SequenceKV, all_blocks

# A reader that renews but copies nothing keeps the blocks for this many lease times at most.
STALL_TERMS = 3


class LeasedPrefill(Protocol):
    kv: SequenceKV
    prompt_length: int
    computed: int

    @property
    def ended(self) -> bool: ...


class Lease:
    """Holds each block from the moment that it is finished until the lease ends. It never starts again."""

    def __init__(
        self,
        kv_cache: KVCacheManager,
        seconds: float,
        clock: Callable[[], float],
        waits_for_reader: bool = False,
    ) -> None:
        self.seconds = seconds
        self.tables: BlockTables = [[] for _ in kv_cache.groups]  # as far as the prompt is finished
        self.complete = False
        self.claimed = False
        self.ended = False
        self.on_offer: Callable[[], None] | None = None
        self._kv_cache = kv_cache
        self._clock = clock
        self._waits_for_reader = waits_for_reader
        # There is no deadline until the prefill ends or a reader comes.
        self._deadline = math.inf
        self._reader_has = 0
        self._progress_at = 0.0

    @property
    def num_blocks(self) -> int:
        """The length of each table."""
        return len(self.tables[0])

    @property
    def blocks(self) -> list[int]:
        return all_blocks(self.tables)

    def follow(self, sequence: LeasedPrefill) -> None:
        """Offers the blocks that the prefill has finished since the last call."""
        if self.ended or self.complete:
            return
        if sequence.ended:
            self.end()
        else:
            self.offer(sequence.kv, sequence.computed, sequence.computed >= sequence.prompt_length)

    def offer(self, kv: SequenceKV, tokens: int, complete: bool) -> None:
        """Holds the blocks of the first `tokens`. A partial block counts only if the lease is complete."""
        kv_cache, held = self._kv_cache, self.num_blocks
        if self._reader_has >= held:
            self._progress_at = self._clock()  # until now there was nothing to copy
        finished = kv_cache.table_length(tokens) if complete else tokens // kv_cache.block_size
        for table, source in zip(self.tables, kv.tables, strict=True):
            kv_cache.pool.hold(source[held:finished])
            table += source[held:finished]
        self.complete = complete
        if self.complete and not (self.claimed or self._waits_for_reader):
            self._deadline = self._clock() + self.seconds
        if self.on_offer:
            self.on_offer()

    def claim(self, first_block: int) -> bool:
        if self.claimed or not self.holds():
            return False
        self.claimed = True
        self._progress_at = self._clock()
        self.renew(first_block)
        return True

    def renew(self, reader_has: int) -> None:
        """`reader_has` counts the prompt's leading blocks that the reader no longer needs."""
        if not self.holds():
            return
        now = self._clock()
        awaits_prefill = reader_has >= self.num_blocks and not self.complete
        if awaits_prefill or reader_has > self._reader_has:
            self._progress_at = now
        self._reader_has = max(self._reader_has, reader_has)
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
            self.tables = [[] for _ in self.tables]
