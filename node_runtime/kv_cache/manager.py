"""Gives sequences their KV blocks: prefix hits, growth, forks and copy-on-write, in every cache group.

Callers speak of tokens. A count of blocks here is a count of the pool's blocks, over all groups. This file
handles the groups that keep every token, and calls on `windows` and `states` if the model has those.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from kvrelay_common.cache_sizes import CacheSizes
from kvrelay_proto.block_hash import extend_keys
from node_runtime.kv_cache.block_pool import BlockPool, HybridBlockPool
from node_runtime.kv_cache.groups import CacheGroup
from node_runtime.kv_cache.sequence_kv import (
    ON_DISK,
    ON_HOST,
    BlockTables,
    BlockWork,
    CachedSequence,
    PrefixHit,
    PrefixLookup,
    SequenceKV,
    all_blocks,
    live_blocks,
)
from node_runtime.kv_cache.states import RecurrentStates
from node_runtime.kv_cache.tiers import CacheTiers
from node_runtime.kv_cache.windows import SlidingWindows


class KVCacheManager:
    """Methods that take blocks do not check for room. Compare their `blocks_to_…` with `available` first."""

    def __init__(self, groups: Sequence[CacheGroup], num_blocks: int, block_size: int) -> None:
        self.groups = groups
        self.block_size = block_size
        self.sizes = sizes = CacheSizes(groups, block_size)
        self.is_hybrid = sizes.full_groups < len(groups)
        self.windows: SlidingWindows | None = None
        self.states: RecurrentStates | None = None
        self.tiers: CacheTiers | None = None
        self.pool = pool = self._new_pool(num_blocks)
        if isinstance(pool, HybridBlockPool):
            self.windows = SlidingWindows(sizes, pool) if sizes.windows else None
            self.states = RecurrentStates(sizes, pool) if sizes.state_blocks else None
        self._full = sizes.full_groups
        self._paged = sizes.paged_groups
        self._fork_reserves = 0

    def add_tiers(self, has_host: bool, disk_batch_blocks: int = 0) -> CacheTiers:
        """The host tier starts with no blocks, and grows. Without `disk_batch_blocks` there is no disk."""
        host = self._new_pool(0) if has_host else None
        self.tiers = CacheTiers(self.sizes, self.pool, host, disk_batch_blocks)
        return self.tiers

    def _new_pool(self, blocks: int) -> BlockPool:
        sizes = self.sizes
        if not self.is_hybrid:
            return BlockPool(blocks, self.block_size, sizes.paged_groups)
        announced = sizes.full_groups or sizes.paged_groups
        return HybridBlockPool(blocks, self.block_size, sizes.paged_groups, announced)

    @property
    def available(self) -> int:
        return self.pool.available - self._fork_reserves - (self.windows.reserved if self.windows else 0)

    # Admission

    def hash_blocks(self, sequence: CachedSequence) -> None:
        """Hashes all of its full blocks, so that a later call need not."""
        self._keys(sequence, len(sequence.tokens) // self.block_size)

    def find_hit(self, sequence: CachedSequence, max_tokens: int) -> PrefixHit:
        """In the pool and its tiers. Staging is not loaded from the disk, because that can fail."""
        is_staging = sequence.is_staging
        if not self.tiers:
            return self._find_hit(self.pool, sequence, max_tokens, is_staging)
        cached = self.tiers.lookup(with_disk=not (is_staging or sequence.kv.skips_disk))
        hit = self._find_hit(cached, sequence, max_tokens, is_staging)
        blocks = hit.blocks
        if min(blocks, default=0) >= 0:
            return hit
        return hit._replace(
            blocks=[block for block in blocks if block >= 0],
            host_blocks=blocks.count(ON_HOST),
            disk_blocks=blocks.count(ON_DISK),
        )

    def _find_hit(
        self, cached: PrefixLookup, sequence: CachedSequence, max_tokens: int, is_staging: bool
    ) -> PrefixHit:
        size = self.block_size
        if is_staging and self.states:  # its state is always transferred, so something must be left to pull
            max_tokens = min(max_tokens, len(sequence.tokens) - 1) if self._paged else 0
        length = max_tokens // size
        keys, tables = self._keys(sequence, length), []
        for number in range(self._full):
            tables.append(cached.leading(number, keys[:length]))
            length = len(tables[-1])
        branch = length * size if self._full else 0
        if not is_staging:
            length = self._longest_resumable(cached, keys, length)
        elif self.windows:
            length = self.windows.longest_staged(cached, keys, length, len(sequence.tokens))
        tables = [table[:length] for table in tables]
        if self.windows:
            tables += self.windows.hit_tables(
                cached, keys, length, len(sequence.tokens) if is_staging else length * size
            )
        if self.states:
            tables.append(
                cached.blocks_of(self._paged, keys[length - 1]) if length and not is_staging else []
            )
        return PrefixHit(length * size, all_blocks(tables), tables, branch, is_staging)

    def new_blocks(self, tokens: int, hit: PrefixHit) -> int:
        """The blocks that `allocate` takes or sets aside, besides the hit's that are in the pool."""
        blocks = hit.blocks_to_load + self._full * self.sizes.table_length(tokens - hit.tokens)
        if self.windows:
            blocks += self.windows.blocks_to_allocate(tokens, hit)
        return blocks + (self.sizes.state_blocks if tokens > hit.tokens else 0)

    def blocks_to_allocate(self, tokens: int, hit: PrefixHit) -> int:
        """How far `available` falls in `allocate`."""
        return self.new_blocks(tokens, hit) + self.pool.count_unheld(hit.blocks)

    def blocks_freed_by(self, holders: Iterable[SequenceKV], kept: PrefixHit) -> int:
        """How far `available` would rise if these were freed, without the blocks of `kept`."""
        holders = list(holders)
        freed = self.pool.freed_by(kv.blocks for kv in holders).difference(kept.blocks)
        return len(freed) + sum(kv.reserved for kv in holders)

    def allocate(self, kv: SequenceKV, tokens: int, hit: PrefixHit) -> None:
        """Holds the hit's blocks, has those in a tier loaded, and makes sure of blocks for the rest."""
        self.pool.hold(hit.blocks)
        if self.tiers and hit.blocks_to_load:
            self.tiers.load(kv, hit)
        kv.tables, kv.capacity, kv.cached, kv.changed_from = hit.tables, hit.tokens, hit.tokens, 0
        kv.hit_tokens, kv.branch_tokens = hit.tokens, hit.branch_tokens
        if self.windows:
            self.windows.allocate(kv, tokens, hit)
        if self.states:
            self.states.allocate(kv, tokens)
        self.grow(kv, tokens)

    def blocks_to_fork(self, choices: int) -> int:
        """What the first step of so many choices copies, if that includes a state for each."""
        return choices * (self.sizes.state_blocks + self._paged) if self.states and choices > 1 else 0

    def reserve_for_forks(self, kv: SequenceKV, blocks: int) -> None:
        """Sets so many blocks aside until it forks. From then on, `blocks_to_copy` counts them."""
        self._fork_reserves += blocks - kv.fork_reserve
        kv.fork_reserve = blocks

    def fork(self, parent: SequenceKV, child: SequenceKV, tokens: int) -> None:
        """Shares the KV of the parent's first `tokens`. Either one copies a shared block before writing.

        A state is shared as it is, so it must be that of exactly `tokens`.
        """
        length = self.sizes.table_length(tokens)
        child.tables = [table[:length] for table in parent.tables[: self._paged]]
        child.keys = parent.keys[:]
        child.capacity, child.changed_from = length * self.block_size, 0
        child.cached = min(parent.cached, tokens - tokens % self.block_size)
        child.hit_tokens, child.branch_tokens = parent.hit_tokens, parent.branch_tokens
        if self.windows:
            self.windows.fork(parent, child)
        if self.states:
            self.states.fork(parent, child)
        self.pool.hold(child.blocks)
        self.reserve_for_forks(parent, 0)
        parent.shares_tail = child.shares_tail = True

    def free(self, kv: SequenceKV) -> None:
        blocks = kv.blocks
        self.reserve_for_forks(kv, 0)
        if self.tiers:
            self.tiers.note_use(kv)
        if self.windows and kv.windows:
            self.windows.free(kv)
        if self.states and kv.state:
            self.states.free(kv)
        self.pool.release(blocks)
        kv.tables, kv.capacity, kv.cached, kv.shares_tail = [], 0, 0, False

    # Steps

    def blocks_to_grow(self, kv: SequenceKV, tokens: int) -> int:
        if tokens <= kv.capacity:
            return 0
        blocks = self._full * self.sizes.table_length(tokens - kv.capacity)
        return blocks + self.windows.blocks_to_grow(kv, tokens) if self.windows else blocks

    def grow(self, kv: SequenceKV, tokens: int) -> None:
        if tokens > kv.capacity:
            more = self.sizes.table_length(tokens - kv.capacity)
            for table in kv.tables[: self._full]:
                table += self.pool.allocate(more)
            if kv.changed_from is None:
                kv.changed_from = kv.capacity // self.block_size
            kv.capacity += more * self.block_size
            if self.windows:
                self.windows.grow(kv, tokens)

    def blocks_for_chunk(self, count: int) -> int:
        """The most that a hybrid model's chunk takes for its windows and for saving its state."""
        sizes = self.sizes
        return len(sizes.windows) * sizes.table_length(count) + sizes.state_blocks

    def fit_chunk(self, sequence: CachedSequence, count: int, spare: Callable[[], int]) -> int:
        """For a hybrid model: how many of `count` tokens the next row may have, which may be none.

        `spare` counts the blocks that nothing else needs.
        """
        end = sequence.scheduled + count
        if self.states:
            end = self.states.chunk_end(sequence, end)
        if self.windows:
            end = self.windows.extend(sequence.kv, end, spare)
        return end - sequence.scheduled

    def fit_drafts(self, sequence: CachedSequence, count: int, may_take: Callable[[int], bool]) -> int:
        """Takes blocks for as many of `count` drafts as it can, after the next token. Returns how many."""
        kv, first = sequence.kv, sequence.scheduled + 1
        if kv.shares_tail:
            return 0
        end = self.states.drafts_end(sequence, first + count) if self.states else first + count
        if end > kv.capacity and not may_take(self.blocks_to_grow(kv, end)):
            end = kv.capacity
        self.grow(kv, end)
        return max(0, (self.windows.extend(kv, end, lambda: 0) if self.windows else end) - first)

    def prepare_row(
        self, sequence: CachedSequence, count: int, work: BlockWork, spare: Callable[[], int]
    ) -> None:
        """For a hybrid model: readies the windows and the state for the sequence's next `count` tokens.

        A single token needs this only at the start of a block.
        """
        kv, start, size = sequence.kv, sequence.scheduled, self.block_size
        end = start + count
        if self.windows and not start % size:  # a stream's next block; a chunk has its blocks already
            self.windows.extend(kv, end, spare)
        if self.states:
            self.states.prepare_row(sequence, work, spare)
            # The block may have held a state, whose bytes can read as NaN in a kernel that loads whole pages.
            # A row that follows rejected drafts ends sooner than planned, so it may fill none of its blocks.
            first = max(self.sizes.table_length(start), 0 if sequence.unverified else end // size)
            for table in kv.tables[: self._paged]:
                work.zeroed += table[first : self.sizes.table_length(end)]

    def blocks_to_copy(self, kv: SequenceKV, position: int) -> int:
        return len(self._shared_entries(kv, position)) if kv.shares_tail else 0

    def copy_on_write(self, kv: SequenceKV, position: int, work: BlockWork) -> None:
        """Makes `position` and the state writable, by copies that the step makes first."""
        for table, index in self._shared_entries(kv, position):
            (target,) = self.pool.allocate(1)
            work.copies.append((table[index], target))
            work.held.append(table[index])
            table[index] = target
            kv.changed_from = index if kv.changed_from is None else min(kv.changed_from, index)
        kv.shares_tail = False

    def take_table_changes(self, kv: SequenceKV) -> list[tuple[int, list[int], int]]:
        """The table entries that the model runner lacks: the first index, the blocks and the group."""
        index, kv.changed_from = kv.changed_from or 0, None
        if not self.is_hybrid:
            return [(index, table[index:], group) for group, table in enumerate(kv.tables)]
        firsts = [(group, index) for group in range(self._full)]
        if self.windows:
            firsts += self.windows.take_changes(kv, index)
        if self.states and not index:
            firsts.append((self._paged, 0))
        return [(first, blocks, group) for group, first in firsts if (blocks := kv.tables[group][first:])]

    def taint(self, kv: SequenceKV, start: int, end: int) -> None:
        """These positions may hold NaN, so their blocks are zeroed before anyone else gets them."""
        for table in kv.tables[: self._paged]:
            self.pool.taint(table[start // self.block_size : self.sizes.table_length(end)])

    def discard(self, kv: SequenceKV) -> None:
        """For a sequence that computed NaN. A corrupt block that it read must not fail later requests too."""
        self.pool.discard(kv.blocks)
        if self.tiers:
            self.tiers.discard(kv)
        if self.windows:
            self.windows.discard(kv)
        if self.states:
            self.states.discard(kv)

    def zero_dirty_blocks(self, work: BlockWork) -> None:
        """Has the step zero the tainted blocks that everyone has released."""
        work.zeroed += (blocks := self.pool.take_dirty())
        work.held += blocks

    def finish_step(self, work: BlockWork) -> None:
        """Call it once failed rows have had `computed` set back, and before their sequences are freed."""
        if self.states:
            for save in work.saves:
                self._keys(save.sequence, save.position // self.block_size)
                self.states.finish_save(save)
        self.pool.release(work.held)

    # The prefix cache

    def cache_blocks(self, sequence: CachedSequence, tokens: int) -> None:
        """Offers the prefix cache the full blocks among the first `tokens`, whose KV must be final.

        Windows move on to there.
        """
        kv, size = sequence.kv, self.block_size
        first, full = kv.cached // size, tokens // size
        if full > first:
            keys = self._keys(sequence, full)
            for group, table in enumerate(kv.tables[: self._full]):
                self.pool.cache_all(group, table[first:full], keys[first:full])
            kv.cached = full * size
            if self.windows:
                self.windows.slide(kv, tokens, sequence.prompt_length)
            if self.states:
                self.states.advance(sequence, tokens)

    def pin(self, sequence: CachedSequence) -> list[int]:
        """Pins a computed sequence's full blocks, or the equal blocks that the cache had first.

        With states, the sequence must end at a block's edge.
        """
        kv = sequence.kv
        kv.cached = 0  # such an equal block may have been evicted since
        if kv.windows:
            kv.windows.cached = 0
        self.cache_blocks(sequence, len(sequence.tokens))
        blocks = self._find_hit(self.pool, sequence, len(sequence.tokens), is_staging=False).blocks
        self.pool.pin(blocks)
        return blocks

    def unpin(self, blocks: list[int]) -> None:
        self.pool.unpin(blocks)

    # Hand-offs

    def resumable_tokens(self, sequence: CachedSequence) -> int:
        """How far it could resume without a transfer, even if it is staging."""
        cached = self.tiers.lookup(with_disk=True) if self.tiers else self.pool
        return self._find_hit(cached, sequence, len(sequence.tokens), is_staging=False).tokens

    def keep_fetched(self, staging: CachedSequence) -> None:
        """For confirmed staging that ends at a block's edge and will not run. A hit on it comes next."""
        kv = staging.kv
        if self.states:
            key = kv.keys[len(staging.tokens) // self.block_size - 1]
            self.pool.cache_entries([((self._paged, key), kv.tables[-1])])
        self.pool.count_hit(kv.blocks)

    def can_lend(self, kv: SequenceKV, tokens: int) -> bool:
        """False for merged KV that stepped back by a token, if its windows then began in an earlier block."""
        return not self.windows or self.windows.holds_windows_at(kv, tokens)

    def blocks_from(self, tables: BlockTables, first_block: int) -> BlockTables:
        """What a hand-off moves in each group: the live pages from `first_block` on, and the whole state."""
        pages = [live_blocks(table, first_block) for table in tables[: self._paged]]
        return pages + [table[:] for table in tables[self._paged :]]

    def _keys(self, sequence: CachedSequence, blocks: int) -> list[bytes]:
        extend_keys(sequence.kv.keys, sequence.root_key, sequence.tokens, self.block_size, blocks)
        return sequence.kv.keys

    def _longest_resumable(self, cached: PrefixLookup, keys: list[bytes], length: int) -> int:
        """The state and every window must be cached at the same block."""
        while True:
            if self.states:
                length = self.states.longest_resumable(cached, keys, length)
            if not self.windows or (bound := self.windows.longest_resumable(cached, keys, length)) == length:
                return length
            length = bound

    def _shared_entries(self, kv: SequenceKV, position: int) -> list[tuple[list[int], int]]:
        index, is_writable = position // self.block_size, self.pool.is_writable
        entries = [(table, index) for table in kv.tables[: self._paged] if index < len(table)]
        entries += [(table, at) for table in kv.tables[self._paged :] for at in range(len(table))]
        return [(table, at) for table, at in entries if not is_writable(table[at])]
