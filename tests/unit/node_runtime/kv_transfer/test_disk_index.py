"""The disk tier's index, as several nodes keep it in one folder."""

import fcntl
import os
import random
import shutil

import pytest

from node_runtime.kv_cache.tiers import DiskUse
from node_runtime.kv_transfer.tiers import disk_files, disk_index
from node_runtime.kv_transfer.tiers.disk_index import DiskIndex

PAYLOAD = memoryview(bytes(range(256)) * 15)
SIZE = disk_files.bytes_on_disk(disk_files.file_bytes(len(PAYLOAD)))
ROOM_FOR_TEN = 10 * SIZE + SIZE - 1


class Node:
    def __init__(self, folder, model=b"m", limit=ROOM_FOR_TEN):
        self.index = DiskIndex(folder, model * 16, limit)
        self.files = disk_files.RankFiles(self.index.node_folder, b"r" * 16)
        self._entries = set()
        self.index.update()

    def write(self, *numbers, commits=True):
        entries = list(map(entry, numbers))
        reserved = self.index.reserve(entries, [SIZE] * len(entries))
        entries = [each for each, is_reserved in zip(entries, reserved, strict=True) if is_reserved]
        self.files.make_folder()
        for each in entries:
            self.files.write(each, PAYLOAD if commits else PAYLOAD[:9])
        if commits:
            self.index.commit(entries, [])
        return len(entries)

    @property
    def numbers(self):
        self.index.update()
        for (_, key), is_stored in self.index.take_changes().items():
            (self._entries.add if is_stored else self._entries.discard)(int.from_bytes(key, "big"))
        return self._entries

    def reads(self, number):
        self.files.read(entry(number), payload := memoryview(bytearray(len(PAYLOAD))))
        return payload == PAYLOAD


def entry(number):
    return 0, number.to_bytes(32, "big")


def test_nodes_of_two_models_agree_and_keep_one_bound(tmp_path):
    rng, nodes = random.Random(0), [Node(tmp_path), Node(tmp_path), Node(tmp_path, b"o")]
    for _ in range(150):
        node, numbers = rng.choice(nodes), rng.sample(range(30), rng.choice([1, 3, 12]))
        node.write(*numbers)
        node.index.update([DiskUse(list(map(entry, numbers)), 1)], [entry(rng.randrange(30))])
        assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) <= ROOM_FOR_TEN
        assert all(map(node.reads, node.numbers))
    assert nodes[0].numbers == nodes[1].numbers
    assert len(nodes[0].numbers) + len(nodes[2].numbers) == len(list(tmp_path.glob("*/*/*/*"))) > 0


def test_a_cycle_larger_than_the_folder_hits_and_a_tail_goes_first(tmp_path):
    node, hits = Node(tmp_path), 0
    for number in list(range(12)) * 2:
        hits += (is_hit := number in node.numbers)
        node.write(number)
        node.index.update([DiskUse([entry(number)], is_hit)])
    assert hits >= 8
    node = Node(tmp_path / "other")
    node.write(*range(10))
    node.index.update([DiskUse(list(map(entry, range(10))), 0)])
    node.write(20, 21)
    assert node.numbers == {*range(8), 20, 21}


def test_a_kill_in_mid_write_leaves_nothing_that_hits_or_blocks(tmp_path):
    killed, other = Node(tmp_path), Node(tmp_path)
    killed.write(1)
    killed.write(2, commits=False)
    with (tmp_path / "kvrelay-kv-v1" / "journal").open("ab") as journal:
        journal.write(b"half a record")
    assert other.numbers == {1} and other.write(2, 3) == 1  # for all it knows, the write is going on
    restarted = Node(tmp_path)
    assert restarted.numbers == {1, 3} and restarted.write(2) == 1 and restarted.reads(2)


@pytest.mark.parametrize("damage", [b"", b"\xff" * 1000, None])
def test_a_damaged_journal_is_rebuilt_from_the_files(tmp_path, damage):
    (node := Node(tmp_path)).write(1, 2, 3)
    journal = tmp_path / "kvrelay-kv-v1" / "journal"
    journal.unlink() if damage is None else journal.write_bytes(damage)
    node.write(4)
    assert node.numbers == Node(tmp_path).numbers == {1, 2, 3, 4}


def test_the_folder_may_be_deleted_at_any_time(tmp_path):
    (node := Node(tmp_path / "kv")).write(1, 2)
    shutil.rmtree(tmp_path / "kv")
    assert node.write(3) == 1 and node.numbers == {3}


def test_a_file_under_another_name_or_version_is_refused(tmp_path, monkeypatch):
    (node := Node(tmp_path)).write(1, 2)
    first, second = sorted(tmp_path.glob("*/*/*/*"))
    first.replace(second)
    with pytest.raises(OSError, match="damaged"):
        node.reads(2)
    node.write(3)
    monkeypatch.setattr(disk_files, "FORMAT_VERSION", 2)
    with pytest.raises(OSError, match="damaged"):
        node.reads(3)


def test_a_node_that_starts_on_a_full_disk_reads_it_and_does_not_scan_it_at_every_poll(tmp_path, monkeypatch):
    Node(tmp_path).write(1, 2)
    (draft := tmp_path / "kvrelay-kv-v1" / "journal.new").mkdir()  # it cannot be written, even by root
    index, scans = DiskIndex(tmp_path, b"m" * 16, ROOM_FOR_TEN), []
    monkeypatch.setattr(
        disk_files, "entry_of", lambda name, parse=disk_files.entry_of: scans.append(name) or parse(name)
    )
    for _ in range(5):
        with pytest.raises(OSError):
            index.update()
    assert len(scans) == 2 and index.take_changes() == {entry(1): True, entry(2): True}
    draft.rmdir()
    index._rewrite_from -= disk_index._REWRITE_RETRY_SECONDS
    assert index.reserve([entry(3)], [SIZE]) == [True]


def test_it_leaves_room_on_the_file_system_and_does_not_wait_for_a_frozen_node(tmp_path, monkeypatch):
    (node := Node(tmp_path)).write(1, 2, 3)
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(total=20 * SIZE, free=SIZE))
    assert node.write(4) == 1 and len(node.numbers) == 3
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(total=200 * SIZE, free=SIZE))
    with pytest.raises(OSError, match="nearly full"):
        node.write(5)
    monkeypatch.setattr(disk_index, "_LOCK_SECONDS", 0.01)
    fcntl.flock(frozen := os.open(tmp_path / "kvrelay-kv-v1", os.O_RDONLY), fcntl.LOCK_EX)
    with pytest.raises(TimeoutError):
        node.write(5)
    os.close(frozen)
