"""The soak's requests, and the comparison of two outputs of one request."""

from __future__ import annotations

import random
from dataclasses import dataclass, field
from typing import Any

from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import inference_pb2

# Two runs may diverge where the top two logits are this close: a GEMM's rounding depends on the batch.
NEAR_TIE = 1e-4
_LOGPROB_TOLERANCE = 1e-2

WORDS = "river stone the of a market seven old train winter said and light".split()  # noqa: SIM905
PREAMBLE = (
    "Notes from the harbour office, kept each morning by the clerk on duty, in the order of their coming: "
)
_SCHEMA = '{"type": "array", "items": {"type": "integer"}, "minItems": 3}'
_STYLES: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 0, "ignore_eos": True},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1, "n": 3},
    {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.4},
    {"temperature": 0.7, "top_k": 20, "logprobs": 2},
    {"temperature": 1, "stop": [" the", "."]},
    {"temperature": 1, "constraint": {"json_schema": _SCHEMA}},
)


def words(count: int, rng: random.Random) -> str:
    return " ".join(rng.choices(WORDS, k=count))


def distinct_requests(count: int, rng: random.Random) -> list[inference_pb2.GenerateRequest]:
    requests = []
    for number in range(count):
        prompt = rng.choice(("", "", PREAMBLE)) + words(rng.choice((1, 4, 9, 15, 30, 50)), rng)
        sampling = {"max_tokens": rng.choice((1, 3, 8, 12, 20, 32)), "seed": number}
        requests.append(
            inference_pb2.GenerateRequest(
                prompt=prompt, priority=rng.randrange(2), sampling=sampling | _STYLES[number % len(_STYLES)]
            )
        )
    return requests


@dataclass(slots=True)
class Received:
    """What a stream has brought so far."""

    choices: dict[int, inference_pb2.GenerateReply] = field(default_factory=dict)
    usage: inference_pb2.Usage = field(default_factory=inference_pb2.Usage)
    route: inference_pb2.Route = field(default_factory=inference_pb2.Route)
    error: RelayError | None = None
    cancelled: bool = False


async def stream(
    client: GrpcClient,
    request: inference_pb2.GenerateRequest,
    received: Received,
    hang_up_after: int | None = None,
) -> None:
    """Fills `received`, and hangs up after that many tokens if it is told to."""
    tokens = 0

    def record(reply: inference_pb2.GenerateReply) -> bool:
        nonlocal tokens
        choice = received.choices.setdefault(reply.index, inference_pb2.GenerateReply())
        choice.text += reply.text
        choice.token_ids.extend(reply.token_ids)
        choice.logprobs.extend(reply.logprobs)
        choice.finish_reason += reply.finish_reason
        received.usage, received.route = reply.usage, reply.route
        tokens += len(reply.token_ids)
        received.cancelled = hang_up_after is not None and tokens >= hang_up_after
        return not received.cancelled

    try:
        await client.stream(request, record)
    except RelayError as error:
        received.error = error


def first_difference(actual: Received, reference: Received) -> tuple[int, int] | None:
    """The choice and the place of the first token that differs."""
    for index, choice in actual.choices.items():
        for place, pair in enumerate(zip(choice.token_ids, reference.choices[index].token_ids, strict=False)):
            if pair[0] != pair[1]:
                return index, place
    return None


def agrees(actual: Received, reference: Received) -> bool:
    """A cancelled stream need only be the start of the undisturbed one."""
    for index, expected in reference.choices.items():
        choice = actual.choices.get(index, inference_pb2.GenerateReply())
        if choice.finish_reason or not actual.cancelled:
            whole = [
                (each.text, each.token_ids, each.finish_reason, len(each.logprobs))
                for each in (choice, expected)
            ]
            if whole[0] != whole[1]:
                return False
        starts_alike = choice.token_ids[:] == expected.token_ids[: len(choice.token_ids)]
        logprobs = zip(choice.logprobs, expected.logprobs, strict=False)
        if not (starts_alike and expected.text.startswith(choice.text)) or any(
            abs(one.logprob - other.logprob) > _LOGPROB_TOLERANCE for one, other in logprobs
        ):
            return False
    counts = [(each.usage.prompt_tokens, each.usage.completion_tokens) for each in (actual, reference)]
    return actual.cancelled or counts[0] == counts[1]


async def diverged_at_near_tie(
    client: GrpcClient,
    request: inference_pb2.GenerateRequest,
    actual: Received,
    reference: Received,
) -> bool:
    """They did if a tiny `logit_bias` for either of the two tokens makes the request sample that token."""
    if not (difference := first_difference(actual, reference)):
        return False
    index, place = difference
    for side in (actual, reference):
        wanted = side.choices[index].token_ids[: place + 1]
        biased, rerun = inference_pb2.GenerateRequest(), Received()
        biased.CopyFrom(request)
        biased.sampling.logit_bias[wanted[-1]] = NEAR_TIE * (request.sampling.temperature or 1)
        await stream(client, biased, rerun)
        if rerun.error or rerun.choices[index].token_ids[: place + 1] != wanted:
            return False
    return True
