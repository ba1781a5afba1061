from array import array

import pytest

from node_runtime.kv_cache.block_pool import BlockPool
from node_runtime.kv_cache.sequence_kv import BlockWork, SequenceKV
from node_runtime.scheduler.sequence import Purpose, Sequence
from tests.support.simulated_device import kv_cache_of

B = 4


def computed(kv_cache, tokens):
    sequence = Sequence(Purpose.PREFILL, array("I", tokens), len(tokens), b"root")
    kv_cache.allocate(sequence.kv, len(tokens), kv_cache.find_hit(sequence, len(tokens)))
    kv_cache.cache_blocks(sequence, len(tokens))
    return sequence


def test_groups_take_different_blocks_from_one_budget():
    kv_cache = kv_cache_of(4, B, groups=2)
    first, second = computed(kv_cache, range(10)).kv.tables
    assert len(first) == len(second) == 3 and not set(first) & set(second)
    assert kv_cache.available == 2 and kv_cache.sizes.tokens_in(kv_cache.available) == B


@pytest.mark.parametrize("short_group", [0, 1])
def test_a_hit_is_the_longest_prefix_that_every_group_has(short_group):
    kv_cache = kv_cache_of(3, B, groups=2)
    sequence, pool = computed(kv_cache, range(12)), kv_cache.pool
    tables, keys = sequence.kv.tables, sequence.kv.keys
    assert pool.take_changes() == dict.fromkeys(keys, True)
    pool.hold(tables[1 - short_group])
    kv_cache.free(sequence.kv)
    assert pool.allocate(2) == tables[short_group][:0:-1]
    hit = kv_cache.find_hit(sequence, 12)
    assert (hit.tokens, hit.tables) == (B, [table[:1] for table in tables])
    assert set(pool.cached_keys) == {keys[0]} and pool.take_changes() == dict.fromkeys(keys[1:], False)
    assert kv_cache.blocks_to_allocate(12, hit) == 2 * 2 + 1  # one of the hit's blocks is held already


def test_eviction_shortens_all_groups_together():
    kv_cache = kv_cache_of(3, B, groups=2)
    sequence = computed(kv_cache, range(12))
    kv_cache.free(sequence.kv)
    computed(kv_cache, [9])
    assert kv_cache.find_hit(sequence, 12).tokens == 2 * B


def test_a_fork_copies_the_shared_tail_of_every_group():
    kv_cache = kv_cache_of(4, B, groups=2)
    parent, child = computed(kv_cache, range(6)).kv, SequenceKV()
    kv_cache.fork(parent, child, 6)
    assert kv_cache.blocks_to_copy(child, 6) == 2
    kv_cache.copy_on_write(child, 6, work := BlockWork())
    assert work.copies == [
        (ours[1], theirs[1]) for ours, theirs in zip(parent.tables, child.tables, strict=True)
    ]
    kv_cache.finish_step(work)
    assert kv_cache.blocks_to_copy(parent, 6) == 0 and kv_cache.available == 2


def test_a_pin_holds_the_full_blocks_of_every_group():
    kv_cache = kv_cache_of(3, B, groups=2)
    sequence = computed(kv_cache, range(10))
    pinned = kv_cache.pin(sequence)
    kv_cache.free(sequence.kv)
    kv_cache.pool.allocate(kv_cache.available)
    assert len(pinned) == 4 and kv_cache.find_hit(sequence, 10).tokens == 2 * B


def test_an_overflow_has_the_written_blocks_of_every_group_zeroed():
    kv_cache = kv_cache_of(3, B, groups=2)
    kv = computed(kv_cache, range(6)).kv
    tails = {table[1] for table in kv.tables}
    kv_cache.taint(kv, 4, 6)
    kv_cache.free(kv)
    kv_cache.zero_dirty_blocks(work := BlockWork())
    assert set(work.zeroed) == tails and kv_cache.available == 4
    kv_cache.finish_step(work)
    assert kv_cache.available == 6


def test_eviction_takes_the_oldest_tail_first_and_never_a_pin():
    pool = BlockPool(4, B)
    blocks = pool.allocate(4)
    for block, key in zip(blocks, (b"a", b"b", b"c", b"d"), strict=True):
        pool.cache_all(0, [block], [key])
    pool.pin(blocks[3:])
    pool.release(blocks)
    assert pool.take_changes() == dict.fromkeys((b"a", b"b", b"c", b"d"), True)
    assert pool.available == 3 and pool.allocate(2) == [blocks[2], blocks[1]]
    assert pool.take_changes() == {b"c": False, b"b": False}
    counts = pool.counts()
    assert (counts.free, counts.cached, counts.pinned, counts.in_use) == (0, 1, 1, 2)
