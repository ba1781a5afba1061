"""Reference-counted KV blocks, with a prefix cache in whichever of them nobody holds."""

from __future__ import annotations

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterable, KeysView, Sequence

from kvrelay_proto.v1.common_pb2 import BlockCounts


class BlockPool:
    def __init__(self, total: int, block_size: int) -> None:
        self.total = total
        self.block_size = block_size
        self._holders = [0] * total
        self._free = list(reversed(range(total)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # the next to go is first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._pins: Counter[int] = Counter()
        self._changes: dict[bytes, bool] = {}
        self._tainted: set[int] = set()  # held, and may contain NaN
        self._dirty: list[int] = []  # released since, and not free until they have been zeroed

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def pinned(self) -> int:
        return len(self._pins)

    @property
    def cached_keys(self) -> KeysView[bytes]:
        return self._block_of.keys()

    def counts(self) -> BlockCounts:
        return BlockCounts(
            size=self.block_size,
            total=self.total,
            free=len(self._free),
            cached=len(self._evictable),
            pinned=self.pinned,
            in_use=self.total - self.available - self.pinned,
        )

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def allocate(self, count: int) -> list[int]:
        """Takes blocks to write, evicting cached ones last. The caller has checked `available`."""
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if not self._holders[block]:
                del self._evictable[block]
            self._holders[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        # Tail first, so that a prefix outlives the blocks that depend on it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._key_of:
                self._evictable[block] = None
            elif block in self._tainted:
                self._tainted.remove(block)
                self._dirty.append(block)
            else:
                self._free.append(block)

    def taint(self, blocks: Iterable[int]) -> None:
        """A kernel that reads whole pages would pass their NaN to the next owner, even at a weight of 0."""
        self._tainted.update(blocks)

    def take_dirty(self) -> list[int]:
        """Holds the tainted blocks that everyone has released. Zero them, and then release them."""
        blocks, self._dirty = self._dirty, []
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The cached blocks for as many leading keys as have one. They are not held yet."""
        blocks = []
        for key in keys:
            block = self._block_of.get(key)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def unheld(self, blocks: Iterable[int]) -> int:
        """How far `available` falls if these are held."""
        return sum(not self._holders[block] for block in blocks)

    def freed_by(self, holdings: Iterable[Iterable[int]]) -> set[int]:
        """The blocks that become available if all of these are released."""
        releases = Counter(itertools.chain.from_iterable(holdings))
        return {block for block, count in releases.items() if self._holders[block] == count}

    def publish(self, block: int, key: bytes) -> None:
        """Caches a full, written block, which makes it read-only. The first block for a key stays."""
        self._tainted.discard(block)  # every position has been written again
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key
            note_change(self._changes, key, True)

    def is_writable(self, block: int) -> bool:
        return self._holders[block] == 1 and block not in self._key_of

    def pin(self, blocks: Sequence[int]) -> None:
        self.hold(blocks)
        self._pins.update(blocks)

    def unpin(self, blocks: Sequence[int]) -> None:
        self._pins -= Counter(blocks)
        self.release(blocks)

    def take_changes(self) -> dict[bytes, bool]:
        """The keys that have entered (True) or left the cache since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        key = self._key_of.pop(block)
        del self._block_of[key]
        note_change(self._changes, key, False)
        return block


def note_change(changes: dict[bytes, bool], key: bytes, cached: bool) -> None:
    """A key enters and leaves by turns, so a second change undoes the first and `changes` stays bounded."""
    if changes.pop(key, None) is None:
        changes[key] = cached
