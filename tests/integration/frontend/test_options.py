"""What reaches the nodes: options, defaults and prefixes."""

import math

import pytest

from coordinator.frontend.tokenizer import ModelTokenizer
from kvrelay_proto.v1 import inference_pb2, node_pb2
from tests.support.http_calls import CHAT, COMPLETIONS, HELLO, call
from tests.support.model_folders import write_sentencepiece_style
from tests.support.scripted import MAX_MODEL_LEN, ScriptedServer


def job_for(server, body, path=COMPLETIONS):
    reply = call(server.url, path, body)
    assert reply.status == 200, reply.body
    return server.runner.jobs[-1]


def test_http_and_grpc_give_nodes_the_same_job(server, stub):
    passed_on = {
        "max_tokens": 9,
        "min_tokens": 2,
        "temperature": 0.5,
        "top_k": 7,
        "top_p": 0.75,
        "min_p": 0.25,
        "seed": 0,
        "repetition_penalty": 1.5,
        "presence_penalty": -1,
        "frequency_penalty": 2,
        "logit_bias": {9: -3.5},
        "logprobs": 0,
        "prompt_logprobs": 4,
    }
    sampling = {**passed_on, "n": 3, "stop_token_ids": [77]}
    request = {"prompt": "one two", "priority": -4, "cache_salt": "tenant"}
    over_http = job_for(server, {**request, **sampling})
    stub.GenerateUnary(inference_pb2.GenerateRequest(sampling=sampling, **request))
    for job in (over_http, server.runner.jobs[1]):
        assert job.sampling == node_pb2.SamplingSpec(**passed_on, stop_token_ids=[2, 77])
        assert job.prompt == node_pb2.Prompt(
            token_ids=[*server.tokenizer.encode("one two", True)], priority=-4, cache_salt="tenant"
        )
        assert job.choices == 3


def test_banned_tokens_override_their_bias(server, stub):
    stub.GenerateUnary(
        inference_pb2.GenerateRequest(
            prompt="a", sampling={"logit_bias": {4: 1, 5: 1}, "banned_token_ids": [5]}
        )
    )
    assert dict(server.runner.jobs[0].sampling.logit_bias) == {4: 1, 5: -math.inf}


def test_max_tokens_defaults(server):
    assert job_for(server, {"prompt": "a"}).sampling.max_tokens == 16
    assert job_for(server, {"prompt": "a", "max_tokens": None}).sampling.max_tokens == MAX_MODEL_LEN - 1
    job = job_for(server, {"messages": HELLO}, CHAT)
    assert job.sampling.max_tokens == MAX_MODEL_LEN - len(job.prompt.token_ids)


def test_generation_config_fills_only_what_is_unset(tmp_path):
    folder = write_sentencepiece_style(
        tmp_path, None, temperature=0.5, top_k=20, top_p=0.75, max_new_tokens=40
    )
    server = ScriptedServer(ModelTokenizer(folder))
    try:
        spec = job_for(server, {"prompt": "a", "max_tokens": None}).sampling
        assert (spec.temperature, spec.top_k, spec.top_p, spec.max_tokens) == (0.5, 20, 0.75, 40)
        spec = job_for(server, {"prompt": "a", "temperature": 0, "top_k": -1, "top_p": 1}).sampling
        assert (spec.temperature, spec.top_k, spec.top_p) == (0, 0, 1)
    finally:
        server.close()


def test_negative_seeds(server):
    assert job_for(server, {"prompt": "a", "seed": -2}).sampling.seed == 2**64 - 2
    assert len({job_for(server, {"prompt": "a", "seed": -1}).sampling.seed for _ in range(2)}) == 2


def test_options_that_change_nothing_pass(server):
    harmless = {"user": "ann", "metadata": {"a": "b"}, "store": True, "best_of": 1, "use_beam_search": False}
    nulls = dict.fromkeys(["temperature", "stop", "tools", "logit_bias", "stream", "audio", "n", "model"])
    plain = job_for(server, {"messages": HELLO, "seed": 1}, CHAT)
    job = job_for(server, {"messages": HELLO, "seed": 1, "length_penalty": 1.0, **harmless, **nulls}, CHAT)
    assert (job.prompt, job.sampling) == (plain.prompt, plain.sampling)


def test_other_spellings_of_an_option_mean_the_same(server):
    plain = job_for(server, {"prompt": "a", "seed": 7}).sampling
    assert job_for(server, {"prompt": "a", "seed": 7.0, "logprobs": False}).sampling == plain
    assert job_for(server, {"prompt": "a", "logprobs": True}).sampling.logprobs == 1
    assert job_for(server, '{"prompt": "a", "seed": 7}'.encode("utf-8-sig")).sampling == plain
    shouted = job_for(server, {"messages": [{**HELLO[0], "role": "USER"}]}, CHAT)
    assert shouted.prompt == job_for(server, {"messages": HELLO}, CHAT).prompt


def test_bos_is_added_once(serve):
    server = serve("llama")
    job_for(server, {"prompt": "a"})
    assert server.runner.last_prompt == "<s>a"
    job_for(server, {"prompt": "a", "add_special_tokens": False})
    assert server.runner.last_prompt == "a"
    job_for(server, {"messages": HELLO}, CHAT)
    assert server.runner.last_prompt == "<s>[user]Hello</s>[assistant]"


def test_truncation_keeps_the_prompts_end(server):
    assert job_for(server, {"prompt": [5, 6, 7], "truncate_prompt_tokens": 2}).prompt.token_ids == [6, 7]
    job = job_for(server, {"prompt": "a " * 9000, "truncate_prompt_tokens": -1, "max_tokens": 10})
    assert len(job.prompt.token_ids) == MAX_MODEL_LEN - 10


@pytest.mark.parametrize(
    ("style", "prefix", "body", "expected"),
    [
        ("llama", "intro ", {"prompt": "rest"}, "<s>intro rest"),
        ("llama", "intro ", {"prompt": ""}, "<s>intro "),
        ("llama", "intro ", {"prompt": "intro rest"}, "<s>intro rest"),
        ("llama", "intro ", {"prompt": "intro the rest"}, "<s>intro the rest"),
        ("llama", "intro ", {"prompt": [1, 260]}, "<s>intro a"),
        ("llama", "a", {"prompt": [1, 260, 261]}, "<s>ab"),
        ("llama", "[user]He", {"messages": HELLO}, "<s>[user]Hello</s>[assistant]"),
        ("llama", "intro ", {"messages": HELLO}, "<s>intro [user]Hello</s>[assistant]"),
        ("smollm", "intro ", {"prompt": "<|im_start|>user"}, "intro <|im_start|>user"),
    ],
)
def test_a_prefix_comes_once_before_the_prompt(serve, style, prefix, body, expected):
    server = serve(style)
    server.runner.prefixes[0] = node_pb2.Prefix(
        token_ids=server.tokenizer.encode(prefix, True), cache_salt="salt"
    )
    job = job_for(server, {**body, "prefix_id": 0}, CHAT if "messages" in body else COMPLETIONS)
    assert (server.runner.last_prompt, job.prompt.cache_salt) == (expected, "salt")


def test_an_unknown_prefix_is_not_found(server):
    assert call(server.url, COMPLETIONS, {"prompt": "a", "prefix_id": 0}).status == 404


def test_only_a_new_message_loses_its_opening_space(serve):
    server = serve("llama")
    server.runner.say(" the end")

    def chat(**options):
        return call(server.url, CHAT, {"messages": HELLO, **options})

    assert chat().json["choices"][0]["message"]["content"] == "the end"
    assert "".join(each["choices"][0]["delta"]["content"] for each in chat(stream=True).events) == "the end"
    assert chat(continue_final_message=True).json["choices"][0]["message"]["content"] == " the end"
    assert chat(guided_regex=" the end").json["choices"][0]["message"]["content"] == " the end"
    assert call(server.url, COMPLETIONS, {"prompt": "a"}).json["choices"][0]["text"] == " the end"
