"""Reference-counted KV blocks, which all cache groups share. Free blocks double as the prefix cache."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from kvrelay_proto.block_hash import state_key, window_key
from kvrelay_proto.v1.common_pb2 import BlockCounts
from node_runtime.kv_cache.eviction import EvictionOrder

# Names what a cache holds: a group's number and a key. That is one block, or all the blocks of a state.
Entry = tuple[int, bytes]


class BlockPool:
    """The device's blocks, or the host tier's."""

    def __init__(self, total: int, block_size: int, groups: int = 1) -> None:
        self.total = total
        self.block_size = block_size
        self._ref_counts = [0] * total
        self._free = list(reversed(range(total)))
        # A cached block that nobody holds is in one of these four, which are evicted in this order.
        self._demoted: OrderedDict[int, None] = OrderedDict()  # not worth saving
        self._saved: OrderedDict[int, int] = OrderedDict()  # in the host tier; with its time of last use
        self._saving: OrderedDict[int, int] = OrderedDict()
        self._order: EvictionOrder[int] = EvictionOrder()
        self._caches: list[dict[bytes, int]] = [{} for _ in range(groups)]  # each group's blocks, by key
        self._announced = self._caches  # those whose keys coordinators hear of
        self._unannounced = range(0)  # the groups of whose keys they hear nothing
        self._key_of: dict[int, bytes] = {}
        self._group_of = [0] * total  # of a cached block
        self.versions = [0] * total  # a block's number changes when it leaves the cache
        self.on_cached: Callable[[Entry], None] | None = None
        self.on_saved_hit: Callable[[Entry], None] | None = None  # the host tier's copy is then a duplicate
        self._pins: Counter[int] = Counter()
        self._changes: dict[bytes, bool] = {}
        self._tainted: set[int] = set()  # held, and may contain NaN
        self.dirty: list[int] = []  # tainted and released, but not free until they are zeroed

    @property
    def available(self) -> int:
        return self.expendable + len(self._saving) + len(self._order)

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def expendable(self) -> int:
        """The blocks that can be allocated before any is evicted that the host tier should get first."""
        return len(self._free) + len(self._demoted) + len(self._saved)

    @property
    def saving(self) -> int:
        return len(self._saving)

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
            free=self.free,
            cached=self.available - self.free,
            pinned=self.pinned,
            in_use=self.total - self.available - self.pinned,
        )

    def grow(self, total: int) -> None:
        self._free[:0] = reversed(range(self.total, total))
        for by_block in (self._ref_counts, self._group_of, self.versions):
            by_block += [0] * (total - self.total)
        self.total = total

    def allocate(self, count: int) -> list[int]:
        """Takes blocks to write, evicting cached ones last. The caller has checked `available`."""
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        for block in blocks:
            self._ref_counts[block] = 1
        return blocks

    def hold(self, blocks: Iterable[int]) -> None:
        """Holding a block that nobody held counts as a hit on it."""
        order = self._order
        for block in blocks:
            if not self._ref_counts[block]:
                if block not in order:
                    if self.on_saved_hit and block in self._saved:
                        self.on_saved_hit((self._group_of[block], self._key_of[block]))
                    self._unqueue(block)
                order.use(block)
            self._ref_counts[block] += 1

    def release(self, blocks: Sequence[int], is_chain: bool = True) -> None:
        """The last are evicted first, so that a prefix outlives the blocks that depend on it.

        `is_chain` says that they are one sequence's, in the order of their tokens.
        """
        if cached := self._drop_references(reversed(blocks)):
            self._order.add(reversed(cached), is_chain)

    def release_demoted(self, blocks: Sequence[int]) -> None:
        """Does `release` and then `demote`, in less time."""
        self._demoted.update(dict.fromkeys(self._drop_references(blocks)))

    def _drop_references(self, blocks: Iterable[int]) -> list[int]:
        """Returns the cached ones that nobody holds any more."""
        counts, cached = self._ref_counts, []
        for block in blocks:
            counts[block] -= 1
            if counts[block]:
                continue
            if block in self._key_of:
                cached.append(block)
            elif block in self._tainted:
                self._tainted.remove(block)
                self.dirty.append(block)
            else:
                self._free.append(block)
        return cached

    def count_hit(self, held: Iterable[int]) -> None:
        for block in held:
            if block in self._key_of:
                self._order.use(block)

    def refresh(self, blocks: Iterable[int]) -> None:
        """Those that nobody holds count as just used, but not as hit."""
        for block in blocks:
            self._order.refresh(block)

    def demote(self, blocks: Iterable[int]) -> None:
        """Cached ones that nobody holds are evicted first, and are not saved, unless a hit comes before."""
        for block in blocks:
            if block in self._order:
                self._order.discard(block)
                self._demoted[block] = None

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

    def has(self, group: int, key: bytes) -> bool:
        return key in self._caches[group]

    def leading(self, group: int, keys: Iterable[bytes]) -> list[int]:
        """The group's cached blocks for the keys, up to the first miss. They are not held yet."""
        cache = self._caches[group]
        return list(map(cache.__getitem__, itertools.takewhile(cache.__contains__, keys)))

    def blocks_of(self, group: int, key: bytes) -> list[int]:
        """An entry's blocks, or none if it is not cached."""
        block = self._caches[group].get(key)
        return [] if block is None else [block]

    def blocks_by_key(self, group: int) -> Mapping[bytes, int]:
        """Of a group that has pages."""
        return self._caches[group]

    def is_demoted(self, block: int) -> bool:
        return block in self._demoted

    def count_unheld(self, blocks: Iterable[int]) -> int:
        """How far `available` falls if these are held."""
        return sum(not self._ref_counts[block] for block in blocks)

    def freed_by(self, holdings: Iterable[Iterable[int]]) -> set[int]:
        """The blocks that become available if all of these are released."""
        releases = Counter(itertools.chain.from_iterable(holdings))
        return {block for block, count in releases.items() if self._ref_counts[block] == count}

    def cache_all(self, group: int, blocks: list[int], keys: list[bytes]) -> None:
        """Caches a group's full, written blocks, which makes them read-only. A key's first block stays."""
        self._tainted.difference_update(blocks)  # every position has been written again
        cache, group_of = self._caches[group], self._group_of
        if not cache.keys().isdisjoint(keys):
            is_new = [key not in cache for key in keys]
            blocks, keys = list(itertools.compress(blocks, is_new)), list(itertools.compress(keys, is_new))
        cache.update(zip(keys, blocks, strict=True))
        self._key_of.update(zip(blocks, keys, strict=True))
        for block in blocks:
            group_of[block] = group
        if group not in self._unannounced:
            for key in self._as_announced(group, keys):
                note_change(self._changes, key, True)
        if not group:
            for block, key in zip(blocks, keys, strict=True):
                self._order.note_cached(block, key)
        if self.on_cached:
            for key in keys:
                self.on_cached((group, key))

    def cache_entries(self, entries: Iterable[tuple[Entry, list[int]]]) -> None:
        """The same for entries of any groups, each with its blocks."""
        groups: dict[int, dict[bytes, list[int]]] = defaultdict(dict)
        for (group, key), blocks in entries:
            groups[group][key] = blocks
        for group, blocks_by_key in groups.items():
            self._cache_group(group, blocks_by_key)

    def _cache_group(self, group: int, blocks_by_key: dict[bytes, list[int]]) -> None:
        self.cache_all(group, [block for (block,) in blocks_by_key.values()], list(blocks_by_key))

    def drop(self, group: int, key: bytes) -> None:
        """Takes an entry out of the cache, if it is there and not pinned."""
        if (blocks := self.blocks_of(group, key)) and blocks[0] not in self._pins:
            self._uncache(blocks[0])
            self._free_unheld(blocks[:1])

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

    # Saving to the host tier. A block stays cached and evictable meanwhile, so a save holds nothing up.

    def start_saving(self) -> tuple[Entry, list[int]] | None:
        """The next entry to be evicted of those that are not saved or being saved, with its blocks."""
        if not self._order:
            return None
        first, used_at = self._order.pop()
        entry = self._group_of[first], self._key_of[first]
        for block in (blocks := self.blocks_of(*entry)):
            if not self._ref_counts[block]:
                self._unqueue(block)
                self._saving[block] = used_at
        return entry, blocks

    def finish_saving(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block in self._saving:
                self._saved[block] = self._saving.pop(block)

    def _evict(self) -> int:
        if self._demoted:
            block, _ = self._demoted.popitem(last=False)
        else:
            leaving = self._saved or self._saving
            block, used_at = leaving.popitem(last=False) if leaving else self._order.pop()
            if not self._group_of[block]:  # one group's history decides for the whole chain
                self._order.note_evicted(self._key_of[block], used_at, self.total)
        self._uncache(block)
        return block

    def _unqueue(self, block: int) -> None:
        self._order.discard(block)
        for queue in (self._demoted, self._saved, self._saving):
            queue.pop(block, None)

    def _free_unheld(self, uncached: Iterable[int]) -> None:
        for block in uncached:
            self._unqueue(block)
            if not self._ref_counts[block]:
                self._free.append(block)

    def _uncache(self, block: int) -> None:
        key, group = self._key_of.pop(block), self._group_of[block]
        if group not in self._unannounced:
            for announced in self._as_announced(group, (key,)):
                note_change(self._changes, announced, False)
        del self._caches[group][key]
        self._order.discard(block)
        self.versions[block] += 1

    def _as_announced(self, group: int, keys: Iterable[bytes]) -> Iterable[bytes]:
        """Of keys that this group has, those that are in `cached_keys`, in the form that they have there."""
        for cache in self._announced if len(self._announced) > 1 else ():
            keys = filter(cache.__contains__, keys)
        return keys


@dataclass(slots=True)
class SavedState:
    """Its blocks are held, released and evicted together."""

    blocks: list[int]
    turn_key: bytes  # a longer prompt that has this block is taken for the conversation's next turn
    # The index and key of a block near the end of the last prompt that resumed from it.
    resumed_by: tuple[int, bytes] | None = None
    is_branch: bool = False  # prompts are known to differ after it


class HybridBlockPool(BlockPool):
    """For models with windows or states. It also caches saved states."""

    def __init__(self, total: int, block_size: int, paged_groups: int, announced_groups: int) -> None:
        super().__init__(total, block_size, paged_groups)
        self.states: dict[bytes, SavedState] = {}  # by the key of the last block that each covers
        self._turns: dict[bytes, set[bytes]] = {}  # the keys of states, by their `turn_key`
        self._announced = self._caches[:announced_groups]
        self._state_group = paged_groups
        # Beside full groups, the widest window's keys are announced apart, since its blocks go sooner.
        self._window_group = paged_groups - 1 if announced_groups < paged_groups else None
        self._unannounced = range(announced_groups, paged_groups - 1)

    @property
    def cached_keys(self) -> Collection[bytes]:
        pages = super().cached_keys if self._announced else ()
        windows = () if self._window_group is None else self._caches[self._window_group]
        return {*pages, *map(window_key, windows), *map(state_key, self.states)}

    def has(self, group: int, key: bytes) -> bool:
        return key in (self.states if group == self._state_group else self._caches[group])

    def blocks_of(self, group: int, key: bytes) -> list[int]:
        if group != self._state_group:
            return super().blocks_of(group, key)
        return self.states[key].blocks[:] if key in self.states else []

    def _cache_group(self, group: int, blocks_by_key: dict[bytes, list[int]]) -> None:
        if group != self._state_group:
            super()._cache_group(group, blocks_by_key)
            return
        for key, blocks in blocks_by_key.items():
            self.cache_state(key, blocks, turn_key=key)

    def cache_state(self, key: bytes, blocks: list[int], turn_key: bytes) -> None:
        """Caches held blocks, which makes them read-only. The first state for a key stays."""
        if key not in self.states:
            self.states[key] = SavedState(blocks[:], turn_key)
            self._turns.setdefault(turn_key, set()).add(key)
            for block in blocks:
                self._key_of[block], self._group_of[block] = key, self._state_group
            note_change(self._changes, state_key(key), True)
            if not self._state_group:
                self._order.note_cached(blocks[0], key)
            if self.on_cached:
                self.on_cached((self._state_group, key))

    def states_of_turns(self, keys: Iterable[bytes]) -> list[bytes]:
        """The keys of the states whose `turn_key` is among `keys`."""
        return [state for key in keys if key in self._turns for state in sorted(self._turns[key])]

    def drop_state(self, key: bytes) -> None:
        self.drop(self._state_group, key)

    def _as_announced(self, group: int, keys: Iterable[bytes]) -> Iterable[bytes]:
        return map(window_key, keys) if group == self._window_group else super()._as_announced(group, keys)

    def _uncache(self, block: int) -> None:
        """A state's other blocks go with this one."""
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
            self.versions[each] += 1
        self._order.discard(block)
        self._free_unheld(each for each in state.blocks if each != block)


def note_change(changes: dict[bytes, bool], key: bytes, cached: bool) -> None:
    """A key enters and leaves by turns, so a second change undoes the first and `changes` stays bounded."""
    if changes.pop(key, None) is None:
        changes[key] = cached
