"""Stop strings beside special tokens, reasoning and tool calls."""

import random

import grpc
import pytest

from coordinator.frontend.chat.reply_format import ReplyFormat, Thinking
from coordinator.frontend.chat.reply_parser import ReplyParser
from coordinator.frontend.stop_strings import ReasoningStopScanner, StopScanner, StopStrings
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


def test_hidden_text_is_never_sent_and_shown_text_is_never_lost():
    rng = random.Random(0)
    for _ in range(3000):
        stops = ["".join(rng.choices("abXY", k=rng.randint(2, 4))) for _ in range(2)]
        scanner, sent, shown, whole = StopScanner(StopStrings(stops), False), "", "", ""
        for piece in rng.choices(["a", "b", "ab", "XY"], k=8):
            sent += scanner.add(piece, is_hidden=piece.isupper())
            shown, whole = shown + piece * piece.islower(), whole + piece
            if any(stop in shown or stop in whole for stop in stops):
                assert scanner.match in stops
            if scanner.match:
                assert shown.startswith(sent) and not any(stop in sent for stop in stops)
                break
        else:
            assert sent + scanner.flush() == shown


@pytest.mark.parametrize("thinking", [Thinking.MAY_OPEN, Thinking.OPEN])
def test_a_stop_cuts_only_what_the_parser_calls_content(thinking):
    rng = random.Random(0)

    def parse(text):
        return ReplyParser(ReplyFormat(thinking)).add(text, is_last=True)

    for _ in range(3000):
        reply = "".join(rng.choices(["<think>", "</think>", "\n", "a", "b", "<"], k=rng.randrange(10)))
        stop, step = rng.choice(["\n", "\n\n", "a", "ab"]), rng.randint(1, 5)
        scanner, sent = ReasoningStopScanner(StopStrings([stop]), StopStrings([]), False, thinking), ""
        for start in range(0, len(reply), step):
            if scanner.match is None:
                sent += scanner.add(reply[start : start + step])
        if scanner.match is None:
            sent += scanner.flush()
        assert parse(sent).reasoning == parse(reply).reasoning
        assert parse(sent).content == parse(reply).content.partition(stop)[0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("stop", "content"), [("\n\n", "four"), ("two", "four\n\nmore"), ("</think>", "")])
def test_stops_apply_to_a_chats_answer(serve, stream, stop, content):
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
    assert server.text.decode(choice.token_ids) == choice.text + "\n\n" == REASONED.removesuffix("more")


@pytest.mark.parametrize(("stop", "finish_reason"), [("ris", "stop"), ("</tool_call>", "tool_calls")])
def test_a_call_that_a_stop_cuts_short_is_not_reported_as_whole(serve, stop, finish_reason):
    server = serve("qwen")
    server.runner.say('<tool_call>{"name": "f", "arguments": {"city": "paris"}}</tool_call>')
    body = {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f"}}], "stop": stop}
    assert call(server.url, CHAT, body).json["choices"][0]["finish_reason"] == finish_reason
