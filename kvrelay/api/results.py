"""What generation returns, in TensorRT-LLM's shapes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from kvrelay_proto.v1 import common_pb2, inference_pb2


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    # 1 for the likeliest token. None if the token is not among the alternatives that were asked for.
    rank: int | None = None


# For each position: the token that is there, then its alternatives.
TokenLogprobs = list[dict[int, Logprob]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Route:
    """The nodes that served a request, and its timings. inference.proto describes each field."""

    prompt_node: str
    decode_node: str
    transport: str
    kv_bytes: int
    queue_ms: float
    prefill_ms: float
    transfer_ms: float
    decode_ms: float
    reason: str
    decode_cached_tokens: int
    decode_prefill_tokens: int
    attempts: int
    prompt_node_tokens: int = 0
    predicted_ttft_ms: float = 0.0
    host_cached_tokens: int = 0
    disk_cached_tokens: int = 0
    peer_node: str = ""
    peer_cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Chunk:
    """What is new in one choice of a stream."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: TokenLogprobs
    # In a choice's last chunk.
    finish_reason: str | None
    stop_reason: str | int | None
    # In the stream's first chunk.
    prompt_token_ids: list[int]
    prompt_logprobs: TokenLogprobs
    # In the stream's last chunk.
    usage: Usage | None
    route: Route | None


@dataclass
class CompletionOutput:
    """One choice. In a stream it accumulates, and the `_diff` properties give the last step."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: TokenLogprobs = field(default_factory=list)
    # For each prompt token after the first.
    prompt_logprobs: TokenLogprobs = field(default_factory=list)
    # "stop", "length" or "cancelled".
    finish_reason: str | None = None
    # The stop string or token, unless it was the model's end of text.
    stop_reason: str | int | None = None
    # As in TensorRT-LLM when they are not asked for.
    generation_logits: ClassVar[None] = None
    disaggregated_params: ClassVar[None] = None
    request_perf_metrics: ClassVar[None] = None
    _seen_text: int = field(default=0, init=False, repr=False, compare=False)
    _seen_tokens: int = field(default=0, init=False, repr=False, compare=False)

    @property
    def length(self) -> int:
        return len(self.token_ids)

    @property
    def text_diff(self) -> str:
        return self.text[self._seen_text :]

    @property
    def token_ids_diff(self) -> list[int]:
        return self.token_ids[self._seen_tokens :]

    @property
    def logprobs_diff(self) -> TokenLogprobs:
        return self.logprobs[self._seen_tokens :]


@dataclass(kw_only=True)
class RequestOutput:
    """One prompt's choices."""

    request_id: str
    # None for token ids and for a chat.
    prompt: str | None
    outputs: list[CompletionOutput]
    prompt_token_ids: list[int] = field(default_factory=list)
    finished: bool = False
    usage: Usage | None = None
    route: Route | None = None
    # As in TensorRT-LLM when they are not asked for.
    context_logits: ClassVar[None] = None

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.outputs[0].text


def blank_output_fields(request: inference_pb2.GenerateRequest) -> dict[str, Any]:
    return {
        "request_id": request.request_id,
        "prompt": request.prompt or None,
        "outputs": [CompletionOutput(index) for index in range(request.sampling.n)],
    }


def read_chunk(reply: inference_pb2.GenerateReply) -> Chunk:
    stopped_by = reply.WhichOneof("stop_reason")
    return Chunk(
        index=reply.index,
        text=reply.text,
        token_ids=list(reply.token_ids),
        logprobs=_read_logprobs(reply.logprobs),
        finish_reason=reply.finish_reason or None,
        stop_reason=getattr(reply, stopped_by) if stopped_by else None,
        prompt_token_ids=list(reply.prompt_token_ids),
        prompt_logprobs=_read_logprobs(reply.prompt_logprobs),
        usage=_read_fields(Usage, reply.usage) if reply.HasField("usage") else None,
        route=_read_fields(Route, reply.route) if reply.HasField("route") else None,
    )


def read_result(
    request: inference_pb2.GenerateRequest, result: inference_pb2.GenerateResult
) -> RequestOutput:
    output = RequestOutput(**blank_output_fields(request))
    for choice in result.choices:
        add_chunk(output, read_chunk(choice))
    _set_prompt(output, list(result.prompt_token_ids), _read_logprobs(result.prompt_logprobs))
    output.usage, output.route = _read_fields(Usage, result.usage), _read_fields(Route, result.route)
    output.finished = True
    return output


def add_chunk(output: RequestOutput, chunk: Chunk) -> None:
    choice = output.outputs[chunk.index]
    choice.text += chunk.text
    choice.token_ids += chunk.token_ids
    choice.finish_reason, choice.stop_reason = chunk.finish_reason, chunk.stop_reason
    if chunk.logprobs:
        choice.logprobs += chunk.logprobs
        choice.cumulative_logprob = (choice.cumulative_logprob or 0) + sum(
            logprobs[token_id].logprob
            for token_id, logprobs in zip(chunk.token_ids, chunk.logprobs, strict=True)
        )
    if chunk.prompt_token_ids:
        _set_prompt(output, chunk.prompt_token_ids, chunk.prompt_logprobs)
    if chunk.usage:
        output.usage, output.route, output.finished = chunk.usage, chunk.route, True


def mark_seen(output: RequestOutput) -> None:
    """Starts a new step for the `_diff` properties."""
    for choice in output.outputs:
        choice._seen_text, choice._seen_tokens = len(choice.text), len(choice.token_ids)


def _set_prompt(output: RequestOutput, token_ids: list[int], logprobs: TokenLogprobs) -> None:
    output.prompt_token_ids = token_ids
    for choice in output.outputs:
        choice.prompt_logprobs = logprobs


def _read_fields(kind: type, message: object) -> Any:
    return kind(**{each.name: getattr(message, each.name) for each in dataclasses.fields(kind)})


def _read_logprobs(positions: Iterable[common_pb2.TokenLogprob]) -> TokenLogprobs:
    return [
        {position.token_id: Logprob(position.logprob)}
        | {
            token_id: Logprob(position.top_logprobs[place], place + 1)
            for place, token_id in enumerate(position.top_token_ids)
        }
        for position in positions
    ]
