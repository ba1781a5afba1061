"""/v1/responses, over a runner that says what it is told to."""

import json

import llguidance
import pytest

from coordinator.frontend.http.conversation import MEDIA_NOTE
from kvrelay_proto.errors import Reason, RelayError
from tests.support.agent_protocols import CITY, RESPONSES, THOUGHT, create, item_text, written_call
from tests.support.http_calls import call
from tests.support.scripted import CACHED_TOKENS, MAX_MODEL_LEN

WEATHER = {"type": "function", "name": "weather", "description": "Looks outside.", "parameters": CITY}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
MAPS = {
    "type": "namespace",
    "name": "mcp__maps__",
    "description": "An atlas.",
    "tools": [WEATHER, {"type": "custom", "name": "draw"}],
}
TOOLS = [WEATHER, PATCH, MAPS, {"type": "web_search"}]
OSLO = written_call("weather", city="Oslo")
DIFF = '- "a"\n+ 北京\\'


def respond(server, input="Hello", **options):
    return create(server.url, RESPONSES, {"input": input, **options})


def outline(response):
    return [(item["type"], item_text(item)) for item in response["output"]]


def admits(server, text):
    vocabulary = llguidance.LLTokenizer(server.tokenizer.tokenizer_json(), eos_token=2, slices=[])
    matcher = llguidance.LLMatcher(vocabulary, server.runner.jobs[-1].sampling.grammar, log_level=0)
    return matcher.consume_tokens(server.tokenizer.encode(text, False)) and matcher.is_accepting()


def test_reasoning_and_text_come_apart_with_their_usage(server, stream):
    server.runner.say(THOUGHT + "Hello there.")
    response = respond(server, instructions="Be brief.", stream=stream, temperature=0.5, max_output_tokens=99)
    assert outline(response) == [("reasoning", "Look it up."), ("message", "Hello there.")]
    assert server.runner.last_prompt == "[system]Be brief.</s>[user]Hello</s>[assistant]"
    job, usage = server.runner.jobs[0], response["usage"]
    assert (response["status"], job.sampling.temperature, job.sampling.max_tokens) == ("completed", 0.5, 99)
    assert (
        usage["input_tokens"] == len(job.prompt.token_ids) == usage["total_tokens"] - usage["output_tokens"]
    )
    assert usage["input_tokens_details"]["cached_tokens"] == CACHED_TOKENS
    assert usage["output_tokens"] == len(server.tokenizer.encode(THOUGHT + "Hello there.", False)) + 1
    thought_tokens = len(server.tokenizer.encode(THOUGHT, False))
    assert thought_tokens - 2 <= usage["output_tokens_details"]["reasoning_tokens"] <= thought_tokens
    counted = call(server.url, f"{RESPONSES}/input_tokens", {"input": "Hello", "instructions": "Be brief."})
    assert counted.json["input_tokens"] == usage["input_tokens"]


def test_every_kind_of_call_is_returned_and_can_be_sent_back(server, stream):
    calls = [
        OSLO,
        written_call("patch", input=DIFF),
        written_call("mcp__maps__weather", city="Rome"),
        written_call("mcp__maps__draw", input="a line"),
    ]
    said = f"{THOUGHT}One moment.{''.join(calls)}"
    server.runner.say(said)
    response = respond(server, tools=TOOLS, stream=stream)
    first_prompt = server.runner.last_prompt
    assert all(words in first_prompt for words in ("Looks outside.", "An atlas.", "start: /.+/"))
    assert "web_search" not in first_prompt and len(response["tools"]) == 3
    items = response["output"][2:]
    assert [(item["type"], item.get("namespace"), item["name"], item_text(item)) for item in items] == [
        ("function_call", None, "weather", '{"city": "Oslo"}'),
        ("custom_tool_call", None, "patch", DIFF),
        ("function_call", "mcp__maps__", "weather", '{"city": "Rome"}'),
        ("custom_tool_call", "mcp__maps__", "draw", "a line"),
    ]
    assert len({item["call_id"] for item in items}) == 4

    results = [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": f"done {place}"}
        for place, item in enumerate(items)
    ]
    respond(server, [{"role": "user", "content": "Hello"}, *response["output"], *results], tools=TOOLS)
    rendered_results = "".join(f"[tool]done {place}</s>" for place in range(4))
    assert server.runner.last_prompt == f"{first_prompt}{said}</s>{rendered_results}[assistant]"


def test_blocks_keep_the_order_in_which_they_were_written(server, stream):
    server.runner.say(f"First.{OSLO}\n{OSLO}Then.{OSLO}\n")
    kinds = [item["type"] for item in respond(server, tools=[WEATHER], stream=stream)["output"]]
    assert kinds == ["message", "function_call", "function_call", "message", "function_call"]


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        (written_call("draw", text="a line"), ("custom_tool_call", "mcp__maps__", "draw", "a line")),
        (written_call("patch", a=1), ("custom_tool_call", None, "patch", '{"a": 1}')),
        (written_call("invented"), ("function_call", None, "invented", "{}")),
    ],
)
def test_a_model_s_slips_reach_the_client_as_calls(server, said, expected):
    server.runner.say(said)
    (item,) = respond(server, tools=TOOLS, stream=True)["output"]
    assert (item["type"], item.get("namespace"), item["name"], item_text(item)) == expected


def test_tools_whose_shown_names_would_collide_stay_apart(server):
    tools = [MAPS, {**WEATHER, "name": "mcp__maps__weather"}]
    server.runner.say(written_call("mcp__maps__weather") + written_call("mcp__maps__weather_"))
    assert [item.get("namespace") for item in respond(server, tools=tools)["output"]] == [None, "mcp__maps__"]


def test_reasoning_returns_by_any_of_its_members(server):
    server.runner.say(THOUGHT + "Yes.")
    item = respond(server, include=["reasoning.encrypted_content"], stream=True)["output"][0]
    summary = [{"type": "summary_text", "text": "Look it up."}]
    for members, shown in (
        ({"content": item["content"]}, THOUGHT),
        ({"content": None, "encrypted_content": item["encrypted_content"]}, THOUGHT),
        ({"summary": summary, "encrypted_content": "another provider's"}, THOUGHT),
        ({"encrypted_content": item["encrypted_content"][:-3]}, ""),
    ):
        turns = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "So?"}]
        respond(server, [{"role": "user", "content": "Hi"}, {"type": "reasoning", **members}, *turns])
        assert f"[assistant]{shown}Yes.</s>" in server.runner.last_prompt


def test_a_request_in_the_manner_of_codex_is_understood(server):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    picture = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    history = [
        {"type": "additional_tools", "role": "developer", "tools": [WEATHER]},
        message("developer", "Stay inside."),
        message("user", "Look."),
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "function_call", "call_id": "a", "name": "gone", "arguments": '{"cut": "sho'},
        {"type": "function_call_output", "call_id": "a", "output": [picture]},
        message("developer", "The rules changed."),
    ]
    respond(
        server,
        history,
        stream=True,
        store=False,
        reasoning={"effort": "high", "summary": "auto"},
        text={"verbosity": "low"},
        prompt_cache_key="k",
        client_metadata={"a": "b"},
        previous_response_id=None,
        a_gateway_s_field=1,
    )
    words = ["Looks outside.", "Stay inside.", "Look.", "gone", MEDIA_NOTE, "The rules changed."]
    assert sorted(words, key=server.runner.last_prompt.index) == words


def test_an_effort_of_none_turns_reasoning_off(server):
    respond(server, reasoning={"effort": "none"})
    assert server.runner.last_prompt.endswith("<think></think>")


DIGITS = {
    "type": "custom",
    "name": "dial",
    "format": {"type": "grammar", "syntax": "regex", "definition": r"\d+"},
}
DRAWING = written_call("mcp__maps__draw", input="x")
ALLOWED = {
    "type": "allowed_tools",
    "mode": "required",
    "tools": [{"type": "namespace", "name": "mcp__maps__"}],
}


@pytest.mark.parametrize(
    ("options", "admitted", "refused"),
    [
        ({"text": {"format": {"type": "json_schema", "name": "a", "schema": CITY}}}, '{"city": ""}', "{}"),
        ({"text": {"format": {"type": "json_object"}}}, "{}", "[]"),
        ({"tools": TOOLS, "tool_choice": "required"}, OSLO + DRAWING, "Hi"),
        ({"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}, OSLO, OSLO + OSLO),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "weather"}}, OSLO, DRAWING),
        ({"tools": TOOLS, "tool_choice": {"type": "custom", "name": "draw"}}, DRAWING, OSLO),
        ({"tools": TOOLS, "tool_choice": ALLOWED}, DRAWING, OSLO),
        ({"tools": [DIGITS]}, written_call("dial", input="12"), written_call("dial", input="1a")),
        ({"tools": [{**WEATHER, "strict": True}]}, OSLO, written_call("weather")),
    ],
)
def test_formats_and_choices_are_enforced(server, options, admitted, refused):
    respond(server, **options)
    assert admits(server, admitted) and not admits(server, refused)


def test_a_reply_that_is_cut_short_is_incomplete(server, stream):
    server.runner.say(OSLO + OSLO)
    tokens = 2 * len(server.tokenizer.encode(OSLO, False)) - 6
    response = respond(server, tools=[WEATHER], max_output_tokens=tokens, stream=stream)
    assert (response["status"], response["incomplete_details"]) == (
        "incomplete",
        {"reason": "max_output_tokens"},
    )
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]


def test_an_empty_reply_is_an_empty_message(server, stream):
    server.runner.say("")
    assert outline(respond(server, stream=stream)) == [("message", "")]


def test_a_long_reply_is_whole(server, stream):
    server.runner.max_model_len = 10_000
    server.runner.say(THOUGHT + "long " * 1000)
    assert outline(respond(server, stream=stream))[1] == ("message", "long " * 1000)


def test_a_full_context_is_reported_in_the_form_that_each_client_knows(server):
    text = "x" * MAX_MODEL_LEN
    assert respond(server, text, stream=True)["error"]["code"] == "context_length_exceeded"
    reply = call(server.url, RESPONSES, {"input": text})
    assert (reply.status, reply.error["code"]) == (400, "context_length_exceeded")


def test_a_failure_in_mid_stream_keeps_the_output_so_far(server):
    server.runner.say("Hello the", then_end=False)
    server.runner.failure = RelayError(Reason.GAVE_UP, "no node is left.")
    response = respond(server, stream=True)
    assert (response["status"], response["error"]["code"]) == ("failed", "server_error")
    assert outline(response) == [("message", "Hello the")]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"previous_response_id": "resp_1"}, "Send the whole history"),
        ({"conversation": {"id": "c"}}, "Send the whole history"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "stores nothing"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "only text"),
        ({"input": [{"role": "user", "content": 5}]}, "input[0].message.content"),
        ({"input": [{"type": "x" * 9999}]}, "input[0]"),
        ({"input": []}, "input is empty"),
        ({"input": 5}, "input"),
        ({"background": True}, "background"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"max_tokens": 5}, "max_output_tokens"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"text": {"format": {"type": "json_schema"}}}, "needs a schema"),
        ({"tools": [WEATHER, WEATHER]}, "two tools"),
        ({"tools": [{"type": "function", "function": WEATHER}]}, "tools[0].function.name"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "hosted"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "other"}}, "not in tools"),
    ],
)
def test_bad_requests_are_refused_with_the_fix(server, options, words):
    reply = call(server.url, RESPONSES, {"input": "Hello", "stream": True, **options})
    assert reply.status == 400 and words in reply.error["message"] and len(json.dumps(reply.error)) < 500
    assert not server.runner.jobs


def test_instructions_need_no_input(server):
    create(server.url, RESPONSES, {"instructions": "Say hello."})
    assert "[system]Say hello." in server.runner.last_prompt


def test_a_bare_reference_is_told_to_send_the_item(server):
    reply = call(server.url, RESPONSES, {"input": [{"id": "msg_1"}]})
    assert reply.status == 400 and "Send each item whole" in reply.json["error"]["message"]
