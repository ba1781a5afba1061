"""Making, copying and releasing caches."""

import mmap
import threading

import psutil
import pytest
import torch

from kvrelay.adapters.llm_datadist import (
    BlocksCacheKey,
    Cache,
    CacheDesc,
    CacheKey,
    CacheKeyByIdAndIndex,
    DataType,
    Placement,
)
from node_runtime.kv_transfer.transports import LocalCopier
from tests.integration.adapters.datadist_clusters import (
    BATCH,
    POOL,
    PROMPT,
    cluster,
    fails,
    filled,
    linked,
    numbered,
    values,
)
from tests.support.clusters import wait_until

HOST_POOL = CacheDesc(6, POOL.shape, DataType.DT_FLOAT, Placement.HOST)


@pytest.fixture
def device():
    """tests/hardware runs the same cases on CUDA."""
    return "cpu"


@pytest.fixture
def manager(device):
    with cluster(PROMPT, device=device) as datadist:
        yield datadist.cache_manager


def test_every_data_type_can_be_allocated(manager, device):
    with fails("PARAM_INVALID", "DT_STRING"):
        CacheDesc(2, [1, 3], DataType.DT_STRING)
    for data_type in set(DataType) - {DataType.DT_STRING}:
        cache = manager.allocate_cache(CacheDesc(2, [1, 3], data_type))
        first, second = cache.tensors
        assert (first.dtype, first.shape, first.device.type) == (data_type.torch_dtype, (1, 3), device)
        assert cache.tensor_addrs == [first.data_ptr(), second.data_ptr()]


def test_memory_given_by_address_is_used_in_place(manager, device):
    own = numbered(POOL).to(device)
    cache = manager.register_blocks_cache(POOL, [tensor.data_ptr() for tensor in own])
    manager.copy_blocks(cache, {1: [0, 5, 1], 2: [7]})
    assert torch.equal(own.cpu(), numbered(POOL)[:, [1, 1, 2, 3, 4, 1, 6, 2]])


@pytest.mark.parametrize("pinned", [False, True])
def test_blocks_swap_out_and_back(manager, device, pinned):
    pool = filled(manager.allocate_blocks_cache(POOL))
    own = torch.zeros(6, *POOL.shape, pin_memory=pinned and device == "cuda")
    host = Cache.create_cpu_cache(HOST_POOL, list(own))
    manager.swap_blocks(pool, host, {6: 0, 7: 1, 2: 4})
    assert torch.equal(own[:, [0, 1, 4]], numbered(POOL)[:, [6, 7, 2]])
    manager.swap_blocks(host, pool, {0: 0, 4: 1})
    assert torch.equal(values(pool), numbered(POOL)[:, [6, 2, 2, 3, 4, 5, 6, 7]])


def test_copy_cache_moves_part_of_an_entry(manager):
    source, target = filled(manager.allocate_cache(BATCH)), manager.allocate_cache(BATCH)
    manager.copy_cache(target, source, 0, 2, offset=64, size=128)
    manager.copy_cache(target, source, 1, 0, offset=9 * 64)
    expected = torch.zeros(6, *BATCH.shape)
    expected[:, 0, 1:3], expected[:, 1, 9] = numbered(BATCH)[:, 2, 1:3], numbered(BATCH)[:, 0, 9]
    assert torch.equal(values(target), expected)


def test_bad_copies_change_nothing(manager):
    pool, batch = filled(manager.allocate_blocks_cache(POOL)), manager.allocate_cache(BATCH)
    for call, arguments, message in [
        (manager.copy_blocks, (pool, {0: [1], 1: [2]}), "both read and overwritten"),
        (manager.copy_blocks, (pool, {0: [1], 2: [1]}), "named twice"),
        (manager.copy_blocks, (pool, {0: [1, 8]}), "target block 8"),
        (manager.copy_blocks, (pool, {0: 1}), "list of integers"),
        (manager.copy_blocks, (batch, {0: [1]}), "not a blocks cache"),
        (manager.swap_blocks, (batch, pool, {0: 1}), "not a blocks cache"),
        (manager.copy_cache, (batch, batch, 1, 0, 640), "do not fit"),
        (manager.copy_cache, (pool, pool), "name its blocks"),
    ]:
        with fails("PARAM_INVALID", message):
            call(*arguments)
    assert torch.equal(values(pool), numbered(POOL))


def test_a_copy_that_fails_on_the_device_is_reported(manager, monkeypatch):
    def fail(*_):
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(LocalCopier, "copy", fail)
    with fails("FAILED", "illegal memory access"):
        manager.copy_blocks(manager.allocate_blocks_cache(POOL), {0: [1]})


def test_memory_that_does_not_match_its_description_is_refused(manager):
    desc = CacheDesc(2, [4, 4], DataType.DT_FLOAT, Placement.HOST)
    good = torch.zeros(4, 4)
    for second, message in [
        (torch.zeros(4, 5), r"tensor 1 is \[4, 5\]"),
        (torch.zeros(4, 4, dtype=torch.int32), "torch.int32"),
        (torch.zeros(4, 4).T, "not contiguous"),
        (good, "overlap"),
        (good.data_ptr() + 2, "not aligned"),
        (mmap.PAGESIZE, "no 64 bytes of cpu memory"),
        (0, "must be an integer"),
    ]:
        with fails("PARAM_INVALID", message):
            manager.register_cache(desc, [good, second])
    with fails("PARAM_INVALID", "addrs has 1"):
        manager.register_cache(desc, [good])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, [1], DataType.DT_FLOAT), "num_tensors"),
        ((1, [], DataType.DT_FLOAT), "at least one dimension"),
        ((1, [2, -1], DataType.DT_FLOAT), "shape"),
        ((1, [2], "float16"), "DataType"),
        ((1, [2], DataType.DT_FLOAT, 1), "Placement"),
        ((1, [2, 8, 4], DataType.DT_FLOAT, Placement.HOST, 1), "contiguous"),
    ],
)
def test_a_bad_description_is_refused(arguments, message):
    with fails("PARAM_INVALID", message):
        CacheDesc(*arguments)


def test_a_cache_keeps_the_shape_that_it_was_made_with(manager):
    desc = BATCH.copy()
    cache = manager.allocate_cache(desc)
    desc.update_dim(1, 99)
    assert desc.size == 3 * 99 * 64 and list(cache.tensors[0].shape) == cache.cache_desc.shape == BATCH.shape


def test_a_key_names_one_cache_at_a_time(manager):
    key = CacheKey(prompt_cluster_id=PROMPT, req_id=7)
    manager.allocate_cache(BATCH, [key, CacheKey(PROMPT, 7, model_id=1), CacheKey(PROMPT, prefix_id=7)])
    for keys, message in [
        ([key], "already names"),
        ([CacheKey(1, 8)] * 2, "twice"),
        ([key] * 4, "batch of 3"),
    ]:
        with fails("PARAM_INVALID", message):
            manager.allocate_cache(BATCH, keys)
    manager.remove_cache_key(key)
    assert manager.allocate_cache(BATCH, [key]).cache_id == 2


def test_a_released_or_foreign_cache_cannot_be_used(manager):
    allocated = manager.allocate_blocks_cache(POOL, BlocksCacheKey(PROMPT))
    registered = manager.register_blocks_cache(POOL, list(numbered(POOL)))
    with fails("PARAM_INVALID", "so unregister"):
        manager.deallocate_cache(registered)
    with fails("PARAM_INVALID", "so deallocate"):
        manager.unregister_cache(allocated.cache_id)
    with cluster(9) as other:
        foreign = other.cache_manager.allocate_blocks_cache(POOL)
        with fails("PARAM_INVALID", "not allocated by this"):
            manager.deallocate_cache(foreign)
        for _ in range(2):
            manager.deallocate_blocks_cache(allocated)
            manager.unregister_cache(registered.cache_id)
        for cache in (allocated, registered, foreign):
            with fails("KV_CACHE_NOT_EXIST"):
                manager.copy_blocks(cache, {0: [1]})
    assert allocated.tensors == allocated.tensor_addrs == []


def test_more_than_the_machine_has_is_refused(manager):
    with fails("DEVICE_OUT_OF_MEMORY", "no room"):
        manager.allocate_cache(CacheDesc(2, [1, 2**50], DataType.DT_INT8))
    with fails("OUT_OF_MEMORY", "no room"):
        manager.allocate_cache(CacheDesc(2, [1, 2**50], DataType.DT_INT8, Placement.HOST))


def test_a_pool_gets_its_memory_back_when_the_handle_and_every_key_have_gone():
    with linked(mem_pool_cfg=f'{{"memory_size": {6 * BATCH.size}}}') as (prompt, decoder):
        manager, target = prompt.cache_manager, decoder.AllocateCache(BATCH)
        source = manager.allocate_cache(BATCH, [CacheKey(PROMPT, 1), CacheKey(PROMPT, 2)])
        for release in (
            lambda: prompt.DeallocateCache(source.cache_id),
            lambda: decoder.cache_manager.pull_cache(
                CacheKeyByIdAndIndex(PROMPT, source.cache_id, 1), target
            ),
            lambda: manager.remove_cache_key(CacheKey(PROMPT, 1)),
        ):
            with fails("OUT_OF_MEMORY", "pool has 0 of"):
                prompt.AllocateCache(BATCH)
            release()
        assert prompt.AllocateCache(BATCH).tensors


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_many_requests_leave_no_descriptor_or_thread(transport):
    def open_descriptors():  # each mapping of shared memory holds one too
        return psutil.Process().num_fds()

    with linked():
        pass  # gRPC keeps a few descriptors from its first use on
    threads, descriptors = set(threading.enumerate()), open_descriptors()
    with linked(transport=transport) as (prompt, decoder):
        linked_descriptors = open_descriptors()
        for request in range(20):
            key = CacheKey(PROMPT, request)
            prompt.cache_manager.deallocate_cache(prompt.cache_manager.allocate_cache(BATCH, [key]))
            target = decoder.AllocateCache(BATCH)
            decoder.cache_manager.pull_cache(key, target)
            decoder.DeallocateCache(target.cache_id)
        assert open_descriptors() <= linked_descriptors
    for thread in set(threading.enumerate()) - threads:
        thread.join(30)
    assert set(threading.enumerate()) <= threads
    wait_until(lambda: open_descriptors() <= descriptors, "the sockets are closed")
