"""The `gaps` suite: whether many HTTP users get their tokens as often as one node makes them."""

from __future__ import annotations

import asyncio
import time

import numpy as np

from kvrelay.launch.api_server_process import api_server_count
from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.harness import Harness
from kvrelay.tools.loadgen.processes import ClientProcesses, Endpoint
from kvrelay.tools.loadgen.timing import percentiles_ms, require_success
from kvrelay.tools.node_driver import NodeDriver, attach_to
from kvrelay_common.rpc import join_address
from node_runtime.hardware.host_limits import usable_cores

# Users, prompt tokens and output tokens.
GPU_LOAD = (256, 128, 256)
CPU_LOAD = (4, 16, 16)
_ROUNDS = 3


async def figure(harness: Harness, users: int, prompt: int, output: int) -> Figure:
    """The steps are timed by one more stream, which is read from the node itself."""
    servers = api_server_count(harness.settings)
    async with harness.with_defaults(api_server_count=servers, max_num_seqs=users + 1).one_node() as running:
        client, cluster, _ = running
        body = {"max_tokens": output, "ignore_eos": True, "temperature": 0, "return_token_ids": True}
        schedule = [
            (0.0, {**body, "prompt": client.prompt(prompt), "stream": True}) for _ in range(users * _ROUNDS)
        ]
        endpoint = Endpoint(cluster.url, "/v1/completions", parses_later=True)
        (node,) = await client.nodes()
        harness.announce(f"{users} at a time")
        async with (
            attach_to(join_address(node.host, node.port)) as driver,
            ClientProcesses.start(endpoint, schedule, max(1, usable_cores() // 8), users) as clients,
        ):
            steps: list[list[float]] = []
            probe = asyncio.create_task(_time_steps(driver, client.prompt(prompt), output, steps))
            await clients.run()
            probe.result() if probe.done() else probe.cancel()
            timings = await clients.timings()
    require_success(timings)
    began, ended = min(each.arrivals[0] for each in timings), max(each.arrivals[-1] for each in timings)
    own = ([moment for moment in stream if began <= moment <= ended] for stream in steps)
    step_ms = percentiles_ms(np.concatenate([np.diff(each) for each in own]))
    # Tokens that come together have one gap, or merging them would shorten the median.
    gap_ms = percentiles_ms(np.concatenate([np.diff(np.unique(each.arrivals)) for each in timings]))
    tokens = len(timings) * output
    return Figure(
        "gaps",
        f"The clients' median gap over the step's, {users} users, {prompt} in, {output} out",
        gap_ms["p50"] / step_ms["p50"],
        "times",
        details={
            "gap_ms": gap_ms,
            "step_ms": step_ms,
            "tokens_per_chunk": tokens / sum(each.chunks for each in timings),
            "tokens_per_s": tokens / (ended - began),
            "api_servers": servers,
        },
    )


async def _time_steps(driver: NodeDriver, prompt: list[int], output: int, steps: list[list[float]]) -> None:
    """Runs one stream after another, and adds the times of each one's tokens to `steps`."""
    while True:
        steps.append([])
        ticket, sampling = driver.ticket(len(steps)), {"max_tokens": output}
        await driver.call("RunDecoder", ticket=ticket, prompt={"token_ids": prompt}, sampling=sampling)
        for _ in range(output):
            await driver.next_token(len(steps))
            steps[-1].append(time.perf_counter())
