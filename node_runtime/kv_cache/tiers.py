"""The tiers below the pool: which entries host memory and the disk have, and which copies to make.

Only the books are kept here. Whoever moves the bytes takes the copies, and reports each one's end.

The host tier gets a block shortly before the pool evicts it, so the two hold different blocks and a host tier
smaller than the pool still adds to it. The disk gets a block as soon as it is cached, so that it outlives
the node. A save holds no block of the pool: it counts only if the block was still cached when it ended.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kvrelay_common.cache_sizes import CacheSizes
from kvrelay_proto.block_hash import state_key, window_key
from node_runtime.kv_cache.block_pool import BlockPool, Entry, note_change
from node_runtime.kv_cache.sequence_kv import ON_DISK, ON_HOST, PrefixHit, SequenceKV

# The blocks of this many tokens are saved ahead of their eviction, if that is a small part of both pools.
_AHEAD_TOKENS = 32768
_AHEAD_SHARE = 4
# A step that lacks saved blocks waits for one copy of this size, which takes a GPU about 3 ms.
_SAVE_BLOCKS = 64
_MOST_WAITING_USES = 64
# A load leaves the device to other sequences, so it may take longer than computing, by a factor and a margin.
_SLOW_DISK_FACTOR, _SLOW_DISK_SECONDS = 2, 0.25
_SLOW_DISK_RECOVERY = 0.95


@dataclass(eq=False, slots=True)
class TierCopy:
    """Whole blocks to copy between the pool and one tier."""

    tier: int  # ON_HOST or ON_DISK
    kv: SequenceKV | None = None  # the sequence that it loads, or None for a save
    entries: list[Entry] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)  # the pool's, one entry after another
    host_blocks: list[int] = field(default_factory=list)  # the host tier's, in the same order
    versions: list[int] = field(default_factory=list)  # of each entry's first block, when a save began
    skipped_blocks: int = 0  # that a save left out: the disk had them or had no room, or they were evicted


class DiskUse(NamedTuple):
    """The entries of a sequence that has ended, in the order of their tokens."""

    entries: list[Entry]
    hits: int  # so many of the first were cached before it

    def tail_first(self) -> list[tuple[Entry, bool]]:
        """In the order in which they should be evicted, each with whether it was a hit."""
        return [(entry, index < self.hits) for index, entry in enumerate(self.entries)][::-1]


@dataclass(slots=True)
class TierStats:
    hit_tokens: int = 0
    saved_blocks: int = 0
    loaded_blocks: int = 0
    failed_blocks: int = 0
    load_seconds: float = 0.0  # for each block, lately; 0 before the first load


class _Lookup:
    """Finds each entry in the fastest place that has it."""

    def __init__(self, sizes: CacheSizes, pool: BlockPool, host: BlockPool | None, disk: set[Entry]) -> None:
        self._sizes = sizes
        self._pool = pool
        self._host = host
        self._disk = disk

    def has(self, group: int, key: bytes) -> bool:
        return self._pool.has(group, key) or self._tier_of(group, key) is not None

    def leading(self, group: int, keys: list[bytes]) -> list[int]:
        """A prompt that waits for room is looked up at every step, so this makes no call for each block."""
        blocks, in_pool = self._pool.leading(group, keys), self._pool.blocks_by_key(group)
        on_host = self._host.blocks_by_key(group) if self._host else {}
        for key in keys[len(blocks) :]:
            if key in in_pool:
                blocks.append(in_pool[key])
            elif key in on_host:
                blocks.append(ON_HOST)
            elif (group, key) in self._disk:
                blocks.append(ON_DISK)
            else:
                break
        return blocks

    def blocks_of(self, group: int, key: bytes) -> list[int]:
        if blocks := self._pool.blocks_of(group, key):
            return blocks
        return [tier] * self._sizes.entry_blocks(group) if (tier := self._tier_of(group, key)) else []

    def _tier_of(self, group: int, key: bytes) -> int | None:
        if self._host and self._host.has(group, key):
            return ON_HOST
        return ON_DISK if (group, key) in self._disk else None


class CacheTiers:
    def __init__(
        self, sizes: CacheSizes, pool: BlockPool, host: BlockPool | None, disk_batch_blocks: int
    ) -> None:
        """One save to the disk has at most `disk_batch_blocks`, which must have room for a state."""
        self.host = host
        self.disk: set[Entry] = set()
        self.stats = {ON_HOST: TierStats(), ON_DISK: TierStats()}
        self.block_seconds = 0.0  # the least that a copy to or from the host has taken, for each block
        self._sizes = sizes
        self._entry_blocks = [sizes.entry_blocks(group) for group in range(len(sizes.groups))]
        self._pool = pool
        self._lookups = _Lookup(sizes, pool, host, set()), _Lookup(sizes, pool, host, self.disk)
        self._copies: list[TierCopy] = []  # not yet taken
        self._loading: set[Entry] = set()
        self._disk_batch_blocks = disk_batch_blocks
        self._unwritten: dict[Entry, None] = {}  # the oldest first
        self._is_writing = False
        self._disk_uses: list[DiskUse] = []
        self._disk_drops: list[Entry] = []
        self._disk_changes: dict[bytes, bool] = {}
        if disk_batch_blocks:
            pool.on_cached = self._write_later
        if host:
            pool.on_saved_hit = lambda entry: host.demote(host.blocks_of(*entry))

    def lookup(self, with_disk: bool) -> _Lookup:
        return self._lookups[with_disk]

    @property
    def host_blocks_wanted(self) -> int:
        """The host tier takes its memory ahead of need, as the pool fills."""
        host, pool = self.host, self._pool
        return 2 * (pool.total - pool.free) + host.total - host.free if host else 0

    @property
    def has_unwritten(self) -> bool:
        return self._is_writing or bool(self._unwritten)

    # For the scheduler

    def make_room(self, blocks: int, hit: PrefixHit | None = None, keys: list[bytes] | None = None) -> bool:
        """Whether so many blocks can be allocated now. If not, ask again when a save has ended.

        The entries of `hit`, whose sequence has the `keys`, are spared.
        """
        pool, host, kept = self._pool, self.host, hit.blocks if hit else []
        if not host or blocks + len(kept) <= pool.expendable:
            return True
        wanted = self._entries_in(hit, keys, ON_HOST) if hit and keys else ()
        kept_on_host = [block for entry in wanted for block in host.blocks_of(*entry)]
        pool.hold(kept)
        host.hold(kept_on_host)
        self._save_to_host(host, blocks - pool.expendable - pool.saving)
        has_room = blocks <= pool.expendable or not pool.saving
        host.release(kept_on_host)
        pool.release(kept)
        return has_room

    def is_being_loaded(self, hit: PrefixHit, keys: list[bytes]) -> bool:
        """Whether another sequence is loading a part of the hit, which the two could then share."""
        if not (self._loading and hit.blocks_to_load):
            return False
        wanted = itertools.chain(self._entries_in(hit, keys, ON_HOST), self._entries_in(hit, keys, ON_DISK))
        return not self._loading.isdisjoint(wanted)

    def gives_up_disk(self, blocks: int, computing_seconds: float) -> bool:
        """Whether loading would take too long. The estimate then improves, so the disk is tried again."""
        stats = self.stats[ON_DISK]
        if (
            is_slow := blocks * stats.load_seconds
            > _SLOW_DISK_FACTOR * computing_seconds + _SLOW_DISK_SECONDS
        ):
            stats.load_seconds *= _SLOW_DISK_RECOVERY
        return is_slow

    def count_hit(self, host_tokens: int, disk_tokens: int) -> None:
        self.stats[ON_HOST].hit_tokens += host_tokens
        self.stats[ON_DISK].hit_tokens += disk_tokens

    def swap_seconds(self, blocks: int) -> float:
        return 2 * blocks * self.block_seconds

    # For the cache manager

    def load(self, kv: SequenceKV, hit: PrefixHit) -> None:
        """Gives the hit's tables blocks in the pool, and has them filled."""
        for tier, count in (ON_HOST, hit.host_blocks), (ON_DISK, hit.disk_blocks):
            if not count:
                continue
            copy = TierCopy(tier, kv, list(self._entries_in(hit, kv.keys, tier)), self._pool.allocate(count))
            fresh = iter(copy.blocks)
            for table in hit.tables:
                table[:] = [next(fresh) if block == tier else block for block in table]
            if tier == ON_HOST and (host := self.host):
                copy.host_blocks = [block for entry in copy.entries for block in host.blocks_of(*entry)]
                host.hold(copy.host_blocks)
            self._loading.update(copy.entries)
            self._copies.append(copy)

    def note_use(self, kv: SequenceKV) -> None:
        """The disk would otherwise evict the very prefixes that always hit in the pool."""
        if self._disk_batch_blocks and kv.cached:
            for key in kv.keys[: kv.cached // self._sizes.block_size]:
                for group in range(self._sizes.full_groups):
                    self._write_later((group, key))
            hits, entries = self._stored(kv, 0, kv.hit_tokens), self._stored(kv, kv.hit_tokens, kv.cached)
            self._disk_uses.append(DiskUse(hits + entries, len(hits)))
            del self._disk_uses[: -2 * _MOST_WAITING_USES]

    def discard(self, kv: SequenceKV) -> None:
        """What it loaded may be what was corrupt."""
        keys = kv.keys[: max(kv.cached, kv.hit_tokens) // self._sizes.block_size]
        entries = list(itertools.product(range(len(self._sizes.groups)), keys))
        if host := self.host:
            for entry in entries:
                host.drop(*entry)
        self._drop_from_disk([entry for entry in entries if entry in self.disk])

    # For whoever moves the bytes

    def take_copies(self) -> list[TierCopy]:
        """Call it after each change. Saves to one tier must be made in this order."""
        pool, sizes = self._pool, self._sizes
        if host := self.host:
            ahead = sizes.paged_groups * sizes.table_length(_AHEAD_TOKENS)
            ahead = min(ahead, pool.total // _AHEAD_SHARE, host.total // _AHEAD_SHARE) + sizes.state_blocks
            lacking = ahead - pool.expendable - pool.saving
            # It waits until a whole copy is due, or else each new block would cause one. Preparing many
            # copies at once would keep the GIL from the thread that is launching a step.
            if lacking >= min(_SAVE_BLOCKS, ahead // _AHEAD_SHARE) and pool.saving <= _SAVE_BLOCKS:
                self._save_to_host(host, lacking, one_copy=True)
        if self._unwritten and not self._is_writing:
            self._save_to_disk()
        copies, self._copies = self._copies, []
        return copies

    def parts(self, entries: Iterable[Entry], *columns: list[int]) -> Iterator[tuple[list[int], ...]]:
        """Each entry's blocks in each of a copy's lists."""
        edges = itertools.accumulate((self._entry_blocks[group] for group, _ in entries), initial=0)
        places = list(itertools.starmap(slice, itertools.pairwise(edges)))
        return zip(*(map(column.__getitem__, places) for column in columns), strict=True)

    def unchanged(self, save: TierCopy) -> list[bool]:
        """Whether each entry has stayed cached since the save began, so that the right bytes were read."""
        versions = self._pool.versions
        pairs = zip(self.parts(save.entries, save.blocks), save.versions, strict=True)
        return [versions[blocks[0]] == version for (blocks,), version in pairs]

    def finish(self, copy: TierCopy, seconds: float, failed: Collection[Entry] = ()) -> None:
        """Only the disk's entries can fail. Those that it has written are reported to `update_disk`."""
        stats, lost = self.stats[copy.tier], sum(self._sizes.entry_blocks(group) for group, _ in failed)
        stats.failed_blocks += lost
        each = seconds / len(copy.blocks)
        if copy.tier == ON_HOST:
            self.block_seconds = min(self.block_seconds or each, each)
        if copy.kv:
            stats.loaded_blocks += len(copy.blocks) - lost
            # A failure counts only if it was slow. A short load is mostly latency, and says little.
            if not failed or each > stats.load_seconds:
                weight = min(1.0, len(copy.blocks) / _SAVE_BLOCKS) / 4 if stats.load_seconds else 1.0
                stats.load_seconds += weight * (each - stats.load_seconds)
            self._finish_load(copy, failed)
            return
        stats.saved_blocks += len(copy.blocks) - lost - copy.skipped_blocks
        if copy.tier == ON_DISK:
            self._is_writing = False
        elif host := self.host:
            self._finish_save(host, copy)

    def take_disk_notes(self) -> tuple[list[DiskUse], list[Entry]]:
        """What the disk should count as used, and what it should drop. A use waits for its entries' saves."""
        uses, drops, self._disk_drops = [], self._disk_drops, []
        if not self.has_unwritten or len(self._disk_uses) >= _MOST_WAITING_USES:
            uses, self._disk_uses = self._disk_uses, []
        return uses, drops

    def update_disk(self, changes: Iterable[tuple[Entry, bool]]) -> None:
        """Takes the entries that any of the host's nodes has added (True) or removed."""
        for entry, is_stored in changes:
            if is_stored != (entry in self.disk):
                (self.disk.add if is_stored else self.disk.remove)(entry)
                if key := self._announced_key(entry):
                    note_change(self._disk_changes, key, is_stored)

    # For coordinators

    def keys(self, tier: int) -> Collection[bytes]:
        """Like the pool's `cached_keys`."""
        if tier == ON_HOST:
            return self.host.cached_keys if self.host else ()
        return list(filter(None, map(self._announced_key, self.disk)))

    def take_changes(self, tier: int) -> dict[bytes, bool]:
        if tier == ON_HOST:
            return self.host.take_changes() if self.host else {}
        changes, self._disk_changes = self._disk_changes, {}
        return changes

    def _announced_key(self, entry: Entry) -> bytes | None:
        (group, key), sizes = entry, self._sizes
        if group == sizes.paged_groups:
            return state_key(key)
        if not group:
            return key
        return window_key(key) if 0 < sizes.full_groups <= group == sizes.paged_groups - 1 else None

    def _entries_in(self, hit: PrefixHit, keys: list[bytes], tier: int) -> Iterator[Entry]:
        paged = self._sizes.paged_groups
        for group, table in enumerate(hit.tables[:paged]):
            yield from [(group, key) for block, key in zip(table, keys, strict=False) if block == tier]
        if any(tier in table for table in hit.tables[paged:]):
            yield paged, keys[hit.tokens // self._sizes.block_size - 1]

    def _finish_save(self, host: BlockPool, save: TierCopy) -> None:
        parts = zip(save.entries, self.parts(save.entries, save.blocks, save.host_blocks), strict=True)
        sound = list(itertools.compress(parts, self.unchanged(save)))
        host.cache_entries((entry, saved) for entry, (_, saved) in sound)
        self._pool.finish_saving(block for _, (blocks, _) in sound for block in blocks)
        host.release(save.host_blocks[::-1], is_chain=False)  # it evicts in the order in which the pool did

    def _finish_load(self, copy: TierCopy, failed: Collection[Entry]) -> None:
        parts = zip(copy.entries, self.parts(copy.entries, copy.blocks), strict=True)
        self._pool.cache_entries((entry, blocks) for entry, (blocks,) in parts if entry not in failed)
        self._loading.difference_update(copy.entries)
        self._drop_from_disk(failed)
        if host := self.host:
            host.release(copy.host_blocks)
            host.demote(reversed(copy.host_blocks))  # the pool has them now

    def _save_to_host(self, host: BlockPool, count: int, one_copy: bool = False) -> None:
        """The first copy is short, since a step may be waiting for it. Each further one is twice as long."""
        size = _SAVE_BLOCKS
        while count > 0:
            copy, taken = self._next_save(host, count, size)
            if copy.blocks:
                self._copies.append(copy)
            if one_copy or len(copy.blocks) < size:
                return
            count, size = count - taken, 2 * size

    def _next_save(self, host: BlockPool, count: int, size: int) -> tuple[TierCopy, int]:
        """A copy of about `size` of the next `count` blocks, and how many of those it has dealt with."""
        pool, copy, taken = self._pool, TierCopy(ON_HOST), 0
        room, least = host.available, max(1, min(host.total, self._sizes.state_blocks))
        while taken < count and len(copy.blocks) < size and room >= least and (victim := pool.start_saving()):
            entry, blocks = victim
            taken += len(blocks)
            if (saved := host.blocks_of(*entry)) or len(blocks) > room:
                host.hold(saved)
                host.release(saved)
                pool.finish_saving(blocks)
            else:
                self._add_to_save(copy, entry, blocks)
                room -= len(blocks)
        copy.host_blocks = host.allocate(len(copy.blocks))
        return copy, taken

    def _write_later(self, entry: Entry) -> None:
        if entry not in self.disk:
            self._unwritten[entry] = None
            if len(self._unwritten) > 2 * self._pool.total:  # the disk is slower than the model
                self._unwritten = {each: None for each in self._unwritten if self._pool.has(*each)}

    def _save_to_disk(self) -> None:
        pool, copy, taken = self._pool, TierCopy(ON_DISK), []
        for entry in self._unwritten:
            blocks = pool.blocks_of(*entry)
            if len(copy.blocks) + len(blocks) > self._disk_batch_blocks:
                break
            taken.append(entry)
            if blocks and entry not in self.disk and not pool.is_demoted(blocks[0]):
                self._add_to_save(copy, entry, blocks)
        for entry in taken:
            del self._unwritten[entry]
        if copy.blocks:
            self._is_writing = True
            self._copies.append(copy)

    def _add_to_save(self, copy: TierCopy, entry: Entry, blocks: list[int]) -> None:
        copy.entries.append(entry)
        copy.blocks += blocks
        copy.versions.append(self._pool.versions[blocks[0]])

    def _stored(self, kv: SequenceKV, start: int, end: int) -> list[Entry]:
        """The entries between two positions that are on the disk, or in the pool and so on their way."""
        size, groups, pool = self._sizes.block_size, range(len(self._sizes.groups)), self._pool
        entries = ((group, key) for key in kv.keys[start // size : end // size] for group in groups)
        return [entry for entry in entries if entry in self.disk or pool.has(*entry)]

    def _drop_from_disk(self, entries: Collection[Entry]) -> None:
        self._disk_drops += entries
        self.update_disk((entry, False) for entry in entries)
