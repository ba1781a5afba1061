"""The Inference service, through generated stubs."""

import math

import grpc
import pytest

from coordinator import limits
from kvrelay_common.rpc import open_blocking_channel
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1.inference_pb2 import (
    CancelRequest,
    DetokenizeRequest,
    GenerateRequest,
    GetModelRequest,
    TokenizeRequest,
)
from tests.support.http_calls import HELLO
from tests.support.scripted import CACHED_TOKENS, MAX_MODEL_LEN, MODEL, ROUTE, eventually


def refusal(work) -> RelayError:
    with pytest.raises(grpc.RpcError) as caught:
        work()
    return RelayError.from_rpc(caught.value)


def test_a_stream_and_a_unary_call_agree(server, stub):
    server.runner.say("你好，龘 one", "two. three")
    sampling = {"n": 2, "stop": ["."], "logprobs": 1, "prompt_logprobs": 0}
    request = GenerateRequest(prompt_token_ids=[5, 6], sampling=sampling, return_prompt_token_ids=True)
    replies, result = list(stub.Generate(request)), stub.GenerateUnary(request)
    assert [(each.text, each.stop_string) for each in result.choices] == [("你好，龘 one", ""), ("two", ".")]
    for whole in result.choices:
        parts = [reply for reply in replies if reply.index == whole.index]
        assert "".join(part.text for part in parts) == whole.text
        assert [each.token_id for part in parts for each in part.logprobs] == whole.token_ids
        assert [part.finish_reason for part in parts] == [""] * (len(parts) - 1) + ["stop"]
    assert replies[0].request_id == server.runner.jobs[0].origin.request_id
    assert replies[0].prompt_token_ids == result.prompt_token_ids == [5, 6]
    assert len(replies[0].prompt_logprobs) == len(result.prompt_logprobs) == 1
    assert [reply for reply in replies if reply.HasField("usage")] == replies[-1:]
    assert (replies[-1].usage, replies[-1].route) == (result.usage, ROUTE)
    assert (result.usage.prompt_tokens, result.usage.cached_tokens) == (2, CACHED_TOKENS)


def test_cancel_ends_the_stream_and_frees_the_id(server, stub):
    server.runner.say("one", then_end=False)
    request = GenerateRequest(prompt="a", request_id="mine")
    stream = stub.Generate(request)
    assert next(stream).text == "one"
    assert refusal(lambda: stub.GenerateUnary(request)).reason is Reason.DUPLICATE_REQUEST
    assert stub.Cancel(CancelRequest(request_id="mine")).cancelled
    assert refusal(lambda: next(stream)).reason is Reason.REQUEST_CANCELLED
    assert not stub.Cancel(CancelRequest(request_id="mine")).cancelled
    assert server.runner.running == 0


@pytest.mark.parametrize("streamed", [False, True])
def test_hanging_up_cancels_the_job(server, stub, streamed):
    server.runner.say("one", then_end=False)
    start = stub.Generate if streamed else stub.GenerateUnary.future
    call = start(GenerateRequest(prompt="a", request_id="gone"))
    eventually(lambda: server.runner.running == 1)
    call.cancel()
    eventually(lambda: server.runner.running == 0 and not server.processor.live_requests)


def test_a_failure_comes_after_the_tokens_before_it(server, stub):
    server.runner.say("one two", then_end=False)
    server.runner.failure = RelayError(Reason.TIMED_OUT, "too slow")
    replies = []
    assert (
        refusal(lambda: replies.extend(stub.Generate(GenerateRequest(prompt="a")))).reason is Reason.TIMED_OUT
    )
    assert "".join(reply.text + reply.finish_reason for reply in replies) == "one two"


@pytest.mark.parametrize(
    ("fields", "reason", "named"),
    [
        ({}, Reason.BAD_REQUEST, "empty"),
        ({"prompt": "a", "prompt_token_ids": [5]}, Reason.BAD_REQUEST, "one form"),
        ({"prompt": "a", "model": "other"}, Reason.UNKNOWN_MODEL, MODEL),
        ({"prompt": "a", "sampling": {"temperature": math.nan}}, Reason.BAD_REQUEST, "temperature"),
        (
            {"prompt": "a", "sampling": {"frequency_penalty": math.inf}},
            Reason.BAD_REQUEST,
            "frequency_penalty",
        ),
        ({"prompt": "a", "sampling": {"logit_bias": {5: math.nan}}}, Reason.BAD_REQUEST, "logit_bias"),
        ({"prompt": "a", "sampling": {"max_tokens": 2**32 - 1}}, Reason.TOO_LONG, str(MAX_MODEL_LEN)),
        ({"prompt": "a", "sampling": {"constraint": {"json_schema": "{"}}}, Reason.BAD_REQUEST, "schema"),
        ({"chat": {"messages": HELLO, "tools_json": "[" * 999}}, Reason.BAD_REQUEST, "nested"),
        ({"chat": {"messages": HELLO, "template_kwargs_json": "1"}}, Reason.BAD_REQUEST, "object"),
        ({"prompt": "a" * limits.MAX_BODY_BYTES}, Reason.TOO_LARGE, str(limits.MAX_BODY_BYTES)),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_requests(stub, fields, reason, named):
    error = refusal(lambda: stub.GenerateUnary(GenerateRequest(**fields)))
    assert error.reason is reason
    assert named in error.message


@pytest.mark.parametrize("text", [b"\xed\xa0\x80", b"\xff\xff\xff", b""], ids=["surrogate", "bytes", "cut"])
def test_a_message_that_cannot_be_read_is_a_bad_request(server, caplog, text):
    data = GenerateRequest(prompt="abc").SerializeToString().replace(b"abc", text)
    with open_blocking_channel(server.grpc_address) as channel:
        whole = refusal(lambda: channel.unary_unary("/kvrelay.v1.Inference/GenerateUnary")(data))
        streamed = refusal(lambda: next(channel.unary_stream("/kvrelay.v1.Inference/Generate")(data)))
    assert whole.reason is streamed.reason is Reason.BAD_REQUEST and "UTF-8" in whole.message
    assert "Traceback" not in caplog.text


def test_tokenize_detokenize_and_model(server, stub):
    stub.GenerateUnary(GenerateRequest(chat={"messages": HELLO}))
    token_ids = stub.Tokenize(TokenizeRequest(chat={"messages": HELLO})).token_ids
    assert token_ids == server.runner.jobs[0].prompt.token_ids
    assert stub.Detokenize(DetokenizeRequest(token_ids=token_ids)).text.endswith("<|im_start|>assistant\n")
    model = stub.GetModel(GetModelRequest())
    assert (model.name, model.vocab_size, model.eos_token_ids) == (MODEL, 49152, [2])
