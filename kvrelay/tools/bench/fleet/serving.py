"""The `frontend` and `dispatcher` suites: HTTP load on API servers and one dispatcher, over light nodes.

Their figures for one process are by its processor time, so they hold on a machine with few cores too.
"""

from __future__ import annotations

import asyncio
import contextlib
import random
import time
from bisect import bisect_left
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace

import psutil

from kvrelay.launch.api_server_process import api_server_count
from kvrelay.launch.child import Child, Report
from kvrelay.launch.process import make_room_for_connections
from kvrelay.tools.bench.coordinator.script import Script
from kvrelay.tools.bench.coordinator.suite import StreamLoad, check_output, describe_delays, stream_request
from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.harness import Harness, RunningCluster
from kvrelay.tools.loadgen.processes import ClientProcesses, Endpoint
from kvrelay.tools.loadgen.timing import BenchError, percentiles_ms
from kvrelay_common.settings.cluster import read_settings
from node_runtime.hardware.host_limits import usable_cores

_STREAMS_ON_NODE = 256
# In place of the model's, which may be missing.
_CHAT_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
# In the dispatcher suite.
_USERS_FOR_NODE = 4
_PROMPT_TOKENS = 128
_OUTPUT_TOKENS = 4
_REQUESTS_A_SECOND = 2000
_JOIN_SECONDS = 60.0
# Of the clock of processor time.
_TICK_SECONDS = 0.01


async def frontend(harness: Harness, load: StreamLoad) -> list[Figure]:
    nodes = -(-load.streams // _STREAMS_ON_NODE)
    async with _Fleet.start(harness, ["decode"] * nodes, load.rate) as fleet:
        harness.announce(f"streaming {load.streams * load.rate:,.0f} tokens/s")
        schedule = [
            (load.ramp_seconds * stream / load.streams, stream_request("chat", stream, load.length))
            for stream in range(load.streams)
        ]
        endpoint = Endpoint(fleet.url, "/v1/chat/completions", parses_later=True)
        async with ClientProcesses.start(endpoint, schedule, _helper_processes()) as clients:
            running = asyncio.create_task(clients.run())
            # The processes are timed while every stream runs, and none begins or ends.
            await asyncio.sleep(load.ramp_seconds + 0.2 * load.seconds)
            began = time.perf_counter()
            with fleet.cpu_seconds(clients.pids) as spent:
                await asyncio.sleep(0.65 * load.seconds)
            ended = time.perf_counter()
            await running
            harness.announce("checking every token")
            timings = await clients.timings()
        sampled_at = fleet.sampling_times(load.length)
    for stream, timing in enumerate(timings):
        check_output(timing, fleet.script.output(stream, load.length))
    delays = describe_delays(dict(enumerate(each.arrivals for each in timings)), sampled_at, load.rate)
    tokens = sum(bisect_left(each.arrivals, ended) - bisect_left(each.arrivals, began) for each in timings)
    chunks = sum(each.chunks for each in timings)
    return [
        Figure(
            "frontend_delay",
            f"p99 delay from node to client, {load.streams:,} chat streams of {load.rate:g} tokens/s",
            delays.pop("p99_ms"),
            "ms",
            details=delays | fleet.describe(spent),
        ),
        Figure(
            "frontend_api_server",
            "Tokens that an API server delivers in a second of its processor time",
            tokens / spent["api_servers"],
            "tokens/s",
            details={"tokens_per_chunk": load.streams * load.length / chunks},
        ),
        Figure(
            "frontend_dispatcher",
            "Tokens that the dispatcher relays in a second of its processor time",
            tokens / spent["dispatcher"],
            "tokens/s",
        ),
    ]


async def dispatcher(harness: Harness, nodes: int, load: StreamLoad) -> Figure:
    roles = [("decode", "prompt")[index % 2] for index in range(nodes)]
    users = _USERS_FOR_NODE * nodes
    count = max(2 * users, round(_REQUESTS_A_SECOND * load.seconds * min(1, nodes / 256)))
    async with _Fleet.start(harness, roles, load.rate) as fleet:
        with fleet.cpu_seconds([]) as resting:
            await asyncio.sleep(load.seconds / 5)
        harness.announce(f"sending {count:,} requests")
        script, rng = fleet.script, random.Random(0)
        requests = (stream_request("http", stream, _OUTPUT_TOKENS) for stream in range(count))
        schedule = [
            (0.0, each | {"prompt": rng.choices(script.token_ids, k=_PROMPT_TOKENS)}) for each in requests
        ]
        endpoint = Endpoint(fleet.url, "/v1/completions")
        async with ClientProcesses.start(endpoint, schedule, _helper_processes(), users) as clients:
            with fleet.cpu_seconds(clients.pids) as spent:
                await clients.run()
            timings = await clients.timings()
        split = sum(len(report["first_steps"]) for report in fleet.node_reports()) - count
    for stream, timing in enumerate(timings):
        check_output(timing, script.output(stream, _OUTPUT_TOKENS))
    # Heartbeats take their share of a core at any rate, and requests have the rest.
    idle_share = resting["dispatcher"] / resting["wall"]
    request_seconds = max(_TICK_SECONDS, spent["dispatcher"] - idle_share * spent["wall"]) / count
    return Figure(
        "dispatcher_requests",
        f"Requests that would fill the dispatcher's core, with {nodes} busy nodes",
        (1 - idle_share) / request_seconds,
        "requests/s",
        details={
            "served_requests_per_s": count / spent["wall"],
            "processor_ms_for_each": request_seconds * 1000,
            "idle_cores": idle_share,
            "users": users,
            "prompt_tokens": _PROMPT_TOKENS,
            "output_tokens": _OUTPUT_TOKENS,
            "share_split": split / count,
            "first_token_ms": percentiles_ms([each.first_token_seconds for each in timings]),
        }
        | fleet.describe(spent),
    )


def _helper_processes() -> int:
    """Clients and nodes each get a quarter of the cores."""
    return max(1, usable_cores() // 4)


class _Fleet:
    def __init__(self, running: RunningCluster, script: Script, hosts: list[Child]) -> None:
        self.url = running.cluster.url
        self.script = script
        self._dispatcher = psutil.Process(running.cluster.pid)
        self._api_servers = self._dispatcher.children()
        self._hosts = hosts

    @classmethod
    @contextlib.asynccontextmanager
    async def start(cls, harness: Harness, roles: Sequence[str], rate: float) -> AsyncIterator[_Fleet]:
        """There are at least two API servers, so that the dispatcher has its process to itself."""
        given = harness.settings.model_dump(
            include={"model", "revision", "load_format", "split"}, exclude_unset=True
        )
        given["chat_template"] = _CHAT_TEMPLATE
        count = max(2, api_server_count(harness.settings))
        harness = replace(harness, settings=read_settings(**given, api_server_count=count, log_level="error"))
        folder = harness.model_folder()
        script, processes = Script(folder), min(_helper_processes(), len(roles))
        make_room_for_connections()
        # The nodes are stopped last, so that the coordinator does not unlink every pair on its way out.
        with contextlib.ExitStack() as stack:
            async with harness.cluster(nodes=False) as running:
                orders: dict[str, object] = {
                    "folder": str(folder),
                    "coordinator": running.cluster.grpc_address,
                    "keys": [],
                }
                orders |= {"script": script.token_ids, "rate": rate, "token": running.cluster.cluster_token}
                hosts = []
                for index in range(processes):
                    share = roles[len(roles) * index // processes : len(roles) * (index + 1) // processes]
                    hosts.append(Child("kvrelay.tools.bench.fleet.light_nodes", {**orders, "roles": share}))
                    stack.callback(hosts[-1].stop)
                ready, joined_at = 0, time.monotonic()
                while ready < len(roles):
                    harness.announce(f"{ready} of {len(roles)} nodes have joined")
                    await asyncio.sleep(0.1 + ready / 256)
                    if (now := sum(each.state == "ready" for each in await running.client.nodes())) > ready:
                        ready, joined_at = now, time.monotonic()
                    elif time.monotonic() - joined_at > _JOIN_SECONDS:
                        raise BenchError(f"only {ready} of {len(roles)} nodes joined. Check `ulimit -n`.")
                yield cls(running, script, hosts)

    @contextlib.contextmanager
    def cpu_seconds(self, client_pids: list[int]) -> Iterator[dict[str, float]]:
        """What each kind of process spends in the block, and the time that it takes, under "wall"."""
        kinds = {
            "dispatcher": [self._dispatcher],
            "api_servers": self._api_servers,
            "nodes": [psutil.Process(each.pid) for each in self._hosts],
            "clients": [*map(psutil.Process, client_pids)],
        } | {f"api_server_{place}": [each] for place, each in enumerate(self._api_servers)}

        def read() -> dict[str, float]:
            times = {kind: sum(sum(each.cpu_times()[:2]) for each in group) for kind, group in kinds.items()}
            return times | {"wall": time.monotonic()}

        spent: dict[str, float] = {}
        before = read()
        yield spent
        spent.update({kind: max(_TICK_SECONDS, now - before[kind]) for kind, now in read().items()})

    def describe(self, spent: dict[str, float]) -> dict[str, object]:
        cores = {kind: seconds / spent["wall"] for kind, seconds in spent.items() if kind != "wall"}
        return {"api_servers": len(self._api_servers), "busy_cores": cores}

    def node_reports(self) -> Iterator[Report]:
        for host in self._hosts:
            host.tell({"send_steps": True})
            report = next(host.reports())
            if cause := report.get("error") or report.get("exited"):
                raise BenchError(f"the benchmark's nodes failed: {cause}")
            yield from report["nodes"]

    def sampling_times(self, length: int) -> dict[int, list[float]]:
        """When each token was sampled, by stream."""
        return {
            int(stream): node["step_times"][first : first + length]
            for node in self.node_reports()
            for stream, first in node["first_steps"].items()
        }
