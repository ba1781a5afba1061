"""Starts the clusters that the chosen suites need, and runs the suites on them."""

from __future__ import annotations

import contextlib
import dataclasses
import platform
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from dataclasses import dataclass

from kvrelay.launch.placement import device_name, usable_gpus
from kvrelay.launch.process import make_room_for_connections
from kvrelay.launch.requirements import require
from kvrelay.tools.bench import (
    autoscale,
    engine,
    experts,
    fp8,
    gaps,
    grammars,
    lora,
    ray_overhead,
    recovery,
    scaling,
    teams,
    users,
)
from kvrelay.tools.bench.coordinator import suite as coordinator
from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.bench.fleet import serving
from kvrelay.tools.bench.kernels.cases import Case
from kvrelay.tools.bench.load import LoadPlan, LoadSuites
from kvrelay.tools.bench.manual import manual_decoding
from kvrelay.tools.bench.replay import replay
from kvrelay.tools.bench.table import Table
from kvrelay.tools.harness import Announce, Harness
from kvrelay.tools.loadgen.http_client import connect_http
from kvrelay.tools.traces import TraceRequest
from kvrelay_common.client_access import ClientAccess
from kvrelay_common.settings.cluster import ClusterSettings, as_tuple


@dataclass(slots=True)
class BenchRun:
    settings: ClusterSettings
    suites: Collection[str]
    trace: list[TraceRequest]
    speed: float
    announce: Announce
    on_finish: Callable[[], object]
    load: coordinator.StreamLoad
    fleet_nodes: int
    load_plan: LoadPlan | None
    url: str | None
    ray_address: str
    cases: engine.Cases
    warn: Callable[[str], object]
    users_model: str | None = None
    experts_model: str | None = None
    corpus: str = ""
    corpus_tokens: int = 0
    accepted_length: float = 3.0
    kernel_rows: Sequence[tuple[Case, list[int]]] = ()
    device: str = platform.processor() or platform.machine()

    async def figures(self) -> AsyncIterator[Figure]:
        suites, on_gpu = self.suites, usable_gpus(self.settings) > 0
        if "transports" in suites:
            require(self.settings.model_copy(update={"kv_transport": "nixl"}))
        harness = Harness(self.settings, self.announce, self.on_finish)
        table = Table(harness, suites, on_gpu, self.cases, self.warn)
        table.measure_references()
        self.device = table.device or self.device
        if table.splits_prefill or {"handoff", "manual", "trace", "memory"} & set(suites):
            async with harness.split() as (client, cluster, _):
                async for figure in table.on_split_cluster(client):
                    yield figure
                if "manual" in suites:
                    self.announce("decoding through LLMEngine")
                    for figure in await manual_decoding(client, table.sizes):
                        yield figure
                if "trace" in suites:
                    self.announce("replaying the trace")
                    yield await replay(client, self.trace, self.speed)
                if "memory" in suites:
                    self.announce("watching memory")
                    yield await engine.memory_growth(client, table.sizes, cluster.pid)
        async for figure in table.on_own_clusters():
            yield figure
        if "users" in suites:
            for_users = harness.changed(model=self.users_model or self.settings.model)
            for_users = for_users.with_defaults(itl_slo_ms=users.GPU_INTER_TOKEN_MS) if on_gpu else for_users
            async for figure in users.figures(for_users, users.GPU_LOAD if on_gpu else users.CPU_LOAD):
                yield figure
        if "fp8" in suites:
            async for figure in fp8.figures(harness, table.sizes):
                yield figure
        if "grammars" in suites:
            async for figure in grammars.figures(harness, grammars.GPU_LOAD if on_gpu else grammars.CPU_LOAD):
                yield figure
        if "teams" in suites:
            shape = teams.GPU_LOAD if on_gpu else teams.CPU_LOAD
            async for figure in teams.figures(harness, shape, self.load.seconds):
                yield figure
        if "lora" in suites:
            load = lora.GPU_LOAD if on_gpu else lora.CPU_LOAD
            load = load._replace(streams=max(self.cases.batches, default=load.streams))
            async for figure in lora.figures(harness, table.sizes, load):
                yield figure
        if "quality" in suites:
            from kvrelay.tools.bench import quality  # it loads torch

            for figure in quality.figures(self.settings, self.corpus, self.corpus_tokens, self.announce):
                yield figure
        if self.load_plan:
            async with self._load_suites(harness, self.load_plan) as load_suites:
                async for figure in load_suites.figures(suites):
                    yield figure
        if "recovery" in suites:
            context, output, kills = (1000, 200, 3) if on_gpu else (200, 100, 1)
            context = self.cases.context or context
            async with harness.split(decode_nodes=2) as (client, _, _):
                self.announce("killing and draining nodes")
                yield await scaling.role_switch(client, context, output)
                yield await recovery.pause_after_kill(client, context, output, kills)
                yield await recovery.prompt_node_replaced(client, context)
                yield await recovery.pause_in_drain(client, context, output)
        if "scaling" in suites:
            async with harness.split() as (client, _, _):
                self.announce("scaling under load")
                for figure in await scaling.grow_and_shrink(client, *((1000, 200) if on_gpu else (48, 16))):
                    yield figure
        if "autoscale" in suites:
            for figure in await autoscale.figures(harness, 1024 if on_gpu else 256):
                yield figure
        if "ray" in suites:
            yield await ray_overhead.run(harness, self.ray_address)
        if "fleet" in suites:
            from kvrelay.tools.bench.fleet import suite as fleet  # it loads the coordinator

            for figure in await fleet.run(harness, self.fleet_nodes, self.load.seconds):
                yield figure
        if "coordinator" in suites:
            for figure in await coordinator.run(harness, self.load):
                yield figure
        if "frontend" in suites:
            for figure in await serving.frontend(harness, self.load):
                yield figure
        if "dispatcher" in suites:
            yield await serving.dispatcher(harness, self.fleet_nodes, self.load)
        if "gaps" in suites:
            yield await gaps.figure(harness, *(gaps.GPU_LOAD if on_gpu else gaps.CPU_LOAD))
        if "datadist" in suites:
            self.announce("pulling blocks")
            from kvrelay.tools.bench import datadist  # it loads torch

            for figure in datadist.figures():
                yield figure
        if "experts" in suites:
            mixed = harness.changed(model=self.experts_model or self.settings.model)
            for figure in await experts.run(mixed, table.sizes, on_gpu):
                yield figure
            self.device = figure.details.get("card", self.device)
        if "kernels" in suites:
            from kvrelay.tools.bench.kernels import suite as kernels  # it loads torch

            self.device = kernels.open_card(device_name(self.settings))
            for figure in kernels.figures(self.kernel_rows, self.announce):
                yield figure
        if "tiers" in suites:
            from kvrelay.tools.bench import tiers  # it loads torch

            async for figure in tiers.figures(harness, tiers.GPU_LOAD if on_gpu else tiers.CPU_LOAD):
                yield figure
        if "speculation" in suites:
            from kvrelay.tools.bench import speculation  # it loads torch

            batches, context = ((1, 64), 1152) if on_gpu else ((1, 8), 64)
            cases = speculation.Cases(
                self.cases.batches or batches, self.cases.context or context, self.accepted_length
            )
            async for figure in speculation.figures(self.settings, cases, self.announce):
                yield figure
        if "transports" in suites:
            from kvrelay.tools.bench import transports  # it loads torch

            self.announce("reading pages")
            for figure in transports.figures(device_name(self.settings)):
                yield figure

    @contextlib.asynccontextmanager
    async def _load_suites(self, harness: Harness, plan: LoadPlan) -> AsyncIterator[LoadSuites]:
        settings, url = self.settings, self.url
        make_room_for_connections()
        async with contextlib.AsyncExitStack() as stack:
            if url:
                model = settings.model if "model" in settings.model_fields_set else None
                access = ClientAccess.resolve(settings.api_key, None, settings.ssl_ca_certs)
                opening = connect_http(url, next(iter(as_tuple(settings.served_model_name)), model), access)
            else:
                client, cluster, _ = await stack.enter_async_context(harness.cluster())
                options = dataclasses.replace(plan.options, vocab_size=client.vocab_size)
                plan = dataclasses.replace(plan, options=options)
                opening = connect_http(cluster.url, None, cluster.access)
            async with opening as http:
                http.on_finish = self.on_finish
                yield LoadSuites(http, plan, self.announce)
