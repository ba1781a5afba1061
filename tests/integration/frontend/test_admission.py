"""The bounds on queues and replies, cancellation while a request starts, and whose a request id is."""

import asyncio
import contextlib
import threading

import grpc
import pytest

from coordinator import limits
from coordinator.access import caller
from coordinator.frontend.grpc import InferenceService
from coordinator.frontend.http import response
from coordinator.frontend.offload import HUGE_SIZE, offload
from coordinator.frontend.request_processor import RequestProcessor
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1.inference_pb2 import CancelRequest, GenerateRequest
from tests.support.http_calls import CHAT, COMPLETIONS, HELLO, call, send
from tests.support.in_process import refused
from tests.support.model_tokenizers import model_tokenizer
from tests.support.scripted import MAX_MODEL_LEN, MODEL, ScriptedRunner, ScriptedServer, eventually

ECHOED = {"prompt": [[7] * 300] * 2, "n": 2, "echo": True, "logprobs": 20, "return_token_ids": True}


@pytest.fixture
def runner():
    return ScriptedRunner(model_tokenizer("llama"))


@pytest.fixture
def processor(runner):
    return RequestProcessor(model_tokenizer("llama"), runner, MODEL, MODEL)


async def test_batches_are_admitted_whole_and_the_rest_is_not_tokenized(processor, runner, monkeypatch):
    runner.say("", then_end=False)
    encoded, encode = [], processor.tokenizer.prompt_encoder.encode
    monkeypatch.setattr(
        processor.tokenizer.prompt_encoder, "encode", lambda *given: encoded.append(1) or encode(*given)
    )
    starts = (processor.start(GenerateRequest(), ["a"] * limits.MAX_PROMPTS) for _ in range(40))
    results = await asyncio.gather(*starts, return_exceptions=True)
    assert {error.reason for error in results[4:]} == {Reason.OVERLOADED}
    assert len(runner.jobs) == len(encoded) == limits.MAX_QUEUED_REQUESTS
    for stream in results[:4]:
        stream.close()
    runner.room_for_jobs += 1
    (await processor.start(GenerateRequest(prompt="a"))).close()


async def test_the_text_queue_is_bounded_and_drops_cancelled_work(monkeypatch):
    monkeypatch.setattr(limits, "MAX_QUEUED_TEXT_BYTES", 3 * HUGE_SIZE)
    released, ran = threading.Event(), []
    running = [asyncio.create_task(offload(HUGE_SIZE, lambda: released.wait(30))) for _ in range(2)]
    queued = asyncio.create_task(offload(HUGE_SIZE, lambda: ran.append("cancelled")))
    await asyncio.sleep(0)
    with refused(Reason.OVERLOADED):
        await offload(HUGE_SIZE, lambda: ran.append("refused"))
    queued.cancel()
    await asyncio.wait([queued])
    released.set()
    await asyncio.gather(*running, offload(HUGE_SIZE, lambda: ran.append("later")))
    assert ran == ["later"]


@pytest.mark.parametrize("how", ["disconnect", "grpc", "cancel"])
def test_a_request_that_ends_stops_its_compilation(server, stub, monkeypatch, how):
    stages = []

    async def compile_forever(*_):
        stages.append("began")
        try:
            await asyncio.Future()
        finally:
            stages.append("stopped")

    monkeypatch.setattr(server.processor._grammars, "compile", compile_forever)
    if how == "grpc":
        request = GenerateRequest(prompt="a", sampling={"constraint": {"regex": "a"}})
        end = stub.GenerateUnary.future(request).cancel
    else:
        connection = send(server.url, COMPLETIONS, {"prompt": "a", "guided_regex": "a", "request_id": "slow"})
        end = connection.close
    eventually(lambda: stages)
    if how == "cancel":
        assert stub.Cancel(CancelRequest(request_id="slow")).cancelled
        assert connection.getresponse().status == 499
    end()
    eventually(lambda: stages == ["began", "stopped"] and not server.processor.live_requests)
    assert not server.runner.jobs


async def test_a_cancelled_batch_is_tokenized_no_further(processor, monkeypatch):
    released, calls = threading.Event(), []
    monkeypatch.setattr(
        processor.tokenizer.prompt_encoder,
        "encode",
        lambda *_: calls.append(threading.current_thread()) or (released.wait(30) and [5]),
    )
    starting = asyncio.create_task(processor.start(GenerateRequest(), ["a" * 100] * 100))
    await asyncio.to_thread(eventually, lambda: calls)
    starting.cancel()
    await asyncio.wait([starting])
    released.set()
    await asyncio.sleep(0.05)
    assert (len(calls), processor.live_requests) == (1, 0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"prompt": [[7] * 2000] * 2, "n": 64, "echo": True, "logprobs": 20, "max_tokens": 0},
        {"prompt": [[7] * 4000] * 32, "n": 128, "echo": True, "return_token_ids": True},
    ],
)
def test_a_reply_over_the_limit_is_refused_before_the_work(server, stream, options):
    reply = call(server.url, COMPLETIONS, {**options, "stream": stream})
    assert (reply.status, reply.error["param"]) == (400, "prompt")
    assert "the limit is 128" in reply.error["message"]
    assert not server.runner.jobs


async def test_new_tokens_count_only_in_a_whole_reply(processor, runner):
    request = GenerateRequest(prompt="a", sampling={"n": 128, "logprobs": 20, "max_tokens": 4000})
    with refused(Reason.BAD_REQUEST, "lower max_tokens to 1032"):
        await InferenceService(processor).generate_unary(request)
    (await processor.start(request, is_streamed=True)).close()
    request.sampling.ClearField("max_tokens")
    for is_streamed in (False, True):
        (await processor.start(request, is_streamed=is_streamed)).close()
    assert [job.sampling.max_tokens for job in runner.jobs] == [4000, 1032, MAX_MODEL_LEN - 2]
    assert [job.has_default_limit for job in runner.jobs] == [False, True, True]


async def test_large_replies_share_a_budget_that_small_ones_pass(processor, runner, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_REPLY_BYTES", 1_100_000)
    large = GenerateRequest(prompt_token_ids=[7] * 1000, sampling={"prompt_logprobs": 20})
    growing = GenerateRequest(prompt="a", sampling={"logprobs": 20})
    service = InferenceService(processor)
    with contextlib.closing(await processor.start(large)):
        with refused(Reason.OVERLOADED, "large replies"):
            await processor.start(large)
        runner.say("b" * 200)
        assert len((await service.generate_unary(growing)).choices[0].logprobs) == 201
        runner.say("b" * 500)
        with refused(Reason.OVERLOADED, "large replies"):
            await service.generate_unary(growing)
    assert len((await service.generate_unary(growing)).choices[0].logprobs) == 501
    assert processor._capacity.reply_bytes.total == 0


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, ECHOED),
        (COMPLETIONS, {**ECHOED, "stream": True, "max_tokens": 0}),
        (CHAT, {"messages": HELLO, "n": 2, "logprobs": True, "top_logprobs": 20, "prompt_logprobs": 2}),
    ],
)
def test_a_reply_in_parts_equals_one_encoded_at_once(server, monkeypatch, path, body):
    server.runner.say([1000] * 200)

    def choices():
        reply = call(server.url, path, body)
        assert "content-length" not in reply.headers or response.INLINE_SIZE == 2**40
        chunks = reply.events if body.get("stream") else [reply.json]
        return [(chunk["choices"], chunk.get("prompt_logprobs"), chunk.get("usage")) for chunk in chunks]

    in_parts = choices()
    monkeypatch.setattr(response, "INLINE_SIZE", 2**40)
    assert in_parts == choices()


def test_a_large_reply_that_is_not_read_delays_nobody_and_is_dropped(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STALLED_REPLY_SECONDS", 0.2)
    with contextlib.closing(send(server.url, COMPLETIONS, {**ECHOED, "n": 128})):
        eventually(lambda: len(server.runner.jobs) == 2)
        assert call(server.url, COMPLETIONS, {"prompt": "a"}).status == 200
        eventually(lambda: not server.processor.live_requests)
    assert server.processor._capacity.reply_bytes.total == 0


def test_a_passed_grpc_deadline_counts_as_timed_out(server, stub):
    server.runner.say("", then_end=False)
    left = stub.GenerateUnary.future(GenerateRequest(prompt="a"), timeout=600)
    eventually(lambda: server.runner.jobs)
    left.cancel()
    with pytest.raises(grpc.RpcError):
        stub.GenerateUnary(GenerateRequest(prompt="a"), timeout=1)
    eventually(lambda: not server.processor.live_requests)
    assert server.runner.abort_outcomes == ["cancelled", "timed_out"]


async def test_each_key_has_its_own_request_ids(processor, runner):
    runner.say("", then_end=False)
    request, cancel = GenerateRequest(prompt="a", request_id="same"), CancelRequest(request_id="same")
    service = InferenceService(processor)
    caller.set("ann")
    with contextlib.closing(await processor.start(request)) as anns:
        with refused(Reason.DUPLICATE_REQUEST):
            await processor.start(request)
        caller.set("bob")
        assert not (await service.cancel(cancel)).cancelled
        with contextlib.closing(await processor.start(request)) as bobs:
            assert (await service.cancel(cancel)).cancelled
            assert isinstance(bobs.error, RelayError) and anns.error is None
            assert [*processor._live.values()] == [anns, bobs]


def test_every_served_name_works():
    server = ScriptedServer(model_tokenizer("llama"), ["first", "org/second"])
    with contextlib.closing(server):
        assert [each["id"] for each in call(server.url, "/v1/models").json["data"]] == ["first", "org/second"]
        assert call(server.url, "/v1/models/org/second").json["id"] == "org/second"
        assert call(server.url, COMPLETIONS, {"prompt": "a", "model": "org/second"}).json["model"] == "first"
        assert call(server.url, COMPLETIONS, {"prompt": "a", "model": "third"}).status == 404


@pytest.mark.parametrize(
    "body", [{"prompt": [7] * 5000}, {"prompt": "a", "max_tokens": 10**8, "logprobs": 5}]
)
def test_too_long_begins_as_openais_error_does(server, body):
    error = call(server.url, COMPLETIONS, body).error
    assert error["message"].startswith(f"This model's maximum context length is {MAX_MODEL_LEN} tokens")
    assert error["code"] == "context_length_exceeded"
