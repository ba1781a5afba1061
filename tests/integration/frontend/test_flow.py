"""Slow readers, lost clients, and work that must not hold up other streams."""

import asyncio
import contextlib
import gc
import json
import sys
import threading
import weakref

import pytest

from coordinator import limits
from coordinator.frontend.grammar import cache
from coordinator.frontend.http.direct_writes import DirectWriter
from coordinator.frontend.http.openai.replies import ReplyWriter
from coordinator.frontend.request_processor import RequestProcessor
from coordinator.frontend.write_limiter import WriteLimiter
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1.inference_pb2 import GenerateRequest
from tests.support.http_calls import CHAT, COMPLETIONS, HELLO, call, send
from tests.support.model_tokenizers import model_tokenizer
from tests.support.scripted import MODEL, ScriptedRunner, eventually


@pytest.fixture
def runner():
    return ScriptedRunner(model_tokenizer("llama"))


@pytest.fixture
def processor(runner):
    return RequestProcessor(model_tokenizer("llama"), runner, MODEL, MODEL)


async def test_a_reader_that_is_behind_gets_few_bounded_deltas(processor, runner):
    runner.say("b" * 1000)
    with contextlib.closing(await processor.start(GenerateRequest(prompt="a"))) as stream:
        await runner.tasks[0]
        deltas = []
        while not stream.finished:
            deltas += await stream.read()
    assert [len(delta.token_ids) for delta in deltas] == [256, 256, 256, 233]
    assert "".join(delta.text for delta in deltas) == "b" * 1000


async def test_a_reader_that_never_reads_loses_its_job(processor, runner, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNREAD_TOKENS", 100)
    runner.say("b" * 1000)
    with contextlib.closing(await processor.start(GenerateRequest(prompt="a"))) as stream:
        await asyncio.wait(runner.tasks)
        assert runner.tasks[0].cancelled()
        assert stream.usage().completion_tokens < 110
        with pytest.raises(RelayError, match="100 tokens behind"):
            await stream.read_whole()


async def test_a_reader_that_keeps_up_has_no_such_limit(processor, runner, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNREAD_TOKENS", 100)
    runner.say("b" * 1000)
    request = GenerateRequest(prompt="a", sampling={"logprobs": 2})
    with contextlib.closing(await processor.start(request)) as stream:
        (answer,) = await stream.read_whole()
    assert answer.text == "b" * 1000


async def test_the_write_limiter_admits_a_burst_and_then_the_rest_in_order():
    write_limiter = WriteLimiter(writes_per_second=100, burst=2)
    turns = [asyncio.get_running_loop().create_future() for _ in range(8)]
    order = []
    for place, turn in enumerate(turns):
        write_limiter.admit(turn)
        turn.add_done_callback(lambda turn, place=place: turn.cancelled() or order.append(place))
    assert turns[1].done()
    assert turns[6].cancel()
    await asyncio.wait(turns)
    assert order == [0, 1, 2, 3, 4, 5, 7]


async def test_first_and_last_tokens_pass_a_closed_write_limiter(processor, runner):
    runner.say("b" * 50)
    write_limiter = WriteLimiter(writes_per_second=0, burst=0)
    with contextlib.closing(await processor.start(GenerateRequest(prompt="a"))) as stream:
        reads = [await stream.read(write_limiter), await stream.read(write_limiter)]
        assert stream.finished
    assert "".join(delta.text for deltas in reads for delta in deltas) == "b" * 50


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("said", ["", "one"])
def test_a_disconnect_cancels_every_job(server, stream, said):
    server.runner.say(said, then_end=False)
    connection = send(server.url, COMPLETIONS, {"prompt": ["a", "b"], "stream": stream, "request_id": "gone"})
    eventually(lambda: server.runner.running == 2)
    connection.close()
    eventually(lambda: server.runner.running == 0 and not server.processor.live_requests)


def test_an_http_client_that_stops_reading_gets_an_error_event(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNREAD_TOKENS", 5000)
    server.runner.say([1000] * 4000, then_end=False)
    body = {"messages": HELLO, "stream": True, "n": 4, "logprobs": True, "top_logprobs": 20}
    with contextlib.closing(send(server.url, CHAT, body)) as connection:
        eventually(lambda: server.runner.tasks and server.runner.tasks[0].cancelled())
        assert b"tokens behind" in connection.getresponse().read()[-400:]


async def test_a_closed_stream_is_freed_without_the_cycle_collector(processor, runner):
    gc.disable()
    try:
        with contextlib.closing(await processor.start(GenerateRequest(prompt="a"))) as stream:
            await stream.read_whole()
            prompt = weakref.ref(stream.prompts[0])
        assert prompt() is None
    finally:
        gc.enable()


def test_live_requests_may_share_a_header_id(server):
    server.runner.say("one", then_end=False)
    headers = {"X-Request-Id": "trace"}
    with contextlib.closing(send(server.url, COMPLETIONS, {"prompt": "a"}, headers)):
        eventually(lambda: server.runner.running == 1)
        reply = call(server.url, COMPLETIONS, {"prompt": "a", "max_tokens": 1}, headers)
    assert (reply.status, reply.headers["x-request-id"]) == (200, "trace")


@pytest.mark.parametrize("slow_step", ["tokenizing", "rendering", "compiling"])
def test_others_are_served_during_slow_work(server, monkeypatch, slow_step):
    entered, released = threading.Event(), threading.Event()

    def held_once(work):
        def wait_then_work(*arguments, **options):
            if not entered.is_set():
                entered.set()
                assert released.wait(30)
            return work(*arguments, **options)

        return wait_then_work

    owner, name = {
        "tokenizing": (server.tokenizer.prompt_encoder, "encode"),
        "rendering": (server.tokenizer.chat_template, "render"),
        "compiling": (cache, "_task"),
    }[slow_step]
    monkeypatch.setattr(owner, name, held_once(getattr(owner, name)))
    body = {"messages": [{"role": "user", "content": "word " * 2000}], "guided_regex": slow_step}
    with contextlib.closing(send(server.url, CHAT, body)) as slow:
        assert entered.wait(30)
        assert call(server.url, COMPLETIONS, {"prompt": "a"}).status == 200
        released.set()
        assert slow.getresponse().status == 200


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
@pytest.mark.parametrize(
    "options", [{}, {"return_token_ids": True, "n": 2}, {"stream_options": {"include_usage": True}}]
)
def test_events_that_are_written_directly_equal_the_others(server, monkeypatch, path, options):
    server.runner.say('100% of %b, "[]" \0 and 你好😀 \\u0000 ' * 3)
    prompt = {"messages": HELLO} if path == CHAT else {"prompt": "a"}
    body = {**prompt, **options, "stream": True, "max_tokens": 200}
    events, checked = ReplyWriter.events, []

    def compared(writer, deltas, is_last):
        quick = events(writer, deltas, is_last)
        if sys._getframe(1).f_code is DirectWriter.write.__code__:
            checked.append(quick == b"".join(writer.event_pieces(deltas, is_last)))
        return quick

    monkeypatch.setattr(ReplyWriter, "events", compared)
    with contextlib.closing(send(server.url, path, body)) as connection:
        lines = connection.getresponse().read().split(b"\n\n")
    choices = [each for line in lines[:-2] for each in json.loads(line[5:])["choices"] if each["index"] == 0]
    text = "".join(each["delta"]["content"] if path == CHAT else each["text"] for each in choices)
    assert text == '100% of %b, "[]" \0 and 你好😀 \\u0000 ' * 3
    assert checked and all(checked)
