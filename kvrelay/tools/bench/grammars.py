"""Streams under grammars against plain ones, and plain streams beside the slowest grammars."""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.harness import Harness
from kvrelay.tools.loadgen.driver import background_tasks
from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.loadgen.timing import BenchError, Timing, errors_of
from kvrelay_proto.v1.inference_pb2 import Constraint, GenerateRequest

# minLength keeps an output from ending before its token limit.
_TEXT = {"type": "string", "minLength": 3000, "maxLength": 4000}
_SCHEMA = {"type": "object", "properties": {"text": _TEXT}, "required": ["text"]}
_EVERYDAY = {
    "regex": ("the regex [a-z ]{4000}", Constraint(regex="[a-z ]{4000}")),
    "schema": ("a JSON schema with maxLength", Constraint(json_schema=json.dumps(_SCHEMA))),
}
_SLOW = {
    # Its masks take a good part of a step, so a step may wait for them.
    "repetition": ("nested repetition", Constraint(regex=r"(\w+\s?){1,500}")),
    # Its masks grow slower with each token, until the request is over its budget.
    "ambiguity": ("an ambiguous grammar", Constraint(grammar="start: s\ns: s s | /[a-z ]/")),
}


@dataclass(frozen=True, slots=True)
class GrammarLoad:
    streams: int
    prompt: int
    output: int
    rounds: int
    slow_requests: int
    slow_choices: int


GPU_LOAD = GrammarLoad(streams=64, prompt=256, output=128, rounds=3, slow_requests=4, slow_choices=4)
CPU_LOAD = GrammarLoad(streams=8, prompt=32, output=32, rounds=2, slow_requests=1, slow_choices=2)


async def figures(harness: Harness, load: GrammarLoad) -> AsyncIterator[Figure]:
    async with harness.one_node() as (client, _, _):
        harness.announce("decoding under grammars")
        for constraint in (None, *(constraint for _, constraint in _EVERYDAY.values())):
            await client.send_all([_request(client, load, constraint)], concurrency=1)  # compiles it
        plain = await _rate(client, load)
        shape = f"{load.streams} streams, {load.prompt} in, {load.output} out"
        yield Figure("grammars_none", f"{shape}, with no grammar", plain, "tokens/s")
        for name, (words, constraint) in _EVERYDAY.items():
            rate = await _rate(client, load, constraint)
            details = {"of_plain": rate / plain}
            yield Figure(f"grammars_{name}", f"{shape}, under {words}", rate, "tokens/s", details=details)
        for name, (words, constraint) in _SLOW.items():
            async with _slow_requests(client, load, constraint) as slow:
                rate = await _rate(client, load)
            details = {
                "of_plain": rate / plain,
                "slow_requests": len(slow),
                "slow_tokens": sum(len(timing.arrivals) for timing in slow),
                "slow_failures": sum(timing.error is not None for timing in slow),
            }
            description = f"{shape}, beside {load.slow_requests * load.slow_choices} under {words}"
            yield Figure(f"grammars_beside_{name}", description, rate, "tokens/s", details=details)


def _request(client: GrpcClient, load: GrammarLoad, constraint: Constraint | None) -> GenerateRequest:
    request = client.request(load.prompt, load.output)
    request.sampling.temperature = 1
    if constraint:
        request.sampling.ignore_eos = False
        request.sampling.constraint.CopyFrom(constraint)
    return request


async def _rate(client: GrpcClient, load: GrammarLoad, constraint: Constraint | None = None) -> float:
    """Output tokens a second, prompts included, while each stream starts its next request at once."""
    requests = [_request(client, load, constraint) for _ in range(load.streams * load.rounds)]
    began = time.perf_counter()
    await client.send_all(requests, concurrency=load.streams)
    return len(requests) * load.output / (time.perf_counter() - began)


@contextlib.asynccontextmanager
async def _slow_requests(
    client: GrpcClient, load: GrammarLoad, constraint: Constraint
) -> AsyncIterator[list[Timing]]:
    """Keeps requests under `constraint` in flight, and sends another whenever one ends or fails."""
    timings: list[Timing] = []

    async def repeat() -> None:
        while True:
            request = _request(client, replace(load, prompt=8), constraint)  # too short to cost the others
            request.sampling.n, request.sampling.min_tokens = load.slow_choices, load.output
            timings.append(timing := Timing())
            with contextlib.suppress(BenchError):  # the length check is for a single choice
                await client.send(request, timing)

    async with background_tasks(repeat() for _ in range(load.slow_requests)):
        while not any(timing.arrivals for timing in timings):
            if errors := errors_of(timings):
                raise BenchError(f"a slow grammar was refused: {errors[0]}")
            await asyncio.sleep(0.01)
        yield timings
