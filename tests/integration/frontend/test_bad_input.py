"""Bad input gets an error that names it, and never a 500."""

import json
import logging
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from coordinator import limits
from coordinator.frontend.http.openai import bodies
from kvrelay_proto.errors import Reason, RelayError
from tests.support.http_calls import CHAT, COMPLETIONS, HELLO, call
from tests.support.scripted import MAX_MODEL_LEN, eventually

VALID = {
    COMPLETIONS: {"prompt": "a", "max_tokens": 2},
    CHAT: {"messages": HELLO, "max_tokens": 2},
    "/tokenize": {"messages": HELLO},
    "/detokenize": {"tokens": [5]},
}


@pytest.mark.parametrize(
    ("path", "options", "named"),
    [
        (COMPLETIONS, {"prompt": ""}, "empty"),
        (COMPLETIONS, {"prompt": []}, "empty"),
        (COMPLETIONS, {"prompt": ["a", ""]}, "empty"),
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt must be"),
        (COMPLETIONS, {"prompt": [True]}, "prompt must be"),
        (COMPLETIONS, {"prompt": [49152]}, "vocabulary of 49152"),
        (COMPLETIONS, {"prompt": [-1]}, "vocabulary"),
        (COMPLETIONS, {"prompt": [2**70]}, "vocabulary"),
        (COMPLETIONS, {"prompt": "\ud800"}, "surrogate"),
        (COMPLETIONS, {"prompt": "a\udc00"}, "surrogate"),
        (COMPLETIONS, {"prompt": [5] * MAX_MODEL_LEN}, str(MAX_MODEL_LEN)),
        (COMPLETIONS, {"prompt": [5] * (MAX_MODEL_LEN - 1)}, "lower max_tokens to 1"),
        (COMPLETIONS, {"prompt": "word " * 10**6}, f"more than {MAX_MODEL_LEN}"),
        (COMPLETIONS, {"prompt": ["a"] * (limits.MAX_PROMPTS + 1)}, str(limits.MAX_PROMPTS)),
        (COMPLETIONS, {"prompt": ["a"] * 100, "n": 100}, str(limits.MAX_CHOICES_OVER_PROMPTS)),
        (COMPLETIONS, {"max_tokens": 0}, "max_tokens"),
        (COMPLETIONS, {"max_tokens": -1}, "max_tokens"),
        (COMPLETIONS, {"max_tokens": "2"}, "max_tokens"),
        (COMPLETIONS, {"min_tokens": 3}, "min_tokens"),
        (COMPLETIONS, {"n": 0}, "n must"),
        (COMPLETIONS, {"n": limits.MAX_CHOICES + 1}, str(limits.MAX_CHOICES)),
        (COMPLETIONS, {"temperature": math.nan}, "not valid JSON"),
        (COMPLETIONS, {"temperature": -0.1}, "temperature"),
        (COMPLETIONS, {"top_p": 0}, "top_p"),
        (COMPLETIONS, {"top_k": -2}, "top_k"),
        (COMPLETIONS, {"min_p": 1.5}, "min_p"),
        (COMPLETIONS, {"repetition_penalty": 0}, "repetition_penalty"),
        (COMPLETIONS, {"presence_penalty": 2.5}, "presence_penalty"),
        (COMPLETIONS, {"seed": 2**64}, "seed"),
        (COMPLETIONS, {"logprobs": 21}, "20"),
        (COMPLETIONS, {"logit_bias": {"word": 1}}, "no token id"),
        (COMPLETIONS, {"logit_bias": {"49152": 1}}, "vocabulary"),
        (COMPLETIONS, {"logit_bias": {"5": 101}}, "100"),
        (COMPLETIONS, {"logit_bias": dict.fromkeys(range(1025), 1)}, "1024"),
        (COMPLETIONS, {"stop": [""]}, "stop"),
        (COMPLETIONS, {"stop": ["a"] * 65}, "64"),
        (COMPLETIONS, {"stop": "a" * 1025}, "1024"),
        (COMPLETIONS, {"stop_token_ids": [49152]}, "vocabulary"),
        (COMPLETIONS, {"request_id": "a\r\nb: c"}, "request_id"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"use_beam_search": True}, "use_beam_search"),
        (COMPLETIONS, {"temprature": 0}, "Use temperature"),
        (COMPLETIONS, {"guided_regex": "("}, "regex"),
        (COMPLETIONS, {"guided_choice": []}, "choice"),
        (COMPLETIONS, {"guided_grammar": "root ::= ("}, "grammar"),
        (COMPLETIONS, {"guided_json": {"type": "nothing"}}, "nothing"),
        (COMPLETIONS, {"guided_json": {"type": "array", "contains": {}}}, "contains"),
        (COMPLETIONS, {"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, "schema"),
        (
            COMPLETIONS,
            {"guided_json": {"title": "a" * limits.MAX_GRAMMAR_BYTES}},
            str(limits.MAX_GRAMMAR_BYTES),
        ),
        (COMPLETIONS, {"guided_regex": "a", "guided_choice": ["a"]}, "one constraint"),
        (
            COMPLETIONS,
            {"structured_outputs": {"regex": "a", "whitespace_pattern": " "}},
            "whitespace_pattern",
        ),
        (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "wizard", "content": "a"}]}, "wizard"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        (CHAT, {"messages": [{"role": "user", "content": "a", "images": ["AAAA"]}]}, "has images"),
        (CHAT, {"top_logprobs": 2}, "logprobs to be true"),
        (CHAT, {"chat_template": "a"}, "chat_template"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "a"}}, "cannot set chat_template"),
        (CHAT, {"reasoning_effort": "huge"}, "reasoning_effort"),
        (CHAT, {"documents": [{"text": "a"}]}, "documents"),
        (CHAT, {"functions": [{"name": "f"}]}, "Use tools"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "tools[0]"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "f"}}}, "not in tools"),
        ("/tokenize", {"prompt": "a"}, "either"),
        ("/detokenize", {"tokens": [49152]}, "vocabulary"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_option_is_named(server, path, options, named):
    reply = call(server.url, path, {**VALID[path], **options})
    assert (reply.status, reply.error["type"]) == (400, "invalid_request_error")
    assert named in reply.error["message"]
    assert reply.headers["x-request-id"]
    assert not server.runner.jobs


def test_a_prompt_and_answer_may_fill_the_context(server):
    assert call(server.url, COMPLETIONS, {"prompt": [5] * (MAX_MODEL_LEN - 2), "max_tokens": 2}).status == 200


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"prompt": "a"', 400, "not valid JSON"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (b'{"prompt": "a", "temperature": 1e999}', 400, "temperature"),
        (b'{"prompt": "a", "n": ' + b"9" * 5000 + b"}", 400, "number"),
        ('{"prompt": "a"}'.encode("utf-16"), 400, "as UTF-8"),
        (b"[]", 400, "JSON object"),
        (b"[" * 10**5, 400, "nested"),
        (b"[" + b"[]," * 10**6 + b"1]", 413, "arrays"),
        (b"[" + b"1," * 2 * 10**6 + b"1]", 413, "values"),
        (b" " * (limits.MAX_BODY_BYTES + 1), 413, str(limits.MAX_BODY_BYTES)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_body_is_refused(server, body, status, named):
    reply = call(server.url, COMPLETIONS, body)
    assert reply.status == status
    assert named in reply.error["message"]


def test_a_body_of_undeclared_length_has_the_same_limit(server):
    assert call(server.url, COMPLETIONS, (b" " * 2**20 for _ in range(9))).status == 413


def test_a_model_without_a_template_says_so(serve):
    assert "no chat template" in call(serve("base").url, CHAT, VALID[CHAT]).error["message"]


def test_a_full_queue_starts_none_of_a_batch(server):
    server.runner.say("a", then_end=False)
    server.runner.room_for_jobs = 2
    reply = call(server.url, COMPLETIONS, {"prompt": ["a"] * 3, "stream": True})
    assert (reply.status, reply.headers["retry-after"], reply.error["type"]) == (429, "1", "rate_limit_error")
    eventually(lambda: server.runner.running == 0)


def test_only_a_plain_request_id_is_repeated(server):
    def id_for(offered):
        return call(server.url, "/v1/models", headers={"X-Request-Id": offered}).headers["x-request-id"]

    assert id_for("trace-1") == "trace-1"
    assert "script" not in id_for("<script>")


class Added(BaseModel):
    count: int


def test_routes_added_later_get_the_same_errors(server, caplog):
    @server.app.post("/added")
    async def added(body: Added):
        raise RelayError(Reason.PREFIX_EXISTS, "taken") if body.count else KeyError("private")

    assert call(server.url, "/added", {"count": 1}).error["code"] == "prefix_exists"
    assert call(server.url, "/added", {"count": "many"}).error["param"] == "body.count"
    assert call(server.url, "/added", b" " * (limits.MAX_BODY_BYTES + 1)).status == 413
    assert call(server.url, "/added").status == 405
    assert "/absent" in call(server.url, "/absent").error["message"]
    crash = call(server.url, "/added", {"count": 0})
    assert (crash.status, crash.error["type"]) == (500, "server_error")
    assert b"private" not in crash.body
    assert crash.headers["x-request-id"] in caplog.text


def test_prompts_stay_out_of_the_log(server, caplog):
    caplog.set_level(logging.DEBUG)
    for options in ({}, {"guided_regex": "("}, {"n": "two"}):
        call(server.url, COMPLETIONS, {"prompt": "confidential", **options})
    assert COMPLETIONS in caplog.text
    assert "confidential" not in caplog.text


WORDS = [
    *("type", "text", "function", "name", "parameters", "arguments", "role", "content", "tool_calls", "json"),
    *(
        "schema",
        "json_schema",
        "regex",
        "choice",
        "user",
        "assistant",
        "tool",
        "required",
        "object",
        "$ref",
        "5",
    ),
]
words = st.sampled_from(WORDS)
scalars = st.one_of(
    st.sampled_from([None, True, False, 0, 1, -1, 2**31, 2**64, 10**400, 1e-320, 1e308, "", "\0", "{}"]),
    words,
    st.integers(-2, 30),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text(max_size=5),
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)
functions = st.fixed_dictionaries(
    {
        "function": st.fixed_dictionaries(
            {"name": words | values}, optional={"parameters": values, "arguments": values}
        )
    }
)
messages = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "tool", "system"]), "content": words | values},
    optional={"tool_calls": values | st.lists(functions, max_size=2)},
)
SHAPES = {
    COMPLETIONS: bodies.CompletionBody,
    CHAT: bodies.ChatBody,
    "/tokenize": bodies.TokenizeBody,
    "/detokenize": bodies.DetokenizeBody,
}


def assert_answered(server, path, options):
    server.runner.say([5] * 40)
    reply = call(server.url, path, {**VALID[path], **options})
    assert reply.status in (200, 400, 404), reply.body
    if reply.status != 200:
        assert reply.error["message"]
    elif options.get("stream"):
        assert all("error" not in event for event in reply.events)
    else:
        json.loads(reply.body, parse_constant=pytest.fail)


@settings(derandomize=True, deadline=None, database=None, max_examples=600)
@given(st.data())
def test_no_option_gives_a_500(serve, data):
    path = data.draw(st.sampled_from([CHAT, COMPLETIONS, *VALID]))
    names = st.sampled_from(list(SHAPES[path].model_fields))
    assert_answered(
        serve("smollm"), path, data.draw(st.dictionaries(names, scalars | values, min_size=1, max_size=2))
    )


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(
    st.sampled_from(["smollm", "qwen", "llama"]),
    st.fixed_dictionaries(
        {"messages": st.lists(messages, min_size=1, max_size=2)},
        optional={
            "tools": st.lists(functions, max_size=2),
            "tool_choice": st.just("required") | functions,
            "continue_final_message": st.booleans(),
            "stream": st.booleans(),
        },
    ),
)
def test_no_conversation_gives_a_500(serve, style, options):
    assert_answered(serve(style), CHAT, options)
