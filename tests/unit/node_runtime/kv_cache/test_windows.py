"""What windows hold, and what they leave in the prefix cache."""

import math

import pytest

from kvrelay_common.cache_sizes import CacheSizes
from node_runtime.kv_cache.lease import Lease
from node_runtime.scheduler.quota import Quota
from node_runtime.scheduler.sequence import Purpose, State
from tests.support.symbolic_cache import KINDS, B, SymbolicNode, answer, hand_off, request, unsampled, words

WINDOWS = KINDS["windows"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_longest_sequence_that_fits_runs_cold_and_warm(kind):
    sizes = CacheSizes(KINDS[kind], B)
    node = SymbolicNode(KINDS[kind], sizes.blocks_for(1600))
    assert sizes.tokens_in(node.pool.total) >= 1600
    reply, _ = node.ask(prompt := words(700), 20)
    assert node.ask(prompt + reply + words(800), 81)[1] < 1520
    assert not node.scheduler.counters.preemptions


def test_a_stream_holds_its_windows_and_at_most_two_more_blocks_of_each():
    node = SymbolicNode(WINDOWS, 1000, depth=1)
    stream = node.add(request(words(900), 200))
    node.run(until=lambda: stream.generated)
    while not stream.ended:
        assert node.pool.counts().in_use <= node.kv_cache.sizes.blocks_held(len(stream.tokens)) + 2 * 2
        node.launch()
        node.finish()


def test_a_hand_off_moves_only_the_live_and_missing_blocks():
    nodes, prompt = (SymbolicNode(WINDOWS, 200), SymbolicNode(WINDOWS, 200)), words(40 * B)
    assert hand_off(*nodes, prompt, 2)[1] == 40 + 2 + 4
    assert hand_off(*nodes, prompt + words(B), 2)[1] == 3
    assert hand_off(*nodes, prompt + words(10 * B), 2)[1] == 10 + 2 + 4


def test_a_long_prompts_old_windows_do_not_evict_other_prompts():
    node = SymbolicNode(WINDOWS, 330, step_tokens=64)
    node.ask(other := words(500))
    node.ask(words(3000))  # its windows pass through 376 blocks
    assert node.ask(other)[1] == 500 % B


def test_a_branch_whose_windows_were_evicted_keeps_them_the_second_time():
    node, shared = SymbolicNode(WINDOWS, 330, step_tokens=64), words(20 * B)
    node.ask(shared + words(400))
    node.ask(words(2000))
    assert node.ask(shared + words(400, 1))[1] == 20 * B + 400
    node.ask(words(1200))
    assert node.ask(shared + words(400, 2))[1] == 400


@pytest.mark.parametrize("kind", KINDS)
def test_a_quota_that_fits_one_prefill_runs_them_in_turn_beside_automatic_work(kind):
    blocks = CacheSizes(KINDS[kind], B).blocks_for(900)
    node, quota = SymbolicNode(KINDS[kind], 2 * blocks, step_tokens=200), Quota(blocks, slots=1)
    node.scheduler.quotas.add(quota)
    streams = [node.add(request(words(600, seed), 300)) for seed in range(2)]
    manual = [request(words(900, seed), 1, purpose=Purpose.PREFILL) for seed in range(3)]
    for sequence in manual:
        node.scheduler.charge(sequence, quota)
        node.add(sequence)
    node.run(until=lambda: node.audit(streams + manual) or all(each.ended for each in manual))
    assert [node.streams[each] for each in manual] == [answer(words(900, seed), 0, 1) for seed in range(3)]
    staging = unsampled(Purpose.STAGE, words(900, 3))
    node.scheduler.charge(staging, quota)
    node.add(staging)
    node.launch()
    assert staging.state is State.RESERVED
    node.run()
    assert [node.streams[each] for each in streams] == [answer(words(600, seed), 0, 300) for seed in range(2)]


def test_merged_kv_that_steps_back_out_of_its_window_is_lent_only_after_its_first_step():
    source, node, prompt = SymbolicNode(WINDOWS, 200), SymbolicNode(WINDOWS, 200), words(10 * B)
    staging, prefill = node.add(unsampled(Purpose.STAGE, prompt)), unsampled(Purpose.PREFILL, prompt)
    lease = Lease(source.kv_cache, math.inf, float)
    prefill.watcher = lease.follow
    source.add(prefill)
    source.run()
    node.launch()
    node.pull(staging, source, lease)
    node.scheduler.confirm(staging)
    node.scheduler.start(staging, [stream := request(prompt, 5)])
    assert not node.kv_cache.can_lend(stream.kv, stream.computed)
    node.run(until=lambda: stream.generated)
    assert node.kv_cache.can_lend(stream.kv, stream.computed) and node.streams[stream] == answer(prompt, 0, 1)
