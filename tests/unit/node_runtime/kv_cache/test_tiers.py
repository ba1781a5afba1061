"""Eviction and the tiers' books, against a symbolic device that checks every block that is read."""

import pytest

from kvrelay_common.cache_sizes import CacheSizes
from kvrelay_common.cost_model.model import CostModel
from kvrelay_common.cost_model.token_budget import TokenBudget
from node_runtime.kv_cache.sequence_kv import ON_DISK, ON_HOST
from node_runtime.scheduler.sequence import State
from tests.support.symbolic_cache import KINDS, B, SymbolicNode, answer, request, words

LENGTH = 20 * B + 3
# A further question recomputes a partial block, or the tokens since the last saved state.
TAIL = 2 * B + 3


def documents(count, seed=0):
    return [words(LENGTH, f"{seed} {number}") for number in range(count)]


def hits_in(node, prompts):
    return sum(node.ask(prompt)[1] <= TAIL for prompt in prompts)


def small_node(kind):
    return SymbolicNode(KINDS[kind], CacheSizes(KINDS[kind], B).blocks_for(LENGTH + B) + 4)


@pytest.mark.parametrize(("pool", "host"), [(10, 0), (2, 8)])
def test_a_cycle_slightly_larger_than_the_cache_mostly_hits(pool, host):
    node, cycle = SymbolicNode(KINDS["full"], pool * 20 + 1), documents(12)
    if host:
        node.with_tiers(host * 20)
    assert hits_in(node, cycle) == 0
    assert all(hits_in(node, cycle) >= 7 for _ in range(3))


def test_what_has_been_hit_outlasts_a_scan_but_not_for_ever():
    node, hot = SymbolicNode(KINDS["full"], 201), documents(2)
    assert hits_in(node, hot * 2) == 2
    hits_in(node, documents(18, "scan"))
    assert hits_in(node, hot) == 2
    hits_in(node, documents(40, "long scan"))
    assert hits_in(node, hot) == 0


def test_a_new_working_set_takes_the_place_of_one_that_was_hit():
    node, old, new = SymbolicNode(KINDS["full"], 201), documents(9), documents(9, "new")
    assert hits_in(node, old * 3) == 18
    assert [hits_in(node, new) for _ in range(4)][-1] == 9


def test_a_host_tier_smaller_than_the_pool_adds_to_it():
    node, cycle = SymbolicNode(KINDS["full"], 201).with_tiers(150), documents(13)
    hits_in(node, cycle)
    assert hits_in(node, cycle[::-1]) == 13


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tier", [ON_HOST, ON_DISK])
def test_what_the_pool_has_evicted_is_loaded(kind, tier):
    node, cycle = small_node(kind), documents(5)
    node.with_tiers(*((1000, None) if tier == ON_HOST else (0, {})))
    assert (hits_in(node, cycle), hits_in(node, cycle), hits_in(node, cycle)) == (0, 5, 5)
    assert node.tiers.stats[tier].hit_tokens > 3 * LENGTH
    node.audit([])


@pytest.mark.parametrize("kind", ["full", "windows", "everything"])
def test_a_lost_file_costs_the_tokens_from_there_on(kind):
    writer, (prompt,) = small_node(kind).with_tiers(disk=(disk := {})), documents(1)
    writer.ask(prompt)
    reader = small_node(kind).with_tiers(disk=disk)
    reader.tiers.update_disk((entry, True) for entry in disk)
    del disk[[entry for entry in disk if entry[0] == 0][12]]
    computed = reader.ask(prompt)[1]
    assert computed == LENGTH - 12 * B if kind == "full" else computed >= LENGTH - 12 * B
    assert reader.tiers.stats[ON_DISK].failed_blocks == 1
    reader.audit([])


def test_a_disk_that_is_much_slower_than_the_model_is_passed_over_for_a_while():
    node, cycle = small_node("full").with_tiers(disk={}), documents(3)
    hits_in(node, cycle)
    node.scheduler.token_budget = TokenBudget(CostModel((1, 512), (1e-4, 1e-3)))
    node.tiers.stats[ON_DISK].load_seconds = 0.02
    assert (hits_in(node, cycle[:2]), hits_in(node, cycle * 4) > 0) == (0, True)


def test_steps_go_on_during_a_load_and_equal_requests_share_it():
    node, (prompt, *others) = SymbolicNode(KINDS["full"], 60).with_tiers(200), documents(4)
    hits_in(node, [prompt, *others])
    stream = node.add(request([1, 2, 3], 12))
    first, second = node.add(request(prompt, 2)), node.add(request(prompt, 2))
    while first.state is State.WAITING:
        node.launch()
        while first.state is State.WAITING and node.copies:
            node.finish_copy()
        node.finish()
    while not stream.ended:
        node.launch()
        node.finish()
    assert (first.state, second.state) == (State.LOADING, State.WAITING)
    node.run()
    assert node.streams[first] == node.streams[second] == answer(prompt, 0, 2)
    assert node.tiers.stats[ON_HOST].loaded_blocks == 20


def test_a_save_is_dropped_if_its_block_is_reused_meanwhile():
    node, (prompt,) = SymbolicNode(KINDS["full"], 24).with_tiers(100), documents(1)
    node.add(request(prompt, 1))
    node.launch()
    node.finish()
    node.launch()
    assert node.copies
    node.pool.release(node.pool.allocate(node.pool.available))
    node.run()
    assert not node.tiers.host.cached_keys


@pytest.mark.parametrize("kind", ["full", "windows"])
@pytest.mark.parametrize("is_cheaper", [True, False])
def test_a_preempted_stream_is_swapped_if_that_is_cheaper(kind, is_cheaper):
    sizes, prompts = CacheSizes(KINDS[kind], B), [words(10 * B, seed) for seed in range(3)]
    node = SymbolicNode(KINDS[kind], sizes.blocks_for(40 * B) + 8).with_tiers(1000)
    node.scheduler.token_budget = TokenBudget(CostModel((1, 512), (1e-4, 1e-3)))
    node.tiers.swap_seconds = lambda blocks: 0.0 if is_cheaper else 1.0
    streams = [node.add(request(prompt, 30 * B)) for prompt in prompts]
    node.run()
    assert [node.streams[each] for each in streams] == [answer(each, 0, 30 * B) for each in prompts]
    counters = node.scheduler.counters
    recomputed = counters.prefill_tokens - 30 * B
    assert counters.preemptions and (recomputed <= counters.preemptions * B) == is_cheaper
