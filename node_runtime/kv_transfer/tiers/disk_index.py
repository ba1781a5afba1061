"""Which entries the disk tier has, for all the nodes that share its folder, and which of them to evict.

Each node appends what it does to one journal, under a lock, and replays what the others have appended. The
journal is only a guide: a node that finds it damaged rebuilds it from the files, and a wrong line in it
costs a failed read.
"""

from __future__ import annotations

import contextlib
import enum
import fcntl
import math
import os
import shutil
import struct
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import xxhash

from node_runtime.kv_cache.block_pool import Entry
from node_runtime.kv_cache.eviction import EvictionOrder
from node_runtime.kv_cache.tiers import DiskUse
from node_runtime.kv_transfer.tiers import disk_files

# A node's digest, and one of its entries.
_Name = tuple[bytes, Entry]


class _Action(enum.IntEnum):
    RESERVE = 1  # its bytes count from now on, but its files may be unfinished
    ADD = 2
    HIT = 3
    REFRESH = 4
    DROP = 5


_Record = tuple[int, _Name, int]  # with the entry's bytes, if it reserves or adds
_FIELDS = struct.Struct(f"<B{disk_files.DIGEST_BYTES}sH32sQ")
_RECORD_BYTES = _FIELDS.size + 4  # with a checksum
# The journal is rewritten when it has this many records for each entry.
_MOST_RECORDS = 6
_JOURNAL_BYTES = _MOST_RECORDS * _RECORD_BYTES
# After this long, an entry that another node began to write is written again.
_WRITING_SECONDS = 10.0
_LOCK_SECONDS = 2.0
# Rewriting the journal takes time for each entry, so one that fails on a full disk is not repeated sooner.
_REWRITE_RETRY_SECONDS = 10.0
# So much of the file system is left to others.
_SPARED_SHARE, _MOST_SPARED_BYTES = 0.05, 4 << 30


def counted_bytes(size: int) -> int:
    """What an entry whose files have this size takes of the folder's limit."""
    return size + _JOURNAL_BYTES


class DiskIndex:
    """Its methods block, and raise OSError. One thread may use it at a time."""

    def __init__(self, folder: Path, digest: bytes, limit: int) -> None:
        self.limit = limit
        self.used = 0  # bytes, of all nodes
        self._folder = folder
        self._root = disk_files.private_root(folder)
        self._digest = digest
        self.node_folder = self._root / digest.hex()
        self._sizes: dict[_Name, int] = {}
        self._reserved_at: dict[_Name, float] = {}  # when this node heard of each unfinished one
        self._order: EvictionOrder[_Name] = EvictionOrder()
        self._changes: dict[Entry, bool] = {}
        self._journal: int | None = None
        self._offset = 0
        self._is_sound = False  # whether the journal has been checked against the files
        self._rewrite_from = 0.0  # the time before which a failed rewrite is not tried again

    def take_changes(self) -> dict[Entry, bool]:
        """This node's entries that have been added (True) or removed since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def update(self, uses: Sequence[DiskUse] = (), drops: Iterable[Entry] = ()) -> None:
        """Hears from the other nodes, and tells them which entries have been used or found damaged."""
        records: list[_Record] = [
            (_Action.HIT if is_hit else _Action.REFRESH, (self._digest, entry), 0)
            for use in uses
            for entry, is_hit in use.tail_first()
        ]
        names = [(self._digest, entry) for entry in drops]
        self._catch_up()
        if records or names or not self._is_sound:
            with self._locked():
                self._append([each for each in records if each[1] in self._sizes] + self._remove(names))

    def reserve(self, entries: Sequence[Entry], sizes: Sequence[int]) -> list[bool]:
        """Evicts to make room for the entries. Says for each whether to write it, and then to `commit` it."""
        with self._locked():
            usage, now = shutil.disk_usage(self._root), time.monotonic()
            spared = min(int(_SPARED_SHARE * usage.total), _MOST_SPARED_BYTES)
            room = limit = min(self.limit, self.used + usage.free - spared)
            if sizes and limit < counted_bytes(min(sizes)):
                raise OSError(f"the file system of {self._folder} is nearly full")
            reserved: dict[_Name, int] = {}
            for entry, size in zip(entries, sizes, strict=True):
                name, size = (self._digest, entry), counted_bytes(size)
                is_abandoned = now - self._reserved_at.get(name, now) > _WRITING_SECONDS
                if (name not in self._sizes or is_abandoned) and size <= room:
                    reserved[name] = size
                    room -= size
            records = self._evict(self.used - room) if limit > room else []
            self._append(records + [(_Action.RESERVE, *each) for each in reserved.items()])
        return [(self._digest, entry) in reserved for entry in entries]

    def commit(self, written: Sequence[Entry], failed: Sequence[Entry]) -> None:
        """An entry that was evicted while it was being written is removed too."""
        with self._locked():
            names = [(self._digest, entry) for entry in written]
            gone = [name for name in names if name not in self._sizes]
            records = self._remove([*gone, *((self._digest, entry) for entry in failed)])
            self._append(
                records + [(_Action.ADD, name, self._sizes[name]) for name in names if name in self._sizes]
            )

    def close(self) -> None:
        if self._journal is not None:
            os.close(self._journal)
            self._journal = None

    def _evict(self, excess: int) -> list[_Record]:
        victims = []
        while excess > 0 and self._order:
            name, used_at = self._order.pop()
            self._order.note_evicted(name, used_at, len(self._sizes))
            excess -= self._sizes[name]
            victims.append(name)
        return self._remove(victims)

    def _remove(self, names: Sequence[_Name]) -> list[_Record]:
        """Deletes their files. They are forgotten at once, in case the journal cannot be written."""
        records: list[_Record] = [(_Action.DROP, name, 0) for name in names]
        for record in records:
            self._apply(*record)
        ranks = {
            digest: list(self._root.glob(f"{digest.hex()}/*/")) for digest in {name[0] for name in names}
        }
        for digest, entry in names:
            for rank in ranks[digest]:
                (rank / disk_files.file_name(entry)).unlink(missing_ok=True)
        return records

    def _apply(self, action: int, name: _Name, size: int) -> None:
        order = self._order
        if action in (_Action.RESERVE, _Action.ADD):
            if name not in self._sizes:
                self._sizes[name] = size
                self.used += size
                order.note_cached(name, name)
                order.add([name])
            if action == _Action.RESERVE:
                self._reserved_at[name] = time.monotonic()
                return
        elif name not in self._sizes:
            return
        elif action == _Action.DROP:
            self.used -= self._sizes.pop(name)
            order.discard(name)
        else:
            order.refresh(name, action == _Action.HIT)
            return
        self._reserved_at.pop(name, None)
        if name[0] == self._digest:
            self._changes[name[1]] = action == _Action.ADD

    # The journal

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """The kernel frees a dead node's lock, and a frozen node's is not waited for."""
        descriptor = os.open(disk_files.private_root(self._folder), os.O_RDONLY | os.O_DIRECTORY)
        try:
            deadline = time.monotonic() + _LOCK_SECONDS
            while not _try_lock(descriptor):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"another node has kept {self._root} locked")
                time.sleep(0.002)
            self._catch_up()
            may_rewrite = time.monotonic() >= self._rewrite_from
            if not self._is_sound:
                if not may_rewrite:
                    raise OSError(f"the journal in {self._root} could not be written")
                self._match_files()
            yield
            if may_rewrite and self._offset > _JOURNAL_BYTES * (len(self._sizes) + 1):
                self._rewrite()
        finally:
            os.close(descriptor)

    def _catch_up(self) -> None:
        path, known = self._root / "journal", None
        try:
            if self._journal is None or not os.path.samestat(path.stat(), os.fstat(self._journal)):
                self.close()
                self._journal = disk_files.open_private(path, os.O_RDWR)
                self._offset, known = 0, set(self._sizes)
        except FileNotFoundError:
            self._is_sound = False
            return
        length = os.fstat(self._journal).st_size - self._offset
        self._is_sound &= length >= 0
        # A record that is cut short is still being written, or else the next writer overwrites it.
        data = os.pread(self._journal, max(0, length) // _RECORD_BYTES * _RECORD_BYTES, self._offset)
        self._offset += len(data)
        for start in range(0, len(data) - _RECORD_BYTES + 1, _RECORD_BYTES):
            fields = data[start : start + _FIELDS.size]
            if xxhash.xxh32_digest(fields) != data[start + _FIELDS.size : start + _RECORD_BYTES]:
                self._is_sound = False
                continue
            action, digest, group, key, size = _FIELDS.unpack(fields)
            self._apply(action, (digest, (group, key)), size)
            if known:
                known.discard((digest, (group, key)))
        for name in known or ():  # they were dropped before the journal was rewritten
            self._apply(_Action.DROP, name, 0)

    def _append(self, records: Sequence[_Record]) -> None:
        assert self._journal is not None
        written = os.pwrite(self._journal, _packed(records), self._offset)
        self._catch_up()
        if written < len(records) * _RECORD_BYTES:
            raise OSError("the journal was cut short, so the disk is full")

    def _rewrite(self) -> None:
        self._rewrite_from = time.monotonic() + _REWRITE_RETRY_SECONDS
        reserved, draft = self._reserved_at, self._root / "journal.new"
        records = [
            (_Action.RESERVE if name in reserved else _Action.ADD, name, self._sizes[name])
            for name in self._order
        ]
        with os.fdopen(disk_files.open_private(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
            file.write(_packed(records))
        path = draft.replace(self._root / "journal")
        self.close()
        self._journal, self._offset = disk_files.open_private(path, os.O_RDWR), len(records) * _RECORD_BYTES
        self._rewrite_from = 0.0

    def _match_files(self) -> None:
        """Forgets the entries that have no files, and takes in the files that the journal lacks."""
        found: Counter[_Name] = Counter()
        for rank in self._root.glob(f"{'[0-9a-f]' * 2 * disk_files.DIGEST_BYTES}/*/"):
            digest = bytes.fromhex(rank.parent.name)
            with os.scandir(rank) as files:
                for file in files:
                    if entry := disk_files.entry_of(file.name):
                        is_known = (digest, entry) in self._sizes
                        found[digest, entry] += (
                            0 if is_known else disk_files.bytes_on_disk(file.stat().st_size)
                        )
        for name in self._sizes.keys() - found.keys() - self._reserved_at.keys():
            self._apply(_Action.DROP, name, 0)
        for name in found.keys() - self._sizes.keys():
            self._apply(_Action.ADD, name, counted_bytes(found[name]))
        # Their writer may have been killed.
        self._reserved_at = dict.fromkeys(self._reserved_at, -math.inf)
        self._evict(self.used - self.limit)
        self._rewrite()
        self._is_sound = True


def _packed(records: Iterable[_Record]) -> bytes:
    fields = (_FIELDS.pack(action, digest, *entry, size) for action, (digest, entry), size in records)
    return b"".join(each + xxhash.xxh32_digest(each) for each in fields)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
