"""The `scaling` suite: the pools grow, change roles and shrink under a steady load."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.loadgen.timing import BenchError, Timing

_SETTLE_SECONDS = 300.0
_USERS = 4


async def grow_and_shrink(client: GrpcClient, prompt: int, output: int) -> list[Figure]:
    """From 1 + 1 to 2 + 3 and back, with two changes of role in between."""
    async with _steady_load(client, prompt, output) as timings:
        grew_in = await _scale(client, 2, 3)
        switches = await _switch_roles(client)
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
        "blocks_in_use": sum(node.blocks.in_use for node in await client.idle_nodes()),
    }
    failures = sum(timing.error is not None for timing in timings)
    description = "Failures from 1 + 1 to 2 + 3 nodes and back, with two changes of role"
    return [Figure("scaling_failures", description, failures, "requests", details=details), switches]


async def role_switch(client: GrpcClient, prompt: int, output: int) -> Figure:
    """For a cluster with two or more decode nodes."""
    async with _steady_load(client, prompt, output) as timings:
        figure = await _switch_roles(client)
    if error := next((timing.error for timing in timings if timing.error), None):
        raise BenchError(f"a request failed during a change of role: {error}")
    return figure


async def _switch_roles(client: GrpcClient) -> Figure:
    """Changes a busy node's role and back. Each call returns when the router gives the node work again."""
    await asyncio.sleep(1)
    node = max(
        (node for node in await client.nodes() if node.role == "decode"), key=lambda each: each.running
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
    await client.scale(prompt, decode, _SETTLE_SECONDS)
    return time.perf_counter() - began


@contextlib.asynccontextmanager
async def _steady_load(client: GrpcClient, prompt: int, output: int) -> AsyncIterator[list[Timing]]:
    """The list is filled when the block ends."""
    timings: list[Timing] = []
    stop = asyncio.Event()
    users = asyncio.create_task(client.send_until(stop, _USERS, prompt, output))
    try:
        yield timings
    finally:
        stop.set()
        timings += await users
