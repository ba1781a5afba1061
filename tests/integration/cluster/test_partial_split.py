"""A prompt node supplies the head of a prompt, and the decode node computes the tail."""

import asyncio

import pytest

from coordinator.routing.router import Router
from kvrelay_proto.layout import token_bytes
from kvrelay_proto.v1 import admin_pb2
from tests.support.fixed_costs import SplitAtHead, believe_slow_nodes
from tests.support.in_process import random_prompt, until
from tests.support.reference import assert_greedy

PROMPT = random_prompt(150, "partial")
HEAD = 96


async def split_pair(lab, head=HEAD, **settings):
    nodes = await lab.pair(**settings)
    lab.coordinator.dispatcher.router = SplitAtHead(head)
    return nodes


async def assert_all_given_back(lab, nodes):
    await asyncio.gather(*(node.idle() for node in nodes))
    for member in lab.coordinator.registry.clients.values():
        assert not (member.view.prefills or member.view.streams or member.view.claimed_blocks)


@pytest.mark.parametrize(("transport", "max_tokens"), [("shm", 6), ("tcp", 1)])
async def test_each_node_computes_its_part_once(lab, transport, max_tokens):
    prompt, decode = nodes = await split_pair(lab, kv_transport=transport)
    result = await lab.greedy(PROMPT, max_tokens)
    route = result.route
    assert_greedy(lab.folder, PROMPT, result.choices[0].token_ids, max_tokens)
    assert (route.prompt_node_tokens, route.decode_prefill_tokens, route.attempts) == (HEAD, 150 - HEAD, 1)
    assert route.kv_bytes == decode.load.kv_bytes_received == HEAD * token_bytes(decode.info.layout)
    assert (prompt.load.prefill_tokens, decode.load.prefill_tokens) == (HEAD, 150 - HEAD)
    assert (prompt.load.generated_tokens, route.transport) == (0, transport)
    phases = [(each.name, each.place.pool) for each in lab.coordinator.monitor.timelines.recent[0].phases]
    assert [phase for phase in phases if phase[0] not in ("prepare", "queue")] == [
        ("prefill", "prompt"),
        ("transfer", "decode"),
        ("prefill", "decode"),
        ("decode", "decode"),
    ]
    await assert_all_given_back(lab, nodes)


@pytest.mark.parametrize("head", [HEAD, 149])
async def test_several_sampled_answers_and_their_logprobs_are_those_of_an_unsplit_request(lab, head):
    _, decode = nodes = await split_pair(lab, head)
    options = {"n": 3, "temperature": 1.0, "seed": 5, "logprobs": 2}
    split = await lab.greedy(PROMPT, 5, **options)
    assert decode.load.prefill_tokens == split.route.decode_prefill_tokens == 150 - head
    lab.coordinator.dispatcher.router = Router("never")
    whole = await lab.greedy(PROMPT, 5, cache_salt="cold", **options)
    assert len({tuple(choice.token_ids) for choice in split.choices}) == 3
    for ours, theirs in zip(split.choices, whole.choices, strict=True):
        assert ours.token_ids == theirs.token_ids
        expected = [each.logprob for each in theirs.logprobs]
        assert [each.logprob for each in ours.logprobs] == pytest.approx(expected, abs=1e-4)
    await assert_all_given_back(lab, nodes)


@pytest.mark.parametrize("steps_before", [1, None])
async def test_the_answer_outlives_the_prompt_node(lab, steps_before):
    """It dies in the middle of the head, or else once the decode node has begun the tail."""
    prompt, decode = await split_pair(lab)
    stalled = (
        lab.gate(prompt.runner, "launch", steps_before) if steps_before else lab.gate(decode.runner, "launch")
    )
    call = lab.greedy(PROMPT, 6)
    await stalled.reached()
    await prompt.stop()
    await until(lambda: "prompt-0" not in lab.coordinator.registry.clients, "it is missed")
    stalled.open()
    result = await call
    assert_greedy(lab.folder, PROMPT, result.choices[0].token_ids, 6)
    expected = (2, 150) if steps_before else (1, 150 - HEAD)
    assert (result.route.attempts, decode.load.prefill_tokens) == expected
    await assert_all_given_back(lab, [decode])


async def test_auto_borrows_a_cached_head_from_a_node_on_the_same_device(lab, monkeypatch):
    believe_slow_nodes(monkeypatch, share_a_device=True)
    await lab.start_coordinator(split="auto")
    prompt, decode = nodes = await lab.node("prompt"), await lab.node("decode")
    members = lab.coordinator.registry.clients
    assert prompt.info.device_id == decode.info.device_id != ""
    lab.coordinator.dispatcher.router.split = "always"
    await lab.greedy(PROMPT[:HEAD], 1)
    await until(lambda: len(members["prompt-0"].view.cached_keys) == HEAD // 16, "the head is reported")
    lab.coordinator.dispatcher.router.split = "auto"

    result = await lab.greedy(PROMPT, 4)
    route = result.route
    assert route.reason.startswith("partial (96 of 150 tokens from the prompt node, which are cached there)")
    assert "share a device" in route.reason and route.predicted_ttft_ms > 540
    assert_greedy(lab.folder, PROMPT, result.choices[0].token_ids, 4)
    assert route.kv_bytes == HEAD * token_bytes(decode.info.layout) and result.usage.cached_tokens == HEAD
    assert (prompt.load.prefill_tokens, decode.load.prefill_tokens) == (HEAD, 150 - HEAD)
    status = {node.id: node for node in (await lab.admin.GetStatus(admin_pb2.GetStatusRequest())).nodes}
    assert status["decode-0"].link_speeds["prompt-0"].pulls == 1 and status["decode-0"].HasField("cost_error")

    # Every position needs its logits, so the head is of no use.
    scored = await lab.greedy([*PROMPT[:HEAD], *PROMPT[:50]], 2, prompt_logprobs=1)
    assert not scored.route.prompt_node and len(scored.prompt_logprobs) >= 145
    await assert_all_given_back(lab, nodes)
