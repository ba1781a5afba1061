"""Reference-counted KV blocks, which all cache groups share. Free blocks double as the prefix cache."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Iterator, Sequence

from kvrelay_proto.v1.common_pb2 import BlockCounts


class BlockPool:
    def __init__(self, total: int, block_size: int, groups: int = 1) -> None:
        self.total = total
        self.block_size = block_size
        self._ref_counts = [0] * total
        self._free = list(reversed(range(total)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # the first is evicted next
        self._caches: list[dict[bytes, int]] = [{} for _ in range(groups)]  # each group's blocks, by key
        self._key_of: dict[int, bytes] = {}
        self._group_of = [0] * total  # of a cached block
        self._pins: Counter[int] = Counter()
        self._changes: dict[bytes, bool] = {}
        self._tainted: set[int] = set()  # held, and may contain NaN
        self._dirty: list[int] = []  # tainted and released, but not free until they are zeroed

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def pinned(self) -> int:
        return len(self._pins)

    @property
    def cached_keys(self) -> Collection[bytes]:
        """The keys for which every group has a block."""
        return functools.reduce(operator.and_, (cache.keys() for cache in self._caches))

    def counts(self) -> BlockCounts:
        return BlockCounts(
            size=self.block_size,
            total=self.total,
            free=len(self._free),
            cached=len(self._evictable),
            pinned=self.pinned,
            in_use=self.total - self.available - self.pinned,
        )

    def allocate(self, count: int) -> list[int]:
        """Takes blocks to write, evicting cached ones last. The caller has checked `available`."""
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        for block in blocks:
            self._ref_counts[block] = 1
        return blocks

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if not self._ref_counts[block]:
                del self._evictable[block]
            self._ref_counts[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        # Tail first, so that a prefix outlives the blocks that depend on it.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._key_of:
                self._evictable[block] = None
            elif block in self._tainted:
                self._tainted.remove(block)
                self._dirty.append(block)
            else:
                self._free.append(block)

    def taint(self, blocks: Iterable[int]) -> None:
        """A kernel that reads whole pages would pass their NaN to the next user, even at a weight of 0."""
        self._tainted.update(blocks)

    def discard(self, blocks: Iterable[int]) -> None:
        """Takes held blocks out of the prefix cache and taints them, unless they are pinned."""
        for block in blocks:
            if block not in self._pins:
                self._tainted.add(block)
                if block in self._key_of:
                    self._uncache(block)

    def take_dirty(self) -> list[int]:
        """Holds the tainted blocks that everyone has released. Zero them, and then release them."""
        blocks, self._dirty = self._dirty, []
        for block in blocks:
            self._ref_counts[block] = 1
        return blocks

    def lookup(self, group: int, keys: Iterable[bytes]) -> Iterator[int | None]:
        """The group's cached block for each key, or None. The blocks are not held yet."""
        return map(self._caches[group].get, keys)

    def count_unheld(self, blocks: Iterable[int]) -> int:
        """How far `available` falls if these are held."""
        return sum(not self._ref_counts[block] for block in blocks)

    def freed_by(self, holdings: Iterable[Iterable[int]]) -> set[int]:
        """The blocks that become available if all of these are released."""
        releases = Counter(itertools.chain.from_iterable(holdings))
        return {block for block, count in releases.items() if self._ref_counts[block] == count}

    def cache(self, group: int, block: int, key: bytes) -> None:
        """Caches a full, written block, which makes it read-only. The first block for a key stays."""
        self._tainted.discard(block)  # every position has been written again
        cache = self._caches[group]
        if key not in cache:
            cache[key] = block
            self._key_of[block], self._group_of[block] = key, group
            if self._is_in_every_group(key):
                note_change(self._changes, key, True)

    def is_writable(self, block: int) -> bool:
        return self._ref_counts[block] == 1 and block not in self._key_of

    def pin(self, blocks: Sequence[int]) -> None:
        self.hold(blocks)
        self._pins.update(blocks)

    def unpin(self, blocks: Sequence[int]) -> None:
        self._pins -= Counter(blocks)
        self.release(blocks)

    def take_changes(self) -> dict[bytes, bool]:
        """The keys that have entered (True) or left `cached_keys` since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        self._uncache(block)
        return block

    def _uncache(self, block: int) -> None:
        key = self._key_of.pop(block)
        if self._is_in_every_group(key):
            note_change(self._changes, key, False)
        del self._caches[self._group_of[block]][key]

    def _is_in_every_group(self, key: bytes) -> bool:
        """For a key that at least one group has."""
        return len(self._caches) == 1 or all(key in cache for cache in self._caches)


def note_change(changes: dict[bytes, bool], key: bytes, cached: bool) -> None:
    """A key enters and leaves by turns, so a second change undoes the first and `changes` stays bounded."""
    if changes.pop(key, None) is None:
        changes[key] = cached
