"""Each family's format is learned from its template, parsed, enforced, and taken back in the next turn."""

import dataclasses
import functools
import json
import random

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from coordinator.frontend.chat.chat_template import ChatTemplate
from coordinator.frontend.chat.known_formats import CALL_FORMATS, REASONING_FORMATS
from coordinator.frontend.chat.reply_format import HERMES, ReplyFormat, Thinking, Tool
from coordinator.frontend.grammar.writer import GrammarWriter
from kvrelay_proto.errors import StartupError
from kvrelay_proto.v1 import inference_pb2
from tests.support.chat_templates import FAMILIES
from tests.unit.coordinator.frontend.test_reply_parser import parse

SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "maxLength": 40},
        "count": {"type": "integer", "minimum": 0, "maximum": 9},
        "digits": {"type": "string", "pattern": "^[0-9]{3}$"},
        "exact": {"type": "boolean"},
        "nested": {"$ref": "#/$defs/nested"},
        "unit": {"anyOf": [{"enum": ["1", "km"]}, {"type": "null"}]},
    },
    "$defs": {
        "nested": {
            "type": "object",
            "properties": {"tags": {"type": "array", "items": {"enum": ["a, b", "c"]}, "maxItems": 2}},
            "required": ["tags"],
            "additionalProperties": False,
        }
    },
    "required": ["digits"],
    "additionalProperties": False,
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "run", "description": "Runs.", "parameters": SCHEMA, "strict": True},
    },
    {"type": "function", "function": {"name": "run.all-now", "strict": True}},
]
ARGUMENTS = {
    "code": "  if a < b:\n\tsay(\"é\\n\", '}')\n",
    "count": 3,
    "digits": "123",
    "exact": True,
    "nested": {"tags": ["a, b", "c"]},
    "unit": None,
}
CALLS = [("run", ARGUMENTS), ("run.all-now", {}), ("run", {"digits": "007", "unit": "1"})]
PLAIN_TURNS = (
    "{% for m in messages %}({{ m.role }}){{ m.content }}{% endfor %}"
    "{{ '(assistant)' if add_generation_prompt }}"
)


def byte_tokenizer(special=()):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: place for place, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>", *special])
    return tokenizer


def with_template(source):
    return PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), eos_token="</s>", chat_template=source)


@functools.cache
def load(source, *parsers):
    return ChatTemplate(
        with_template(FAMILIES[source].template if source in FAMILIES else source), ["</s>"], *parsers
    )


def turn(role, content="", **extra):
    return {"role": role, "content": content, **extra}


def calling(calls, **extra):
    entries = [
        {"id": f"call_{place:024}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for place, (name, arguments) in enumerate(calls)
    ]
    return turn("assistant", tool_calls=entries, **extra)


def result(place):
    return turn("tool", f"result{place}", tool_call_id=f"call_{place:024}")


def render(template, *messages, tools=TOOLS, **options):
    entries = [
        inference_pb2.ChatMessage(role=each["role"], content=each["content"], extra_json=json.dumps(each))
        for each in messages or [ASK]
    ]
    return template.render(inference_pb2.Chat(messages=entries, tools_json=json.dumps(tools), **options))


ASK = turn("user", "Go")


def rendered_reply(family):
    """The format, a reply with calls as the template writes it, its reasoning, and those calls."""
    calls = CALLS[:1] if family in ("llama3", "harmony") else CALLS
    prompt, reply = render(load(family))
    text, _ = render(load(family), ASK, calling(calls, reasoning_content="Hm."), add_generation_prompt=False)
    return (
        reply,
        text.removeprefix(prompt).removesuffix("</s>"),
        "Hm." if FAMILIES[family].reasoning else "",
        calls,
    )


def parsed(reply, chunks):
    reasoning, content, calls = parse(reply, chunks)
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_rendered_reply_parses_back(family):
    reply, text, reasoning, calls = rendered_reply(family)
    assert "<tools>" not in render(load(family))[0]
    assert parsed(reply, [text]) == parsed(reply, [*text, ""]) == (reasoning, "", calls)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_damaged_reply_parses_alike_at_any_chunking(family):
    reply, text, _, _ = rendered_reply(family)
    rng = random.Random(0)
    for _ in range(25):
        damaged = "".join(text[slice(*sorted(rng.choices(range(len(text) + 1), k=2)))] for _ in range(2))
        damaged = text[: rng.randrange(len(text))] + damaged
        assert parse(reply, [*damaged, ""]) == parse(reply, [damaged]), damaged


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_a_named_format_reads_what_it_writes(name):
    reply = ReplyFormat(
        call_formats=CALL_FORMATS[name], tools=(Tool("run", SCHEMA, False), Tool("run.all-now", {}, False))
    )
    for each in CALL_FORMATS[name]:
        assert parsed(reply, [each.write(CALLS)]) == ("", "", CALLS)


@pytest.mark.parametrize("family", ["qwen_xml", "glm", "deepseek_v32", "gemma4", "python"])
def test_a_string_streams_and_stays_unclosed_if_cut_short(family):
    reply, text, _, _ = rendered_reply(family)
    assert parse(reply, [text[: text.index("if a") + 4]])[2] == [("run", '{"code": "  if a')]


@pytest.mark.parametrize(
    ("name", "text", "content", "arguments"),
    [
        (
            "qwen3_coder",
            "Wait.\n<function=run>\n<parameter=code>\n1\n</function>\n</tool_call>",
            "Wait.",
            "1",
        ),
        (
            "glm47",
            "<tool_call>run<arg_key>code</arg_key><arg_value>a</arg_value>b</arg_value></tool_call>",
            "",
            "a</arg_value>b",
        ),
        ("mistral", '[TOOL_CALLS] [{"arguments": {"code": "1"}, "name": "run"}]', "", "1"),
        ("llama3_json", "[run(code='St John's')]", "", "St John's"),
        (
            "openai",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            '<|channel|>analysis to=functions.run code<|message|>{"code": "1"}<|call|>',
            "Wait.",
            "1",
        ),
    ],
)
def test_what_models_write_beside_their_templates_format(name, text, content, arguments):
    reasoning = REASONING_FORMATS["openai_gptoss" if name == "openai" else "qwen3"]
    reply = ReplyFormat(
        Thinking.MAY_OPEN, CALL_FORMATS[name], (Tool("run", SCHEMA, False),), reasoning=reasoning
    )
    assert (
        parsed(reply, [text]) == parsed(reply, [*text, ""]) == ("", content, [("run", {"code": arguments})])
    )


def matcher_for(reply, special, kind=None, value=None):
    tokenizer = byte_tokenizer(special)
    vocabulary = LLTokenizer(tokenizer.to_str(), eos_token=256, slices=[])
    writer = GrammarWriter(vocabulary, {tag: tokenizer.token_to_id(tag) for tag in special})
    matcher = LLMatcher(
        vocabulary, writer.write(kind, value, ReplyFormat.from_json(reply.to_json())), log_level=0
    )
    assert not matcher.is_error(), matcher.get_error()

    def admits(text):
        copy = matcher.deep_copy()
        return copy.consume_tokens(tokenizer.encode(text).ids) and copy.is_accepting()

    return matcher, tokenizer, admits


@pytest.mark.parametrize("as_tokens", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_grammars_follow_the_format(family, as_tokens):
    reply, text, reasoning, calls = rendered_reply(family)
    special = FAMILIES[family].special if as_tokens else ()
    thought = text[: text.index(reply.reasoning.closing) + len(reply.reasoning.closing)] if reasoning else ""
    answer, write = thought + reply.reasoning.content_opening, reply.call_formats[0].write
    good, bad = thought + write(calls), thought + write([("run", {"digits": "12"})])

    admits = matcher_for(reply, special)[2]
    assert [admits(each) for each in (good, bad, answer + "Hi")] == [True, False, True]
    admits = matcher_for(reply, special, "json_schema", SCHEMA)[2]
    assert [admits(each) for each in (good, answer + '{"digits": "123"}', answer + "{}")] == [
        True,
        True,
        False,
    ]
    admits = matcher_for(dataclasses.replace(reply, call_required=True), special)[2]
    assert [admits(each) for each in (good, bad, answer + "Hi")] == [True, False, False]
    # These templates write Python's literals, escape what needs no escape, or differ from their models.
    assert admits(text) or family in ("qwen_xml", "python", "deepseek_v3", "harmony")


@pytest.mark.parametrize("as_tokens", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_whatever_a_required_call_may_be_fits_its_schema(family, as_tokens):
    _, reply = render(load(family), required_tool="run")
    reply = dataclasses.replace(reply, thinking=Thinking.OFF)
    start, tokenizer, _ = matcher_for(reply, FAMILIES[family].special if as_tokens else ())
    rng = random.Random(0)
    for _ in range(4):
        matcher, tokens = start.deep_copy(), []
        while not matcher.is_stopped():
            tokens.append(
                rng.choice([each for each, bias in enumerate(matcher.compute_logit_bias()) if bias])
            )
            assert matcher.consume_token(tokens[-1])
        text = tokenizer.decode(tokens, skip_special_tokens=False).removesuffix("</s>")
        ((name, arguments),) = parsed(reply, [text])[2]
        assert name == "run"
        jsonschema.validate(arguments, SCHEMA)


@pytest.mark.parametrize("as_tokens", [True, False])
def test_nested_tags_may_hold_an_object_of_any_shape(as_tokens):
    either = {"anyOf": [{"type": "string"}, {"type": "object", "properties": {"a": {"type": "string"}}}]}
    schema = {"type": "object", "properties": {"free": {"type": "object"}, "either": either}}
    tools = [{"type": "function", "function": {"name": "run", "parameters": schema}}]
    _, reply = render(load("minimax_m3"), tools=tools, tool_choice="required")
    reply = dataclasses.replace(reply, thinking=Thinking.OFF)
    admits = matcher_for(reply, FAMILIES["minimax_m3"].special if as_tokens else ())[2]
    for value in ("a < b]", {"a": "b"}):
        calls = [("run", {"free": {"k": {"l": [value, 1], "m": ""}, "n": value}, "either": value})]
        text = reply.call_formats[0].write(calls)
        assert admits(text) and parsed(reply, [text])[2] == calls
        assert not admits(text.replace("</free>", "</other>"))


AGENT = [
    turn("system", "rule0"),
    turn("developer", "rule1"),
    ASK,
    calling([("run", {"digits": "111"}), ("run", {"digits": "222"})], reasoning="Hm."),
    result(1),
    result(0),
    turn("system", "rule2"),
    turn(
        "assistant", tool_calls=[{"id": "cut", "function": {"name": "run", "arguments": '{"digits": "333'}}]
    ),
    turn("tool", "result2", tool_call_id="cut"),
    turn("user", "more0"),
    turn("user", "more1"),
    turn("assistant", "done"),
    turn("developer", "rule3"),
]
_ALTERNATES = "{{ raise_exception('no') if m.role != ['user', 'assistant'][loop.index0 % 2] }}"
AWKWARD = {
    "any role": PLAIN_TURNS,
    "alternates": PLAIN_TURNS.replace("({{ m.role }})", _ALTERNATES + "({{ m.role }})"),
    "drops roles": PLAIN_TURNS.replace("in messages", "in messages if m.role in ('user', 'assistant')"),
    "hoists": "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    + PLAIN_TURNS.replace("in messages", "in messages if m.role != 'system'"),
    "blocks only": PLAIN_TURNS.replace("m.content", "m.content[0].text"),
    "tools in a message": PLAIN_TURNS.replace("m.content", "m.content ~ m.tools"),
}


@pytest.mark.parametrize("source", [*FAMILIES, *AWKWARD])
def test_an_agents_conversation_renders_whole_and_only_grows(source):
    template = load(AWKWARD.get(source, source))
    prompts = [
        render(template, *AGENT[:count], add_generation_prompt=False)[0] for count in (3, 6, 7, 9, 11, 13)
    ]
    assert all(prompts[-1].startswith(prompt) for prompt in prompts)
    for words in (
        "rule0 rule1 111 result0 result1 rule2 333 result2 more0 more1 done rule3",
        "run.all-now 222 result1",
    ):
        places = [prompts[-1].index(word) for word in words.split()]
        assert places == sorted(places)


def test_a_result_without_its_call_is_kept():
    kept = "message.role != 'tool' or messages | selectattr('tool_calls') | list"
    template = load(FAMILIES["hermes"].template.replace("in messages", f"in messages if {kept}"))
    assert "result0" in render(template, result(0), ASK)[0]


def test_a_system_message_after_results_keeps_the_reasoning_that_a_users_turn_would_drop():
    source = FAMILIES["hermes"].template.replace("in messages", "in messages if message.role != 'system'")
    source = source.replace("if message.thinking", "if message.thinking and messages[-1].role != 'user'")
    prompt, _ = render(load(source), *AGENT[2:7])
    assert "Hm." in prompt and "result1\n\n<system>\nrule2\n</system>" in prompt


def test_content_that_would_end_the_turn_after_its_calls_joins_the_reasoning():
    ends = "{{ 'END' if messages | selectattr('tool_calls') | selectattr('content') | list }}"
    source = FAMILIES["hermes"].template + ends
    prompt, _ = render(
        load(source), ASK, calling(CALLS[:1], reasoning="Hm.") | {"content": "Wait."}, result(0)
    )
    assert "Hm.\n\nWait.\n</think>" in prompt and prompt.endswith("(assistant)")


def test_a_conversation_that_needs_no_fitting_renders_as_in_transformers():
    source = "{{ eos_token }}{{ documents }}{{ mood }}" + FAMILIES["hermes"].template
    messages = [turn("system", "a"), ASK, turn("assistant", "b"), turn("system", "c"), ASK]
    expected = with_template(source).apply_chat_template(
        messages, tools=TOOLS[:1], add_generation_prompt=True, tokenize=False, mood="odd"
    )
    assert (
        render(load(source), *messages, tools=TOOLS[:1], template_kwargs_json='{"mood": "odd"}')[0]
        == expected
    )


@pytest.mark.parametrize(
    "fault",
    [
        "{{ raise_exception('no') if tools and 'run' in tools | string }}",
        "{% set tools = (tools or [])[1:] if tools and 'run' in tools | string else tools %}",
    ],
)
def test_tools_that_a_template_refuses_or_loses_are_shown_as_text(fault):
    prompt, reply = render(load(fault + FAMILIES["glm"].template), tools=TOOLS[:1])
    assert '<tools>\n{"name": "run"' in prompt and "<arg_key>argument_name" in prompt
    assert reply.call_formats[0].arguments == "tags"


@pytest.mark.parametrize(
    ("source", "endings"),
    [
        (PLAIN_TURNS, ["(assistant)"] * 4),
        (PLAIN_TURNS + "{{ '<think>' if thinking else '</think>' }}", ["</think>", *["<think>"] * 3]),
        (PLAIN_TURNS + "<think>", ["<think></think>", *["<think>"] * 3]),
        (PLAIN_TURNS + "{{ reasoning_effort }}", ["low", "low", "medium", "high"]),
        (
            PLAIN_TURNS + "{{ {'none': 'off', 'high': 'on'}[reasoning_effort or 'none'] + '' }}",
            ["off", "on", "on", "on"],
        ),
        (PLAIN_TURNS + "{{ thinking_budget | default(-1) }}", [")0", "512", "4096", "-1"]),
    ],
)
def test_reasoning_effort_uses_what_the_template_has(source, endings):
    for effort, ending in zip(("none", "minimal", "medium", "max"), endings, strict=True):
        prompt, reply = render(load(source), tools=[], reasoning_effort=effort)
        assert prompt.endswith(ending)
        assert (reply.thinking is Thinking.OPEN) == (ending == "<think>")


def test_a_requests_variables_and_effort_override_the_default_ones():
    source = with_template(PLAIN_TURNS + "{{ mood }} {{ thinking_budget | default(-1) }}")
    template = ChatTemplate(source, default_variables={"mood": "calm", "thinking_budget": 7})
    for options, ending in (
        ({}, "calm 7"),
        ({"template_kwargs_json": '{"mood": "odd", "declared": 1}'}, "odd 7"),
        ({"reasoning_effort": "minimal"}, "calm 512"),
        ({"reasoning_effort": "max"}, "calm -1"),
    ):
        assert render(template, tools=[], **options)[0].endswith(ending)
    with pytest.raises(StartupError, match="cannot set chat_template"):
        ChatTemplate(source, default_variables={"chat_template": "x"})


def test_the_parser_settings_override_the_template():
    template = load("hermes", "qwen3_coder", "seed_oss")
    _, reply = render(template)
    text = "<seed:think>Hm.</seed:think>" + CALL_FORMATS["qwen3_coder"][0].write(CALLS)
    assert parsed(reply, [text]) == ("Hm.", "", CALLS)
    assert "<parameter=count>" in render(template, ASK, calling(CALLS))[0]
    # A name that covers several generations keeps the template's own.
    assert "[CALL_ID]" in load("mistral_ids", "mistral").call_formats[0].head
    assert load(PLAIN_TURNS, "hermes").call_formats == (HERMES,)
    with pytest.raises(StartupError, match=r"--tool-call-parser has no format named 'hermez'.*hermes"):
        load(PLAIN_TURNS, "hermez")
