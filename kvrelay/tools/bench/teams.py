"""What a flood of one team's requests does to another team, and how closely shares follow the weights."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import gc
import random
import secrets
import time
from collections.abc import AsyncIterator, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvrelay.tools.bench.figures import Figure, rounded
from kvrelay.tools.harness import Harness
from kvrelay.tools.loadgen.driver import background_tasks, open_loop
from kvrelay.tools.loadgen.grpc_client import GrpcClient, connect_grpc
from kvrelay.tools.loadgen.timing import BenchError, Timing, percentiles_ms, require_success
from kvrelay_common.settings.tenants import key_hash
from kvrelay_proto.v1.inference_pb2 import GenerateRequest

# The first two are measured together, and then the last two.
_WEIGHTS = {"small": 1, "large": 1, "heavy": 3, "light": 1}
_OVERLOAD = 10
# A team with this many users for each slot always has requests waiting.
_USERS_PER_SLOT = 2
_SMALL_OUTPUT = 4


@dataclass(frozen=True, slots=True)
class Load:
    slots: int
    prompt: int
    output: int


CPU_LOAD = Load(slots=16, prompt=32, output=256)
GPU_LOAD = Load(slots=256, prompt=128, output=512)


async def figures(harness: Harness, load: Load, seconds: float) -> AsyncIterator[Figure]:
    """Each of the four measurements takes `seconds`."""
    keys = {name: secrets.token_hex(16) for name in _WEIGHTS}
    teams = {name: {"keys": key_hash(keys[name]), "weight": weight} for name, weight in _WEIGHTS.items()}
    harness = harness.with_defaults(max_num_seqs=load.slots)
    harness = harness.changed(tenants={"teams": teams}, api_key=keys["small"])
    async with harness.cluster() as (small, cluster, _), contextlib.AsyncExitStack() as stack:
        large, heavy, light = [
            await stack.enter_async_context(
                connect_grpc(
                    cluster.grpc_address,
                    dataclasses.replace(cluster.access, api_key=keys[name]).credentials(
                        secure=cluster.grpc_url.startswith("grpcs")
                    ),
                )
            )
            for name in ("large", "heavy", "light")
        ]
        decoders = sum(node.role == "decode" for node in await small.nodes())
        load = dataclasses.replace(load, slots=decoders * (harness.settings.max_num_seqs or load.slots))
        gc.disable()  # a pause over the flood's open calls would count as the server's
        try:
            first_token = await _beside_a_flood(harness, small, large, load, seconds)
        finally:
            gc.enable()
        yield first_token
        await small.idle_nodes()
        harness.announce("two teams that both want everything")
        yield await _shares(heavy, light, load, seconds)


async def _beside_a_flood(
    harness: Harness, small: GrpcClient, large: GrpcClient, load: Load, seconds: float
) -> Figure:
    harness.announce("the large team's capacity")
    async with _beside([_saturate(large, load, load.prompt, load.output)]):
        tokens, elapsed = await _tokens_under_load(large, ["large"], load, seconds)
    capacity = tokens["large"] / elapsed / (load.prompt + load.output)
    await small.idle_nodes()

    harness.announce("the small team alone")
    idle = await _one_at_a_time(small, load, seconds)

    harness.announce("the small team beside a flood")
    send = functools.partial(large.send, may_be_cached=True)
    async with _beside([open_loop(_flood(large, load, _OVERLOAD * capacity), send)]) as tasks:
        while not tasks[0].done() and (await small.status()).requests < _USERS_PER_SLOT * load.slots:
            await asyncio.sleep(0.1)
        flooded = await _one_at_a_time(small, load, seconds)
        queue = (await small.status()).requests

    alone, beside = (percentiles_ms([each.first_token_seconds for each in run]) for run in (idle, flooded))
    # Nothing displaces the small team's streams, so their later gaps are the node's steps.
    steps = percentiles_ms(np.concatenate([np.diff(each.arrivals[1:]) for each in flooded]))
    bound = 2 * alone["p99"] + steps["p99"]
    return Figure(
        "small_team_first_token",
        f"A small team's p99 first token, beside {_OVERLOAD} times the capacity",
        beside["p99"],
        "ms",
        details={
            "idle_ms": alone,
            "flooded_ms": beside,
            # Without the way to the dispatcher, which a flood slows if the front end is short of cores.
            "from_the_dispatcher_ms": percentiles_ms(
                [(each.route.queue_ms + each.route.prefill_ms) / 1000 for each in flooded]
            ),
            "step_ms": steps,
            "twice_idle_plus_step_ms": bound,
            "requests": {"idle": len(idle), "flooded": len(flooded)},
            "capacity_requests_per_second": capacity,
            "live_requests_at_the_end": queue,
        },
        remark=f"idle {rounded(alone['p99'])} ms, p99 step {rounded(steps['p99'])} ms, "
        f"twice idle plus a step {rounded(bound)} ms; {len(flooded)} requests, beside {queue} live ones",
    )


async def _shares(heavy: GrpcClient, light: GrpcClient, load: Load, seconds: float) -> Figure:
    """The light team's requests have another shape, so that counting requests or slots would not do."""
    work = [
        _saturate(heavy, load, load.prompt, load.output),
        _saturate(light, load, 2 * load.prompt, load.output // 2),
    ]
    async with _beside(work):
        tokens, elapsed = await _tokens_under_load(heavy, ["heavy", "light"], load, seconds)
    all_weights, all_tokens = sum(_WEIGHTS[name] for name in tokens), sum(tokens.values())
    shares = {name: count / all_tokens for name, count in tokens.items()}
    error = max(abs(share * all_weights / _WEIGHTS[name] - 1) for name, share in shares.items())
    return Figure(
        "share_error",
        "The largest error of a team's share, at weights of 3 and 1",
        100 * error,
        "%",
        details={"shares": shares, "tokens": tokens, "tokens_per_second": all_tokens / elapsed},
        remark=f"{shares['heavy']:.1%} and {shares['light']:.1%} of {all_tokens:,} tokens",
    )


@contextlib.asynccontextmanager
async def _beside(loads: list[Coroutine[Any, Any, Any]]) -> AsyncIterator[list[asyncio.Task[Any]]]:
    """Runs endless loads beside the block, whose measurement is void if one of them stops."""
    async with background_tasks(loads) as tasks:
        yield tasks
        if stopped := [task for task in tasks if task.done()]:
            raise BenchError(f"a team's load stopped: {stopped[0].exception()}")


def _saturate(client: GrpcClient, load: Load, prompt: int, output: int) -> Coroutine[Any, Any, list[Timing]]:
    """A request that was displaced finds its own blocks in the cache."""
    return client.send_until(
        asyncio.Event(), _USERS_PER_SLOT * load.slots, prompt, output, may_be_cached=True
    )


async def _tokens_under_load(
    client: GrpcClient, teams: list[str], load: Load, seconds: float
) -> tuple[dict[str, int], float]:
    """Each team's prompt and generated tokens, and the time. It begins once a batch has been served."""

    async def totals() -> dict[str, int]:
        status = await client.status()
        used = [each for each in status.teams if each.name in teams]
        if not status.serving or any(each.refused_requests for each in used):
            raise BenchError("the cluster refused requests. Check its log, or lower --max-num-seqs.")
        return {each.name: each.prompt_tokens + each.generated_tokens for each in used}

    before: dict[str, int] = {}
    while sum(before.values()) < load.slots * (load.prompt + load.output):
        await asyncio.sleep(0.1)
        before = await totals()
    began = time.perf_counter()
    await asyncio.sleep(seconds)
    while (after := await totals()) == before:  # one step may take longer than that
        await asyncio.sleep(0.1)
    return {name: after[name] - before[name] for name in teams}, time.perf_counter() - began


def _flood(client: GrpcClient, load: Load, rate: float) -> Iterator[tuple[float, GenerateRequest]]:
    """Poisson arrivals without end. Those that find the queue full are refused."""
    rng, due = random.Random(0), time.perf_counter()
    while True:
        due += rng.expovariate(rate)
        yield due, client.request(load.prompt, load.output)


async def _one_at_a_time(client: GrpcClient, load: Load, seconds: float) -> list[Timing]:
    """A random pause follows each request, or the next would always arrive just as a step begins."""
    rng, deadline = random.Random(0), time.perf_counter() + seconds
    timings: list[Timing] = []
    while not timings or time.perf_counter() < deadline:
        timings.append(
            timing := await client.send(client.request(load.prompt, _SMALL_OUTPUT), may_be_cached=True)
        )
        require_success([timing])
        await asyncio.sleep(rng.uniform(0, timing.arrivals[-1] - timing.arrivals[0]))
    return timings
