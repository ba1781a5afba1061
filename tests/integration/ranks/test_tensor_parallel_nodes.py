"""What nodes of several ranks compute and move. The ranks are threads here, but they all-reduce over Gloo."""

import asyncio
import functools
from datetime import timedelta

import pytest

from kvrelay_proto.errors import NodeFault
from kvrelay_proto.v1 import admin_pb2
from node_runtime.distributed import group
from node_runtime.server import rank_worker
from tests.integration.cluster.test_partial_split import HEAD
from tests.support.clusters import greedy_request
from tests.support.fixed_costs import SplitAtHead
from tests.support.in_process import random_prompt, until
from tests.support.reference import assert_greedy
from tests.support.tensor_parallel_nodes import bytes_for, tensor_parallel_node, workers_on_threads
from tests.support.tiny_mixtures import tiny_mixture
from tests.support.tiny_models import tiny_model
from tests.support.ucx import choose_path

# Two ranks hold heads 0-2 and 3-5, so the second of three ranks reads from both.
SIX_HEADS = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 6}
PROMPT = random_prompt(70, "wide")


@pytest.fixture(autouse=True)
def short_join_timeout(monkeypatch):
    """A thread cannot be killed, so one that is left in an all-reduce would keep pytest from exiting."""
    monkeypatch.setattr(group, "_JOIN_TIMEOUT", timedelta(seconds=60))


async def pair(lab, prompt_size, decode_size, **settings):
    await lab.start_coordinator()
    return [
        await tensor_parallel_node(lab, role, size, workers_on_threads, **settings)
        for role, size in (("prompt", prompt_size), ("decode", decode_size))
    ]


async def assert_split_is_right(lab, decode, prompt=PROMPT, cached=0):
    result = await lab.greedy(prompt, 6)
    assert_greedy(lab.folder, prompt, result.choices[0].token_ids, 6)
    assert result.route.kv_bytes == bytes_for(decode, len(prompt) - cached)
    assert (result.route.decode_prefill_tokens, result.route.attempts) == (0, 1)
    return result.route


@pytest.mark.parametrize("transport", ["shm", "tcp", "nixl"])
async def test_each_transport_moves_slices_of_heads(lab, transport, monkeypatch):
    if transport == "nixl":
        choose_path("emulated", monkeypatch)
    lab.folder = tiny_model(**SIX_HEADS)
    _, decode = await pair(lab, 2, 3, kv_transport=transport)
    assert (await assert_split_is_right(lab, decode)).transport == transport


async def test_a_repeated_head_is_pulled_by_each_rank_that_holds_it(lab):
    lab.folder = tiny_model("qwen2", attention_bias=True)
    source, decode = await pair(lab, 1, 4)
    assert (await assert_split_is_right(lab, decode)).kv_bytes == 2 * bytes_for(source, len(PROMPT))


async def test_experts_are_divided_too(lab):
    lab.folder = tiny_mixture()
    await assert_split_is_right(lab, (await pair(lab, 4, 2))[1])


async def test_a_partial_split_between_unequal_pools(lab):
    _, decode = await pair(lab, 1, 2)
    lab.coordinator.dispatcher.router = SplitAtHead(HEAD)
    prompt = random_prompt(HEAD + 30, "partial")
    result = await lab.greedy(prompt, 6)
    assert_greedy(lab.folder, prompt, result.choices[0].token_ids, 6)
    assert (result.route.kv_bytes, result.route.decode_prefill_tokens) == (bytes_for(decode, HEAD), 30)


async def test_an_fp8_pool_keeps_each_heads_scale(lab):
    outputs = []
    for sizes in ((1, 1), (2, 1), (1, 2)):
        _, decode = await pair(lab, *sizes, kv_cache_dtype="fp8")
        result = await lab.greedy(PROMPT, 6)
        assert (result.route.kv_bytes, result.route.decode_prefill_tokens) == (bytes_for(decode, 70), 0)
        outputs.append(list(result.choices[0].token_ids))
    assert outputs[0] == outputs[1] == outputs[2]


async def test_prefixes_and_a_role_switch_between_unequal_pools(lab):
    lab.folder = tiny_model("qwen3")
    first, second = await pair(lab, 2, 1)
    await lab.admin.PreloadPrefix(admin_pb2.PreloadPrefixRequest(prefix_id=1, token_ids=PROMPT[:48]))
    await assert_split_is_right(lab, second, cached=48)
    assert first.load.prefill_tokens == len(PROMPT)
    for node, role in ((first, "decode"), (second, "prompt")):
        await lab.admin.SetNodeRole(admin_pb2.SetNodeRoleRequest(node_id=node.info.id, role=role))
    route = await assert_split_is_right(lab, first, PROMPT + random_prompt(30, "more"), cached=64)
    assert route.decode_node == first.info.id


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1.0, "seed": 5, "n": 3, "top_p": 0.9, "repetition_penalty": 1.3, "logprobs": 2},
        {"temperature": 1.0, "seed": 6, "constraint": {"regex": "[a-z ]{200}"}, "ignore_eos": False},
        {"prompt_logprobs": 1},
    ],
)
async def test_ranks_go_on_from_the_tokens_that_rank_0_samples(lab, sampling):
    results = []
    for sizes in ((1, 1), (2, 2)):
        await pair(lab, *sizes)
        results.append(await lab.inference.GenerateUnary(greedy_request(PROMPT, 20, **sampling)))
    single, parallel = results
    assert [each.token_ids for each in parallel.choices] == [each.token_ids for each in single.choices]
    for ours, theirs in zip(parallel.prompt_logprobs, single.prompt_logprobs, strict=True):
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)


async def test_all_ranks_take_the_smallest_pool(lab):
    await lab.start_coordinator(split="never")
    cramped = functools.partial(workers_on_threads, kv_blocks=7)
    node = await tensor_parallel_node(lab, "decode", 2, cramped, kv_blocks=64)
    assert (node.load.blocks.total, node.info.max_model_len) == (7, 7 * 16)
    prompts = [random_prompt(30, each) for each in range(3)]
    results = await asyncio.gather(*(lab.greedy(prompt, 40) for prompt in prompts))
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(lab.folder, prompt, result.choices[0].token_ids, 40)
    assert node.load.preemptions


async def test_a_rank_that_cannot_start_says_why(lab):
    await lab.start_coordinator()
    with pytest.raises(NodeFault, match="rank 1 failed: too little memory"):
        await tensor_parallel_node(
            lab, "decode", 2, functools.partial(workers_on_threads, memory_budget_bytes=1)
        )


async def test_staging_stays_in_use_until_the_last_rank_has_copied(lab, monkeypatch):
    _, decode = await pair(lab, 1, 2)
    reached, go_on, copy = asyncio.Event(), asyncio.Event(), rank_worker.RankCalls.copy

    async def slow_copy(*arguments):
        reached.set()
        await go_on.wait()
        await copy(*arguments)

    monkeypatch.setattr(rank_worker.RankCalls, "copy", slow_copy)
    call = lab.greedy(PROMPT[:20], 6)
    await reached.wait()
    call.cancel()
    await until(lambda: not decode.requests, "the request is dropped")
    assert (decode.load.blocks.in_use, decode.load.kv_bytes_received) == (2, 0)
    go_on.set()
    await decode.idle()
    await assert_split_is_right(lab, decode)
