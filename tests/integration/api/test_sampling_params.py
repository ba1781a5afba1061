import re

import pydantic
import pytest

from kvrelay import Client, GuidedDecodingParams, SamplingParams
from kvrelay.api.admin_client import AdminClient
from tests.support.reference import all_logits, greedy_tokens

PROMPT = list(range(60, 80))


@pytest.fixture(scope="module")
def client(tiny_cluster):
    with Client(tiny_cluster.url) as client:
        yield client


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
