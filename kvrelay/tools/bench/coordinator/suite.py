"""The `coordinator` suite: the first token when idle, and delay and memory under many streams."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from kvrelay.launch.child import Child, Report
from kvrelay.launch.embedded import EmbeddedCluster
from kvrelay.tools.bench.coordinator.clients import Front, GrpcFront, HttpFront, Received
from kvrelay.tools.bench.coordinator.delays import arrival_times, describe_delays
from kvrelay.tools.bench.coordinator.lean_grpc import connect_lean
from kvrelay.tools.bench.coordinator.script import Script
from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.loadgen.grpc_client import connect_grpc
from kvrelay.tools.loadgen.timing import BenchError
from kvrelay.tools.node_driver import NodeDriver, attach_to
from kvrelay_common.model_files import resolve_model
from kvrelay_common.rpc import open_channel
from kvrelay_common.settings.cluster import ClusterSettings, read_settings

_FRONT_NAMES = {
    "http": "HTTP completions",
    "chat": "HTTP chat",
    "grpc": "gRPC",
    "grpc_aio": "gRPC, to Python's own client",
}
# The direct call goes through grpc.aio, so the lean gRPC client would flatter the coordinator.
_FIRST_TOKEN_FRONTS = ("http", "chat", "grpc_aio")
_PROMPT_ROOM = 512
_DIRECT_PROMPT_TOKENS = 24
_IDLE_SECONDS = 0.005
_SAMPLE_SECONDS = 0.2
_JOIN_SECONDS = 60.0


@dataclass(frozen=True, slots=True)
class Load:
    streams: int = 256
    rate: float = 60.0  # tokens a second, in each stream
    seconds: float = 10.0  # with every stream running

    @property
    def ramp_seconds(self) -> float:
        """Streams begin evenly over this time."""
        return self.seconds / 10

    @property
    def length(self) -> int:
        return max(2, round(self.rate * (self.seconds + self.ramp_seconds)))

    @property
    def first_token_rounds(self) -> int:
        return max(3, min(200, round(20 * self.seconds)))


async def run(settings: ClusterSettings, load: Load, announce: Callable[[str], None]) -> list[Figure]:
    """Of `settings`, only the model counts, and only its tokenizer is read."""
    given = settings.model_dump(include={"model", "revision", "load_format"}, exclude_unset=True)
    folder = resolve_model(
        settings.model, revision=settings.revision, load_format=settings.load_format, weights=False
    )
    announce("starting a coordinator")
    async with contextlib.AsyncExitStack() as stack:
        # With no prompt node yet, "always" leaves each prompt to the decode node.
        alone = read_settings(**given, split="always", log_level="error")
        cluster = stack.enter_context(EmbeddedCluster(alone, nodes=False))
        channel = await stack.enter_async_context(open_channel(cluster.grpc_address))
        fronts: dict[str, Front] = {
            "http": HttpFront(cluster.url, chat=False),
            "chat": HttpFront(cluster.url, chat=True),
            "grpc": await stack.enter_async_context(connect_lean(cluster.grpc_address)),
            "grpc_aio": GrpcFront(channel),
        }
        bench = _Bench(cluster, folder, load, fronts)
        node = await bench.start_node("decode", stack)
        async with attach_to(node.address) as driver:
            announce("timing first tokens")
            first_tokens = await bench.first_tokens(driver, "first_token", "first token")

        resting = bench.coordinator.memory_info().rss
        loads = {}
        for name, description in _FRONT_NAMES.items():
            announce(f"streaming over {description}")
            loads[name] = await bench.stream_all(bench.fronts[name])
        memory = Figure(
            "coordinator_memory_growth",
            "Growth of the coordinator's memory under those loads",
            (bench.peak_memory - resting) / 1e6,
            "MB",
            details={"resting_mb": resting / 1e6, "peak_mb": bench.peak_memory / 1e6},
        )

        await bench.start_node("prompt", stack)
        async with attach_to(node.address) as driver:
            announce("timing first tokens through a prompt node")
            first_tokens += await bench.first_tokens(driver, "split_first_token", "first token when split")
        drawn_at = node.finish()

    delays = []
    for name, (arrived_at, details) in loads.items():
        details = describe_delays(arrived_at, drawn_at, load.rate) | details
        description = f"p99 delay from node to client over {_FRONT_NAMES[name]}"
        delays.append(
            Figure(f"coordinator_delay_{name}", description, details.pop("p99_ms"), "ms", None, details)
        )
    return [*delays, *first_tokens, memory]


class _FreeNode:
    def __init__(self, orders: dict[str, Any], stack: contextlib.AsyncExitStack) -> None:
        self._child = Child("kvrelay.tools.bench.coordinator.mock_node", orders)
        stack.callback(self._child.stop)
        self._reports = self._child.reports()
        self.address: str = self._next_report()["address"]

    def finish(self) -> dict[int, list[float]]:
        """Stops the node, and returns when it drew each token, by stream."""
        self._child.ask_to_stop()
        return {int(stream): times for stream, times in self._next_report()["drawn_at"].items()}

    def _next_report(self) -> Report:
        report = next(self._reports)
        if cause := report.get("error") or report.get("exited"):
            raise BenchError(f"the benchmark's node failed: {cause}")
        return report


class _Bench:
    def __init__(self, cluster: EmbeddedCluster, folder: Path, load: Load, fronts: dict[str, Front]) -> None:
        self.fronts = fronts
        self.coordinator = psutil.Process(cluster.pid)
        self.peak_memory = 0
        self._cluster = cluster
        self._folder = folder
        self._load = load
        self._script = Script(folder)
        self._streams = itertools.count(1)

    async def start_node(self, role: str, stack: contextlib.AsyncExitStack) -> _FreeNode:
        load, script, address = self._load, self._script, self._cluster.grpc_address
        runner = {"script": script.token_ids, "vocab_size": script.vocab_size, "rate": load.rate}
        runner |= {"streams": load.streams, "length": _PROMPT_ROOM + load.length}
        node = _FreeNode(
            {"folder": str(self._folder), "role": role, "coordinator": address, "runner": runner}, stack
        )
        deadline = time.monotonic() + _JOIN_SECONDS
        async with connect_grpc(address) as client:
            while not any((each.role, each.state) == (role, "ready") for each in await client.nodes()):
                if time.monotonic() > deadline:
                    raise BenchError(f"the benchmark's {role} node did not join.")
                await asyncio.sleep(0.05)
        return node

    async def first_tokens(self, driver: NodeDriver, name: str, what: str) -> list[Figure]:
        """What each front adds to asking a node directly. They take turns, to share any busy spell."""
        seconds: dict[str, list[float]] = {front: [] for front in ("direct", *_FIRST_TOKEN_FRONTS)}
        for _ in range(self._load.first_token_rounds):
            for front, times in seconds.items():
                await asyncio.sleep(_IDLE_SECONDS)
                times.append(await (self._ask_node(driver) if front == "direct" else self._ask_front(front)))
        medians = {front: statistics.median(times) * 1000 for front, times in seconds.items()}
        return [
            Figure(
                f"coordinator_{name}_{front}",
                f"Added to the median {what}, over {_FRONT_NAMES[front]}",
                medians[front] - medians["direct"],
                "ms",
                details={
                    "through_coordinator_ms": medians[front],
                    "from_node_directly_ms": medians["direct"],
                },
            )
            for front in _FIRST_TOKEN_FRONTS
        ]

    async def stream_all(self, front: Front) -> tuple[dict[int, list[float]], dict[str, float]]:
        """When each token came, by stream, and what the load cost."""
        load = self._load
        streams = [next(self._streams) for _ in range(load.streams)]

        async def receive(place: int) -> Received:
            await asyncio.sleep(load.ramp_seconds * place / load.streams)
            return await front.receive(streams[place], load.length)

        with self._watching() as costs:
            received = await asyncio.gather(*map(receive, range(load.streams)))
        arrived_at = {
            stream: arrival_times(front.chunks(each.arrivals), self._script.answer(stream, load.length))
            for stream, each in zip(streams, received, strict=True)
        }
        chunks = sum(len(set(times)) for times in arrived_at.values())
        return arrived_at, {"tokens_per_chunk": load.streams * load.length / chunks, **costs}

    async def _ask_node(self, driver: NodeDriver) -> float:
        stream, began = next(self._streams), time.monotonic()
        token = asyncio.ensure_future(driver.next_token(stream))
        call = asyncio.ensure_future(
            driver.call(
                "RunDecoder",
                ticket=driver.ticket(stream),
                prompt={"token_ids": self._script.token_ids[:_DIRECT_PROMPT_TOKENS]},
                sampling={"max_tokens": 1, "seed": stream},
            )
        )
        call.add_done_callback(lambda _: call.exception() and token.cancel())
        await asyncio.wait([token])
        seconds = time.monotonic() - began
        await call
        return seconds

    async def _ask_front(self, name: str) -> float:
        # Two tokens, because a request for one is never handed over.
        front, stream = self.fronts[name], next(self._streams)
        received = await front.receive(stream, 2)
        return (
            arrival_times(front.chunks(received.arrivals), self._script.answer(stream, 2))[0]
            - received.sent_at
        )

    @contextlib.contextmanager
    def _watching(self) -> Iterator[dict[str, float]]:
        """Samples the coordinator's memory, and gives the cores that were busy meanwhile."""

        async def sample() -> None:
            while True:
                self.peak_memory = max(self.peak_memory, self.coordinator.memory_info().rss)
                await asyncio.sleep(_SAMPLE_SECONDS)

        def cpu_seconds() -> dict[str, float]:
            client, machine = psutil.Process(), psutil.cpu_times()
            spent = {each.pid: sum(each.cpu_times()[:2]) for each in (client, *client.children())}
            everything = machine.user + machine.nice + machine.system
            return {
                "coordinator_cores": spent[self.coordinator.pid],
                "client_cores": spent[client.pid],
                "node_cores": sum(spent.values()) - spent[self.coordinator.pid] - spent[client.pid],
                "other_programs_cores": everything - sum(spent.values()),
            }

        costs: dict[str, float] = {}
        sampler, before, began = asyncio.create_task(sample()), cpu_seconds(), time.monotonic()
        gc.disable()  # a pause of the client's would count as the coordinator's
        try:
            yield costs
        finally:
            gc.enable()
            sampler.cancel()
        elapsed = time.monotonic() - began
        costs.update({name: max(0.0, (now - before[name]) / elapsed) for name, now in cpu_seconds().items()})
