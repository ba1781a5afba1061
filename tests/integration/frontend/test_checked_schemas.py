"""Rules of a schema that only a check of the finished output can enforce, over HTTP."""

import openai
import pytest

from tests.support.http_calls import CHAT, HELLO, call
from tests.support.model_tokenizers import model_tokenizer
from tests.support.scripted import MODEL

HAS_A = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
UNIQUE_INTEGERS = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
UNUSABLE = {
    "keyword": ({"properties": {"a": {"not": {"type": "null"}}}}, "'not'"),
    "reference": ({"properties": {"a": {"$ref": "#/$defs/lost"}}}, "points to nothing"),
    "type": ({"properties": {"a": {"type": "str"}}}, "str"),
    "root": ({"type": "dict"}, "schema of an object"),
    "malformed": ({"properties": ["a"]}, "$.properties"),
    "pattern": ({"properties": {"a": {"type": "string", "pattern": "("}}}, "not a regex"),
    "unsatisfiable": ({"properties": {"a": False}, "required": ["a"]}, "unsatisfiable"),
    "huge": ({"description": "a " * 2**17, "type": "object"}, "limit"),
}


@pytest.mark.parametrize(("schema", "cause"), UNUSABLE.values(), ids=UNUSABLE)
def test_only_a_strict_tool_fails_a_request(server, monkeypatch, schema, cause):
    monkeypatch.setattr(server.runner, "max_model_len", 2**18)

    def ask(strict, tool_choice):
        functions = [{"name": "f", "parameters": schema, "strict": strict}, {"name": "g", "strict": True}]
        tools = [{"type": "function", "function": each} for each in functions]
        return call(server.url, CHAT, {"messages": HELLO, "tools": tools, "tool_choice": tool_choice})

    for tool_choice in ("auto", "required", {"type": "function", "function": {"name": "f"}}):
        assert ask(False, tool_choice).status == 200
    assert cause in ask(True, "auto").error["message"]


@pytest.mark.parametrize(
    ("options", "tag", "said"),
    [
        (
            {"tools": [{"function": {"name": "f", "parameters": HAS_A, "strict": True}}]},
            "<tool_call>",
            '\n{"name": "f", "arguments": %s}\n</tool_call>',
        ),
        ({"guided_json": HAS_A, "chat_template_kwargs": {"open_thinking": True}}, "</think>", "%s"),
    ],
)
def test_a_tag_spelled_in_pieces_does_not_escape_the_schema(serve, options, tag, said):
    server, text = serve("qwen"), model_tokenizer("qwen")

    def status(document):
        pieces = ("<", tag[1:], said % document)
        server.runner.say([each for piece in pieces for each in text.encode(piece, False)])
        return call(server.url, CHAT, {"messages": HELLO, **options}).status

    assert [status(each) for each in ('{"a": 1}', '{"b": 1}', '{"a": one}')] == [200, 400, 400]


@pytest.mark.parametrize("stream", [False, True])
def test_output_that_breaks_a_checked_rule_is_an_error(server, client, stream):
    def finish_reason(said):
        server.runner.say(said)
        reply = client.chat.completions.create(
            model=MODEL, messages=HELLO, stream=stream, extra_body={"guided_json": UNIQUE_INTEGERS}
        )
        return (list(reply)[-1] if stream else reply).choices[0].finish_reason

    assert finish_reason("[1, 2]") == "stop"
    with pytest.raises(openai.APIError, match="uniqueItems"):
        finish_reason("[1, 1]")
