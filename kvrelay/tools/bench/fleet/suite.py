"""Runs a coordinator in this process, so that its routing can be timed and its CPU use read."""

from __future__ import annotations

import asyncio
import contextlib
import random
import statistics
import time

from coordinator.cluster.node_client import NodeClient
from coordinator.dispatch.dispatcher import Dispatcher
from coordinator.routing.router import RoutingRequest
from coordinator.server import Coordinator
from kvrelay.launch.child import Child
from kvrelay.launch.process import make_room_for_connections
from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.bench.fleet.light_nodes import BLOCK_SIZE
from kvrelay.tools.harness import Harness
from kvrelay.tools.loadgen.timing import BenchError
from kvrelay_common.settings.cluster import ClusterSettings

_PROMPT_TOKENS = 4096
_DECISIONS = 2000
# For each node. Linking every pair takes minutes among a thousand.
_JOIN_SECONDS = 60.0


async def run(harness: Harness, count: int, seconds: float) -> list[Figure]:
    settings, announce, folder = harness.settings, harness.announce, harness.model_folder()
    keys = [random.getrandbits(64) for _ in range(_PROMPT_TOKENS // BLOCK_SIZE)]
    make_room_for_connections()
    coordinator = Coordinator(
        folder, ClusterSettings(model=settings.model, served_model_name="fleet", port=0, grpc_port=0)
    )
    async with contextlib.AsyncExitStack() as stack:
        orders = {
            "folder": str(folder),
            "coordinator": coordinator.grpc_address,
            "roles": [("decode", "prompt")[index % 2] for index in range(count)],
            "keys": keys,
        }
        # Stopped last, so that the coordinator does not unlink every pair on its way out.
        stopping = stack.enter_context(contextlib.ExitStack())
        await stack.enter_async_context(coordinator.serve())
        stopping.callback(Child("kvrelay.tools.bench.fleet.light_nodes", orders).stop)

        def ready() -> int:
            return sum(node.ready for node in coordinator.registry.clients.values())

        began = joined_at = time.monotonic()
        most = 0
        while ready() < count:
            if ready() > most:
                most, joined_at = ready(), time.monotonic()
            announce(f"{ready()} of {count} nodes have joined")
            if time.monotonic() - joined_at > _JOIN_SECONDS:
                raise BenchError(f"only {ready()} of {count} nodes joined. Check `ulimit -n`.")
            await asyncio.sleep(0.5)
        joined_in = time.monotonic() - began

        announce("taking heartbeats")
        nodes = list(coordinator.registry.clients.values())
        busy, beats_per_second = await _take_heartbeats(nodes, seconds)
        announce("routing")
        times = await _time_decisions(coordinator.dispatcher, keys)
        if not all(node.ready for node in nodes):
            raise BenchError("a node was lost during the measurement. Run it on a quiet machine.")
    return [
        Figure(
            "fleet_routing",
            f"A routing decision among {count} nodes, for {_PROMPT_TOKENS:,} tokens that each has a part of",
            statistics.median(times) * 1000,
            "ms",
            details={"p99_ms": statistics.quantiles(times, n=100)[-1] * 1000},
        ),
        Figure(
            "fleet_heartbeats",
            f"The coordinator's CPU use with {count} idle nodes",
            busy * 100,
            "% of a core",
            details={"heartbeats_per_s": beats_per_second, "all_joined_after_s": joined_in},
        ),
    ]


async def _take_heartbeats(nodes: list[NodeClient], seconds: float) -> tuple[float, float]:
    """The share of a core that this process used, and the heartbeats that it took a second."""
    before = [node.load.steps for node in nodes]
    began, cpu = time.monotonic(), time.process_time()
    await asyncio.sleep(seconds)
    # A short measurement on a busy machine can end before a node is heard.
    for node, steps in zip(nodes, before, strict=True):
        while node.ready and node.load.steps == steps:
            await asyncio.sleep(0.05)
    elapsed = time.monotonic() - began
    beats = sum(node.load.steps for node in nodes) - sum(before)
    return (time.process_time() - cpu) / elapsed, beats / elapsed


async def _time_decisions(dispatcher: Dispatcher, keys: list[int]) -> list[float]:
    times = []
    for _ in range(_DECISIONS):
        # The end of the prompt is its own, so that both pools are searched.
        request = RoutingRequest(_PROMPT_TOKENS + 512, 128, 1, keys)
        began = time.perf_counter()
        placement, _ = dispatcher.place(request)
        times.append(time.perf_counter() - began)
        if not placement or not placement.decode or "Predicted" not in placement.reason:
            raise BenchError("a request was placed without weighing the ways to split it.")
        if placement.prompt:
            placement.prompt.add(placement.prompt_work)
        placement.decode.add(placement.decode_work)
        await asyncio.sleep(0)
    return times
