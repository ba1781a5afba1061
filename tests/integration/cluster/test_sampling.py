"""Sampling through real prompt and decode nodes: the split must not show in any output."""

import functools
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvrelay_proto.v1 import admin_pb2, inference_pb2, node_pb2
from tests.support.clusters import greedy_request
from tests.support.http_calls import CHAT, COMPLETIONS, HELLO, call
from tests.support.reference import all_logits, greedy_tokens, next_logits
from tests.support.tiny_models import EOS_TOKEN_ID, VOCAB_SIZE

BLOCK, CHUNK = 16, 64
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def cluster(tiny_cluster):
    yield tiny_cluster
    tiny_cluster.wait_idle()


def prompt_of(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(3, VOCAB_SIZE), k=length)


PROMPT = prompt_of(21)


def complete(cluster, prompt=PROMPT, **options):
    """The outputs by index, joined if they were streamed, and the last message. Greedy by default."""
    defaults = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    body = {"prompt": prompt, "stream_options": {"include_usage": True}, **defaults, **options}
    reply = call(cluster.url, COMPLETIONS, body)
    assert reply.status == 200, reply.body
    messages = reply.events if options.get("stream") else [reply.json]
    outputs = {}
    for choice in (choice for message in messages for choice in message["choices"]):
        whole = outputs.setdefault(choice["index"], choice)
        if whole is not choice:
            assert whole["finish_reason"] is None
            whole["text"] += choice["text"]
            whole["token_ids"] += choice["token_ids"]
            whole["finish_reason"], whole["stop_reason"] = choice["finish_reason"], choice["stop_reason"]
            for name, values in (choice["logprobs"] or {}).items():
                whole["logprobs"][name] += values
    return [outputs[index] for index in range(len(outputs))], messages[-1]


def tokens(cluster, prompt=PROMPT, **options):
    (output,), _ = complete(cluster, prompt, **options)
    return output["token_ids"]


def logits_before_each(cluster, output, prompt=PROMPT):
    return all_logits(cluster.folder, [*prompt, *output])[len(prompt) - 1 : -1].clone()


@pytest.mark.parametrize(
    "length", [1, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK]
)
def test_a_prompt_may_end_on_any_boundary(cluster, length):
    prompt = prompt_of(length, "boundary")
    cached = []
    for _ in ("cold", "warm"):
        (output,), last = complete(cluster, prompt, max_tokens=BLOCK + 2)
        assert output["token_ids"] == greedy_tokens(cluster.folder, prompt, BLOCK + 2)
        assert last["route"]["prompt_node"] and last["route"]["decode_node"]
        cached.append(last["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert cached == [0, (length - 1) // BLOCK * BLOCK]


@both_ways
@pytest.mark.parametrize("limit", [1, 2, 3])
def test_a_limit_gives_exactly_that_many_tokens(cluster, stream, limit):
    (output,), last = complete(cluster, max_tokens=limit, stream=stream)
    assert (output["token_ids"], output["finish_reason"]) == (
        greedy_tokens(cluster.folder, PROMPT, limit),
        "length",
    )
    assert last["usage"]["completion_tokens"] == limit

    body = {"messages": HELLO, "max_completion_tokens": limit, "ignore_eos": True, "return_token_ids": True}
    reply = call(cluster.url, CHAT, {**body, "stream": stream})
    choices = [message["choices"][0] for message in (reply.events if stream else [reply.json])]
    assert sum(len(choice.get("token_ids", ())) for choice in choices) == limit
    assert choices[-1]["finish_reason"] == "length"


@both_ways
def test_no_token_is_doubled_or_lost_under_concurrency(cluster, stream):
    prompts = [prompt_of(5 + 4 * place, stream) for place in range(32)]
    with ThreadPoolExecutor(32) as pool:
        results = list(pool.map(functools.partial(complete, cluster, stream=stream), prompts))
    for prompt, ((output,), _) in zip(prompts, results, strict=True):
        assert (
            output["token_ids"] == logits_before_each(cluster, output["token_ids"], prompt).argmax(1).tolist()
        )
        whole = inference_pb2.DetokenizeRequest(token_ids=output["token_ids"], skip_special_tokens=True)
        assert (output["text"], len(output["token_ids"])) == (cluster.inference.Detokenize(whole).text, 8)


@both_ways
def test_several_outputs_share_one_prefill(cluster, stream):
    prompts = [prompt_of(30 + place, f"shared {stream}") for place in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = list(
            pool.map(
                functools.partial(complete, cluster, n=4, temperature=0.8, seed=1, stream=stream), prompts
            )
        )
    for prompt, (outputs, last) in zip(prompts, results, strict=True):
        assert [output["finish_reason"] for output in outputs] == ["length"] * 4
        assert len({tuple(output["token_ids"]) for output in outputs}) == 4
        assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (len(prompt), 32)
        assert last["route"]["decode_prefill_tokens"] == 0


def test_outputs_end_on_their_own(cluster):
    options = {"n": 4, "temperature": 2, "seed": 3}
    free = [output["token_ids"] for output in complete(cluster, **options)[0]]
    stops = [free[0][0], free[1][3]]
    outputs, _ = complete(cluster, stop_token_ids=stops, **options)
    for output, full in zip(outputs, free, strict=True):
        end = next((place + 1 for place, token in enumerate(full) if token in stops), len(full))
        assert output["token_ids"] == full[:end]


@both_ways
@pytest.mark.parametrize("echo", [False, True])
def test_logprobs_cross_the_hand_off(cluster, stream, echo):
    prompt = prompt_of(CHUNK + 9, "logprobs")
    complete(cluster, prompt)  # warms the prefix, whose logits must be given all the same
    options = {"max_tokens": 5, "logprobs": 3, "return_tokens_as_token_ids": True}
    (output,), _ = complete(cluster, prompt, echo=echo, stream=stream, **options)
    sequence = prompt + output["token_ids"]
    expected = all_logits(cluster.folder, sequence).log_softmax(1)
    given = output["logprobs"]
    first = 0 if echo else len(prompt)
    assert given["tokens"] == [f"token_id:{token}" for token in sequence[first:]]
    for place, logprob, top in zip(
        range(first, len(sequence)), given["token_logprobs"], given["top_logprobs"], strict=True
    ):
        if place == 0:
            assert (logprob, top) == (None, None)
            continue
        row = expected[place - 1]
        shown = [*row.topk(3).indices.tolist(), sequence[place]]
        assert logprob == pytest.approx(row[sequence[place]].item(), abs=1e-3)
        assert top == pytest.approx({f"token_id:{token}": row[token].item() for token in shown}, abs=1e-3)


def test_a_prompt_is_scored_without_generating(cluster):
    (output,), last = complete(cluster, echo=True, max_tokens=0, logprobs=0)
    expected = all_logits(cluster.folder, PROMPT).log_softmax(1)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert output["logprobs"]["token_logprobs"][1:] == pytest.approx(expected.tolist(), abs=1e-3)
    assert (output["token_ids"], last["route"]["decode_node"]) == ([], "")


def test_a_seed_gives_one_output_alone_under_load_unsplit_and_over_grpc(cluster, tiny_unsplit_cluster):
    options = {"temperature": 1, "top_p": 0.95, "repetition_penalty": 1.1, "n": 2, "max_tokens": 24}

    def sample(seed, where=cluster):
        return [output["token_ids"] for output in complete(where, seed=seed, **options)[0]]

    alone = [sample(seed) for seed in range(10)]
    assert len({tuple(output) for outputs in alone for output in outputs}) == 20
    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(sample, range(10))) == alone
    assert [sample(seed, tiny_unsplit_cluster) for seed in range(10)] == alone
    result = cluster.inference.GenerateUnary(greedy_request(PROMPT, seed=0, **options))
    assert [choice.token_ids for choice in result.choices] == alone[0]
    assert sample(None) != sample(None)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 0.3},
        {"repetition_penalty": 5},
        {"presence_penalty": -2},
        {"frequency_penalty": -1.5},
        {"frequency_penalty": 2, "presence_penalty": 1},
    ],
    ids=str,
)
def test_penalties_count_the_prompt_and_the_first_token(cluster, options):
    # Favouring a few tokens makes repeats, and so the penalties, matter.
    favoured = PROMPT[:2] + prompt_of(2)
    bias = {"logit_bias": dict.fromkeys(favoured, 7), "max_tokens": 16}
    output = tokens(cluster, **bias, **options)
    assert output != tokens(cluster, **bias)
    for place, logits in enumerate(logits_before_each(cluster, output)):
        logits[favoured] += 7
        seen, penalty = list({*PROMPT, *output[:place]}), options.get("repetition_penalty", 1)
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        for token, count in Counter(output[:place]).items():
            logits[token] -= options.get("presence_penalty", 0) + count * options.get("frequency_penalty", 0)
        assert output[place] == logits.argmax()


@pytest.mark.parametrize("options", [{"top_k": 3}, {"top_p": 0.3}, {"min_p": 0.15}], ids=str)
def test_filters_hold_for_the_first_token_and_the_rest(cluster, options):
    def kept(logits):
        chances, order = (logits / 1.5).softmax(0).sort(descending=True)
        keep = (chances.cumsum(0) - chances < options.get("top_p", 2)) & (
            chances >= options.get("min_p", 0) * chances[0]
        )
        return set(order[keep][: options.get("top_k")].tolist())

    outputs, _ = complete(cluster, temperature=1.5, seed=0, n=24, max_tokens=3, **options)
    assert len({output["token_ids"][0] for output in outputs}) > 1
    for output in (each["token_ids"] for each in outputs):
        for token, logits in zip(output, logits_before_each(cluster, output), strict=True):
            assert token in kept(logits)


def test_a_bias_or_a_ban_holds_for_the_first_token(cluster):
    best, second = next_logits(cluster.folder, PROMPT).topk(2).indices.tolist()
    assert tokens(cluster, logit_bias={77: 100}) == [77] * 8
    assert tokens(cluster, logit_bias={best: -100})[0] == second
    assert cluster.greedy(PROMPT, 1, banned_token_ids=[best]).choices[0].token_ids == [second]


@both_ways
def test_the_first_token_can_end_the_output(cluster, stream):
    letter = call(cluster.url, "/tokenize", {"prompt": "x"}).json["tokens"][0]
    for token, options, stop_reason in (
        (EOS_TOKEN_ID, {"ignore_eos": False}, None),
        (letter, {"stop_token_ids": [letter]}, letter),
        (letter, {"stop": "x"}, "x"),
    ):
        (output,), _ = complete(cluster, logit_bias={token: 100}, stream=stream, **options)
        assert (output["text"], output["token_ids"]) == ("", [token])
        assert (output["finish_reason"], output["stop_reason"]) == ("stop", stop_reason)
    (output,), _ = complete(cluster, logit_bias={letter: 100}, stream=stream, stop="xx", max_tokens=500)
    assert (output["text"], output["token_ids"]) == ("", [letter] * 2)


@pytest.mark.parametrize("min_tokens", [1, 2, 5])
def test_min_tokens_and_ignore_eos_hold_off_the_end(cluster, min_tokens):
    eager = {"logit_bias": {EOS_TOKEN_ID: 100}}
    output = tokens(cluster, ignore_eos=False, min_tokens=min_tokens, **eager)
    assert output.index(EOS_TOKEN_ID) == min_tokens == len(output) - 1
    assert tokens(cluster, min_tokens=min_tokens, **eager) == [EOS_TOKEN_ID] * 8


def test_only_equal_salts_share_the_cache(cluster):
    def cached(salt):
        _, last = complete(cluster, prompt_of(2 * BLOCK + 1, "salt"), cache_salt=salt, priority=-1)
        return last["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in ("ann", "bob", "", "ann")] == [0, 0, 0, 2 * BLOCK]


def test_a_preloaded_prefix_comes_before_the_prompt(cluster):
    prefix = prompt_of(2 * BLOCK + 3, "prefix")
    cluster.admin.PreloadPrefix(
        admin_pb2.PreloadPrefixRequest(prefix_id=731, token_ids=prefix, cache_salt="own")
    )
    try:
        for prompt in (PROMPT, prefix + PROMPT):
            (output,), last = complete(cluster, prompt, prefix_id=731)
            assert output["token_ids"] == greedy_tokens(cluster.folder, prefix + PROMPT, 8)
            assert last["usage"]["prompt_tokens_details"]["cached_tokens"] >= 2 * BLOCK
    finally:
        cluster.admin.ReleasePrefix(node_pb2.ReleasePrefixRequest(prefix_id=731))


def test_the_context_can_be_filled_but_not_exceeded(cluster):
    limit = call(cluster.url, "/v1/models").json["data"][0]["max_model_len"]
    assert len(tokens(cluster, prompt_of(limit - 2), max_tokens=None)) == 2
    for length in (limit, limit + 1):
        reply = call(cluster.url, COMPLETIONS, {"prompt": prompt_of(length), "max_tokens": 1})
        assert (reply.status, reply.error["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1e-4},
        {"temperature": 1e-300},
        {"temperature": 100, "top_k": 1},
        {"temperature": 1, "top_p": 1e-300},
        {"temperature": 1, "min_p": 1},
    ],
    ids=str,
)
def test_extreme_options_leave_the_likeliest_token(cluster, options):
    assert tokens(cluster, seed=2**64 - 1, **options) == greedy_tokens(cluster.folder, PROMPT, 8)
