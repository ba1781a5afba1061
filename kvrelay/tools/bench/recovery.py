"""The pause that a client sees when its decode node is killed or drained, on a 1 + 2 cluster."""

from __future__ import annotations

import asyncio
import os
import signal
import statistics
import time
from collections.abc import Awaitable, Callable

import numpy as np

from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.loadgen.timing import BenchError, Timing
from kvrelay_proto.v1 import admin_pb2
from node_runtime.hardware import cuda_driver

_RESTART_SECONDS = 300.0
_TOKENS_BEFORE_FAULT = 20


async def pause_after_kill(client: GrpcClient, context: int, output: int, repeats: int) -> Figure:
    async def kill(node: admin_pb2.NodeStatus) -> None:
        os.kill(node.pid, signal.SIGKILL)

    pauses = []
    for _ in range(repeats):
        timing, victim = await _disturbed(client, context, output, kill)
        if timing.route.attempts != 2:
            raise BenchError(f"the stream took {timing.route.attempts} attempts, not 2.")
        pauses.append(_longest_gap_ms(timing))
        await _until_replaced(client, victim)
    description = f"Pause after a decode node is killed, {context:,} tokens of context"
    details = {"runs": pauses, "fetched_tokens": timing.route.peer_cached_tokens}
    return Figure("pause_after_kill", description, statistics.median(pauses), "ms", details=details)


async def pause_in_drain(client: GrpcClient, context: int, output: int) -> Figure:
    """The drained node stays down, so this comes last."""
    timing, _ = await _disturbed(client, context, output, lambda node: client.drain(node.id))
    route = timing.route
    if route.moves != 1 or route.decode_prefill_tokens:
        raise BenchError(
            f"the stream moved {route.moves} times and recomputed {route.decode_prefill_tokens} tokens."
        )
    description = f"Pause while a decode node is drained, {context:,} tokens of context"
    return Figure(
        "pause_in_drain", description, _longest_gap_ms(timing), "ms", details={"transport": route.transport}
    )


async def prompt_node_replaced(client: GrpcClient, context: int) -> Figure:
    """The decode nodes have the dead node's pool mapped, which keeps it allocated until they let go."""
    victim = next(node for node in await client.idle_nodes() if node.role == "prompt")
    index = int(victim.device.removeprefix("cuda:")) if victim.device.startswith("cuda:") else None
    free = [] if index is None else [cuda_driver.device_memory(index)[0]]
    os.kill(victim.pid, signal.SIGKILL)
    began = time.perf_counter()
    replaced = asyncio.create_task(_until_replaced(client, victim))
    while not (await asyncio.wait([replaced], timeout=0.5))[0]:
        if index is not None:
            free.append(cuda_driver.device_memory(index)[0])
    replaced.result()
    seconds = time.perf_counter() - began
    timing = await client.send(client.request(context, 2))
    if timing.error or not timing.route.kv_bytes:
        raise BenchError("the new prompt node handed over no KV.")
    details: dict[str, object] = {"transport": timing.route.transport}
    if free:
        memory = victim.memory
        details |= {
            "weights_and_pool_mib": (memory.weights + memory.kv_pool) >> 20,
            "freed_mib": (max(free) - free[0]) >> 20,
        }
    return Figure(
        "prompt_node_replaced",
        "Until a killed prompt node's replacement is ready",
        seconds,
        "s",
        details=details,
    )


async def _disturbed(
    client: GrpcClient, context: int, output: int, disturb: Callable[[admin_pb2.NodeStatus], Awaitable[None]]
) -> tuple[Timing, admin_pb2.NodeStatus]:
    timing = Timing()
    stream = asyncio.create_task(client.send(client.request(context - _TOKENS_BEFORE_FAULT, output), timing))
    while len(timing.arrivals) < _TOKENS_BEFORE_FAULT and not stream.done():
        await asyncio.sleep(0.002)
    victim = next((node for node in await client.nodes() if node.role == "decode" and node.running), None)
    if victim is None:
        raise BenchError("the stream ended before its node could be disturbed.")
    await disturb(victim)
    if (await stream).error:
        raise BenchError(f"the stream failed: {timing.error}")
    return timing, victim


async def _until_replaced(client: GrpcClient, old: admin_pb2.NodeStatus) -> None:
    deadline = time.monotonic() + _RESTART_SECONDS
    while not any(
        (node.id, node.state) == (old.id, "ready") and node.pid != old.pid for node in await client.nodes()
    ):
        if time.monotonic() > deadline:
            raise BenchError(f"{old.id} was not replaced.")
        await asyncio.sleep(0.1)


def _longest_gap_ms(timing: Timing) -> float:
    return float(np.diff(timing.arrivals).max()) * 1000
