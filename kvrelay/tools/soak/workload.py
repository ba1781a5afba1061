"""The soak's requests, and the verdict on each answer."""

from __future__ import annotations

import random
from dataclasses import dataclass, field
from typing import Any

from kvrelay_common.rpc import relay_errors
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import inference_pb2, inference_pb2_grpc

# Two runs may part where the two best scores are this close, because products round with the batch's shape.
NEAR_TIE = 1e-4
_LOGPROB_TOLERANCE = 1e-2

WORDS = (
    "river",
    "stone",
    "the",
    "of",
    "a",
    "market",
    "seven",
    "old",
    "train",
    "winter",
    "said",
    "and",
    "light",
)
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


def words(count: int, draw: random.Random) -> str:
    return " ".join(draw.choices(WORDS, k=count))


def distinct_requests(count: int, draw: random.Random) -> list[inference_pb2.GenerateRequest]:
    requests = []
    for number in range(count):
        prompt = draw.choice(("", "", PREAMBLE)) + words(draw.choice((1, 4, 9, 15, 30, 50)), draw)
        sampling = {"max_tokens": draw.choice((1, 3, 8, 12, 20, 32)), "seed": number}
        requests.append(
            inference_pb2.GenerateRequest(
                prompt=prompt, priority=draw.randrange(2), sampling=sampling | _STYLES[number % len(_STYLES)]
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
    inference: inference_pb2_grpc.InferenceStub,
    request: inference_pb2.GenerateRequest,
    received: Received,
    hang_up_after: int | None = None,
) -> None:
    """Fills `received`, and hangs up after that many tokens if it is told to."""
    call, tokens = inference.Generate(request), 0
    try:
        with relay_errors():
            async for reply in call:
                choice = received.choices.setdefault(reply.index, inference_pb2.GenerateReply())
                choice.text += reply.text
                choice.token_ids.extend(reply.token_ids)
                choice.logprobs.extend(reply.logprobs)
                choice.finish_reason += reply.finish_reason
                received.usage, received.route = reply.usage, reply.route
                tokens += len(reply.token_ids)
                if hang_up_after is not None and tokens >= hang_up_after:
                    received.cancelled = True
                    return
    except RelayError as error:
        received.error = error
    finally:
        call.cancel()


def first_difference(ours: Received, theirs: Received) -> tuple[int, int] | None:
    """The choice and the place of the first token that differs."""
    for index, choice in ours.choices.items():
        for place, pair in enumerate(zip(choice.token_ids, theirs.choices[index].token_ids, strict=False)):
            if pair[0] != pair[1]:
                return index, place
    return None


def agrees(ours: Received, theirs: Received) -> bool:
    """A cancelled stream need only be the start of the undisturbed one."""
    for index, expected in theirs.choices.items():
        choice = ours.choices.get(index, inference_pb2.GenerateReply())
        if choice.finish_reason or not ours.cancelled:
            whole = [
                (each.text, each.token_ids, each.finish_reason, len(each.logprobs))
                for each in (choice, expected)
            ]
            if whole[0] != whole[1]:
                return False
        starts_alike = choice.token_ids[:] == expected.token_ids[: len(choice.token_ids)]
        scores = zip(choice.logprobs, expected.logprobs, strict=False)
        if not (starts_alike and expected.text.startswith(choice.text)) or any(
            abs(one.logprob - other.logprob) > _LOGPROB_TOLERANCE for one, other in scores
        ):
            return False
    counts = [(each.usage.prompt_tokens, each.usage.completion_tokens) for each in (ours, theirs)]
    return ours.cancelled or counts[0] == counts[1]


async def parted_at_a_near_tie(
    inference: inference_pb2_grpc.InferenceStub,
    request: inference_pb2.GenerateRequest,
    ours: Received,
    theirs: Received,
) -> bool:
    """It did if the smallest nudge, one way and then the other, decides between the two tokens."""
    if not (difference := first_difference(ours, theirs)):
        return False
    index, place = difference
    for side in (ours, theirs):
        wanted = side.choices[index].token_ids[: place + 1]
        nudged, rerun = inference_pb2.GenerateRequest(), Received()
        nudged.CopyFrom(request)
        nudged.sampling.logit_bias[wanted[-1]] = NEAR_TIE * (request.sampling.temperature or 1)
        await stream(inference, nudged, rerun)
        if rerun.error or rerun.choices[index].token_ids[: place + 1] != wanted:
            return False
    return True
