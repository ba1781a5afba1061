"""Gives sequences their KV blocks: prefix hits, growth, forks and copy-on-write, in every cache group.

Callers speak of tokens. A count of blocks here is a count of the pool's blocks, over all groups.
"""

from __future__ import annotations

import functools
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kvrelay_proto.block_hash import extend_keys
from node_runtime.kv_cache.block_pool import BlockPool
from node_runtime.kv_cache.groups import CacheGroup

BlockTables = list[list[int]]  # one table a group


def all_blocks(tables: BlockTables) -> list[int]:
    """In the order of their tokens, so that a release frees the tail of every group first."""
    if len(tables) == 1:
        return tables[0][:]
    return [block for column in zip(*tables, strict=True) for block in column]


@dataclass(eq=False, slots=True)
class SequenceKV:
    """One sequence's part of the cache."""

    keys: list[bytes] = field(default_factory=list)  # of its leading full blocks, as far as they are hashed
    tables: BlockTables = field(default_factory=list)  # empty while it holds nothing
    capacity: int = 0  # the tokens that the tables have room for
    cached: int = 0  # the tokens of the leading blocks that the prefix cache has been offered
    shares_tail: bool = False  # the next block that it writes may belong to other sequences too
    changed_from: int | None = None  # the first table entry that the model runner does not have yet

    @property
    def blocks(self) -> list[int]:
        return all_blocks(self.tables)


class CachedSequence(Protocol):
    """What the manager needs to know of a sequence."""

    tokens: array[int]
    root_key: bytes
    kv: SequenceKV


class PrefixHit(NamedTuple):
    """The longest prefix that every group can resume from. It is valid until the next allocation."""

    tokens: int
    blocks: list[int]
    tables: BlockTables


class KVCacheManager:
    """Methods that take blocks do not check for room. Compare their `blocks_to_…` with `available` first."""

    def __init__(self, groups: Sequence[CacheGroup], num_blocks: int, block_size: int) -> None:
        self.groups = groups
        self.block_size = block_size
        self.pool = BlockPool(num_blocks, block_size, len(groups))

    # Sizes

    @property
    def available(self) -> int:
        return self.pool.available

    def table_length(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def blocks_for(self, tokens: int) -> int:
        return len(self.groups) * self.table_length(tokens)

    def tokens_in(self, blocks: int) -> int:
        """The longest sequence that fits so many blocks."""
        return blocks // len(self.groups) * self.block_size

    # Admission

    def hash_blocks(self, sequence: CachedSequence) -> None:
        """Hashes all of its full blocks, so that a later call need not."""
        self._keys(sequence, len(sequence.tokens) // self.block_size)

    def find_hit(self, sequence: CachedSequence, max_tokens: int) -> PrefixHit:
        length = max_tokens // self.block_size
        keys, tables = self._keys(sequence, length), []
        for number in range(len(self.groups)):
            cached = self.pool.lookup(number, keys[:length])
            tables.append(list(iter(functools.partial(next, cached, None), None)))
            length = len(tables[-1])
        tables = [table[:length] for table in tables]
        return PrefixHit(length * self.block_size, all_blocks(tables), tables)

    def blocks_to_allocate(self, tokens: int, hit: PrefixHit) -> int:
        """How far `available` falls in `allocate`."""
        return self.blocks_for(tokens - hit.tokens) + self.pool.count_unheld(hit.blocks)

    def blocks_freed_by(self, holders: Iterable[SequenceKV], kept: PrefixHit) -> int:
        """How far `available` would rise if these were freed, without the blocks of `kept`."""
        return len(self.pool.freed_by(kv.blocks for kv in holders).difference(kept.blocks))

    def allocate(self, kv: SequenceKV, tokens: int, hit: PrefixHit) -> None:
        """Holds the hit's blocks, and new blocks for the rest of `tokens`."""
        self.pool.hold(hit.blocks)
        kv.tables, kv.capacity, kv.cached, kv.changed_from = hit.tables, hit.tokens, hit.tokens, 0
        self.grow(kv, tokens)

    def fork(self, parent: SequenceKV, child: SequenceKV, tokens: int) -> None:
        """Shares the KV of the parent's first `tokens`. Either one copies a shared block before writing."""
        length = self.table_length(tokens)
        child.tables = [table[:length] for table in parent.tables]
        self.pool.hold(child.blocks)
        child.keys = parent.keys[:]
        child.capacity, child.changed_from = length * self.block_size, 0
        child.cached = min(parent.cached, tokens - tokens % self.block_size)
        parent.shares_tail = child.shares_tail = True

    def free(self, kv: SequenceKV) -> None:
        self.pool.release(kv.blocks)
        kv.tables, kv.capacity, kv.cached, kv.shares_tail = [], 0, 0, False

    # Steps

    def blocks_to_grow(self, kv: SequenceKV, tokens: int) -> int:
        return self.blocks_for(tokens - kv.capacity) if tokens > kv.capacity else 0

    def grow(self, kv: SequenceKV, tokens: int) -> None:
        if tokens > kv.capacity:
            more = self.table_length(tokens - kv.capacity)
            for table in kv.tables:
                table += self.pool.allocate(more)
            if kv.changed_from is None:
                kv.changed_from = kv.capacity // self.block_size
            kv.capacity += more * self.block_size

    def blocks_to_copy(self, kv: SequenceKV, position: int) -> int:
        return len(self._shared_tables(kv, position)) if kv.shares_tail else 0

    def copy_on_write(self, kv: SequenceKV, position: int) -> list[tuple[int, int]]:
        """Makes `position` writable, and returns the (source, target) blocks that the step must copy first.

        The sources stay held until `finish_step`.
        """
        index, copies = position // self.block_size, []
        for table in self._shared_tables(kv, position):
            (target,) = self.pool.allocate(1)
            copies.append((table[index], target))
            table[index] = target
            kv.changed_from = index if kv.changed_from is None else min(kv.changed_from, index)
        kv.shares_tail = False
        return copies

    def taint(self, kv: SequenceKV, start: int, end: int) -> None:
        """These positions may hold NaN, so their blocks are zeroed before anyone else gets them."""
        for table in kv.tables:
            self.pool.taint(table[start // self.block_size : self.table_length(end)])

    def discard(self, kv: SequenceKV) -> None:
        """For a sequence that computed NaN. A corrupt block that it read must not fail later requests too."""
        self.pool.discard(kv.blocks)

    def take_blocks_to_zero(self) -> list[int]:
        """They stay held until `finish_step`."""
        return self.pool.take_dirty()

    def finish_step(self, copies: list[tuple[int, int]], zeroed: list[int]) -> None:
        self.pool.release([source for source, _ in copies] + zeroed)

    # The prefix cache

    def cache_blocks(self, sequence: CachedSequence, tokens: int) -> None:
        """Offers the prefix cache the full blocks among the first `tokens`, whose KV must be final."""
        kv, size = sequence.kv, self.block_size
        first, full = kv.cached // size, tokens // size
        if full > first:
            keys = self._keys(sequence, full)
            for group, table in enumerate(kv.tables):
                for index in range(first, full):
                    self.pool.cache(group, table[index], keys[index])
            kv.cached = full * size

    def pin(self, sequence: CachedSequence) -> list[int]:
        """Pins a computed sequence's full blocks, or the equal blocks that the cache had first."""
        sequence.kv.cached = 0  # such an equal block may have been evicted since
        self.cache_blocks(sequence, len(sequence.tokens))
        blocks = self.find_hit(sequence, len(sequence.tokens)).blocks
        self.pool.pin(blocks)
        return blocks

    def unpin(self, blocks: list[int]) -> None:
        self.pool.unpin(blocks)

    def _keys(self, sequence: CachedSequence, blocks: int) -> list[bytes]:
        extend_keys(sequence.kv.keys, sequence.root_key, sequence.tokens, self.block_size, blocks)
        return sequence.kv.keys

    def _shared_tables(self, kv: SequenceKV, position: int) -> BlockTables:
        if position >= kv.capacity:
            return []
        return [table for table in kv.tables if not self.pool.is_writable(table[position // self.block_size])]
