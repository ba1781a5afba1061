"""The `scaling` suite: the pools grow, turn round and shrink under a steady load."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.loadgen.grpc_client import GrpcClient, Timing
from kvrelay.tools.loadgen.timing import BenchError

_SETTLE_SECONDS = 300.0
_USERS = 4


async def grow_and_shrink(client: GrpcClient, prompt: int, output: int) -> list[Figure]:
    """From 1 + 1 to 2 + 3 and back, with two changes of role in between."""
    async with _steady_load(client, prompt, output) as timings:
        grew_in = await _scale(client, 2, 3)
        switches = await _there_and_back(client)
        shrank_in = await _scale(client, 1, 1)
    routes = [timing.route for timing in timings]
    details = {
        "requests": len(timings),
        "nodes_used": len(
            {name for route in routes for name in (route.prompt_node, route.decode_node) if name}
        ),
        "moved": sum(route.moves for route in routes),
        "sent_elsewhere": sum(route.attempts > 1 for route in routes),
        "grew_in_s": grew_in,
        "shrank_in_s": shrank_in,
        "blocks_in_use": sum(node.blocks.in_use for node in await client.nodes()),
    }
    failures = sum(timing.error is not None for timing in timings)
    description = "Failures from 1 + 1 to 2 + 3 nodes and back, with two changes of role"
    return [Figure("scaling_failures", description, failures, "requests", details=details), switches]


async def role_switch(client: GrpcClient, prompt: int, output: int) -> Figure:
    """For a cluster with two or more decode nodes."""
    async with _steady_load(client, prompt, output) as timings:
        figure = await _there_and_back(client)
    if error := next((timing.error for timing in timings if timing.error), None):
        raise BenchError(f"a request failed during a change of role: {error}")
    return figure


async def _there_and_back(client: GrpcClient) -> Figure:
    """The call returns when the node is linked and the router offers it work."""
    await asyncio.sleep(1)
    node = max(
        (node for node in await client.status() if node.role == "decode"), key=lambda each: each.running
    )
    times = {}
    for role in ("prompt", "decode"):
        began = time.perf_counter()
        turned = await client.set_role(node.id, role)
        times[f"to_{role}_ms"] = (time.perf_counter() - began) * 1000
        if (turned.role, turned.state, turned.pid) != (role, "ready", node.pid):
            raise BenchError(f"{node.id} is a {turned.state} {turned.role} node after its change of role.")
        await asyncio.sleep(2)
    description = "Until a busy node takes work in its new role"
    return Figure(
        "role_switch", description, max(times.values()), "ms", details={**times, "streams": node.running}
    )


async def _scale(client: GrpcClient, prompt: int, decode: int) -> float:
    began = time.perf_counter()
    await client.scale(prompt, decode)
    wanted = [("decode", "ready")] * decode + [("prompt", "ready")] * prompt
    while sorted((node.role, node.state) for node in await client.status()) != wanted:
        if time.perf_counter() - began > _SETTLE_SECONDS:
            raise BenchError(f"the pools did not reach {prompt} + {decode} nodes.")
        await asyncio.sleep(0.2)
    return time.perf_counter() - began


@contextlib.asynccontextmanager
async def _steady_load(client: GrpcClient, prompt: int, output: int) -> AsyncIterator[list[Timing]]:
    timings: list[Timing] = []
    over = asyncio.Event()

    async def user() -> None:
        while not over.is_set():
            timings.append(await client.time(client.request(prompt, output)))

    users = asyncio.gather(*(user() for _ in range(_USERS)))
    try:
        yield timings
    finally:
        over.set()
        await users
