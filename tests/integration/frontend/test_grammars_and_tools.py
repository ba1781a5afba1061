"""What the grammars admit, and tools and reasoning as the official client sees them."""

import json

import grpc
import llguidance
import openai
import pydantic
import pytest

from coordinator import limits
from kvrelay_proto.v1 import inference_pb2, inference_pb2_grpc
from tests.support.http_calls import CHAT, HELLO, call
from tests.support.scripted import MODEL

SCHEMA = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "$defs": {"city": {"enum": ["Oslo", "北京"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
STRICT = {"tools": [{"type": "function", "function": {**WEATHER["function"], "strict": True}}]}
REQUIRED = {"tools": [WEATHER, CLOCK], "tool_choice": "required"}
NAMED = {"tools": [WEATHER, CLOCK], "tool_choice": {"type": "function", "function": {"name": "weather"}}}
AS_SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}}

OSLO = '{"city": "Oslo"}'
THOUGHT = "<think>\nHm.\n</think>\n\n"


def tagged(name="weather", arguments=OSLO):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def bare(name="weather", arguments=OSLO):
    return f'{{"name": "{name}", "parameters": {arguments}}}'


@pytest.mark.parametrize(
    ("style", "options", "admitted", "refused"),
    [
        (
            "smollm",
            {"response_format": {"type": "json_object"}},
            ["{}", '{"a":[1, 2]}'],
            ["[]", "{", "{\n\n}"],
        ),
        ("smollm", AS_SCHEMA, [OSLO, '{"city":"北京"}'], ["{}", '{"city": "Rome"}']),
        ("smollm", {"guided_json": json.dumps(SCHEMA)}, [OSLO], ["{}"]),
        ("smollm", {"structured_outputs": {"json": SCHEMA}}, [OSLO], ["{}"]),
        ("smollm", {"guided_regex": r"\d{2}/[a-c]+"}, ["12/abc"], ["12/", "12/abcd"]),
        ("smollm", {"guided_choice": ["a.", "a.b", '"😀"']}, ["a.", "a.b", '"😀"'], ["ax", "a"]),
        ("smollm", {"guided_grammar": 'root ::= "x" [0-9]+'}, ["x12"], ["x"]),
        ("smollm", {"structured_outputs": {"grammar": 'start: "x" /[0-9]+/'}}, ["x12"], ["x"]),
        ("qwen", AS_SCHEMA, [OSLO, THOUGHT + OSLO], [THOUGHT, THOUGHT + "{}", "Hm" + OSLO]),
        ("qwen", {"guided_choice": ["a"]}, ["a", THOUGHT + "a"], [THOUGHT + "b"]),
        ("qwen", {**AS_SCHEMA, "chat_template_kwargs": {"enable_thinking": False}}, [OSLO], [THOUGHT + OSLO]),
        ("qwen", {**AS_SCHEMA, "reasoning_effort": "none"}, [OSLO], [THOUGHT + OSLO]),
        (
            "qwen",
            {**AS_SCHEMA, "chat_template_kwargs": {"open_thinking": True}},
            ["Hm</think>\n\n" + OSLO],
            [OSLO],
        ),
        (
            "qwen",
            REQUIRED,
            [THOUGHT + tagged(), f"{tagged()}\n{tagged('clock', '{}')}"],
            ["Hi", tagged("other")],
        ),
        ("smollm", REQUIRED, [tagged(), tagged("clock", "{}")], [tagged("clock"), tagged(arguments="{}")]),
        ("smollm", {**REQUIRED, "parallel_tool_calls": False}, [tagged()], [f"{tagged()}\n{tagged()}"]),
        ("qwen", NAMED, [tagged()], [tagged("clock", "{}"), f"{tagged()}\n{tagged()}"]),
        ("llama", REQUIRED, [bare(), f"{bare()}; {bare('clock', '{}')}"], ["Hi", bare(arguments="{}")]),
        ("unknown", NAMED, [tagged()], ["Hi"]),
        ("llama", {**AS_SCHEMA, "tools": [CLOCK]}, [OSLO, bare("clock", "{}")], ["Hi", bare()]),
        ("qwen", STRICT, ["Hi", THOUGHT + "Wait.\n" + tagged()], [tagged(arguments="{}")]),
        ("smollm", STRICT, ["Hi", "Wait.\n" + tagged()], [tagged(arguments="{}")]),
        ("llama", STRICT, ["Hi {}", bare()], [bare(arguments="{}")]),
        ("qwen", {**AS_SCHEMA, "tools": [CLOCK]}, [OSLO, tagged("clock", "{}")], ["Hi"]),
    ],
)
def test_what_a_grammar_admits(serve, style, options, admitted, refused):
    server = serve(style)
    reply = call(server.url, CHAT, {"messages": HELLO, **options})
    assert reply.status == 200, reply.body
    vocabulary = llguidance.LLTokenizer(server.tokenizer.tokenizer_json(), eos_token=2, slices=[])

    def admits(text):
        matcher = llguidance.LLMatcher(vocabulary, server.runner.jobs[0].sampling.grammar, log_level=0)
        return matcher.consume_tokens(server.tokenizer.encode(text, False)) and matcher.is_accepting()

    assert [text for text in admitted + refused if admits(text)] == admitted


def test_a_grammar_has_a_token_to_end_on_despite_ignore_eos(server):
    call(server.url, CHAT, {"messages": HELLO, "guided_regex": "a+", "ignore_eos": True, "max_tokens": 9})
    spec = server.runner.jobs[0].sampling
    assert (spec.stop_token_ids, spec.min_tokens) == ([2], 9)


@pytest.mark.parametrize(
    ("style", "said", "content"),
    [
        ("qwen", f"{THOUGHT}One moment.\n{tagged()}\n{tagged('clock', '{}')}", "One moment."),
        ("smollm", f"{tagged()}\n{tagged('clock', '{}')}", None),
        ("llama", f"<|python_tag|>{bare()}; {bare('clock', '{}')}", None),
    ],
)
def test_calls_arrive_whole_and_streamed(serve, connect, style, said, content):
    server = serve(style)
    server.runner.say(said)
    completions = connect(server).chat.completions
    request = {"model": MODEL, "messages": HELLO, "tools": [WEATHER, CLOCK], "n": 2}
    with completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for choice in [*completions.create(**request).choices, *streamed.choices]:
        calls = choice.message.tool_calls
        assert [(each.function.name, each.function.arguments) for each in calls] == [
            ("weather", OSLO),
            ("clock", "{}"),
        ]
        assert len({each.id for each in calls}) == 2
        assert (choice.message.content or None, choice.finish_reason) == (content, "tool_calls")
    assert "weather" in server.runner.last_prompt
    assert not server.runner.jobs[0].sampling.grammar


@pytest.mark.parametrize("style", ["qwen", "smollm"])
def test_a_call_and_its_result_go_back_to_the_model(serve, connect, style):
    server = serve(style)
    server.runner.say(tagged())
    completions = connect(server).chat.completions
    message = completions.create(model=MODEL, messages=HELLO, tools=[WEATHER]).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sleet"}
    completions.create(model=MODEL, messages=[*HELLO, message, result], tools=[WEATHER])
    assert f'"arguments": {OSLO}' in server.runner.last_prompt
    assert "Sleet" in server.runner.last_prompt


def test_a_call_that_is_cut_short_ends_with_length(server, client):
    server.runner.say(tagged())
    reply = client.chat.completions.create(model=MODEL, messages=HELLO, max_tokens=20, **REQUIRED)
    assert reply.choices[0].finish_reason == "length"


def test_allowed_tools_hide_the_others(server, client):
    def ask(allowed):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [allowed]}}
        client.chat.completions.create(
            model=MODEL, messages=HELLO, tools=[WEATHER, CLOCK], tool_choice=choice
        )

    ask(CLOCK)
    prompt = server.runner.last_prompt
    assert CLOCK["function"]["name"] in prompt and "weather" not in prompt
    with pytest.raises(openai.BadRequestError, match="not in tools"):
        ask({"type": "function", "function": {"name": "other"}})


def test_tool_choice_none_hides_the_tools(server, client):
    server.runner.say(tagged())
    reply = client.chat.completions.create(model=MODEL, messages=HELLO, tools=[WEATHER], tool_choice="none")
    assert (reply.choices[0].message.content, reply.choices[0].message.tool_calls) == (tagged(), None)
    assert "weather" not in server.runner.last_prompt


def test_a_template_of_no_known_format_gets_the_tools_as_text(serve, connect):
    server = serve("unknown")
    server.runner.say(tagged())
    reply = connect(server).chat.completions.create(model=MODEL, messages=HELLO, tools=[WEATHER])
    assert reply.choices[0].message.tool_calls[0].function.arguments == OSLO
    assert '<tools>\n{"name": "weather"' in server.runner.last_prompt


def test_a_templates_own_refusal_is_passed_on(serve):
    body = {"messages": HELLO, "chat_template_kwargs": {"mood": "odd"}}
    assert "no such mood" in call(serve("llama").url, CHAT, body).error["message"]


@pytest.mark.parametrize(
    ("style", "reasoning", "rest"),
    [
        (
            "harmony",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
            f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{OSLO}",
        ),
        ("mistral", "[THINK]Hm.[/THINK]", f"[TOOL_CALLS]weather[ARGS]{OSLO}"),
    ],
)
def test_markers_that_are_special_tokens_are_parsed_and_not_shown(serve, connect, style, reasoning, rest):
    server = serve(style)
    server.runner.say(reasoning + rest)
    client = connect(server)
    reply = client.chat.completions.create(model=MODEL, messages=HELLO, reasoning_effort="high", **STRICT)
    message = reply.choices[0].message
    assert (message.reasoning, message.content, message.tool_calls[0].function.arguments) == (
        "Hm.",
        None,
        OSLO,
    )
    text = call(server.url, "/v1/completions", {"prompt": "a", "max_tokens": 200}).json["choices"][0]["text"]
    assert "Hm." in text and "[" not in text and "<" not in text


def test_a_stop_string_does_not_match_the_header_of_an_answer(serve):
    server = serve("harmony")
    server.runner.say(
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Go in"
    )
    reply = call(server.url, CHAT, {"messages": HELLO, "stop": "in"})
    assert reply.json["choices"][0]["message"]["content"] == "Go "


def test_a_strict_call_in_a_spelling_that_the_grammar_lacks_is_checked(serve):
    server = serve("qwen_xml")
    server.runner.say("<function=weather>\n<parameter=city>\nRome\n</parameter>\n</function>")
    assert "enum at $.city" in call(server.url, CHAT, {"messages": HELLO, **STRICT}).error["message"]


@pytest.mark.parametrize(
    ("said", "reasoning"), [(THOUGHT + "Yes", THOUGHT.strip()), ("Yes", ""), ("<think>Hm", None)]
)
def test_usage_counts_reasoning_tokens(serve, said, reasoning):
    server = serve("qwen")
    server.runner.say(said)
    chat = inference_pb2.Chat(messages=[inference_pb2.ChatMessage(role="user", content="Hi")])
    with grpc.insecure_channel(server.grpc_address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        request = inference_pb2.GenerateRequest(chat=chat)
        usage = inference_pb2_grpc.InferenceStub(channel).GenerateUnary(request).usage
    expected = (
        usage.completion_tokens if reasoning is None else len(server.tokenizer.encode(reasoning, False))
    )
    assert usage.reasoning_tokens == expected


class Place(pydantic.BaseModel):
    city: str


def test_reasoning_is_apart_from_a_structured_answer(serve, connect):
    server = serve("qwen")
    server.runner.say(THOUGHT + OSLO)
    completions = connect(server).chat.completions
    message = completions.parse(model=MODEL, messages=HELLO, response_format=Place).choices[0].message
    assert (message.reasoning_content, message.reasoning, message.parsed) == (
        "Hm.",
        "Hm.",
        Place(city="Oslo"),
    )

    deltas = [
        chunk.choices[0].delta for chunk in completions.create(model=MODEL, messages=HELLO, stream=True)
    ]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Hm."
    assert "".join(delta.content or "" for delta in deltas) == OSLO

    reply = call(server.url, CHAT, {"messages": HELLO, "include_reasoning": False})
    assert reply.json["choices"][0]["message"] == {"role": "assistant", "content": OSLO}


def test_a_schema_that_overflows_the_compilers_stack_harms_nobody_else(server):
    links = {
        str(place): {"type": "array", "items": {"$ref": f"#/$defs/{place + 1}"}} for place in range(4000)
    }
    schema = {"$ref": "#/$defs/0", "$defs": {**links, "4000": {"type": "null"}}}
    reply = call(server.url, CHAT, {"messages": HELLO, "guided_json": schema})
    assert reply.status == 400
    assert "too deeply" in reply.error["message"]
    assert call(server.url, CHAT, {"messages": HELLO, "guided_regex": "after the crash"}).status == 200


def test_a_grammar_that_is_slow_to_compile_is_refused(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_GRAMMAR_SECONDS", 0.01)
    rules = [f'r{place} ::= "a" | "b" r{place + 1}' for place in range(2000)]
    grammar = "\n".join(["root ::= r0", *rules, 'r2000 ::= "c"'])
    reply = call(server.url, CHAT, {"messages": HELLO, "guided_grammar": grammar})
    assert reply.status == 400
    assert "more than 0.01 s" in reply.error["message"]
