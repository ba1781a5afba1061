"""Prefixes that move between nodes' caches: for a request, after a failure, and as nodes come and go."""

import asyncio

import pytest

from coordinator.cluster import fetch
from coordinator.dispatch import attempt
from kvrelay_proto.v1 import admin_pb2
from tests.integration.families.test_split import checkpoint
from tests.integration.tiers.test_tiers import HOST, ask, evict_pool
from tests.support.clusters import greedy_request
from tests.support.family_checks import BLOCK, SCORED, SETTINGS, STATE_TAIL, assert_right
from tests.support.fixed_costs import believe_slow_nodes
from tests.support.in_process import collect, random_prompt, until

LENGTH = 300
WHOLE_BLOCKS = LENGTH // BLOCK * BLOCK


@pytest.fixture(autouse=True)
def slow_nodes(monkeypatch):
    believe_slow_nodes(monkeypatch, share_a_device=False)


def client_of(lab, node):
    return lab.coordinator.registry.clients[node.info.id]


async def reported(lab, node):
    """Waits until the router knows what the node has cached."""
    await node.idle()
    node.engine.tick()
    view, tiers = client_of(lab, node).view, node.engine.kv_cache.tiers
    on_host = tiers.host.cached_keys if tiers and tiers.host else ()
    counts = len(node.engine.pool.cached_keys), len(on_host)
    await until(lambda: (len(view.cached_keys), len(view.host_cache.keys)) == counts, "its keys are known")


async def two_decode_nodes(lab, **settings):
    """Returns a prompt that the first has cached. That node then looks too busy to be given anything."""
    await lab.start_coordinator(split="never")
    holder, prompt = await lab.node("decode", **SETTINGS | settings), random_prompt(LENGTH, "held")
    await ask(lab, prompt)
    other = await lab.node("decode", **SETTINGS | settings)
    await reported(lab, holder)
    view = client_of(lab, holder).view
    view.prefill_tokens = 10**6
    view.recompute()
    return holder, other, prompt


@pytest.mark.parametrize(
    ("name", "transport"), [("gemma3", "shm"), ("qwen3.5", "tcp"), ("deepseek v3.2", "shm")]
)
async def test_a_request_is_brought_what_a_busy_peer_has_in_its_host_tier(lab, name, transport):
    lab.folder = checkpoint(name)
    holder, other, prompt = await two_decode_nodes(lab, **HOST, kv_transport=transport)
    await evict_pool(holder)
    await reported(lab, holder)
    result = await ask(lab, prompt)
    route = result.route
    assert (route.decode_node, route.peer_node, route.attempts) == (other.info.id, holder.info.id, 1)
    assert route.peer_cached_tokens == result.usage.cached_tokens >= LENGTH - STATE_TAIL
    assert holder.load.host_cache.loaded_bytes and other.load.fetched_tokens == route.peer_cached_tokens
    assert not (await ask(lab, prompt, cache_salt="another tenant")).usage.cached_tokens
    await asyncio.gather(holder.idle(), other.idle())


async def test_a_stale_entry_or_a_stuck_source_costs_only_time(lab, monkeypatch):
    holder, other, prompt = await two_decode_nodes(lab)
    pool = holder.engine.pool
    pool.release(pool.allocate(pool.available - 5))
    pool.take_changes()
    assert (await ask(lab, prompt)).route.peer_cached_tokens == 5 * BLOCK

    longer = random_prompt(LENGTH, "stuck")
    client_of(lab, other).ready = False
    await ask(lab, longer)
    client_of(lab, other).ready = True
    holder.engine.tick()
    monkeypatch.setattr(fetch, "FETCH_SECONDS", 0.05)
    gate = lab.gate(other.reader_of(holder), "read_spans")
    result = await ask(lab, longer)
    assert gate.waiting and (result.route.attempts, result.usage.cached_tokens) == (1, 0)
    gate.open()
    await asyncio.gather(holder.idle(), other.idle())


async def test_a_prefix_that_is_evicted_after_its_fetch_is_not_counted(lab, monkeypatch):
    _, other, prompt = await two_decode_nodes(lab)

    async def fetch_and_evict(*arguments):
        reply, pool = await fetch.fetch_prefix(*arguments), other.engine.pool
        pool.release(pool.allocate(pool.available))
        return reply

    monkeypatch.setattr(attempt, "fetch_prefix", fetch_and_evict)
    result = await ask(lab, prompt)
    assert other.load.fetched_tokens and result.route.peer_cached_tokens == result.usage.cached_tokens == 0


async def test_a_prompt_node_reuses_what_a_decode_node_generated(lab):
    source, decode = await lab.pair(**SETTINGS)
    prompt = random_prompt(100, "first turn")
    answer = (await lab.greedy(prompt, 70)).choices[0].token_ids
    await reported(lab, decode)
    result = await ask(lab, [*prompt, *answer, *random_prompt(40, "second turn")])
    route = result.route
    assert (route.prompt_node, route.peer_node) == (source.info.id, decode.info.id)
    assert (result.usage.cached_tokens, route.peer_cached_tokens) == (160, 160 - 96)


async def test_a_prompt_node_resumes_from_the_state_that_a_decode_node_saved_in_its_answer(lab):
    lab.folder = checkpoint("qwen3.5")
    source, decode = await lab.pair(**SETTINGS | {"kv_blocks": 256, "max_model_len": 512})
    prompt = random_prompt(240, "first turn")
    answer = (await lab.greedy(prompt, 40)).choices[0].token_ids
    await reported(lab, decode)
    result = await ask(lab, [*prompt, *answer, *random_prompt(40, "second turn")])
    assert (result.route.prompt_node, result.route.peer_node) == (source.info.id, decode.info.id)
    assert result.usage.cached_tokens == 256


@pytest.mark.parametrize("survives_on", ["prompt node", "disk"])
async def test_a_stream_whose_node_dies_recomputes_only_what_is_lost(lab, tmp_path, survives_on):
    settings = SETTINGS | ({"disk_cache_dir": str(tmp_path)} if survives_on == "disk" else {})
    await lab.start_coordinator()
    source = await lab.node("prompt", **settings) if survives_on == "prompt node" else None
    victim, prompt = await lab.node("decode", **settings), random_prompt(LENGTH, "dies")
    gate = lab.gate(victim.runner, "launch", passes=45)
    streaming = asyncio.create_task(collect(lab.inference.Generate(greedy_request(prompt, 60, **SCORED))))
    await gate.reached()
    survivor = await lab.node("decode", **settings)
    if source:
        await reported(lab, source)
    else:
        await until(lambda: len(survivor.engine.kv_cache.tiers.disk) >= 21, "the answer's blocks are on disk")
    lab.coordinator.registry.declare_dead(client_of(lab, victim), "the test says so")
    result = await streaming
    assert_right(lab.folder, prompt, result, 60)
    route = result.route
    assert (route.attempts, route.decode_node) == (2, survivor.info.id)
    assert survivor.load.cached_tokens == (WHOLE_BLOCKS if source else 21 * BLOCK)
    assert route.peer_cached_tokens == (WHOLE_BLOCKS if source else 0)


async def test_a_new_node_gets_what_is_reused_and_a_draining_one_passes_on_the_rest(lab):
    await lab.start_coordinator(split="never")
    old, (hot, cold) = await lab.node("decode", **SETTINGS), (random_prompt(LENGTH, each) for each in "hc")
    for prompt in (hot, cold, hot):
        await lab.greedy(prompt, 1, cache_salt="tenant")
    await reported(lab, old)
    new = await lab.node("decode", **SETTINGS)
    await until(lambda: new.load.fetched_tokens == WHOLE_BLOCKS, "it has the hot prefix")
    await lab.admin.DrainNode(admin_pb2.DrainNodeRequest(node_id=old.info.id))
    assert new.load.fetched_tokens == 2 * WHOLE_BLOCKS
    for prompt in (hot, cold):
        assert (await ask(lab, prompt, cache_salt="tenant")).usage.cached_tokens == WHOLE_BLOCKS
