"""Every layout gives transformers' answers, and KV crosses any two. The ranks are threads, over Gloo."""

import asyncio
from datetime import timedelta

import pytest

from kvrelay_proto.errors import Reason
from kvrelay_proto.v1 import admin_pb2
from kvrelay_proto.v1.common_pb2 import ROLE_PROMPT
from node_runtime.distributed import group
from node_runtime.models import parallel_experts
from tests.integration.tiers.test_tiers import evict_pool
from tests.support.family_checks import (
    HOT,
    LONG,
    SCORED,
    SETTINGS,
    SHORT,
    FamilyChecks,
    assert_right,
)
from tests.support.in_process import random_prompt, refused, until
from tests.support.layouts import checkpoint, node_in, pair_in, set_role, swap_roles


@pytest.fixture(autouse=True)
def brief_collectives(monkeypatch):
    monkeypatch.setattr(group, "_JOIN_TIMEOUT", timedelta(seconds=60))  # a stuck thread would outlive pytest


@pytest.mark.parametrize(
    ("name", "layouts", "transport"),
    [
        ("deepseek v3", ("t2 experts", "d2 t2 experts"), "tcp"),
        ("qwen3.5-moe", ("p2 t2", "d2"), "tcp"),
        ("gpt_oss", ("d3 experts", "d2"), "shm"),
        ("nemotron 3", ("p2", "d2 experts"), "shm"),
        ("gemma4_moe", ("p3", "p2 d2 experts"), "shm"),
        ("glm-5.2", ("p2", "t1"), "tcp"),
        ("qwen3.5", ("p4", "d2"), "shm"),
    ],
    ids=str,
)
async def test_kv_crosses_two_layouts_both_ways(lab, monkeypatch, name, layouts, transport):
    monkeypatch.setattr(parallel_experts, "MOST_RECEIVED_TOKENS", 80)  # so that a chunk takes several rounds
    first, second = await pair_in(lab, name, layouts, kv_transport=transport)
    for source, decode in ((first, second), (second, first)):
        checks = FamilyChecks(lab, source, decode, kv_transport=transport)
        prompts = [random_prompt(length, source.info.id) for length in (LONG, SHORT, 5)]
        await asyncio.gather(*(checks.split(prompt, count=4) for prompt in prompts))
        if source is first:
            await swap_roles(lab, first, second)
    for node in (*first.replicas, *second.replicas):
        await node.idle()


@pytest.mark.parametrize("name", ["qwen3.5", "gpt_oss"])
async def test_a_pipeline_has_every_feature(lab, name):
    source, decode = await pair_in(lab, name, ("p2", "p2"))
    checks, depths = FamilyChecks(lab, source, decode, **SETTINGS), []
    launch = source.runner.launch
    source.runner.launch = lambda plan: depths.append(source.engine.scheduler.in_flight) or launch(plan)
    for check in (
        *(checks.cold_warm_and_branched, checks.at_the_edges, checks.with_several_choices),
        *(checks.partially_split, checks.pinned, checks.through_llm_engine, checks.drained),
    ):
        await check()
        await asyncio.gather(source.idle(), checks.decode.idle())
    assert max(depths) == 2  # a long prompt's next chunk was in the first stage


@pytest.mark.parametrize("layout", ["p2 t2", "d2 experts"])
async def test_sampling_and_grammars_are_those_of_one_rank(lab, layout):
    lab.folder = checkpoint("qwen3-moe")
    await lab.start_coordinator(split="never")
    sampling = {"temperature": HOT, "seed": 3, "n": 2, "repetition_penalty": 1.3}
    requests = [sampling, sampling | {"constraint": {"regex": "[a-f]{12}"}}, {"prompt_logprobs": 1}]

    async def answers():
        calls = (lab.greedy(random_prompt(70, index), 12, **each) for index, each in enumerate(requests))
        return [[list(each.token_ids) for each in result.choices] for result in await asyncio.gather(*calls)]

    alone = await node_in(lab, "decode", "t1")
    expected = await answers()
    await alone.stop()
    node = await node_in(lab, "decode", layout)
    assert await answers() == expected and all(each.load.generated_tokens for each in node.replicas)


async def test_each_replica_is_a_place_of_its_own_and_they_leave_together(lab):
    lab.folder = checkpoint("deepseek v3")
    await lab.start_coordinator(split="never")
    node = await node_in(lab, "decode", "d2 experts")
    listed = (await lab.admin.GetStatus(admin_pb2.GetStatusRequest())).nodes
    assert [(each.id, each.replica, each.layout, each.state) for each in listed] == [
        ("decode-0", 0, "data 2 with experts", "ready"),
        ("decode-0.dp1", 1, "data 2 with experts", "ready"),
    ]
    with refused(Reason.CANNOT_SCALE, "decode-0 is the last decode node"):
        await set_role(lab, node.replicas[1], "prompt")

    # One replica serves alone, while the other runs its experts and caches nothing.
    prompt = random_prompt(LONG, "alone")
    for cached in (0, LONG // 16 * 16):
        result = await lab.greedy(prompt, 3, **SCORED)
        assert_right(lab.folder, prompt, result, 3)
        assert result.usage.cached_tokens == cached
    idle, busy = sorted(node.replicas, key=lambda each: each.load.steps)
    assert not idle.load.steps and not idle.load.blocks.cached and busy.load.blocks.cached
    assert idle.runner.expert_use().experts_read and idle.load.memory.weights == busy.load.memory.weights

    # A drain of either is one of both. The idle one stays for the stream, which has nowhere to go.
    gate = lab.gate(busy.runner, "launch", passes=2)
    call = lab.greedy(prompt, 8, **SCORED)
    await gate.reached()
    idle.hosted.node.drain()
    await until(lambda: busy.engine.draining and not idle.engine.sessions, "the idle replica has drained")
    await until(lambda: len(lab.coordinator.registry.clients) == 1, "it has left")
    assert lab.coordinator.registry.live_nodes() == {"decode-0": False}  # or its launcher would kill it
    gate.open()
    result = await call
    assert_right(lab.folder, prompt, result, 8)
    assert result.route.attempts == 1
    await node.life


async def test_a_pipeline_keeps_fp8_kv_and_reloads_it_from_the_host_tier(lab):
    lab.folder, prompt = checkpoint("gemma3"), random_prompt(LONG, "tiers")
    await lab.start_coordinator()
    await node_in(lab, "decode", "t1", kv_cache_dtype="fp8")
    expected = (await lab.greedy(prompt, 4, cache_salt="unsplit")).choices[0].token_ids
    source = await node_in(lab, "prompt", "p2", kv_cache_dtype="fp8", host_cache_gib=0.05)
    for is_cached in (False, True):
        result = await lab.greedy(prompt, 4)
        assert result.choices[0].token_ids == expected and result.route.kv_bytes
        assert bool(source.load.host_cache.hit_tokens) == is_cached
        await evict_pool(source)


async def test_a_role_switch_says_that_the_layout_stays(lab):
    first, second = await pair_in(lab, "qwen3-moe", ("p2", "d2 experts"))
    status = await set_role(lab, first, "decode")
    assert "keeps its layout (pipeline 2), and the pool's other nodes have data 2 with experts" in status.note
    status = await set_role(lab, second, "prompt")
    assert not status.note and {each.info.role for each in second.replicas} == {ROLE_PROMPT}
