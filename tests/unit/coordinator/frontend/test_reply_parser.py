"""Reasoning and tool calls are told from the content, however the text is cut."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.frontend.chat.known_formats import LLAMA
from coordinator.frontend.chat.reply_format import HERMES, ReplyFormat, Thinking, Tool
from coordinator.frontend.chat.reply_parser import ReplyParser

TOOLS = (Tool("f", {}, False), Tool("g", {}, False))
TAGGED = ReplyFormat(Thinking.MAY_OPEN, (HERMES,), TOOLS)
BARE = ReplyFormat(Thinking.OFF, LLAMA, TOOLS)
OPENED = ReplyFormat(Thinking.OPEN)
SINGLE = ReplyFormat(tools=TOOLS, parallel_calls=False)
REQUIRED = ReplyFormat(Thinking.MAY_OPEN, tools=TOOLS, call_required=True)
REQUIRED_BARE = ReplyFormat(call_formats=LLAMA, tools=TOOLS, call_required=True)

F = '<tool_call>\n{"name": "f", "arguments": {"a": [1, {"b": "}"}]}}\n</tool_call>'
F_CALL = ("f", '{"a": [1, {"b": "}"}]}')


def parse(reply_format, chunks):
    parser = ReplyParser(reply_format)
    reasoning, content, calls = "", "", []
    for place, chunk in enumerate(chunks, 1):
        parsed = parser.add(chunk, is_last=place == len(chunks))
        reasoning += parsed.reasoning
        content += parsed.content
        for piece in parsed.calls:
            if piece.name is not None:
                calls.append((piece.name, ""))
            assert piece.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + piece.arguments)
    return reasoning, content, calls


@pytest.mark.parametrize(
    ("reply_format", "reply", "expected"),
    [
        (TAGGED, " 1 < 2\n", ("", " 1 < 2\n", [])),
        (TAGGED, "<think>\nhm\n\nso\n</think>\n\nYes", ("hm\n\nso", "Yes", [])),
        (TAGGED, "<think>cut sh", ("cut sh", "", [])),
        (TAGGED, "Say <think>a</think>", ("", "Say <think>a</think>", [])),
        (OPENED, "hm</think>Yes", ("hm", "Yes", [])),
        (TAGGED, f"<think>{F}</think>No", (F, "No", [])),
        (TAGGED, f"<think>hm</think>\n\nOne moment.\n{F}\n{F}\n", ("hm", "One moment.", [F_CALL, F_CALL])),
        (SINGLE, f"{F}\n{F}", ("", "", [F_CALL])),
        (
            TAGGED,
            '<tool_call>{"arguments": {"a":"好"}, "name": "g"}</tool_call>',
            ("", "", [("g", '{"a": "好"}')]),
        ),
        (TAGGED, '<tool_call>{"name": "g"}', ("", "", [("g", "{}")])),
        (
            TAGGED,
            r'<tool_call>{"name": "g", "arguments": {"a": "\"</tool_call>\\"}}</tool_call>',
            ("", "", [("g", r'{"a": "\"</tool_call>\\"}')]),
        ),
        (TAGGED, '<tool_call>{"name": "g", "arguments": {}\n</tool_call>', ("", "", [("g", "{}")])),
        (TAGGED, '<tool_call>{"name": "g", "arguments": {"a', ("", "", [("g", '{"a')])),
        (REQUIRED, "<think>hm</think>\n\n<tool_", ("hm", "", [])),
        (REQUIRED, F + '\n<tool_call>\n{"name":', ("", "", [F_CALL])),
        (REQUIRED_BARE, '{"name": "f", "param', ("", "", [])),
        (TAGGED, "Use <tool_call> tags. <tool", ("", "Use <tool_call> tags. <tool", [])),
        (TAGGED, "<tool_call>{oops}</tool_call>", ("", "<tool_call>{oops}</tool_call>", [])),
        (
            BARE,
            ' {"name": "f", "parameters": {"a": 1}}; {"type": "function", "name": "g", "parameters": {}}',
            ("", "", [("f", '{"a": 1}'), ("g", "{}")]),
        ),
        (BARE, '{"name": "Ann", "parameters": {}} ok', ("", '{"name": "Ann", "parameters": {}} ok', [])),
        (BARE, 'Try {"name": "f", "parameters": {}}', ("", 'Try {"name": "f", "parameters": {}}', [])),
    ],
)
def test_replies_are_parsed(reply_format, reply, expected):
    assert parse(reply_format, [reply]) == expected
    assert parse(reply_format, [*reply, ""]) == expected


def test_arguments_stream_before_the_call_ends():
    (piece,) = ReplyParser(TAGGED).add('<tool_call>{"name": "f", "arguments": {"city": "Os', False).calls
    assert (piece.name, piece.arguments) == ("f", '{"city": "Os')


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool", "</t", F),
    *('{"name": "f", "arguments": {', '{"name": "g"}', "}}"),
    *'{}[]"\\;< \n好',
]


@settings(derandomize=True, deadline=None, database=None, max_examples=1000)
@given(
    st.sampled_from([TAGGED, BARE, OPENED, SINGLE]),
    st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join),
    st.lists(st.integers(0, 120), max_size=12),
)
def test_cutting_the_text_changes_nothing(reply_format, reply, cuts):
    chunks = [reply[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    whole = parse(reply_format, [reply])
    assert parse(reply_format, chunks) == whole
    assert parse(reply_format, [*reply, ""]) == whole
