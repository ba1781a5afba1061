"""What the coordinator reserves, frees and retries around a hand-off."""

import asyncio
import contextlib

import pytest

from kvrelay_proto.errors import Reason
from kvrelay_proto.v1 import inference_pb2
from tests.support.clusters import greedy_request
from tests.support.in_process import random_prompt, refused, until
from tests.support.reference import assert_greedy, greedy_tokens


async def test_one_token_reserves_nothing_on_a_decode_node(lab):
    prompt_node, decode = await lab.pair()
    opened = []
    decode.engine.open = lambda *arguments: opened.append(arguments)
    prompt = random_prompt(40, 0)
    result = await lab.greedy(prompt, 1)
    assert_greedy(lab.folder, prompt, result.choices[0].token_ids, 1)
    assert (result.choices[0].finish_reason, result.route.decode_node, result.route.kv_bytes) == (
        "length",
        "",
        0,
    )
    assert not opened
    await prompt_node.idle()


async def test_an_immediate_end_of_text_frees_the_staging(lab):
    prompt_node, decode = await lab.pair()
    result = await lab.greedy(random_prompt(40, 1), 50, ignore_eos=False, logit_bias={2: 100})
    assert (result.choices[0].finish_reason, result.usage.completion_tokens) == ("stop", 1)
    await asyncio.gather(prompt_node.idle(), decode.idle())
    assert decode.load.steps == 0


@pytest.mark.parametrize("how", ["hang up", "Cancel"])
@pytest.mark.parametrize("stage", ["reserving", "queued", "prefill", "transfer", "decode"])
async def test_cancelling_at_any_stage_frees_everything(lab, stage, how):
    prompt_node, decode = await lab.pair(max_num_seqs=2)
    gate = {
        "reserving": lambda: lab.gate(prompt_node.runner, "launch"),
        "queued": lambda: lab.gate(prompt_node.runner, "launch"),
        "prefill": lambda: lab.gate(prompt_node.runner, "launch", passes=2),
        "transfer": lambda: lab.gate(decode.reader_of(prompt_node), "read_spans"),
        "decode": lambda: lab.gate(decode.runner, "launch", passes=3),
    }[stage]()
    prompts = [random_prompt(100, n) for n in range({"reserving": 2, "queued": 1}.get(stage, 0))]
    others = [lab.greedy(prompt, 4) for prompt in prompts]
    await until(lambda: decode.load.running == len(others), "the others have their staging")
    call = lab.greedy(random_prompt(100, "victim"), 500, request_id="victim")
    await gate.reached()
    if others:
        node = decode if stage == "reserving" else prompt_node
        await until(lambda: node.load.waiting, "the request is in the queue")
    if how == "Cancel":
        assert (await lab.inference.Cancel(inference_pb2.CancelRequest(request_id="victim"))).cancelled
        with refused(Reason.REQUEST_CANCELLED):
            await call
    else:
        call.cancel()
    await until(lambda: lab.coordinator.registry.live_requests == len(others), "the coordinator lets go")
    gate.open()
    for prompt, other in zip(prompts, others, strict=True):
        assert list((await other).choices[0].token_ids) == greedy_tokens(lab.folder, prompt, 4)
    await asyncio.gather(prompt_node.idle(), decode.idle())
    assert decode.load.generated_tokens < 400
    for member in lab.coordinator.registry.clients.values():
        view = member.view
        assert not (member.handlers or view.streams or view.prefill_tokens or view.claimed_blocks)


async def test_a_wave_of_cancellations_leaves_no_block_in_use(lab):
    prompt_node, decode = await lab.pair(kv_blocks=24)

    async def cancel_after(number):
        call = lab.greedy(random_prompt(150, number), 200)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(call, number * 0.002)

    await asyncio.gather(*map(cancel_after, range(100)))
    await until(lambda: not lab.coordinator.registry.live_requests, "all have ended")
    await asyncio.gather(prompt_node.idle(), decode.idle())
    prompt = random_prompt(150, 99)
    assert list((await lab.greedy(prompt, 8)).choices[0].token_ids) == greedy_tokens(lab.folder, prompt, 8)


async def test_kv_whose_lease_ended_is_recomputed(lab):
    prompt_node, decode = await lab.pair(lease_seconds=0.3)
    copy, prompt = lab.gate(decode.reader_of(prompt_node), "read_spans"), random_prompt(30, 2)
    call = lab.greedy(prompt, 10)
    await until(lambda: prompt_node.load.generated_tokens and prompt_node.is_idle, "the lease has expired")
    # As if other prompts had taken the blocks.
    pool = prompt_node.engine.kv_cache.pool
    for key in list(pool.cached_keys):
        pool.drop(0, key)
    prompt_node.runner.region.bytes.fill_(0x3F)
    copy.open()
    result = await call
    assert_greedy(lab.folder, prompt, result.choices[0].token_ids, 10)
    assert (result.route.attempts, result.route.kv_bytes, result.route.decode_prefill_tokens) == (2, 0, 31)
    await decode.idle()


async def test_a_prompt_too_large_for_the_prompt_node_is_computed_by_the_decode_node(lab):
    await lab.pair(prompt={"kv_blocks": 4})
    prompt = random_prompt(100, 3)
    result = await lab.greedy(prompt, 5)
    assert_greedy(lab.folder, prompt, result.choices[0].token_ids, 5)
    assert (result.route.prompt_node, result.route.decode_prefill_tokens) == ("", 100)


async def test_bad_input_names_the_limit(lab):
    await lab.pair(kv_blocks=8, max_num_seqs=4)
    for reason, words, request in [
        (Reason.BAD_REQUEST, "empty", greedy_request("", 5)),
        (Reason.BAD_REQUEST, "512", greedy_request([512], 5)),
        (Reason.TOO_LONG, "128", greedy_request([5] * 129, 1)),
        (Reason.TOO_LONG, "128", greedy_request([5] * 100, 29)),
        (Reason.BAD_REQUEST, "--max-num-seqs", greedy_request([5], 5, n=5, temperature=1)),
        (Reason.UNKNOWN_MODEL, "tiny", greedy_request([5], 5, model="other")),
    ]:
        with refused(reason, words):
            await lab.inference.GenerateUnary(request)
    assert not lab.coordinator.registry.live_requests
    assert (await lab.greedy([5] * 100, 28)).usage.completion_tokens == 28
