import re

import pydantic
import pytest
import torch

from kvrelay import Client, GuidedDecodingParams, SamplingParams
from kvrelay.api.admin_client import AdminClient
from kvrelay.api.requests import generate_request
from kvrelay_proto.v1 import inference_pb2
from tests.support.reference import all_logits, greedy_tokens

PROMPT = list(range(60, 80))


@pytest.fixture(scope="module")
def client(tiny_cluster):
    with Client(tiny_cluster.url) as client:
        yield client


def sent(**options):
    return generate_request("a", SamplingParams(**options), {})


def test_the_defaults_leave_nothing_to_generation_config():
    sampling = sent().sampling
    expected = {
        "max_tokens": 32,
        "temperature": 0,
        "top_k": 0,
        "top_p": 1,
        "min_p": 0,
        "repetition_penalty": 1,
    }
    assert {name: getattr(sampling, name) for name in expected if sampling.HasField(name)} == expected


@pytest.mark.parametrize(
    ("options", "temperature"),
    [
        ({"seed": 3}, 0),
        ({"temperature": 0, "top_p": 0.5}, 0),
        ({"temperature": 2, "top_k": 1}, 0),
        ({"temperature": 2, "top_p": 0}, 0),
        ({"temperature": 2}, 2),
        ({"top_k": 5}, 1),
        ({"top_p": 0.5}, 1),
        ({"min_p": 0.1}, 1),
    ],
)
def test_when_decoding_is_greedy(options, temperature):
    assert sent(**options).sampling.temperature == temperature


def test_every_field_of_the_contract_can_be_set():
    request = sent(
        temperature=1,
        seed=0,
        presence_penalty=1,
        frequency_penalty=1,
        logit_bias={1: 1},
        logprobs=0,
        prompt_logprobs=0,
        echo=True,
        stop="x",
        stop_token_ids=[1],
        min_tokens=1,
        ignore_eos=True,
        include_stop_str_in_output=True,
        bad_token_ids=[2],
        priority=-1,
        cache_salt="s",
        prefix_id=0,
        add_special_tokens=False,
        truncate_prompt_tokens=4,
        guided_decoding=GuidedDecodingParams(json_object=True),
    )
    assert {field.name for field, _ in request.sampling.ListFields()} == set(
        inference_pb2.Sampling.DESCRIPTOR.fields_by_name
    )
    assert (request.priority, request.cache_salt, request.truncate_prompt_tokens) == (-1, "s", 4)
    assert request.HasField("prefix_id") and request.HasField("add_special_tokens")


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 0, "n": 3},
        {"seed": -7, "top_k": 5, "top_p": 0.8, "min_p": 0.05},
        {"seed": 1, "repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": -1},
        {"seed": 2, "logit_bias": {"2": 100}, "min_tokens": 5},
        {"seed": 3, "echo": True, "stop": ["e", "t"], "include_stop_str_in_output": True},
        {"seed": 4, "truncate_prompt_tokens": 3, "ignore_eos": True, "cache_salt": "mine", "priority": 2},
    ],
    ids=lambda options: "+".join(options),
)
def test_options_mean_the_same_as_over_http(client, tiny_cluster, options):
    options = {"temperature": 0.9, "max_tokens": 12, **options}
    reply = AdminClient(tiny_cluster.url).call("POST", "/v1/completions", {"prompt": "a tale", **options})
    answers = client.generate("a tale", SamplingParams(**options)).outputs
    assert [(each.text, each.finish_reason) for each in answers] == [
        (each["text"], each["finish_reason"]) for each in reply["choices"]
    ]


def test_logprobs_are_those_of_transformers(client, tiny_cluster):
    (answer,) = client.generate(PROMPT, max_tokens=4, logprobs=2, prompt_logprobs=0).outputs
    tokens = PROMPT + answer.token_ids
    expected = all_logits(tiny_cluster.folder, tokens).log_softmax(-1)
    positions = answer.prompt_logprobs + answer.logprobs
    chosen = [scores[token].logprob for scores, token in zip(positions, tokens[1:], strict=True)]
    assert chosen == pytest.approx(
        [expected[at, token].item() for at, token in enumerate(tokens[1:])], abs=1e-3
    )
    assert answer.cumulative_logprob == pytest.approx(sum(chosen[-4:]))
    best, second = expected[-2].topk(2).indices.tolist()
    assert {token: score.rank for token, score in answer.logprobs[-1].items()} == {best: 1, second: 2}


def test_end_id_and_bad_token_ids(client, tiny_cluster):
    expected = greedy_tokens(tiny_cluster.folder, PROMPT, 3)
    assert client.generate(PROMPT, end_id=expected[2]).outputs[0].token_ids == expected
    assert (
        client.generate(PROMPT, end_id=-1, logit_bias={2: 100}, max_tokens=3).outputs[0].token_ids == [2] * 3
    )
    assert expected[0] not in client.generate(PROMPT, bad_token_ids=expected[:1]).outputs[0].token_ids


def test_guided_decoding(client):
    class Verdict(pydantic.BaseModel):
        model_config = pydantic.ConfigDict(extra="forbid")
        ok: bool

    def guided(**guide):
        return client.generate("a", max_tokens=200, guided_decoding=GuidedDecodingParams(**guide)).text

    assert re.fullmatch(r"\d{3}", guided(regex="[0-9]{3}"))
    assert guided(choice=["yes", "no"]) in ("yes", "no")
    assert isinstance(Verdict.model_validate_json(guided(json=Verdict)).ok, bool)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature is -1. It must be greater than or equal to 0"),
        ({"top_p": float("nan")}, "top_p is nan"),
        ({"max_tokens": 1.5}, "max_tokens is 1.5"),
        ({"max_tokens": 0}, "at least 1"),
        ({"stop_token_ids": [-1]}, "Each must"),
        ({"stop": [""]}, "empty string"),
        ({"n": 2}, "Set a temperature"),
        ({"best_of": 2, "temperature": 1}, "best_of"),
        ({"use_beam_search": True}, "not supported"),
        ({"no_repeat_ngram_size": 3}, "not supported"),
        ({"embedding_bias": torch.zeros(4)}, "Use logit_bias"),
        ({"bad": "word"}, "Use bad_token_ids"),
        ({"temprature": 1}, "Use temperature"),
        ({"guided_decoding": {"regexp": "a"}}, "guided_decoding"),
        ({"guided_decoding": {"regex": "a", "json_object": True}}, "one of"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        sent(**options)


def test_unsupported_options_pass_at_their_neutral_values():
    assert (
        SamplingParams(use_beam_search=False, length_penalty=1.0, logits_processor=None) == SamplingParams()
    )


def test_a_later_assignment_is_checked_too():
    params = SamplingParams()
    params.top_p = 7
    with pytest.raises(ValueError, match="top_p is 7"):
        generate_request("a", params, {})
