"""Stop strings beside special tokens, reasoning and tool calls."""

import grpc
import pytest

from kvrelay_proto.v1 import inference_pb2, inference_pb2_grpc
from tests.support.http_calls import CHAT, COMPLETIONS, HELLO, call

TAG = "<|python_tag|>"
REASONED = "<think>one\n\ntwo</think>\n\nfour\n\nmore"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("stop", "options", "text"),
    [
        (TAG, {}, "yes"),
        (TAG, {"include_stop_str_in_output": True}, f"yes{TAG}"),
        (TAG, {"skip_special_tokens": False}, "yes"),
        (f"s{TAG}us", {}, "ye"),
        ("sus", {}, "ye"),
        (f"{TAG}x", {}, "yesuser"),
        (TAG, {"min_tokens": 5}, "yesuser"),
    ],
)
def test_stops_see_special_tokens(serve, stream, stop, options, text):
    server = serve("llama")
    server.runner.say(f"yes{TAG}user")
    reply = call(server.url, COMPLETIONS, {"prompt": "a", "stop": stop, "stream": stream, **options})
    choices = [each["choices"][0] for each in (reply.events if stream else [reply.json])]
    assert "".join(choice["text"] for choice in choices) == text
    assert choices[-1]["stop_reason"] == (None if text == "yesuser" else stop)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("stop", "content"), [("\n\n", "four"), ("two", "four\n\nmore"), ("</think>", "")])
def test_stops_apply_to_a_chats_content(serve, stream, stop, content):
    server = serve("qwen")
    server.runner.say(REASONED)
    reply = call(server.url, CHAT, {"messages": HELLO, "stop": stop, "stream": stream, "n": 2})
    choices = [choice for each in (reply.events if stream else [reply.json]) for choice in each["choices"]]
    for index in range(2):
        parts = [each["delta" if stream else "message"] for each in choices if each["index"] == index]
        assert "".join(part.get("reasoning", "") for part in parts) == "one\n\ntwo"
        assert "".join(part.get("content", "") for part in parts) == content


def test_a_grpc_chat_ends_at_the_stops_own_token(serve):
    server = serve("qwen")
    server.runner.say(REASONED)
    request = inference_pb2.GenerateRequest(chat={"messages": HELLO}, sampling={"stop": ["\n\n"]})
    with grpc.insecure_channel(server.grpc_address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        (choice,) = inference_pb2_grpc.InferenceStub(channel).GenerateUnary(request).choices
    assert server.tokenizer.decode(choice.token_ids) == choice.text + "\n\n" == REASONED.removesuffix("more")


@pytest.mark.parametrize(("stop", "finish_reason"), [("ris", "stop"), ("</tool_call>", "tool_calls")])
def test_a_call_that_a_stop_cuts_short_is_not_reported_as_whole(serve, stop, finish_reason):
    server = serve("qwen")
    server.runner.say('<tool_call>{"name": "f", "arguments": {"city": "paris"}}</tool_call>')
    body = {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f"}}], "stop": stop}
    assert call(server.url, CHAT, body).json["choices"][0]["finish_reason"] == finish_reason
