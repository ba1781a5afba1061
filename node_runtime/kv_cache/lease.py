"""A loan of a prompt's blocks to the one node that will read them."""

from __future__ import annotations

import math
from collections.abc import Callable

from node_runtime.kv_cache.block_pool import BlockPool
from node_runtime.scheduler.sequence import Sequence, State

# A reader that renews but copies nothing keeps the blocks for this many lease times at most.
STALL_TERMS = 3


class Lease:
    """Holds each block from the moment that it is finished until the lease ends, which is for good."""

    def __init__(
        self, pool: BlockPool, seconds: float, clock: Callable[[], float], waits_for_reader: bool = False
    ) -> None:
        self.seconds = seconds
        self.blocks: list[int] = []  # the prompt's, as far as they are finished
        self.complete = False
        self.claimed = False
        self.ended = False
        self.on_offer: Callable[[], None] | None = None
        self._pool = pool
        self._clock = clock
        self._waits_for_reader = waits_for_reader
        # Nobody is late while the prefill runs and no reader has come.
        self._deadline = math.inf
        self._reader_has = 0
        self._progress_at = 0.0

    def follow(self, sequence: Sequence) -> None:
        """Takes in the blocks that the prefill has finished since the last call."""
        if self.ended or self.complete:
            return
        if sequence.state is State.ENDED:
            self.end()
            return
        complete = sequence.computed >= sequence.prompt_length
        finished = len(sequence.blocks) if complete else sequence.computed // self._pool.block_size
        self.offer(sequence.blocks[len(self.blocks) : finished], complete)

    def offer(self, blocks: list[int], complete: bool) -> None:
        if self._reader_has >= len(self.blocks):
            self._progress_at = self._clock()  # until now there was nothing to copy
        self._pool.hold(blocks)
        self.blocks += blocks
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
        awaits_prefill = reader_has >= len(self.blocks) and not self.complete
        if awaits_prefill or reader_has > self._reader_has:
            self._progress_at = now
        self._reader_has = max(self._reader_has, reader_has)
        self._deadline = min(now + self.seconds, self._progress_at + STALL_TERMS * self.seconds)

    def is_whole(self) -> bool:
        """Whether it has held every block until now, so that a finished read counts."""
        return self.holds() and self.complete

    def holds(self) -> bool:
        """Whether the lease is still on. One that is overdue ends here."""
        if self._clock() >= self._deadline:
            self.end()
        return not self.ended

    def end(self) -> None:
        if not self.ended:
            self.ended, self.on_offer = True, None
            self._pool.release(self.blocks)
            self.blocks = []
