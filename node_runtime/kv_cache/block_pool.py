"""Reference-counted KV blocks, which all cache groups share. Free blocks double as the prefix cache."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from kvrelay_proto.block_hash import state_key
from kvrelay_proto.v1.common_pb2 import BlockCounts


class BlockPool:
    def __init__(self, total: int, block_size: int, groups: int = 1) -> None:
        self.total = total
        self.block_size = block_size
        self._ref_counts = [0] * total
        self._free = list(reversed(range(total)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # the first is evicted next
        self._caches: list[dict[bytes, int]] = [{} for _ in range(groups)]  # each group's blocks, by key
        self._announced = self._caches  # those whose keys coordinators hear of
        self._key_of: dict[int, bytes] = {}
        self._group_of = [0] * total  # of a cached block
        self._pins: Counter[int] = Counter()
        self._changes: dict[bytes, bool] = {}
        self._tainted: set[int] = set()  # held, and may contain NaN
        self.dirty: list[int] = []  # tainted and released, but not free until they are zeroed

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def pinned(self) -> int:
        return len(self._pins)

    @property
    def cached_keys(self) -> Collection[bytes]:
        """The keys for which every announced group has a block."""
        return functools.reduce(operator.and_, (cache.keys() for cache in self._announced))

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
                self.dirty.append(block)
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
        blocks, self.dirty = self.dirty, []
        for block in blocks:
            self._ref_counts[block] = 1
        return blocks

    def leading(self, group: int, keys: Iterable[bytes]) -> list[int]:
        """The group's cached blocks for the keys, up to the first miss. They are not held yet."""
        cache = self._caches[group]
        return list(map(cache.__getitem__, itertools.takewhile(cache.__contains__, keys)))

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
            if self._is_announced(group, key):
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
        key, group = self._key_of.pop(block), self._group_of[block]
        if self._is_announced(group, key):
            note_change(self._changes, key, False)
        del self._caches[group][key]

    def _is_announced(self, group: int, key: bytes) -> bool:
        """For a key that this group has."""
        caches = self._announced
        return group < len(caches) and (len(caches) == 1 or all(key in cache for cache in caches))


@dataclass(slots=True)
class SavedState:
    """Its blocks are held, released and evicted together."""

    blocks: list[int]
    turn_key: bytes  # a longer prompt that has this block is taken for the conversation's next turn
    # The index and key of a block near the end of the last prompt that resumed from it.
    resumed_by: tuple[int, bytes] | None = None
    is_branch: bool = False  # prompts are known to differ after it


class HybridBlockPool(BlockPool):
    """For models with windows or states. It also caches saved states, and evicts demoted blocks first."""

    def __init__(self, total: int, block_size: int, paged_groups: int, announced_groups: int) -> None:
        super().__init__(total, block_size, paged_groups)
        self.states: dict[bytes, SavedState] = {}  # by the key of the last block that each covers
        self._turns: dict[bytes, set[bytes]] = {}  # the keys of states, by their `turn_key`
        self._announced = self._caches[:announced_groups]
        self._state_group = paged_groups
        self._demoted: OrderedDict[int, None] = OrderedDict()  # a part of `_evictable`

    @property
    def cached_keys(self) -> Collection[bytes]:
        pages = super().cached_keys if self._announced else ()
        return {*pages, *map(state_key, self.states)}

    def has(self, group: int, key: bytes) -> bool:
        return key in self._caches[group]

    def hold(self, blocks: Iterable[int]) -> None:
        super().hold(blocks := list(blocks))
        for block in blocks:
            self._demoted.pop(block, None)

    def demote(self, blocks: Iterable[int]) -> None:
        """Those that nobody holds are evicted before all others, unless a hit comes first."""
        self._demoted.update((block, None) for block in blocks if block in self._evictable)

    def cache_state(self, key: bytes, blocks: list[int], turn_key: bytes) -> None:
        """Caches held blocks, which makes them read-only. The first state for a key stays."""
        if key not in self.states:
            self.states[key] = SavedState(blocks[:], turn_key)
            self._turns.setdefault(turn_key, set()).add(key)
            for block in blocks:
                self._key_of[block], self._group_of[block] = key, self._state_group
            note_change(self._changes, state_key(key), True)

    def states_of_turns(self, keys: Iterable[bytes]) -> list[bytes]:
        """The keys of the states whose `turn_key` is among `keys`."""
        return [state for key in keys if key in self._turns for state in sorted(self._turns[key])]

    def drop_state(self, key: bytes) -> None:
        """Takes a state out of the cache, if it is there and not pinned."""
        if (state := self.states.get(key)) and state.blocks[0] not in self._pins:
            self._uncache(state.blocks[0])

    def _evict(self) -> int:
        if self._demoted:
            self._evictable.move_to_end(self._demoted.popitem(last=False)[0], last=False)
        return super()._evict()

    def _uncache(self, block: int) -> None:
        if self._group_of[block] != self._state_group:
            super()._uncache(block)
            return
        key = self._key_of[block]
        note_change(self._changes, state_key(key), False)
        state = self.states.pop(key)
        self._turns[state.turn_key].remove(key)
        if not self._turns[state.turn_key]:
            del self._turns[state.turn_key]
        for each in state.blocks:
            del self._key_of[each]
            if each in self._evictable:
                del self._evictable[each]
                self._demoted.pop(each, None)
                self._free.append(each)


def note_change(changes: dict[bytes, bool], key: bytes, cached: bool) -> None:
    """A key enters and leaves by turns, so a second change undoes the first and `changes` stays bounded."""
    if changes.pop(key, None) is None:
        changes[key] = cached
