"""Starts the clusters that the chosen suites need, and runs the suites on them."""

from __future__ import annotations

import contextlib
import dataclasses
import platform
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Protocol

from kvrelay.bench import engine, ray_overhead, recovery, scaling
from kvrelay.bench.client import BenchClient, connect
from kvrelay.bench.coordinator import suite as coordinator
from kvrelay.bench.figures import BenchError, Figure
from kvrelay.bench.handoff import GPU_TOKENS, handoff_left
from kvrelay.bench.load.server import open_server
from kvrelay.bench.load.suite import LoadBench, LoadPlan
from kvrelay.bench.manual import manual_decoding
from kvrelay.bench.replay import replay
from kvrelay.client_access import ClientAccess
from kvrelay.launch.child import Child
from kvrelay.launch.embedded import EmbeddedCluster
from kvrelay.launch.placement import device_name, usable_gpus
from kvrelay.launch.process import make_room_for_connections
from kvrelay.requirements import require
from kvrelay.settings import ClusterSettings, read_settings
from kvrelay.traces import TraceRequest
from kvrelay_proto.model_files import resolve_model


class Announce(Protocol):
    def __call__(self, stage: str, requests: int | None = None, /) -> None: ...


@dataclass(slots=True)
class Run:
    settings: ClusterSettings
    suites: Collection[str]
    trace: list[TraceRequest]
    speed: float
    announce: Announce
    on_answer: Callable[[], object]
    load: coordinator.Load
    fleet_nodes: int
    load_plan: LoadPlan | None
    url: str | None
    ray_address: str
    device: str = platform.processor() or platform.machine()

    async def figures(self) -> AsyncIterator[Figure]:
        suites, on_gpu = self.suites, usable_gpus(self.settings) > 0
        if "transports" in suites:
            require(self.settings.model_copy(update={"kv_transport": "nixl"}))
        sizes = engine.GPU_SIZES if on_gpu else engine.CPU_SIZES
        floors = self._floors(sizes) if on_gpu and {"decode", "prefill"} & set(suites) else {}
        if {"decode", "memory"} & set(suites):
            async with self._cluster(prompt_nodes=0, split="never") as (client, _):
                if "decode" in suites:
                    self.announce("decoding")
                    yield await engine.decode_alone(client, sizes, floors.get(sizes.single_step))
                    yield await engine.decode_batch(client, sizes, floors.get(sizes.batch_step))
                if "memory" in suites:
                    yield await engine.kv_share(client)
        # Prefills of one token leave the decode node idle, so the prompt node has the device.
        if {"prefill", "handoff", "manual", "trace", "memory"} & set(suites):
            async with self._cluster(prompt_nodes=1, split="always") as (client, pid):
                if "prefill" in suites:
                    self.announce("prefilling")
                    yield await engine.prefill(client, sizes, floors.get(sizes.prefill_step))
                if "handoff" in suites:
                    self.announce("handing over")
                    for figure in await engine.handoff(client, sizes):
                        yield figure
                    yield await handoff_left(client, GPU_TOKENS if on_gpu else sizes.handoff)
                if "manual" in suites:
                    self.announce("decoding by hand")
                    for figure in await manual_decoding(client, sizes):
                        yield figure
                if "trace" in suites:
                    self.announce("replaying the trace")
                    yield await replay(client, self.trace, self.speed)
                if "memory" in suites:
                    self.announce("watching memory")
                    yield await engine.memory_growth(client, sizes, pid)
        if self.load_plan:
            async with self._load_bench(self.load_plan) as load_bench:
                async for figure in load_bench.figures(suites):
                    yield figure
        if "recovery" in suites:
            context, output, kills = (1000, 200, 3) if on_gpu else (200, 100, 1)
            async with self._cluster(prompt_nodes=1, decode_nodes=2, split="always") as (client, _):
                self.announce("killing and draining nodes")
                yield await scaling.role_switch(client, context, output)
                yield await recovery.pause_after_kill(client, context, output, kills)
                yield await recovery.prompt_node_replaced(client, context)
                yield await recovery.pause_in_drain(client, context, output)
        if "scaling" in suites:
            async with self._cluster(prompt_nodes=1, split="always") as (client, _):
                self.announce("scaling under load")
                for figure in await scaling.grow_and_shrink(client, *((1000, 200) if on_gpu else (48, 16))):
                    yield figure
        if "ray" in suites:
            yield await ray_overhead.run(self.settings, self.ray_address, self.announce, self.on_answer)
        if "fleet" in suites:
            from kvrelay.bench.fleet import suite as fleet  # it loads the coordinator

            for figure in await fleet.run(self.settings, self.fleet_nodes, self.load.seconds, self.announce):
                yield figure
        if "coordinator" in suites:
            for figure in await coordinator.run(self.settings, self.load, self.announce):
                yield figure
        if "datadist" in suites:
            self.announce("pulling blocks")
            for figure in _datadist_figures():
                yield figure
        if "transports" in suites:
            from kvrelay.bench import transports  # it loads torch

            self.announce("reading pages")
            for figure in transports.figures(device_name(self.settings)):
                yield figure

    @contextlib.asynccontextmanager
    async def _cluster(
        self, prompt_nodes: int, split: str, decode_nodes: int = 1
    ) -> AsyncIterator[tuple[BenchClient, int]]:
        given = self.settings.model_dump(exclude_unset=True)
        pools = {"prompt_nodes": prompt_nodes, "decode_nodes": decode_nodes, "split": split}
        with self._start(read_settings(**given | pools)) as cluster:
            async with connect(cluster.grpc_address, cluster.credentials) as client:
                client.on_answer = self.on_answer
                yield client, cluster.pid

    def _start(self, settings: ClusterSettings) -> EmbeddedCluster:
        return EmbeddedCluster(settings, lambda who, what: self.announce(f"{who}: {what}"))

    @contextlib.asynccontextmanager
    async def _load_bench(self, plan: LoadPlan) -> AsyncIterator[LoadBench]:
        settings, url = self.settings, self.url
        make_room_for_connections()
        with contextlib.ExitStack() as stack:
            if url:
                model = settings.model if "model" in settings.model_fields_set else None
                access = ClientAccess.resolve(settings.api_key, None, settings.ssl_ca_certs)
                opening = open_server(url, settings.served_model_name or model, access)
            else:
                cluster = stack.enter_context(self._start(settings))
                async with connect(cluster.grpc_address, cluster.credentials) as client:
                    wording = dataclasses.replace(plan.wording, vocab_size=client.vocab_size)
                plan = dataclasses.replace(plan, wording=wording)
                opening = open_server(cluster.url, None, cluster.access)
            async with opening as server:
                yield LoadBench(server, plan, self.announce, self.on_answer)

    def _floors(self, sizes: engine.Sizes) -> dict[engine.Step, float]:
        self.announce("measuring the floor")
        settings, steps = self.settings, [sizes.single_step, sizes.batch_step, sizes.prefill_step]
        folder = resolve_model(
            settings.model, revision=settings.revision, load_format=settings.load_format, weights=False
        )
        child = Child("kvrelay.bench.floor", {"folder": str(folder), "dtype": settings.dtype, "steps": steps})
        try:
            report = next(child.reports())
        finally:
            child.stop()
        if "exited" in report:
            raise BenchError(f"the floor could not be measured: {report['exited']}")
        self.device = report["device"]
        return dict(zip(steps, report["seconds"], strict=True))


def _datadist_figures() -> Iterator[Figure]:
    from kvrelay.bench import datadist  # it loads torch

    try:
        measured = datadist.run()
    except RuntimeError as error:
        raise BenchError(str(error)) from None
    sizes = {name: measured[name] for name in ("cache_bytes", "block_bytes", "threads")}
    for transport, baseline in (("shm", "a plain copy"), ("tcp", "a raw socket")):
        found = measured[transport]
        if found["transport"] != transport:
            raise BenchError(f"blocks went over {found['transport']}, not {transport}. Enlarge /dev/shm.")
        yield Figure(
            f"datadist_{transport}",
            f"pull_blocks over {transport}, in the slower of two orders, against {baseline}",
            min(found["in_order_gb_per_s"], found["shuffled_gb_per_s"]),
            "GB/s",
            found["baseline_gb_per_s"],
            {name: found[name] for name in ("in_order_gb_per_s", "shuffled_gb_per_s", "extra_memory_bytes")}
            | sizes,
        )
