"""A stream can be cut after any reply and resumed, with nothing but what inference.proto describes."""

import pytest

from kvrelay_proto.errors import Reason
from tests.support.clusters import greedy_request
from tests.support.in_process import collect, random_prompt, refused

SCHEMA = '{"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 4}'
ENDS_ITSELF = {"temperature": 1, "seed": 4, "n": 3}
KINDS = {
    "sampled": {"temperature": 1, "seed": 3, "n": 3, "logprobs": 2, "prompt_logprobs": 1, "echo": True},
    "penalised": {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "min_tokens": 10},
    "stop tokens": {**ENDS_ITSELF, "stop_token_ids": range(3, 60)},
    "partial characters": {**ENDS_ITSELF, "constraint": {"regex": "[你好😀]{3}"}},
    "stop strings": {"constraint": {"regex": "x你你y你你好z"}, "stop": ["你你好"]},
    "grammar": {**ENDS_ITSELF, "constraint": {"json_schema": SCHEMA}, "ignore_eos": False},
    "prompt only": {"max_tokens": 0, "n": 2, "echo": True},
}


async def replies_to(lab, request):
    return [reply async for reply in lab.inference.Generate(request)]


def resumed(request, replies):
    again = type(request)(resume=replies[0].resume)
    again.MergeFrom(request)
    for index in {reply.index for reply in replies}:
        own = [reply for reply in replies if reply.index == index]
        tokens = [token for reply in own for token in reply.token_ids]
        again.resume.answers.add(index=index, token_ids=tokens, finished=bool(own[-1].finish_reason))
    return again


async def joined(replies, stream=None):
    async def each():
        for reply in replies:
            yield reply
        if stream:
            async for reply in stream:
                assert not reply.prompt_token_ids
                yield reply

    return await collect(each())


def assert_same(ours, theirs):
    for mine, other in zip(ours.choices, theirs.choices, strict=True):
        assert (mine.text, mine.token_ids, mine.finish_reason) == (
            other.text,
            other.token_ids,
            other.finish_reason,
        )
        assert [each.logprob for each in mine.logprobs] == pytest.approx(
            [each.logprob for each in other.logprobs], abs=1e-3
        )
    assert (ours.prompt_logprobs, ours.usage) == (theirs.prompt_logprobs, theirs.usage)


async def test_a_stream_is_resumed_wherever_it_is_cut(lab):
    nodes = await lab.pair()
    cuts_with_a_choice_finished = cuts_with_text_held_back = 0
    for kind, options in KINDS.items():
        fields = {"max_tokens": 20, "return_prompt_token_ids": True, **options}
        request = greedy_request(random_prompt(40, kind), **fields)
        replies = await replies_to(lab, request)
        undisturbed = await joined(replies)
        assert len(replies) > 1, kind
        for cut in range(1, len(replies), 1 + len(replies) // 10):
            had = replies[:cut]
            assert_same(await joined(had, lab.inference.Generate(resumed(request, had))), undisturbed)
            cuts_with_a_choice_finished += any(reply.finish_reason for reply in had)
            cuts_with_text_held_back += kind == "stop strings" and not had[-1].text
    assert cuts_with_a_choice_finished and cuts_with_text_held_back
    for node in nodes:
        await node.idle()


async def test_what_a_request_left_open_is_settled_as_the_first_coordinator_did(lab):
    request = greedy_request(random_prompt(70, 0), 0, temperature=1)
    request.sampling.ClearField("max_tokens")
    truncated = greedy_request(random_prompt(100, 0), 20, truncate_prompt_tokens=-1)
    await lab.start_coordinator(split="never", max_model_len=90)
    await lab.node("decode")
    streams = [await replies_to(lab, request), await replies_to(lab, truncated)]
    await lab.start_coordinator(split="never", max_model_len=200)
    await lab.node("decode")
    for each, replies in zip((request, truncated), streams, strict=True):
        result = await joined(replies[:1], lab.inference.Generate(resumed(each, replies[:1])))
        assert_same(result, await joined(replies))
        assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (70, 20)


async def test_a_bad_resume_is_refused_and_harms_no_node(lab):
    nodes = await lab.pair()
    prompt, opening = random_prompt(20, 0), {"max_tokens": 4, "prompt_tokens": 20}
    one = {"token_ids": [5]}
    for words, resume, options in [
        ("incomplete", {"max_tokens": 0, "answers": [one]}, {}),
        ("has 20 tokens here", {"prompt_tokens": 21, "answers": [one]}, {}),
        ("cached_tokens must be", {"cached_tokens": 21, "answers": [one]}, {}),
        ("must list each", {}, {}),
        ("must list each", {"answers": [one, one]}, {"n": 2}),
        ("index must be", {"answers": [{**one, "index": 1}]}, {}),
        ("has no tokens", {"answers": [{}]}, {}),
        ("outside the vocabulary", {"answers": [{"token_ids": [512]}]}, {}),
        ("the limit is 4", {"answers": [{"token_ids": [5] * 5}]}, {}),
        ("nothing is left", {"answers": [{**one, "finished": True}]}, {}),
        ("end it", {"answers": [{"token_ids": [5] * 4}]}, {}),
        ("end it", {"answers": [{"token_ids": [5, 6, 7]}]}, {"stop_token_ids": [6], "n": 2}),
        ("grammar", {"answers": [{"token_ids": [5, 6]}]}, {"constraint": {"regex": "a{9}"}}),
    ]:
        with refused(Reason.BAD_REQUEST, words):
            await collect(
                lab.inference.Generate(greedy_request(prompt, 4, resume=opening | resume, **options))
            )
    with refused(Reason.BAD_REQUEST, "only Generate"):
        await lab.greedy(prompt, 4, resume=opening | {"answers": [one]})
    assert (await lab.greedy(prompt, 4)).route.attempts == 1
    for node in nodes:
        await node.idle()


async def test_a_stream_is_not_resumed_on_other_weights(lab):
    await lab.pair()
    request = greedy_request(random_prompt(20, "versions"), 6)
    (first, *_) = await replies_to(lab, request)
    assert first.resume.weights_digest == lab.coordinator.registry.weights_digest != ""
    first.resume.weights_digest = "of the version before"
    with refused(Reason.INCOMPATIBLE, "another version"):
        await replies_to(lab, resumed(request, [first]))
