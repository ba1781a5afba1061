"""What SamplingParams accepts, and what it puts on the wire."""

import pytest
import torch

from kvrelay import GuidedDecodingParams, SamplingParams
from kvrelay.api.requests import generate_request
from kvrelay_proto.v1 import inference_pb2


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
        bad="word",
        allowed_token_ids=[3],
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
        ({"allowed_token_ids": []}, "allowed_token_ids"),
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
