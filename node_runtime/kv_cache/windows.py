"""The groups of sliding windows, which take blocks chunk by chunk and free those behind the window.

A prefill may not be preempted, so it must never lack window blocks. It therefore has a reserve, and each
block that it frees goes back to that reserve. Only a block that nobody else holds can, so until the tables
have their last block, a block enters the prefix cache only as it is freed.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import NamedTuple

from kvrelay_common.cache_sizes import CacheSizes, first_live_block
from node_runtime.kv_cache.block_pool import HybridBlockPool
from node_runtime.kv_cache.sequence_kv import (
    NO_BLOCK,
    BlockTables,
    PrefixHit,
    PrefixLookup,
    SequenceKV,
    WindowKV,
)

# The next turn may differ from a prompt in so many of its last tokens, and still find its window.
_PROMPT_MARGIN = 64


class _Window(NamedTuple):
    """The groups that have one size of window. They move together, so a step works out their bounds once."""

    tokens: int
    groups: range
    span: int  # as in CacheSizes.window_span


class SlidingWindows:
    def __init__(self, sizes: CacheSizes, pool: HybridBlockPool) -> None:
        self.reserved = 0  # for all sequences
        self._sizes = sizes
        self._pool = pool
        self._block_size = sizes.block_size
        self._numbers = range(sizes.full_groups, sizes.paged_groups)
        self._windows: list[_Window] = []
        for window, equal in itertools.groupby(sizes.windows):
            first = sizes.full_groups + sizes.windows.index(window)
            groups = range(first, first + len(list(equal)))
            self._windows.append(_Window(window, groups, sizes.window_span(window)))
        self._group_counts = [len(window.groups) for window in self._windows]
        # Otherwise a hit depends on windows alone, or on where states are saved, and any block may serve one.
        self._evicts_early = sizes.full_groups > 0 and not sizes.state_blocks

    # Prefix hits. Lengths are in blocks.

    def longest_resumable(self, cached: PrefixLookup, keys: list[bytes], length: int) -> int:
        """`length` if every window that ends there is cached, or else a bound on the longest such prefix."""
        for number, first in self._by_group(self._firsts(length * self._block_size)):
            for index in reversed(range(first, length)):
                if not cached.has(number, keys[index]):
                    return index
        return length

    def longest_staged(self, cached: PrefixLookup, keys: list[bytes], length: int, tokens: int) -> int:
        """The longest prefix, up to `length`, that lacks no block of the windows at `tokens`."""
        firsts = self._firsts(tokens)
        for number, first in self._by_group(firsts):
            length = min(length, first + len(cached.leading(number, keys[first:length])))
        return length if self._sizes.full_groups or length > min(firsts) else 0

    def hit_tables(self, cached: PrefixLookup, keys: list[bytes], length: int, tokens: int) -> BlockTables:
        """The cached blocks before `length` of the windows at `tokens`."""
        return [
            [NO_BLOCK] * first + cached.leading(number, keys[first:length])
            for number, first in self._by_group(self._firsts(tokens))
        ]

    # Taking blocks

    def blocks_to_allocate(self, tokens: int, hit: PrefixHit) -> int:
        length = self._sizes.table_length(tokens)
        if hit.is_staging:
            return sum(length - len(hit.tables[number]) for number in self._numbers)
        return self._total(self._reserve_for(length - hit.tokens // self._block_size))

    def allocate(self, kv: SequenceKV, tokens: int, hit: PrefixHit) -> None:
        """Staging gets the last window at once. Any other sequence gets its reserve from `grow`."""
        firsts = self._firsts(tokens if hit.is_staging else hit.tokens)
        kv.windows = WindowKV(firsts, [0] * len(firsts), cached=hit.tokens // self._block_size)
        if hit.is_staging:
            for table in self._tables(kv):
                table += self._pool.allocate(self._sizes.table_length(tokens) - len(table))

    def fork(self, parent: SequenceKV, child: SequenceKV) -> None:
        windows = _windows_of(parent)
        cached = min(windows.cached, child.cached // self._block_size)
        child.windows = WindowKV(windows.first[:], [0] * len(windows.first), cached)

    def blocks_to_grow(self, kv: SequenceKV, tokens: int) -> int:
        return self._total(self._grown_reserve(kv, tokens)) - kv.window_reserve

    def grow(self, kv: SequenceKV, tokens: int) -> None:
        self._set_reserve(kv, self._grown_reserve(kv, tokens))

    def extend(self, kv: SequenceKV, tokens: int, spare: Callable[[], int]) -> int:
        """Takes blocks for as many of `tokens` as the reserve and `spare` allow, and returns how many."""
        wanted = self._missing(kv, tokens)
        if wanted <= 0:
            return tokens
        reserve, tables = _windows_of(kv).reserve, self._tables(kv)
        if wanted > (assured := min(reserve)):
            wanted = min(wanted, assured + max(0, spare()) // len(tables))
        self._set_reserve(kv, [max(0, each - wanted) for each in reserve])
        blocks = self._pool.allocate(wanted * len(tables))
        for table, block in zip(itertools.cycle(tables), blocks):
            table.append(block)
        if kv.changed_from is None:
            kv.changed_from = kv.capacity // self._block_size  # the other groups have not changed
        return min(tokens, len(tables[0]) * self._block_size)

    def holds_windows_at(self, kv: SequenceKV, tokens: int) -> bool:
        return all(map(operator.le, _windows_of(kv).first, self._firsts(tokens)))

    def take_changes(self, kv: SequenceKV, changed_from: int) -> list[tuple[int, int]]:
        """Each group's number, with the first entry that the model runner needs."""
        windows = _windows_of(kv)
        index, windows.written = min(changed_from, windows.written), len(kv.tables[self._numbers[0]])
        return self._by_group([max(index, first) for first in windows.first])

    # Giving them up

    def slide(self, kv: SequenceKV, tokens: int, prompt_length: int) -> None:
        """Frees the blocks that no position from `tokens` on reads. No step in flight starts before it."""
        windows, pool, missing = _windows_of(kv), self._pool, self._missing(kv, kv.capacity)
        if not missing:
            self._cache_live(kv)
        reserve = windows.reserve[:]
        likely: list[int] = []
        unlikely: list[int] = []
        # One more block stays, for a next turn that leaves out the last tokens, such as a stop string.
        for at, end in enumerate(self._firsts(tokens - self._block_size)):
            window, first = self._windows[at], windows.first[at]
            if end <= first:
                continue
            tables = kv.tables[window.groups.start : window.groups.stop]
            if missing:
                own = min(sum(map(pool.is_writable, table[first:end])) for table in tables)
                reserve[at] = min(reserve[at] + own, window.span, missing)
                self._cache(kv, at, end)
            kept = self._likely_to_hit(kv, window, range(first, end), prompt_length)
            for index, blocks in enumerate(zip(*(table[first:end] for table in tables), strict=True), first):
                (likely if index in kept else unlikely).extend(blocks)
            for table in tables:
                table[first:end] = [NO_BLOCK] * (end - first)
            windows.first[at] = end
        pool.release(likely)
        pool.release_demoted(unlikely)
        if missing:
            self._set_reserve(kv, reserve)

    def free(self, kv: SequenceKV) -> None:
        """A prefill that was cut short can go on from the window at which it stopped."""
        self._cache_live(kv)
        self.reserved -= kv.window_reserve
        kv.windows = None

    def discard(self, kv: SequenceKV) -> None:
        """Keeps `free` from caching its blocks."""
        _windows_of(kv).cached = len(kv.keys)

    def _likely_to_hit(self, kv: SequenceKV, window: _Window, indices: range, prompt_length: int) -> set[int]:
        """Later prompts resume where this one did, where it branched, or near its end.

        Other blocks are evicted first, or one long prompt's windows would push many prompts out of the cache.
        """
        if not self._evicts_early:
            return set(indices)
        size, kept = self._block_size, set[int]()
        for end, margin in (kv.hit_tokens, 0), (kv.branch_tokens, 0), (prompt_length, _PROMPT_MARGIN):
            if indices.start < end // size:
                first = first_live_block(window.tokens, end - margin, size)
                kept.update(range(max(first, indices.start), min(end // size, indices.stop)))
        return kept

    def _cache_live(self, kv: SequenceKV) -> None:
        windows, end = _windows_of(kv), kv.cached // self._block_size
        for at in range(len(self._windows)):
            self._cache(kv, at, end)
        windows.cached = max(windows.cached, end)

    def _cache(self, kv: SequenceKV, at: int, end: int) -> None:
        windows = _windows_of(kv)
        if (first := max(windows.cached, windows.first[at])) < end:
            keys = kv.keys[first:end]
            for group in self._windows[at].groups:
                self._pool.cache_all(group, kv.tables[group][first:end], keys)

    def _firsts(self, tokens: int) -> list[int]:
        return [first_live_block(window.tokens, tokens, self._block_size) for window in self._windows]

    def _by_group(self, by_window: list[int]) -> list[tuple[int, int]]:
        """Each group's number, with its window's value."""
        pairs = zip(self._windows, by_window, strict=True)
        return [(number, value) for window, value in pairs for number in window.groups]

    def _tables(self, kv: SequenceKV) -> BlockTables:
        return kv.tables[self._numbers.start : self._numbers.stop]

    def _missing(self, kv: SequenceKV, tokens: int) -> int:
        return self._sizes.table_length(tokens) - len(kv.tables[self._numbers[0]])

    def _reserve_for(self, missing: int) -> list[int]:
        return [min(window.span, missing) for window in self._windows]

    def _grown_reserve(self, kv: SequenceKV, tokens: int) -> list[int]:
        return self._reserve_for(self._missing(kv, tokens))

    def _total(self, reserve: list[int]) -> int:
        return sum(map(operator.mul, reserve, self._group_counts))

    def _set_reserve(self, kv: SequenceKV, reserve: list[int]) -> None:
        windows, total = _windows_of(kv), self._total(reserve)
        self.reserved += total - windows.reserved
        windows.reserve, windows.reserved = reserve, total


def _windows_of(kv: SequenceKV) -> WindowKV:
    assert kv.windows
    return kv.windows
