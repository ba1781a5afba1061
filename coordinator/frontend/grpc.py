"""The Inference service of inference.proto."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable

from coordinator.bad_input import bad_request
from coordinator.frontend.output_processor import Delta
from coordinator.frontend.output_stream import OutputStream
from coordinator.frontend.prompts import only_source
from coordinator.frontend.request_processor import RequestProcessor
from coordinator.frontend.write_limiter import WriteLimiter
from coordinator.snapshots import Topic
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import inference_pb2

INFERENCE = inference_pb2.DESCRIPTOR.services_by_name["Inference"]
WEIGHTS_DIGEST = Topic[str]("weights digest")
# grpc.aio carries about 8,000 messages a second, in a Python client as well as here.
_WRITES_PER_SECOND = 7000


class InferenceService:
    def __init__(self, processor: RequestProcessor) -> None:
        self._processor = processor
        self._write_limiter = WriteLimiter(_WRITES_PER_SECOND)

    async def generate(
        self,
        request: inference_pb2.GenerateRequest,
        send: Callable[[inference_pb2.GenerateReply], Awaitable[None]],
    ) -> None:
        self._check_same_weights(request.resume)
        with contextlib.closing(await self._processor.start(request, is_streamed=True)) as stream:
            (prompt,) = stream.prompts
            is_first = True
            while not stream.finished:
                deltas = await stream.read(self._write_limiter)
                for delta in deltas:
                    reply = _reply(delta)
                    if is_first:
                        is_first = False
                        reply.request_id = stream.request_id
                        if not request.HasField("resume"):
                            _add_opening(reply, stream, request.return_prompt_token_ids)
                            reply.resume.weights_digest = self._processor.snapshots.get(WEIGHTS_DIGEST) or ""
                    if delta.finish_reason and delta is deltas[-1] and stream.finished:
                        reply.usage.CopyFrom(stream.usage())
                        reply.route.CopyFrom(prompt.route)
                    await send(reply)

    async def generate_unary(self, request: inference_pb2.GenerateRequest) -> inference_pb2.GenerateResult:
        if request.HasField("resume"):
            raise bad_request("only Generate takes resume. Call that, or leave it out.", "resume")
        with contextlib.closing(await self._processor.start(request)) as stream:
            (prompt,) = stream.prompts
            choices = await stream.read_whole()
            return inference_pb2.GenerateResult(
                request_id=stream.request_id,
                text=choices[0].text,
                choices=[_reply(choice) for choice in choices],
                usage=stream.usage(),
                route=prompt.route,
                prompt_token_ids=prompt.token_ids if request.return_prompt_token_ids else (),
                prompt_logprobs=prompt.logprobs,
            )

    async def cancel(self, request: inference_pb2.CancelRequest) -> inference_pb2.CancelReply:
        if not request.request_id:
            raise bad_request("request_id is empty. Give the id of the request to cancel.", "request_id")
        return inference_pb2.CancelReply(cancelled=await self._processor.cancel_own(request.request_id))

    async def tokenize(self, request: inference_pb2.TokenizeRequest) -> inference_pb2.TokenizeReply:
        source = only_source(request.prompt, (), request.chat if request.HasField("chat") else None)
        add_special_tokens = request.add_special_tokens if request.HasField("add_special_tokens") else None
        return inference_pb2.TokenizeReply(
            token_ids=await self._processor.tokenize(source, add_special_tokens)
        )

    async def detokenize(self, request: inference_pb2.DetokenizeRequest) -> inference_pb2.DetokenizeReply:
        text = await self._processor.detokenize(request.token_ids, request.skip_special_tokens)
        return inference_pb2.DetokenizeReply(text=text)

    async def get_model(self, request: inference_pb2.GetModelRequest) -> inference_pb2.ModelInfo:
        return self._processor.model_info()

    def _check_same_weights(self, resume: inference_pb2.Resume) -> None:
        ours = self._processor.snapshots.get(WEIGHTS_DIGEST)
        if ours and resume.weights_digest not in ("", ours):
            message = (
                "the stream began on another version of the model. Send the request again from its start."
            )
            raise RelayError(Reason.INCOMPATIBLE, message, "resume.weights_digest")


def _add_opening(reply: inference_pb2.GenerateReply, stream: OutputStream, with_prompt_ids: bool) -> None:
    (prompt,), spec = stream.prompts, stream.spec
    assert spec is not None
    reply.prompt_logprobs.extend(prompt.logprobs)
    if with_prompt_ids:
        reply.prompt_token_ids.extend(prompt.token_ids)
    resume = reply.resume
    resume.seed, resume.max_tokens = spec.seed, spec.max_tokens
    resume.prompt_tokens, resume.cached_tokens = len(prompt.token_ids), prompt.cached_tokens
    resume.adapter_digest = stream.adapter.digest if stream.adapter else ""


def _reply(delta: Delta) -> inference_pb2.GenerateReply:
    reply = inference_pb2.GenerateReply(text=delta.text, token_ids=delta.token_ids, index=delta.index)
    if delta.logprobs:
        reply.logprobs.extend(delta.logprobs)
    if delta.finish_reason:
        reply.finish_reason = delta.finish_reason
        if isinstance(delta.stop_reason, str):
            reply.stop_string = delta.stop_reason
        elif delta.stop_reason is not None:
            reply.stop_token_id = delta.stop_reason
    return reply
