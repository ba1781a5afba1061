"""Inter-token latency on Ray, against the same 1 + 1 cluster under the local launcher."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import statistics
import time
from collections.abc import Callable

import numpy as np
import psutil

from kvrelay.launch.placement import plan_nodes
from kvrelay.launch.requirements import RAY
from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.harness import Harness
from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.loadgen.timing import BenchError
from kvrelay_common.settings.cluster import ServeSettings, check_settings

_PROMPT_TOKENS = 32
_OUTPUT_TOKENS = 32
_ROUNDS = 24


async def run(harness: Harness, ray_address: str) -> Figure:
    """Both clusters stay up and take turns, so that a machine whose speed drifts favours neither.

    Ray's daemons therefore run beside both, and the processor time that they take is reported apart.
    """
    RAY.require()
    settings, announce = harness.settings, harness.announce
    given = settings.model_dump(exclude_unset=True)
    given |= {"prompt_nodes": 1, "decode_nodes": 1, "split": "always"}
    given["gpu_memory_utilization"] = settings.gpu_memory_utilization / 2
    local = check_settings(ServeSettings, given)
    on_ray = check_settings(
        ServeSettings,
        given | _same_shares(local) | {"ray_address": ray_address, "deployment": f"bench-{os.getpid()}"},
    )
    gaps: dict[str, list[list[float]]] = {"local": [], "ray": []}
    async with contextlib.AsyncExitStack() as stack:
        clients = {}
        for name, each in (("ray", on_ray), ("local", local)):
            starting = dataclasses.replace(harness, settings=each).cluster(
                progress=_announcer(name, announce)
            )
            clients[name] = (await stack.enter_async_context(starting)).client
            await _gaps_ms(clients[name])
        announce("decoding on each in turn")
        began, spent = time.monotonic(), _cpu_seconds_of_ray()
        for number in range(_ROUNDS):
            for name in sorted(clients, reverse=bool(number % 2)):
                gaps[name].append(await _gaps_ms(clients[name]))
        ray_share = (_cpu_seconds_of_ray() - spent) / (time.monotonic() - began)
    local_means, ray_means = ([statistics.mean(each) for each in gaps[name]] for name in ("local", "ray"))
    added = [100 * (ray / local - 1) for local, ray in zip(local_means, ray_means, strict=True)]
    return Figure(
        "ray_overhead",
        f"Inter-token latency that Ray adds, batch 1, median of {_ROUNDS} pairs of requests",
        statistics.median(added),
        "%",
        details={
            "quartiles_percent": np.percentile(added, (25, 75)).tolist(),
            "ray_processes_percent_of_a_core": 100 * ray_share,
            **{f"{name}_median_ms": float(np.median(each)) for name, each in gaps.items()},
            **{f"{name}_p99_ms": float(np.percentile(each, 99)) for name, each in gaps.items()},
        },
    )


def _same_shares(local: ServeSettings) -> dict[str, object]:
    """Asks Ray for the threads and cards that the local launcher gives."""
    plans = plan_nodes(local, "")
    device = plans[0].engine.device.partition(":")[0]
    share = 1 / sum(plan.engine.rank_devices.count(plans[0].engine.device) for plan in plans)
    accelerator = {} if device == "cpu" else {"NPU" if device == "npu" else "GPU": share}
    pools = {
        plan.host.role: local.pools.of(plan.host.role).model_dump(exclude_unset=True)
        | {"resources": {"CPU": plan.engine.threads, **accelerator}}
        for plan in plans
    }
    return {"device": device, "pools": pools}


def _cpu_seconds_of_ray() -> float:
    """Of its daemons, and of its workers, which are kvrelay's actors."""
    total = 0.0
    for process in psutil.process_iter(["cmdline", "cpu_times"]):
        words, times = process.info["cmdline"] or (), process.info["cpu_times"]
        if times and any(word.startswith("ray::") or "-packages/ray/" in word for word in words[:3]):
            total += times.user + times.system
    return total


def _announcer(name: str, announce: Callable[[str], None]) -> Callable[[str, str], None]:
    def progress(who: str, what: str) -> None:
        if what.startswith("waiting for Ray"):
            raise BenchError(f"{who} is {what}. Use an idle Ray cluster on this machine, with all its cores.")
        announce(f"{name} {who}: {what}")

    return progress


async def _gaps_ms(client: GrpcClient) -> list[float]:
    """The first gap is left out, because it holds the hand-off."""
    (timing,) = await client.send_all([client.request(_PROMPT_TOKENS, _OUTPUT_TOKENS)], concurrency=1)
    if not timing.route.kv_bytes:
        raise BenchError("a request was not handed over.")
    return list(np.diff(timing.arrivals[1:]) * 1000)
