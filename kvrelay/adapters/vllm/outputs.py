"""What generation returns, in vLLM's shapes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.adapters.vllm.sampling_params import SamplingParams
from kvrelay.api import results


@dataclass
class Logprob:
    logprob: float
    # 1 for the likeliest token. None if the token is not among the alternatives that were asked for.
    rank: int | None = None
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None = None
    # The stop string or token, unless it was the model's end of text.
    stop_reason: int | str | None = None
    lora_request: None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    # None for token ids.
    prompt: str | None
    prompt_token_ids: list[int]
    # One for each prompt token. The first is None, because nothing predicts that token.
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int | None = None
    # kvrelay's own: the nodes that served the request, and its timings.
    route: results.Route | None = None
    lora_request: object = None
    # As in vLLM when they are not asked for.
    metrics: None = None
    encoder_prompt: None = None
    encoder_prompt_token_ids: None = None
    kv_transfer_params: None = None


def request_output(
    request_id: str, result: results.RequestOutput, params: SamplingParams, token_text: Callable[[int], str]
) -> RequestOutput:
    def read(positions: results.TokenLogprobs, alternatives: int) -> list[dict[int, Logprob]]:
        # The token that is there comes first, and always stays.
        return [
            {
                token_id: Logprob(
                    each.logprob, each.rank, token_text(token_id) if params.detokenize else None
                )
                for place, (token_id, each) in enumerate(position.items())
                if not place or alternatives
            }
            for position in positions
        ]

    outputs = [
        CompletionOutput(
            index=choice.index,
            text=choice.text if params.detokenize else "",
            token_ids=choice.token_ids,
            cumulative_logprob=choice.cumulative_logprob,
            logprobs=None if params.logprobs is None else read(choice.logprobs, params.logprobs),
            finish_reason=choice.finish_reason,
            stop_reason=choice.stop_reason,
        )
        for choice in result.outputs
    ]
    scored = params.prompt_logprobs
    return RequestOutput(
        request_id=request_id,
        prompt=result.prompt,
        prompt_token_ids=result.prompt_token_ids,
        prompt_logprobs=None if scored is None else [None, *read(result.outputs[0].prompt_logprobs, scored)],
        outputs=outputs,
        finished=result.finished,
        num_cached_tokens=result.usage.cached_tokens if result.usage else None,
        route=result.route,
    )
