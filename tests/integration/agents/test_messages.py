"""/v1/messages, over a runner that says what it is told to."""

import anthropic.types
import pytest

from coordinator import limits
from coordinator.frontend.http.anthropic.bodies import MessagesBody
from coordinator.frontend.http.anthropic.translation import chat_message
from coordinator.frontend.http.conversation import MEDIA_NOTE
from kvrelay_proto.errors import Reason, RelayError
from tests.support.agent_protocols import (
    CITY,
    MESSAGES,
    THOUGHT,
    create,
    named_events,
    validated,
    written_call,
)
from tests.support.http_calls import HELLO, call
from tests.support.scripted import CACHED_TOKENS, MAX_MODEL_LEN

WEATHER = {"name": "weather", "description": "Looks outside.", "input_schema": CITY}
THINKS = {"type": "adaptive"}
OSLO = written_call("weather", city="Oslo")
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def send(server, messages=HELLO, **options):
    return create(server.url, MESSAGES, {"messages": messages, "max_tokens": 32000, **options})


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def test_text_comes_with_usage_that_adds_up_and_max_tokens_fits_the_context(server, stream):
    request = {"system": [text("Be brief."), text("Be kind.")], "tools": [WEATHER]}
    message = send(server, **request, stream=stream, top_k=5)
    assert (message["content"], message["stop_reason"]) == (
        [{"type": "text", "text": "Hello there."}],
        "end_turn",
    )
    assert "[system]Be brief.\nBe kind.</s>[user]Hello</s>" in server.runner.last_prompt
    job, usage = server.runner.jobs[0], message["usage"]
    prompt_tokens = len(job.prompt.token_ids)
    assert (job.sampling.max_tokens, job.sampling.top_k) == (MAX_MODEL_LEN - prompt_tokens, 5)
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (prompt_tokens - 1, CACHED_TOKENS)
    counted = call(server.url, f"{MESSAGES}/count_tokens?beta=true", {"messages": HELLO, **request})
    assert validated(anthropic.types.MessageTokensCount, counted.json) == {"input_tokens": prompt_tokens}


def test_tokens_are_counted_beyond_the_context(server):
    reply = call(server.url, f"{MESSAGES}/count_tokens", {"messages": [user(text("x" * MAX_MODEL_LEN))]})
    assert reply.json["input_tokens"] > MAX_MODEL_LEN


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_and_parallel_calls_can_be_sent_back(server, stream, display):
    said = f"{THOUGHT}One moment.{OSLO}{written_call('weather', city='北京')}"
    server.runner.say(said)
    options = {"tools": [WEATHER], "thinking": {**THINKS, "display": display}}
    message = send(server, **options, stream=stream)
    first_prompt = server.runner.last_prompt
    thinking, words, oslo, beijing = message["content"]
    assert (
        thinking["thinking"] == ("Look it up." if display == "summarized" else "") and thinking["signature"]
    )
    assert (words["text"], oslo["input"], beijing["input"]) == (
        "One moment.",
        {"city": "Oslo"},
        {"city": "北京"},
    )
    assert message["stop_reason"] == "tool_use" and oslo["id"] != beijing["id"]
    thought = server.tokenizer.encode(THOUGHT, False)
    assert message["usage"]["output_tokens_details"]["thinking_tokens"] == len(thought)

    results = user(
        {"type": "tool_result", "tool_use_id": oslo["id"], "content": [text("Rain."), PICTURE]},
        {"type": "tool_result", "tool_use_id": beijing["id"], "content": "No signal.", "is_error": True},
        text("Go on."),
    )
    send(server, [*HELLO, {"role": "assistant", "content": message["content"]}, results], **options)
    assert server.runner.last_prompt == (
        f"{first_prompt}{said}</s>[tool]Rain.\n{MEDIA_NOTE}</s>[tool]Error: No signal.</s>"
        "[user]Go on.</s>[assistant]"
    )


def test_blocks_from_a_conversation_that_began_at_anthropic_are_read_or_left_out(server):
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "It rains."}}
    found = {"type": "search_result", "source": "an atlas", "title": "Oslo", "content": [text("A port.")]}
    earlier = [
        {"type": "redacted_thinking", "data": "sealed"},
        {"type": "thinking", "thinking": "Look it up.", "signature": "EqQBCkgIARAB"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        text("Yes."),
    ]
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": WEATHER}}
    history = [
        user(document, found),
        {"role": "assistant", "content": earlier},
        user(text("So?")),
        {"role": "system", "content": [added]},
    ]
    send(server, history, tools=[{"type": "web_search_20250305", "name": "web_search"}])
    prompt = server.runner.last_prompt
    assert f"[user]Notes\nIt rains.\nOslo\nan atlas\nA port.</s>[assistant]{THOUGHT}Yes.</s>" in prompt
    assert "Looks outside." in prompt and "weather is now available" in prompt and "web_search" not in prompt


@pytest.mark.parametrize(
    ("options", "effort"),
    [
        ({}, "none"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, "none"),
        ({"thinking": THINKS}, "medium"),
        ({"thinking": THINKS, "output_config": {"effort": "max"}}, "max"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 31999}}, "high"),
    ],
)
def test_thinking_sets_the_effort(options, effort):
    assert chat_message(MessagesBody(messages=HELLO, **options)).reasoning_effort == effort


def test_a_last_turn_of_the_assistant_s_is_continued(server):
    send(server, [*HELLO, {"role": "assistant", "content": "The answer is"}])
    assert server.runner.last_prompt.endswith("[assistant]The answer is")


@pytest.mark.parametrize(
    ("options", "is_constrained", "shows_tools"),
    [
        ({"tool_choice": {"type": "auto"}}, False, True),
        ({"tool_choice": {"type": "any"}}, True, True),
        ({"tool_choice": {"type": "tool", "name": "weather"}}, True, True),
        ({"tool_choice": {"type": "none"}}, False, False),
        ({"tools": [], "output_config": {"format": {"type": "json_schema", "schema": CITY}}}, True, False),
    ],
)
def test_choices_and_formats_reach_the_grammar(server, options, is_constrained, shows_tools):
    send(server, **{"tools": [WEATHER], **options})
    assert ("city" in server.runner.jobs[0].sampling.grammar) == is_constrained
    assert ("Looks outside." in server.runner.last_prompt) == shows_tools


def test_parallel_calls_can_be_turned_off(server):
    server.runner.say(OSLO + OSLO)
    message = send(server, tools=[WEATHER], tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    assert len(message["content"]) == 1


def test_stop_reasons(server, stream):
    message = send(server, stop_sequences=["there"], stream=stream)
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "there")
    assert message["content"][0]["text"] == "Hello "
    assert send(server, max_tokens=2, stream=stream)["stop_reason"] == "max_tokens"


def test_a_call_that_is_cut_short_or_malformed_still_has_an_object_for_input(server, stream):
    server.runner.say(OSLO)
    cut = send(
        server, tools=[WEATHER], max_tokens=len(server.tokenizer.encode(OSLO, False)) - 6, stream=stream
    )
    assert (cut["stop_reason"], cut["content"][0]["input"]) == ("max_tokens", {})
    assert (
        send(server, tools=[WEATHER], stop_sequences=["slo"], stream=stream)["stop_reason"] == "stop_sequence"
    )
    server.runner.say(OSLO.replace('"Oslo"', "Oslo"))
    assert send(server, tools=[WEATHER], stream=stream)["content"][0]["input"] == {}


def test_a_tool_can_ask_for_its_input_as_it_is_written(server):
    server.runner.say(written_call("weather", city="a long name " * 20))
    body = {"messages": HELLO, "tools": [{**WEATHER, "eager_input_streaming": True}], "stream": True}
    assert create(server.url, MESSAGES, body)["content"][0]["input"] == {"city": "a long name " * 20}
    events = named_events(call(server.url, MESSAGES, body).body)
    assert sum(event["type"] == "content_block_delta" for event in events) > 1


def test_a_failure_in_mid_stream_is_an_error_event(server):
    server.runner.say("Hello the", then_end=False)
    server.runner.failure = RelayError(Reason.NOT_SERVING, "no node is left.")
    assert send(server, stream=True)["error"]["type"] == "overloaded_error"


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"model": "other"}, 404, "This cluster serves 'scripted'"),
        ({"messages": [user(text("x" * MAX_MODEL_LEN))]}, 400, "prompt is too long"),
        ({"messages": []}, 400, "messages is empty"),
        ({"messages": [user(PICTURE)]}, 400, "only text"),
        ({"messages": [user({"type": "document", "source": {"type": "base64"}})]}, 400, "only text"),
        ({"messages": [user({"type": "tool_use", "id": "a", "name": "b"})]}, 400, "no tool_use blocks"),
        ({"messages": [{"role": "tool", "content": "a"}]}, 400, "messages[0].role"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "input_schema"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool"}}, 400, "needs the tool's name"),
        ({"mcp_servers": [{"name": "a"}]}, 400, "mcp_servers"),
        ({"resumption": {"type": "a"}}, 400, "resumption"),
        ({"stop": ["a"]}, 400, "stop_sequences"),
        ({"max_tokens": -1}, 400, "max_tokens"),
    ],
)
def test_refusals_have_anthropic_s_shape(server, options, status, words):
    reply = call(server.url, MESSAGES, {"messages": HELLO, "stream": True, **options})
    validated(anthropic.types.ErrorResponse, reply.json)
    assert reply.status == status and words in reply.error["message"]
    assert reply.json["request_id"] == reply.headers["request-id"] == reply.headers["x-request-id"]


def test_errors_from_outside_the_route_have_that_shape_too(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 100)
    monkeypatch.setattr(server.processor, "check_model", lambda name: 1 / 0)
    for path, body, status, kind in (
        (MESSAGES, b"{", 400, "invalid_request_error"),
        (MESSAGES, b" " * 101, 413, "invalid_request_error"),
        (f"{MESSAGES}/batches", {}, 404, "not_found_error"),
        (MESSAGES, {"messages": HELLO}, 500, "api_error"),
    ):
        reply = call(server.url, path, body)
        validated(anthropic.types.ErrorResponse, reply.json)
        assert (reply.status, reply.error["type"]) == (status, kind)


def test_no_tokens_only_warm_the_cache(server, stream):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 0, "stream": stream}
    message = create(server.url, MESSAGES, body)
    assert (message["content"], message["stop_reason"]) == ([], "max_tokens")
    assert server.runner.jobs[-1].sampling.max_tokens == 1
