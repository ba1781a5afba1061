"""The `autoscale` suite: the load turns from prefill to decode and back, and the pools follow."""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter
from dataclasses import dataclass

from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.harness import Harness
from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.loadgen.timing import BenchError, Timing, errors_of

# One node is free to change roles. The bounds leave room, should the autoscaler add nodes instead.
_CLUSTER = {"prompt_nodes": 1, "decode_nodes": 2, "max_prompt_nodes": 4, "max_decode_nodes": 4}
# Small batches let a few users fill a decode node.
_DEFAULTS = {"split": "always", "max_num_seqs": 8, "kv_tokens": 16384, "ttft_slo_ms": 1000, "itl_slo_ms": 500}
_SHORT_PROMPT = 8
_LONGEST_OUTPUT = 1024
_MOST_USERS = 256
# Each load keeps about this many first-token targets' worth of work waiting.
_OVERLOAD = 3
_GIVE_UP_SECONDS = 120.0
_POLL_SECONDS = 0.25


@dataclass(frozen=True, slots=True)
class _Load:
    pool: str  # that it is heavy on
    users: int  # for each node of that pool
    prompt: int
    output: int


async def figures(harness: Harness, long_prompt: int) -> list[Figure]:
    harness = harness.with_defaults(**_DEFAULTS).changed(**_CLUSTER, autoscale=True)
    async with harness.cluster() as (client, _, _):
        harness.announce("sizing the loads")
        prefill_heavy, decode_heavy = await _loads(client, harness, long_prompt)
        users: list[asyncio.Task[list[Timing]]] = []
        moves, stop = [], asyncio.Event()
        try:
            for name, load in (
                ("prompt", prefill_heavy),
                ("decode", decode_heavy),
                ("prompt_again", prefill_heavy),
            ):
                harness.announce(f"{load.pool}-heavy load")
                stop, nodes = asyncio.Event(), sum(node.role == load.pool for node in await client.nodes())
                sending = client.send_until(
                    stop, load.users * nodes, load.prompt, load.output, may_be_cached=True
                )
                users.append(asyncio.create_task(sending))
                moves.append(await _until_grown(client, name, load, nodes))
                stop.set()  # the requests in flight run to their end, beside the next load
        finally:
            stop.set()
            timings = [timing for each in await asyncio.gather(*users) for timing in each]
        decisions = (await client.status()).autoscaler.decisions
        errors = errors_of(timings)
        details = {
            "requests": len(timings),
            "first_errors": errors[:3],
            "changes": [
                f"{each.action} to {each.pool}" for each in reversed(decisions) if each.action != "hold"
            ],
            "blocks_in_use": sum(node.blocks.in_use for node in await client.idle_nodes()),
        }
    description = "Failures while the autoscaler moves the pools"
    return [*moves, Figure("autoscale_failures", description, len(errors), "requests", details=details)]


async def _loads(client: GrpcClient, harness: Harness, long_prompt: int) -> tuple[_Load, _Load]:
    """Each is too much for one node of its pool, however fast the machine is."""
    backlog_seconds = _OVERLOAD * harness.settings.ttft_slo_ms / 1000
    slots = harness.settings.max_num_seqs or 1
    prefills = await client.send_all([client.request(long_prompt, 1) for _ in range(3)], concurrency=1)
    prefill_seconds = min(each.first_token_seconds for each in prefills)
    (stream,) = await client.send_all([client.request(_SHORT_PROMPT, 17)], concurrency=1)
    step_seconds = max(1e-4, (stream.arrivals[-1] - stream.arrivals[1]) / 15)
    prompt_users = min(max(4, math.ceil(backlog_seconds / prefill_seconds)), _MOST_USERS)
    # With three users a slot, each waits for two other requests.
    output = min(max(48, math.ceil(backlog_seconds / 2 / step_seconds)), _LONGEST_OUTPUT)
    return _Load("prompt", prompt_users, long_prompt, 2), _Load("decode", 3 * slots, _SHORT_PROMPT, output)


async def _until_grown(client: GrpcClient, name: str, load: _Load, nodes: int) -> Figure:
    began = time.perf_counter()
    while True:
        status, seconds = await client.status(), time.perf_counter() - began
        ready = Counter(node.role for node in status.nodes if node.state == "ready")
        if ready[load.pool] > nodes:
            break
        if seconds > _GIVE_UP_SECONDS:
            raise BenchError(
                f"the {load.pool} pool did not grow. The autoscaler says: {status.autoscaler.summary}"
            )
        await asyncio.sleep(_POLL_SECONDS)
    details = {
        "pools": f"{ready['prompt']} + {ready['decode']}",
        "decision": next((each.text for each in status.autoscaler.decisions if each.action != "hold"), ""),
        "users": load.users * nodes,
        "prompt_tokens": load.prompt,
        "output_tokens": load.output,
    }
    description = f"From the turn to {load.pool}-heavy load until that pool has another node"
    return Figure(f"autoscale_to_{name}", description, seconds, "s", details=details)
