"""Pulls and pushes between two linked clusters, and what each refuses."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvrelay.adapters.llm_datadist import (
    BlocksCacheKey,
    CacheDesc,
    CacheKey,
    CacheKeyByIdAndIndex,
    DataType,
    LayerSynchronizer,
    LLMStatusCode,
    TransferConfig,
    TransferWithCacheKeyConfig,
)
from node_runtime.kv_transfer.transports import Reader, TransportError
from tests.integration.adapters.datadist_clusters import (
    BATCH,
    DECODER,
    OK,
    POOL,
    PROMPT,
    fails,
    filled,
    info_of,
    linked,
    numbered,
    values,
)

PROMPT_POOL, DECODER_POOL = BlocksCacheKey(PROMPT), BlocksCacheKey(DECODER)
REQUEST = CacheKey(PROMPT, 7)


@pytest.fixture(params=["shm", "tcp"])
def clusters(request):
    with linked(transport=request.param) as (prompt, decoder):
        yield prompt, decoder
        assert decoder.last_transport(PROMPT) in (None, request.param)


@pytest.fixture
def prompt(clusters):
    return clusters[0].cache_manager


@pytest.fixture
def decoder(clusters):
    return clusters[1].cache_manager


def test_pull_blocks_fills_only_the_named_blocks_of_the_callers_tensors(prompt, decoder):
    filled(prompt.allocate_blocks_cache(POOL, PROMPT_POOL))
    own = [torch.zeros(5, 4, 2, 8) for _ in range(6)]
    target = decoder.register_blocks_cache(CacheDesc(6, [5, 4, 2, 8], torch.float32), own)
    decoder.pull_blocks(PROMPT_POOL, target, [7, 0, 1, 7], torch.tensor([0, 2, 3, 4]))
    expected = torch.zeros(6, 5, 4, 2, 8)
    expected[:, [0, 2, 3, 4]] = numbered(POOL)[:, [7, 0, 1, 7]]
    assert torch.equal(torch.stack(own), expected)


@pytest.mark.parametrize(("per_layer", "sources", "targets"), [(2, [4, 5], [2, 3]), (1, [2], [1])])
def test_layer_ranges_choose_the_tensors(prompt, decoder, per_layer, sources, targets):
    filled(prompt.allocate_blocks_cache(POOL, PROMPT_POOL))
    target = decoder.allocate_blocks_cache(POOL)
    layers = {"src_layer_range": range(2, 3), "dst_layer_range": range(1, 2)}
    decoder.pull_blocks(PROMPT_POOL, target, [3], [5], tensor_num_per_layer=per_layer, **layers)
    expected = torch.zeros(6, *POOL.shape)
    expected[targets, 5] = numbered(POOL)[sources, 3]
    assert torch.equal(values(target), expected)


def test_a_contiguous_entry_is_cut_into_blocks_with_a_short_last_one(prompt, decoder):
    filled(prompt.allocate_cache(BATCH, [CacheKey(PROMPT), REQUEST]))
    target = decoder.allocate_blocks_cache(POOL)
    with fails("PARAM_INVALID", "fills 3 blocks, but 4"):
        decoder.pull_blocks(REQUEST, target, [], [6, 1, 4, 0])
    decoder.pull_blocks(REQUEST, target, [], [6, 1, 4])
    tokens = values(target)[:, [6, 1, 4]].flatten(1, 2)
    assert torch.equal(tokens[:, :10], numbered(BATCH)[:, 1])
    assert values(target).count_nonzero() == tokens[:, :10].numel()


def test_pull_cache_moves_an_entry_or_its_first_bytes(prompt, decoder):
    source = filled(prompt.allocate_cache(BATCH))
    target = decoder.allocate_cache(CacheDesc(6, [2, 12, 2, 8], DataType.DT_FLOAT))
    decoder.pull_cache(CacheKeyByIdAndIndex(PROMPT, source.cache_id, 2), target, batch_index=1)
    decoder.pull_cache(CacheKeyByIdAndIndex(PROMPT, source.cache_id, 1), target, size=3 * 64)
    expected = torch.zeros(6, 2, 12, 2, 8)
    expected[:, 1, :10], expected[:, 0, :3] = numbered(BATCH)[:, 2], numbered(BATCH)[:, 1, :3]
    assert torch.equal(values(target), expected)


def test_a_request_key_is_used_up_once_every_layer_is_pulled(prompt, decoder):
    prompt.deallocate_cache(filled(prompt.allocate_cache(BATCH, [REQUEST])))
    target = decoder.allocate_cache(BATCH)
    for layers in (range(2), range(2), range(2, 3)):
        decoder.pull_cache(REQUEST, target, src_layer_range=layers, dst_layer_range=layers)
    assert torch.equal(values(target)[:, 0], numbered(BATCH)[:, 0])
    with fails("KV_CACHE_NOT_EXIST", "request 7"):
        decoder.pull_cache(REQUEST, target)


def test_prefix_keys_and_keys_of_registered_caches_last_until_removed(prompt, decoder):
    prefix = CacheKey(PROMPT, prefix_id=0)
    filled(prompt.allocate_cache(BATCH, [prefix]))
    prompt.register_cache(BATCH, list(numbered(BATCH).share_memory_()), [REQUEST])
    target = decoder.allocate_cache(BATCH)
    for key in (prefix, REQUEST):
        for row in (0, 1):
            decoder.pull_cache(key, target, row)
        prompt.remove_cache_key(key)
        with fails("KV_CACHE_NOT_EXIST"):
            decoder.pull_cache(key, target, 2)
    assert torch.equal(values(target)[:, 1], numbered(BATCH)[:, 0])


def test_either_end_can_push(prompt, decoder):
    pool = filled(prompt.allocate_blocks_cache(POOL))
    target = decoder.allocate_blocks_cache(POOL, DECODER_POOL)
    prompt.push_blocks(DECODER_POOL, pool, [1, 2], [4, 0], range(1), range(2, 3))
    expected = torch.zeros(6, *POOL.shape)
    expected[4:, [4, 0]] = numbered(POOL)[:2, [1, 2]]
    assert torch.equal(values(target), expected)

    back = prompt.allocate_cache(BATCH)
    decoder.push_cache(
        CacheKeyByIdAndIndex(PROMPT, back.cache_id, 2), filled(decoder.allocate_cache(BATCH)), 1
    )
    assert torch.equal(values(back)[:, 2], numbered(BATCH)[:, 1]) and not values(back)[:, :2].any()


def test_a_cache_that_only_a_key_keeps_takes_no_push(prompt, decoder):
    released = prompt.allocate_cache(BATCH, [REQUEST])
    prompt.deallocate_cache(released)
    with fails("KV_CACHE_NOT_EXIST", "released"):
        decoder.push_cache(CacheKeyByIdAndIndex(PROMPT, released.cache_id), decoder.allocate_cache(BATCH))


def test_both_ends_transfer_at_once(prompt, decoder):
    ends = [(prompt, PROMPT, DECODER), (decoder, DECODER, PROMPT)]
    sources = {me: filled(end.allocate_blocks_cache(POOL, BlocksCacheKey(me, 0))) for end, me, _ in ends}
    targets = {me: end.allocate_blocks_cache(POOL, BlocksCacheKey(me, 1)) for end, me, _ in ends}

    def move(end, me, other, block):
        if block % 2:
            end.push_blocks(BlocksCacheKey(other, 1), sources[me], [block], [block])
        else:
            end.pull_blocks(BlocksCacheKey(other, 0), targets[me], [block], [block])

    with ThreadPoolExecutor(16) as pool:
        for moving in [pool.submit(move, *end, block) for block in range(8) for end in ends]:
            moving.result()
    assert all(torch.equal(values(target), numbered(POOL)) for target in targets.values())


@pytest.mark.parametrize(
    ("desc", "sources", "targets", "message"),
    [
        (CacheDesc(6, POOL.shape, DataType.DT_INT32), [0], [0], "DT_FLOAT, but the target is DT_INT32"),
        (CacheDesc(6, [8, 4, 8, 2], DataType.DT_FLOAT), [0], [0], "does not fit"),
        (CacheDesc(6, [8, 8, 2, 8], DataType.DT_FLOAT), [0], [0], "does not fit"),
        (CacheDesc(4, POOL.shape, DataType.DT_FLOAT), [0], [0], "6 source tensors cannot fill 4"),
        (POOL, [0, 8], [0, 1], "source block 8 is out of range"),
        (POOL, [0, 1], [0, 2**63], "target block .* is out of range"),
        (POOL, [0, -1], [0, 1], "src_blocks must be an integer"),
        (POOL, [0, 1.0], [0, 1], "src_blocks must be an integer"),
        (POOL, [0, 1], [3, 3], "named twice"),
        (POOL, [0, 1], [3], "2 source blocks cannot fill 1"),
        (POOL, [], [3], "name its blocks"),
        (POOL, [0], [], "dst_blocks is empty"),
    ],
)
def test_a_mismatch_is_refused_before_a_byte_moves(prompt, decoder, desc, sources, targets, message):
    source = filled(prompt.allocate_blocks_cache(POOL, PROMPT_POOL))
    target = decoder.allocate_blocks_cache(desc, DECODER_POOL)
    with fails("PARAM_INVALID", message):
        decoder.pull_blocks(PROMPT_POOL, target, sources, targets)
    with fails("PARAM_INVALID", message):
        prompt.push_blocks(DECODER_POOL, source, sources, targets)
    assert not values(target).any()


def test_a_refused_pull_leaves_the_key(prompt, decoder):
    source = filled(prompt.allocate_cache(BATCH, [REQUEST]))
    pool = prompt.allocate_blocks_cache(POOL)
    target = decoder.allocate_cache(BATCH)
    short = decoder.allocate_cache(CacheDesc(6, [1, 4, 2, 8], DataType.DT_FLOAT))
    heads_first = decoder.allocate_cache(CacheDesc(6, [1, 20, 2, 8], DataType.DT_FLOAT, seq_len_dim_index=2))
    for key, cache, arguments, message in [
        (REQUEST, target, {"batch_index": 3}, "target batch index 3"),
        (CacheKeyByIdAndIndex(PROMPT, source.cache_id, 3), target, {}, "source batch index 3"),
        (CacheKeyByIdAndIndex(PROMPT, pool.cache_id), target, {}, "into a contiguous cache"),
        (REQUEST, short, {}, "Pass a size"),
        (REQUEST, heads_first, {}, "does not fit"),
        (REQUEST, target, {"size": 0}, "size"),
        (REQUEST, target, {"size": 6}, "multiple of 4"),
        (REQUEST, target, {"src_layer_range": range(1, 4)}, "need 8 tensors"),
        (REQUEST, target, {"dst_layer_range": range(0, 3, 2)}, "steps of 1"),
        (CacheKey(PROMPT), target, {}, "req_id or a prefix_id"),
        (PROMPT_POOL, target, {}, "must be a CacheKey"),
    ]:
        with fails("PARAM_INVALID", message):
            decoder.pull_cache(key, cache, **arguments)
        assert not values(cache).any()
    decoder.pull_cache(REQUEST, target)
    assert values(target).any()


def test_a_cache_that_is_not_remote_accessible_can_only_start_transfers(prompt, decoder):
    private = prompt.register_blocks_cache(POOL, list(numbered(POOL).share_memory_()), PROMPT_POOL, False)
    other = decoder.allocate_blocks_cache(POOL, DECODER_POOL)
    with fails("PARAM_INVALID", "remote_accessible"):
        decoder.pull_blocks(PROMPT_POOL, other, [0], [0])
    with fails("PARAM_INVALID", "remote_accessible"):
        decoder.push_blocks(PROMPT_POOL, other, [0], [0])
    prompt.push_blocks(DECODER_POOL, private, [0], [0])
    assert torch.equal(values(other)[:, 0], numbered(POOL)[:, 0])


def after_each_read(monkeypatch, action):
    read_spans = Reader.read_spans
    monkeypatch.setattr(Reader, "read_spans", lambda *arguments: (read_spans(*arguments), action()))


def test_a_source_that_is_replaced_during_the_read_fails_the_pull(prompt, decoder, monkeypatch):
    source = prompt.allocate_blocks_cache(POOL, PROMPT_POOL)

    def replace():
        prompt.deallocate_blocks_cache(source)
        prompt.allocate_blocks_cache(POOL, PROMPT_POOL)

    after_each_read(monkeypatch, replace)
    with fails("KV_CACHE_NOT_EXIST", "replaced"):
        decoder.pull_blocks(PROMPT_POOL, decoder.allocate_blocks_cache(POOL), [0], [0])


def test_a_failed_read_leaves_the_key_and_the_link(prompt, decoder, monkeypatch):
    def damage():
        raise TransportError("damaged")

    filled(prompt.allocate_cache(BATCH, [REQUEST]))
    target = decoder.allocate_cache(BATCH)
    with monkeypatch.context() as patch, fails("FAILED", "damaged"):
        after_each_read(patch, damage)
        decoder.pull_cache(REQUEST, target)
    decoder.pull_cache(REQUEST, target, 1)
    assert torch.equal(values(target)[:, 1], numbered(BATCH)[:, 0])


def test_a_running_transfer_holds_up_unregistering_and_unlinking(clusters, prompt, decoder, monkeypatch):
    source = prompt.allocate_blocks_cache(POOL)
    target = decoder.register_blocks_cache(POOL, list(numbered(POOL)), DECODER_POOL)
    reading, may_finish = threading.Event(), threading.Event()
    after_each_read(monkeypatch, lambda: (reading.set(), may_finish.wait(30)))
    with ThreadPoolExecutor(2) as pool:
        pushing = pool.submit(prompt.push_blocks, DECODER_POOL, source, [0], [0])
        assert reading.wait(30)
        unregistering = pool.submit(decoder.unregister_cache, target.cache_id)
        status, _ = clusters[1].unlink_clusters([info_of(clusters[0])])
        finished_early = unregistering.done()
        may_finish.set()
    assert status is LLMStatusCode.LLM_LINK_BUSY and not finished_early
    assert pushing.result() is unregistering.result() is None


class Computing(LayerSynchronizer):
    """Writes each layer only when it is asked for, so a layer that is sent early arrives as zeros."""

    def __init__(self, cache, outcome=lambda layer: True):
        self.cache, self.outcome, self.asked = cache, outcome, []

    def synchronize_layer(self, layer_index, timeout_in_millis):
        self.asked.append(layer_index)
        for index in (2 * layer_index, 2 * layer_index + 1):
            self.cache.tensors[index].copy_(numbered(self.cache.cache_desc)[index])
        return self.outcome(layer_index)


def test_layers_go_out_as_they_are_ready_to_keys_and_to_addresses(prompt, decoder):
    source = prompt.allocate_cache(BATCH)
    by_key, by_address = decoder.allocate_cache(BATCH), decoder.allocate_cache(BATCH)
    last_entry = [tensor[2].data_ptr() for tensor in by_address.tensors]
    configs = [
        TransferWithCacheKeyConfig(CacheKeyByIdAndIndex(DECODER, by_key.cache_id), range(1, 3), range(2), 1),
        TransferConfig(DECODER, last_entry[4:], range(1, 2)),
    ]
    go = threading.Event()
    computing = Computing(source, lambda layer: go.wait(30))
    task = prompt.transfer_cache_async(source, computing, configs)
    assert task.synchronize(0) is LLMStatusCode.LLM_TIMEOUT
    go.set()
    assert task.get_results() == [OK, OK] and task.synchronize() is OK and computing.asked == [1, 2]
    expected = torch.zeros(2, 6, *BATCH.shape)
    expected[0, :4, 0], expected[1, 4:, 2] = numbered(BATCH)[2:, 1], numbered(BATCH)[2:4, 0]
    assert torch.equal(torch.stack([values(by_key), values(by_address)]), expected)


def test_one_bad_destination_gets_nothing_and_does_not_stop_the_others(prompt, decoder):
    source = prompt.allocate_blocks_cache(POOL)
    good = decoder.allocate_blocks_cache(POOL, DECODER_POOL)
    too_few_layers = decoder.allocate_blocks_cache(CacheDesc(4, POOL.shape, DataType.DT_FLOAT))
    configs = [
        TransferWithCacheKeyConfig(CacheKeyByIdAndIndex(DECODER, too_few_layers.cache_id)),
        TransferConfig(DECODER, [address + 4 for address in good.tensor_addrs]),
        TransferWithCacheKeyConfig(BlocksCacheKey(DECODER, 9)),
        TransferWithCacheKeyConfig(DECODER_POOL),
    ]
    task = prompt.transfer_cache_async(source, Computing(source), configs, [2, 3], [1, 0])
    names = [status.name for status in task.get_results()]
    assert names == ["LLM_PARAM_INVALID", "LLM_PARAM_INVALID", "LLM_KV_CACHE_NOT_EXIST", "LLM_SUCCESS"]
    assert torch.equal(values(good)[:, [1, 0]], numbered(POOL)[:, 2:4]) and not values(too_few_layers).any()


@pytest.mark.parametrize(
    ("outcome", "status"),
    [(lambda layer: layer < 1, "PARAM_INVALID"), (lambda layer: 1 / (1 - layer), "FAILED")],
)
def test_a_synchronizer_that_gives_up_fails_the_unfinished(prompt, decoder, outcome, status):
    source, target = prompt.allocate_cache(BATCH), decoder.allocate_blocks_cache(POOL, DECODER_POOL)
    configs = [TransferWithCacheKeyConfig(DECODER_POOL, layers) for layers in (range(1), range(1, 3))]
    task = prompt.transfer_cache_async(source, Computing(source, outcome), configs, None, [0], POOL.row_bytes)
    assert task.get_results() == [OK, LLMStatusCode[f"LLM_{status}"]]
    assert torch.equal(values(target)[:2, 0], numbered(BATCH)[:2, 0, :4]) and not values(target)[2:].any()


def test_a_layerwise_transfer_checks_its_arguments_at_the_call(prompt, decoder):
    source = prompt.allocate_cache(BATCH)
    decoder.allocate_blocks_cache(POOL, DECODER_POOL)
    to_pool = TransferWithCacheKeyConfig(DECODER_POOL)
    for arguments, message in [
        (([TransferConfig(DECODER, [64, 128])],), "6 tensors, but 2"),
        (([TransferConfig(DECODER, [64, 128], range(1), 3)],), "batch index 3"),
        (([to_pool], [0]), "need dst_block_indices"),
        (([DECODER_POOL],), "must be a TransferConfig"),
    ]:
        with fails("PARAM_INVALID", message):
            prompt.transfer_cache_async(source, Computing(source), *arguments)
    with fails("NOT_YET_LINK"):
        prompt.transfer_cache_async(source, Computing(source), [TransferConfig(9, [64, 128], range(1))])
    wrong_block_size = prompt.transfer_cache_async(source, Computing(source), [to_pool], None, [0], 100)
    assert wrong_block_size.synchronize() is LLMStatusCode.LLM_PARAM_INVALID
