"""What every back end must do. The nodes and the coordinator are real, and speak gRPC on the test's loop."""

import asyncio
import collections
from unittest import mock

import pytest

from kvrelay_common.rpc import open_channel
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.layout import block_bytes
from kvrelay_proto.v1 import admin_pb2, node_pb2, requests_pb2
from kvrelay_proto.v1.requests_pb2_grpc import NodeHoldersStub
from tests.integration.backends.hand_offs import LONG, PROMPT, hand_off_up_to, tokens_of, was_split
from tests.integration.backends.libraries import LIBRARIES
from tests.support.clusters import greedy_request
from tests.support.in_process import random_prompt, refused, until
from tests.support.tiny_models import EOS_TOKEN_ID, VOCAB_SIZE

pytestmark = pytest.mark.parametrize("backend", ["native", *LIBRARIES])


async def test_the_split_gives_transformers_tokens_and_recomputes_nothing(rig):
    prompt_node, decode_node = await rig.pair()
    prompts = [random_prompt(length, "split") for length in (1, 31, 32, 33, 150)]
    results = await asyncio.gather(*(rig.lab.greedy(prompt, 12) for prompt in prompts))
    token_bytes = block_bytes(decode_node.info.layout) // decode_node.info.layout.block_size
    for prompt, result in zip(prompts, results, strict=True):
        rig.assert_greedy(prompt, tokens_of(result), 12)
        route = result.route
        assert (route.prompt_node, route.decode_node) == ("prompt-0", "decode-0")
        assert (route.attempts, route.decode_prefill_tokens) == (1, 0)
        assert route.kv_bytes >= len(prompt) * token_bytes
        assert result.choices[0].finish_reason == "length"
    await asyncio.gather(prompt_node.idle(), decode_node.idle())
    moved = sum(result.route.kv_bytes for result in results)
    assert prompt_node.load.kv_bytes_sent == decode_node.load.kv_bytes_received == moved
    assert (prompt_node.load.prefill_tokens, decode_node.load.prefill_tokens) == (sum(map(len, prompts)), 0)


async def test_a_decode_node_alone_computes_the_prompt(rig):
    await rig.lab.start_coordinator()
    node = await rig.node("decode")
    result = await rig.lab.greedy(PROMPT, 12)
    rig.assert_greedy(PROMPT, tokens_of(result), 12)
    assert (result.route.kv_bytes, result.route.decode_prefill_tokens) == (0, len(PROMPT))
    await node.idle()


async def test_one_token_needs_no_decode_node_and_two_do(rig):
    nodes = await rig.pair(lease_seconds=600)
    for count, decode_node in ((1, ""), (2, "decode-0")):
        result = await rig.lab.greedy(PROMPT, count)
        rig.assert_greedy(PROMPT, tokens_of(result), count)
        assert (result.route.decode_node, result.choices[0].finish_reason) == (decode_node, "length")
    await asyncio.gather(*(node.idle() for node in nodes))


async def test_an_immediate_end_of_text_holds_nothing(rig):
    nodes = await rig.pair(lease_seconds=600)  # so that no time-out can be what frees it
    others = [token for token in range(VOCAB_SIZE) if token != EOS_TOKEN_ID]
    result = await rig.lab.greedy(PROMPT, 12, ignore_eos=False, banned_token_ids=others)
    assert (tokens_of(result), result.choices[0].finish_reason) == ([EOS_TOKEN_ID], "stop")
    assert result.route.attempts == 1
    await asyncio.gather(*(node.idle() for node in nodes))


async def test_stops(rig):
    nodes = await rig.pair(lease_seconds=600)
    whole = (await rig.lab.greedy(PROMPT, 24)).choices[0]
    tokens = list(whole.token_ids)
    place = next(index for index in range(3, 24) if tokens[index] not in tokens[:index])
    result = await rig.lab.greedy(PROMPT, 24, stop_token_ids=[tokens[place]])
    assert (tokens_of(result), result.choices[0].finish_reason) == (tokens[: place + 1], "stop")

    stop = next(letter for letter in whole.text[8:] if letter.isascii() and letter not in whole.text[:8])
    result = await rig.lab.greedy(PROMPT, LONG, stop=[stop], n=2)
    assert [(each.text, each.finish_reason) for each in result.choices] == [
        (whole.text.partition(stop)[0], "stop")
    ] * 2
    await asyncio.gather(*(node.idle() for node in nodes))


async def test_min_tokens_holds_every_stop_back(rig):
    await rig.pair()
    stops = list(range(10, VOCAB_SIZE))
    for least in (1, 2, 6):
        banned = [token for token in range(10) if token not in (5, 6)]
        result = await rig.lab.greedy(
            PROMPT, 40, stop_token_ids=stops[:250], banned_token_ids=banned + stops[250:], min_tokens=least
        )
        *before, last = tokens_of(result)
        assert len(before) >= least and set(before) <= {5, 6} and last in stops


async def test_a_seed_repeats_and_choices_differ(rig):
    await rig.pair()

    async def sample(**options):
        result = await rig.lab.greedy(PROMPT, 10, temperature=1.5, **options)
        assert was_split(result)
        return [tuple(choice.token_ids) for choice in result.choices]

    first, again, other, three = await asyncio.gather(
        sample(seed=7), sample(seed=7), sample(seed=8), sample(seed=7, n=3)
    )
    assert first == again == three[:1] and first != other and len(set(three)) == 3
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}):
        rig.assert_greedy(PROMPT, (await sample(**narrow))[0], 10)


async def test_the_repetition_penalty_counts_the_prompt_and_the_answer(rig):
    await rig.pair()
    plain = tokens_of(await rig.lab.greedy(PROMPT, 40))
    penalised = tokens_of(await rig.lab.greedy(PROMPT, 40, repetition_penalty=50))
    assert len(set(plain) - set(PROMPT)) < 40 == len(set(penalised) - set(PROMPT))


@pytest.mark.parametrize("stage", ["reserved", "prefilling", "prefilled", "pulled", "merged", "decoding"])
async def test_a_cancellation_at_any_stage_leaves_no_block(rig, stage):
    # Before a reader has come, TensorRT-LLM frees a prefill only at its time-out.
    lease = 0.05 if stage.startswith("prefill") and rig.backend != "native" else 600
    prompt_node, decode_node, source, reader = await rig.driven_pair({"lease_seconds": lease})
    await hand_off_up_to(stage, source, reader)
    for driver in (source, reader):
        await driver.call("CompleteRequest", ticket=driver.ticket(1))
    await asyncio.gather(prompt_node.idle(), decode_node.idle())
    assert decode_node.load.generated_tokens < LONG - 1
    with refused(Reason.REQUEST_CANCELLED):
        await reader.call("ReserveKv", ticket=reader.ticket(1), prompt=node_pb2.Prompt(token_ids=PROMPT))


async def test_a_client_that_hangs_up_leaves_no_block(rig):
    nodes = await rig.pair()
    stream = rig.lab.inference.Generate(greedy_request(PROMPT, 900))
    await until(lambda: nodes[1].load.generated_tokens > 3, "it decodes")
    stream.cancel()
    await asyncio.gather(*(node.idle() for node in nodes))
    assert nodes[1].load.generated_tokens < 899


async def test_an_unclaimed_prefill_is_freed_and_cannot_be_pulled(rig):
    prompt_node, _, source, reader = await rig.driven_pair({"lease_seconds": 0.05})
    await hand_off_up_to("prefilled", source, reader)
    await prompt_node.idle()
    with refused(Reason.KV_NOT_FOUND):
        await reader.call("PullKv", ticket=reader.ticket(1), source=source.ticket(1))


async def test_a_node_says_who_holds_its_blocks(rig):
    *nodes, source, reader = await rig.driven_pair({"lease_seconds": 600})
    await hand_off_up_to("prefilled", source, reader)
    for node, state in zip(nodes, ("lent", "staging"), strict=True):
        async with open_channel(node.address) as channel:
            (holder,) = (await NodeHoldersStub(channel).GetHolders(requests_pb2.GetHoldersRequest())).holders
        assert (holder.request_id, holder.state, holder.blocks) == ("1", state, 3)


async def test_each_node_traces_its_part(rig, monkeypatch):
    spans = collections.defaultdict(mock.Mock)
    monkeypatch.setattr(
        "node_runtime.engine.request_trace.Span", mock.Mock()
    )  # every request has a parent span
    monkeypatch.setattr(
        "node_runtime.engine.request_trace.start_span", lambda service, name, parent: spans[name]
    )
    nodes = await rig.pair()
    await rig.lab.greedy(PROMPT, 4)
    await asyncio.gather(*(node.idle() for node in nodes))
    for name, child in (("run prompt", "compute KV"), ("run decoder", "pull KV")):
        assert [call.args[0] for call in spans[name].add_child.call_args_list] == [child]
        spans[name].end.assert_called_once()


async def test_kv_of_another_prompt_is_refused(rig):
    _, _, source, reader = await rig.driven_pair()
    await hand_off_up_to("prefilled", source, reader)
    await reader.call("ReserveKv", ticket=reader.ticket(2), prompt=node_pb2.Prompt(token_ids=PROMPT[::-1]))
    with refused(Reason.BAD_REQUEST, "another prompt"):
        await reader.call("PullKv", ticket=reader.ticket(2), source=source.ticket(1))


async def test_more_requests_than_the_pool_holds_take_turns(rig):
    nodes = await rig.pair(kv_blocks=7, max_num_seqs=2, lease_seconds=600)
    prompts = [random_prompt(70, index) for index in range(6)]
    results = await asyncio.gather(*(rig.lab.greedy(prompt, 30) for prompt in prompts))
    for prompt, result in zip(prompts, results, strict=True):
        rig.assert_greedy(prompt, tokens_of(result), 30)
        assert result.route.attempts == 1
    await asyncio.gather(*(node.idle() for node in nodes))


async def test_no_prompt_is_computed_before_the_decode_node_has_room_for_it(rig):
    prompt_node, decode_node = await rig.pair(kv_blocks=4, lease_seconds=600)
    driver = await rig.lab.driver(decode_node)
    other = node_pb2.Prompt(token_ids=PROMPT[::-1])
    await driver.call("ReserveKv", ticket=driver.ticket(1), prompt=other)
    call = asyncio.ensure_future(rig.lab.greedy(PROMPT, 8))
    await until(lambda: decode_node.load.waiting, "it waits for room")
    assert prompt_node.load.prefill_tokens == 0
    await driver.call("CompleteRequest", ticket=driver.ticket(1))
    rig.assert_greedy(PROMPT, tokens_of(await call), 8)


@pytest.mark.parametrize("how", ["killed", "drained"])
async def test_a_stream_outlives_its_decode_node(rig, how):
    await rig.lab.start_coordinator()
    nodes = [await rig.node(role) for role in ("prompt", "decode", "decode")]
    call = asyncio.ensure_future(rig.lab.greedy(PROMPT, LONG))
    await until(lambda: any(node.load.generated_tokens > 3 for node in nodes), "it decodes")
    leaver = max(nodes, key=lambda node: node.load.generated_tokens)
    if how == "killed":
        await leaver.stop()
    else:
        leaver.hosted.node.drain()
        await leaver.hosted.run()
    result = await call
    rig.assert_greedy(PROMPT, tokens_of(result), LONG)
    assert result.route.decode_node != leaver.info.id
    await asyncio.gather(*(node.idle() for node in nodes if node is not leaver))


async def test_a_killed_prompt_node_fails_the_pull(rig):
    prompt_node, decode_node, source, reader = await rig.driven_pair()
    await hand_off_up_to("prefilled", source, reader)
    await prompt_node.stop()
    with pytest.raises(RelayError) as caught:
        await reader.call("PullKv", ticket=reader.ticket(1), source=source.ticket(1))
    assert caught.value.reason in (Reason.LINK_FAILED, Reason.NOT_LINKED)
    await reader.call("CompleteRequest", ticket=reader.ticket(1))
    await decode_node.idle()


async def test_a_preloaded_prefix_outlasts_other_prompts_until_it_is_released(rig):
    nodes = await rig.pair(kv_blocks=8)
    prefix, admin = random_prompt(70, "prefix"), rig.lab.admin

    async def cached_after_churn(salt):
        for index in range(12):  # on both nodes, and for longer than a prefix that has been hit lasts
            await rig.lab.greedy(random_prompt(100, f"{salt} {index}"), 2)
        prompt = prefix + random_prompt(5, salt)
        result = await rig.lab.greedy(prompt, 4)
        rig.assert_greedy(prompt, tokens_of(result), 4)
        return result.usage.cached_tokens

    loaded = await admin.PreloadPrefix(admin_pb2.PreloadPrefixRequest(prefix_id=3, token_ids=prefix))
    assert list(loaded.nodes) == ["decode-0", "prompt-0"]
    assert await cached_after_churn("loaded") >= 64
    with refused(Reason.NO_FREE_BLOCKS):
        await admin.PreloadPrefix(admin_pb2.PreloadPrefixRequest(token_ids=random_prompt(100, "more")))
    await admin.ReleasePrefix(node_pb2.ReleasePrefixRequest(prefix_id=3))
    await asyncio.gather(*(node.idle() for node in nodes))
    assert await cached_after_churn("released") < 32
    assert not any(node.info.prefixes for node in nodes)


async def test_a_cache_salt_keeps_prompts_apart(rig):
    await rig.pair()
    results = [await rig.lab.greedy(PROMPT, 1, cache_salt=salt) for salt in ("a", "b", "a")]
    assert [result.usage.cached_tokens >= 64 for result in results] == [False, False, True]


async def test_an_option_works_or_is_declared_and_refused(rig):
    nodes = await rig.pair()
    for feature, options in (
        ("logprobs", {"logprobs": 0}),
        ("prompt_logprobs", {"prompt_logprobs": 1}),
        ("grammars", {"constraint": {"regex": "[ab]{9}"}}),
        ("logit_bias", {"logit_bias": {7: 3.0}}),
        ("presence_penalty", {"presence_penalty": 1.0}),
        ("frequency_penalty", {"frequency_penalty": 1.0}),
    ):
        if feature in nodes[0].info.unsupported:
            with refused(Reason.BAD_REQUEST, f"does not support {feature}.*--backend native"):
                await rig.lab.greedy(PROMPT, 4, **options)
        else:
            assert rig.backend == "native" and len(tokens_of(await rig.lab.greedy(PROMPT, 4, **options))) == 4
    await asyncio.gather(*(node.idle() for node in nodes))


async def test_what_can_never_fit_is_refused(rig):
    driver = await rig.lab.driver(await rig.node("decode", kv_blocks=4))
    for token_ids, reason in ((PROMPT * 2, Reason.TOO_LONG), ([VOCAB_SIZE], Reason.BAD_REQUEST)):
        with refused(reason):
            await driver.call(
                "RunDecoder",
                ticket=driver.ticket(1),
                prompt=node_pb2.Prompt(token_ids=token_ids),
                sampling=node_pb2.SamplingSpec(max_tokens=4),
            )
