"""The `coordinator` suite: the first token, delay and memory under many streams, and long conversations."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from kvrelay.launch.child import Child, Report
from kvrelay.tools.bench.coordinator.script import Script
from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.harness import Harness, RunningCluster
from kvrelay.tools.loadgen.processes import ClientProcesses, Endpoint, JsonRequest, Send
from kvrelay.tools.loadgen.timing import BenchError, Output, Timing
from kvrelay.tools.node_driver import NodeDriver, attach_to
from kvrelay_common.settings.cluster import read_settings
from node_runtime.hardware.host_limits import usable_cores

_PROTOCOLS = {
    "http": "HTTP completions",
    "chat": "HTTP chat",
    "grpc": "gRPC, to several client processes",
    "grpc_aio": "gRPC, to one client process",
}
_HTTP_PATHS = {"http": "/v1/completions", "chat": "/v1/chat/completions"}
_FIRST_TOKEN_PROTOCOLS = ("http", "chat", "grpc_aio")
_PROMPT = "Explain, in a few sentences and for a reader who is new to it, how a relay race is run and won."
# Of the rate that was asked for. A node that falls further behind has made the coordinator's job easier.
_LEAST_SHARE_OFFERED = 0.97
_PROMPT_ROOM = 512
_DIRECT_PROMPT_TOKENS = 24
_IDLE_SECONDS = 0.005
_SAMPLE_SECONDS = 0.2
_JOIN_SECONDS = 60.0
_MOST_CLIENT_PROCESSES = 4
_HISTORY_TOKENS = 60_000
_HISTORY_MESSAGES = 200
_TURN_TOKENS = 100


@dataclass(frozen=True, slots=True)
class StreamLoad:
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


async def run(harness: Harness, load: StreamLoad) -> list[Figure]:
    """Of the settings, only the model counts, and only its tokenizer is read."""
    given = harness.settings.model_dump(include={"model", "revision", "load_format"}, exclude_unset=True)
    # With no prompt node yet, "always" leaves each prompt to the decode node.
    harness = replace(harness, settings=read_settings(**given, split="always", log_level="error"))
    async with contextlib.AsyncExitStack() as stack:
        running = await stack.enter_async_context(harness.cluster(nodes=False))
        bench = _Bench(running, harness.model_folder(), load)
        node = await bench.start_node("decode", stack)
        harness.announce("timing first tokens")
        first_tokens = await bench.first_tokens(node, "first_token", "first token")

        resting = bench.coordinator.memory_info().rss
        loads = {}
        for protocol, description in _PROTOCOLS.items():
            harness.announce(f"streaming over {description}")
            loads[protocol] = await bench.stream_all(protocol)
        memory = Figure(
            "coordinator_memory_growth",
            "Growth of the coordinator's memory under those loads",
            (bench.peak_memory - resting) / 1e6,
            "MB",
            details={"resting_mb": resting / 1e6, "peak_mb": bench.peak_memory / 1e6},
        )

        await bench.start_node("prompt", stack)
        harness.announce("timing first tokens through a prompt node")
        first_tokens += await bench.first_tokens(node, "split_first_token", "first token when split")
        sampled_at = node.finish()

    harness.announce("extending a long conversation")
    async with contextlib.AsyncExitStack() as stack:
        running = await stack.enter_async_context(harness.cluster(nodes=False))
        bench = _Bench(running, harness.model_folder(), replace(load, streams=2), 2 * _HISTORY_TOKENS)
        await bench.start_node("decode", stack)
        turns = [await bench.further_turns("further_turn", "")]
        await bench.start_node("prompt", stack)
        turns.append(await bench.further_turns("split_further_turn", ", when split"))

    delays = []
    for protocol, (arrived_at, details) in loads.items():
        details = describe_delays(arrived_at, sampled_at, load.rate) | details
        name, description = (
            f"coordinator_delay_{protocol}",
            f"p99 delay from node to client over {_PROTOCOLS[protocol]}",
        )
        delays.append(Figure(name, description, details.pop("p99_ms"), "ms", None, details))
    return [*delays, *first_tokens, memory, *turns]


def check_output(timing: Timing, expected: Output) -> None:
    if timing.error:
        raise BenchError(f"a stream failed: {timing.error}")
    assert timing.output
    if timing.output.token_ids != expected.token_ids or len(timing.arrivals) != len(expected.token_ids):
        raise BenchError(
            f"a stream got {len(timing.arrivals)} tokens that are not the {len(expected.token_ids)} sampled."
        )
    # Tokenizers differ on whether a text keeps its first space.
    if timing.output.text.lstrip(" ") != expected.text.lstrip(" "):
        raise BenchError(f"a stream's text is not that of its tokens: {timing.output.text[:80]!r}")


def describe_delays(
    arrived_at: Mapping[int, Sequence[float]], sampled_at: Mapping[int, Sequence[float]], rate: float
) -> dict[str, Any]:
    """The time from each token's sampling to its arrival, at the start and the end of the load too.

    Both mappings are by stream.
    """
    if any(len(sampled_at[stream]) != len(times) for stream, times in arrived_at.items()):
        raise BenchError("the node sampled some tokens twice, so their delays are unknown.")
    arrived = np.array(list(arrived_at.values()))
    sampled = np.array([sampled_at[stream] for stream in arrived_at])
    all_live_from, all_live_until = sampled[:, 0].max(), sampled[:, -1].min()
    seconds = all_live_until - all_live_from
    if seconds <= 0:
        raise BenchError("the first stream ended before the last one began. Raise --seconds.")
    offered = ((sampled > all_live_from) & (sampled <= all_live_until)).sum() / seconds
    if offered < _LEAST_SHARE_OFFERED * rate * len(sampled):
        raise BenchError(
            f"the node offered {offered:,.0f} tokens/s of {rate * len(sampled):,.0f}. "
            "Free the machine, or lower --streams or --stream-rate."
        )
    delays = (arrived - sampled) * 1000
    return {
        "p99_ms": float(np.percentile(delays, 99)),
        "median_ms": float(np.median(delays)),
        "max_ms": float(delays.max()),
        "streams": len(sampled),
        "tokens": int(delays.size),
        "offered_tokens_per_s": float(offered),
        "seconds_with_all_streams": float(seconds),
    }


class _MockNode:
    def __init__(self, orders: dict[str, Any], stack: contextlib.AsyncExitStack) -> None:
        self._child = Child("kvrelay.tools.bench.coordinator.mock_node", orders)
        stack.callback(self._child.stop)
        self._reports = self._child.reports()
        self.address: str = self._next_report()["address"]

    def finish(self) -> dict[int, list[float]]:
        """Stops the node, and returns when it sampled each token, by stream."""
        self._child.ask_to_stop()
        return {int(stream): times for stream, times in self._next_report()["sampled_at"].items()}

    def _next_report(self) -> Report:
        report = next(self._reports)
        if cause := report.get("error") or report.get("exited"):
            raise BenchError(f"the benchmark's node failed: {cause}")
        return report


class _Bench:
    def __init__(
        self, running: RunningCluster, folder: Path, load: StreamLoad, prompt_room: int = _PROMPT_ROOM
    ) -> None:
        self._client, self._cluster, _ = running
        self.coordinator = psutil.Process(self._cluster.pid)
        self.peak_memory = 0
        self._folder = folder
        self._load = load
        self._prompt_room = prompt_room
        self._script = Script(folder)
        self._streams = itertools.count(1)

    async def start_node(self, role: str, stack: contextlib.AsyncExitStack) -> _MockNode:
        load, script, address = self._load, self._script, self._cluster.grpc_address
        runner = {"script": script.token_ids, "vocab_size": script.vocab_size, "rate": load.rate}
        runner |= {"streams": load.streams, "length": self._prompt_room + load.length}
        node = _MockNode(
            {"folder": str(self._folder), "role": role, "coordinator": address, "runner": runner}, stack
        )
        deadline = time.monotonic() + _JOIN_SECONDS
        while not any((each.role, each.state) == (role, "ready") for each in await self._client.idle_nodes()):
            if time.monotonic() > deadline:
                raise BenchError(f"the benchmark's {role} node did not join.")
            await asyncio.sleep(0.05)
        return node

    async def first_tokens(self, node: _MockNode, name: str, what: str) -> list[Figure]:
        """What each protocol adds to calling the node directly. They take turns, so that noise hits all."""
        seconds: dict[str, list[float]] = {path: [] for path in ("direct", *_FIRST_TOKEN_PROTOCOLS)}
        async with contextlib.AsyncExitStack() as stack:
            driver = await stack.enter_async_context(attach_to(node.address))
            timers = {"direct": functools.partial(self._time_node, driver)}
            for protocol in _FIRST_TOKEN_PROTOCOLS:
                send = await stack.enter_async_context(self._endpoint(protocol).connect())
                timers[protocol] = functools.partial(self._time_coordinator, protocol, send)
            for _ in range(self._load.first_token_rounds):
                for path, times in seconds.items():
                    await asyncio.sleep(_IDLE_SECONDS)
                    times.append(await timers[path]())
        medians = {path: statistics.median(times) * 1000 for path, times in seconds.items()}
        return [
            Figure(
                f"coordinator_{name}_{protocol}",
                f"Added to the median {what}, over {_PROTOCOLS[protocol]}",
                medians[protocol] - medians["direct"],
                "ms",
                details={
                    "through_coordinator_ms": medians[protocol],
                    "from_node_directly_ms": medians["direct"],
                },
            )
            for protocol in _FIRST_TOKEN_PROTOCOLS
        ]

    async def stream_all(self, protocol: str) -> tuple[dict[int, list[float]], dict[str, float]]:
        """When each token arrived, by stream, and what the load cost."""
        load = self._load
        streams = [next(self._streams) for _ in range(load.streams)]
        schedule = [
            (load.ramp_seconds * place / load.streams, stream_request(protocol, stream, load.length))
            for place, stream in enumerate(streams)
        ]
        async with ClientProcesses.start(
            self._endpoint(protocol), schedule, _process_count(protocol)
        ) as clients:
            with self._watching(clients.pids) as costs:
                await clients.run()
            timings = dict(zip(streams, await clients.timings(), strict=True))
        for stream, timing in timings.items():
            check_output(timing, self._script.output(stream, load.length))
        chunks = sum(len(set(timing.arrivals)) for timing in timings.values())
        details = {
            "tokens_per_chunk": load.streams * load.length / chunks,
            "client_processes": len(clients.pids),
        }
        return {stream: timing.arrivals for stream, timing in timings.items()}, details | costs

    async def further_turns(self, name: str, how: str) -> Figure:
        """All of the coordinator's processor time, from reading a chat request to ending its reply."""
        messages: list[dict[str, str]] = []

        def add(role: str, tokens: int) -> None:
            text = self._script.output(len(messages), tokens).text
            messages.append({"role": role, "content": f"{name} {len(messages)}. {text}"})

        async def take_turn(send: Send) -> float:
            add("user", _TURN_TOKENS // 2)
            stream, before = next(self._streams), sum(self.coordinator.cpu_times()[:2])
            request = stream_request("chat", stream, 2) | {"messages": messages, "return_token_ids": False}
            if error := (await send(request)).error:
                raise BenchError(f"a turn failed: {error}")
            add("assistant", _TURN_TOKENS // 2)
            return sum(self.coordinator.cpu_times()[:2]) - before

        for role in ("user", "assistant") * (_HISTORY_MESSAGES // 2):
            add(role, _HISTORY_TOKENS // _HISTORY_MESSAGES)
        async with self._endpoint("chat").connect() as send:
            first = await take_turn(send)
            # The clock counts hundredths of a second, so only the mean of many turns is exact.
            further = [await take_turn(send) for _ in range(max(2, self._load.first_token_rounds // 4))]
        return Figure(
            f"coordinator_{name}",
            f"Processor time for a further turn on {_HISTORY_TOKENS:,} tokens{how}",
            statistics.mean(further) * 1000,
            "ms",
            details={"first_turn_ms": first * 1000, "turns": len(further), "messages": _HISTORY_MESSAGES},
        )

    def _endpoint(self, protocol: str) -> Endpoint:
        path = _HTTP_PATHS.get(protocol)
        return Endpoint(self._cluster.url if path else self._cluster.grpc_address, path)

    async def _time_node(self, driver: NodeDriver) -> float:
        stream, began = next(self._streams), time.perf_counter()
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
        seconds = time.perf_counter() - began
        await call
        return seconds

    async def _time_coordinator(self, protocol: str, send: Send) -> float:
        stream = next(self._streams)
        # Two tokens, because a request for one is never handed over.
        timing = await send(stream_request(protocol, stream, 2))
        check_output(timing, self._script.output(stream, 2))
        return timing.first_token_seconds

    @contextlib.contextmanager
    def _watching(self, client_pids: list[int]) -> Iterator[dict[str, float]]:
        """Samples the coordinator's memory, and gives the cores that were busy meanwhile."""

        async def sample() -> None:
            while True:
                self.peak_memory = max(self.peak_memory, self.coordinator.memory_info().rss)
                await asyncio.sleep(_SAMPLE_SECONDS)

        def cpu_seconds() -> dict[str, float]:
            own, machine = psutil.Process(), psutil.cpu_times()
            spent = {each.pid: sum(each.cpu_times()[:2]) for each in (own, *own.children())}
            clients = sum(spent[pid] for pid in (own.pid, *client_pids))
            return {
                "coordinator_cores": spent[self.coordinator.pid],
                "client_cores": clients,
                "node_cores": sum(spent.values()) - spent[self.coordinator.pid] - clients,
                "other_programs_cores": machine.user + machine.nice + machine.system - sum(spent.values()),
            }

        costs: dict[str, float] = {}
        sampler, before, began = asyncio.create_task(sample()), cpu_seconds(), time.monotonic()
        try:
            yield costs
        finally:
            sampler.cancel()
        elapsed = time.monotonic() - began
        costs.update({name: max(0.0, (now - before[name]) / elapsed) for name, now in cpu_seconds().items()})


def stream_request(protocol: str, stream: int, length: int) -> JsonRequest:
    """The seed tells the mock node which stream this is."""
    sampling = {"max_tokens": length, "seed": stream, "ignore_eos": True}
    if protocol not in _HTTP_PATHS:
        return {"prompt": _PROMPT, "sampling": sampling}
    prompt = (
        {"messages": [{"role": "user", "content": _PROMPT}]} if protocol == "chat" else {"prompt": _PROMPT}
    )
    return {**prompt, **sampling, "return_token_ids": True, "stream": True}


def _process_count(protocol: str) -> int:
    """Clients get a quarter of the cores. Under the full load, one grpc.aio client takes half a core."""
    if protocol == "grpc_aio":
        return 1
    return min(max(usable_cores() // 4, 2 if protocol == "grpc" else 1), _MOST_CLIENT_PROCESSES)
