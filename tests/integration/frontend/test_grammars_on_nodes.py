"""Structured output and tools through real prompt and decode nodes."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Literal

import grpc
import openai
import pydantic
import pytest

from kvrelay_proto.v1 import inference_pb2
from tests.support.clusters import wait_until
from tests.support.http_calls import COMPLETIONS, call, send

EXAMPLE = Path(__file__).parents[3] / "examples" / "openai_client.py"


class Forecast(pydantic.BaseModel):
    city: Literal["Oslo", "北京"]
    days: int = pydantic.Field(ge=1, le=9)


@pytest.fixture
def cluster(tiny_cluster):
    yield tiny_cluster
    tiny_cluster.wait_idle()


def outputs(cluster, **options):
    body = {"prompt": "Answer:", "max_tokens": 99, "temperature": 1, "seed": 0, "n": 4, **options}
    reply = call(cluster.url, COMPLETIONS, body)
    assert reply.status == 200, reply.body
    assert {choice["finish_reason"] for choice in reply.json["choices"]} == {"stop"}
    return [choice["text"] for choice in reply.json["choices"]]


@pytest.mark.parametrize(
    ("options", "is_valid"),
    [
        (
            {"guided_json": Forecast.model_json_schema() | {"additionalProperties": False}},
            Forecast.model_validate_json,
        ),
        ({"guided_regex": r"[0-9]{3}-[好龘]{2}"}, re.compile(r"[0-9]{3}-[好龘]{2}").fullmatch),
        ({"guided_choice": ["y", "no", "maybe"]}, {"y", "no", "maybe"}.__contains__),
        ({"guided_grammar": 'root ::= "(" [a-c] ")"'}, re.compile(r"\([a-c]\)").fullmatch),
        ({"guided_regex": "x{1,6}", "min_tokens": 20}, "xxxxxx".__eq__),
        ({"guided_regex": "x{1,6}", "ignore_eos": True}, "xxxxxx".__eq__),
    ],
    ids=["schema", "regex", "choice", "grammar", "min_tokens", "ignore_eos"],
)
def test_a_random_model_is_held_to_the_grammar_split_or_not(cluster, tiny_unsplit_cluster, options, is_valid):
    texts = outputs(cluster, **options)
    assert all(map(is_valid, texts)), texts
    assert outputs(tiny_unsplit_cluster, **options) == texts


@pytest.mark.parametrize("regex", ["7", "x7"])
def test_a_grammar_with_no_token_left_is_an_error(cluster, regex):
    letter = call(cluster.url, "/tokenize", {"prompt": "7"}).json["tokens"]
    sampling = {"constraint": {"regex": regex}, "banned_token_ids": letter}
    with pytest.raises(grpc.RpcError) as failure:
        cluster.inference.GenerateUnary(inference_pb2.GenerateRequest(prompt="a", sampling=sampling))
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Forecast"}}])
def test_a_random_model_calls_a_tool_when_it_must(cluster, connect, choice):
    completions = connect(cluster).chat.completions
    request = {
        "model": cluster.model,
        "messages": [{"role": "user", "content": "Weather?"}],
        "tools": [openai.pydantic_function_tool(Forecast)],
        "tool_choice": choice,
        "parallel_tool_calls": False,
        "seed": 0,
    }
    with completions.stream(**request) as stream:
        (streamed,) = stream.get_final_completion().choices
    (whole,) = completions.parse(**request).choices
    (made,) = whole.message.tool_calls
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
    assert isinstance(made.function.parsed_arguments, Forecast)
    assert streamed.message.tool_calls[0].function.arguments == made.function.arguments


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_the_nodes(smollm_cluster, stream):
    def generated():
        return sum(node["generated_tokens"] for node in smollm_cluster.nodes().values())

    smollm_cluster.wait_idle()
    before = generated()
    body = {"prompt": "Once", "max_tokens": 2000, "ignore_eos": True, "stream": stream}
    connection = send(smollm_cluster.url, COMPLETIONS, body)
    wait_until(lambda: generated() > before + 2, "the output has begun")
    connection.close()
    smollm_cluster.wait_idle()
    assert generated() < before + 1000


def test_the_real_model_writes_a_json_object(smollm_cluster, connect):
    reply = connect(smollm_cluster).chat.completions.create(
        model=smollm_cluster.model,
        messages=[{"role": "user", "content": "Give the capital of France as JSON with one key, city."}],
        response_format={"type": "json_object"},
        temperature=0,
        max_completion_tokens=60,
    )
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_the_example_runs(smollm_cluster):
    output = subprocess.check_output([sys.executable, EXAMPLE, smollm_cluster.url], text=True)
    assert "Paris" in output
    assert re.search(r"^weather\(.*\)$", output, re.MULTILINE)
