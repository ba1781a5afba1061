"""In float32, the split gives transformers' greedy tokens, and the decode node recomputes nothing."""

import asyncio

import pytest
from transformers import AutoTokenizer

from kvrelay_proto.layout import block_bytes
from tests.support.clusters import Cluster, greedy_request
from tests.support.in_process import random_prompt
from tests.support.reference import assert_greedy
from tests.support.tiny_models import FAMILIES, tiny_model

B, CHUNK = 16, 64
EDGES = [1, B - 1, B, B + 1, 2 * B, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, 3 * CHUNK + 5]
SETTINGS = {"kv_blocks": 512, "max_num_batched_tokens": CHUNK, "max_num_seqs": 16, "dtype": "float32"}


@pytest.fixture(scope="module", params=["shm", "tcp"])
def linked(request):
    transport = request.param
    if transport == "shm":
        yield request.getfixturevalue("tiny_cluster"), transport
        return
    with Cluster(tiny_model(), device="cpu", kv_transport=transport, **SETTINGS) as cluster:
        yield cluster, transport


def bytes_a_block(cluster):
    node = cluster.nodes()["decode-0"]
    return node["memory"]["kv_pool"] // node["blocks"]["total"]


def check(cluster, transport, prompt, result, count, warm):
    assert_greedy(cluster.folder, prompt, result.choices[0].token_ids, count)
    route, held = result.route, len(prompt) // B if warm else 0
    assert (route.prompt_node, route.decode_node, route.transport) == ("prompt-0", "decode-0", transport)
    assert route.kv_bytes == (-(-len(prompt) // B) - held) * bytes_a_block(cluster)
    assert (route.decode_prefill_tokens, route.decode_cached_tokens, route.attempts) == (0, held * B, 1)
    assert result.usage.cached_tokens == ((len(prompt) - 1) // B * B if warm else 0)


@pytest.mark.parametrize("length", EDGES)
def test_alone_cold_and_warm(linked, length):
    cluster, transport = linked
    prompt = random_prompt(length, "alone")
    for warm in (False, True):
        check(cluster, transport, prompt, cluster.greedy(prompt, 20), 20, warm)


def test_batched_cold_and_warm(linked):
    cluster, transport = linked
    before = cluster.wait_idle()
    prompts, kv_bytes = [random_prompt(length, "batched") for length in EDGES], 0
    for warm in (False, True):
        for prompt, result in zip(
            prompts, cluster.together(greedy_request(p, 20) for p in prompts), strict=True
        ):
            check(cluster, transport, prompt, result, 20, warm)
            kv_bytes += result.route.kv_bytes
    after = cluster.wait_idle()
    assert after["decode-0"]["kv_bytes_received"] - before["decode-0"]["kv_bytes_received"] == kv_bytes
    assert after["prompt-0"]["kv_bytes_sent"] - before["prompt-0"]["kv_bytes_sent"] == kv_bytes
    assert after["decode-0"]["prefill_tokens"] == before["decode-0"]["prefill_tokens"]


def test_the_real_model(smollm_cluster):
    tokenizer = AutoTokenizer.from_pretrained(smollm_cluster.folder)
    story = tokenizer.encode(
        "A lighthouse keeper wrote down each ship that passed, and what it carried. " * 40
    )
    prompts = [story[:15], story[1:17], story[2:35], story[3:516]]  # the last is a token over a chunk
    for warm in (False, True):
        results = smollm_cluster.together(greedy_request(prompt, 8, cache_salt="real") for prompt in prompts)
        for prompt, result in zip(prompts, results, strict=True):
            check(smollm_cluster, "shm", prompt, result, 8, warm)
    assert smollm_cluster.greedy("The capital of France is", 2).text == " Paris."


@pytest.mark.parametrize(("family", "block_size"), list(zip(FAMILIES, (128, 16, 32, 64), strict=True)))
async def test_each_family_and_block_size(lab, family, block_size):
    lab.folder = tiny_model(family)
    _, decode = await lab.pair(block_size=block_size)
    for length in (block_size - 1, block_size, 2 * block_size + 1):
        prompt = random_prompt(length, family)
        result = await lab.greedy(prompt, 12)
        assert_greedy(lab.folder, prompt, result.choices[0].token_ids, 12)
        assert result.route.kv_bytes == -(-length // block_size) * block_bytes(decode.info.layout)
    assert decode.load.prefill_tokens == 0


@pytest.mark.parametrize("split", ["always", "never"])
async def test_after_preemption(lab, split):
    await lab.start_coordinator(split=split)
    prompt_node, decode = await lab.node("prompt", kv_blocks=6), await lab.node("decode", kv_blocks=12)
    prompts = [random_prompt(10 + 5 * index, "tight") for index in range(10)]
    results = await asyncio.gather(*(lab.greedy(p, 90, priority=-n % 3) for n, p in enumerate(prompts)))
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(lab.folder, prompt, result.choices[0].token_ids, 90)
    # A less urgent request may lose its reserved blocks, and is then computed on the decode node.
    assert [bool(most_urgent.route.kv_bytes) for most_urgent in results[::3]] == [split == "always"] * 4
    assert decode.load.preemptions > 0
    await asyncio.gather(prompt_node.idle(), decode.idle())
