"""The suites that measure the engine, with the floor and transformers beside them."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Collection

from kvrelay.tools.bench import engine
from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.bench.handoff import GPU_TOKENS, handoff_left, pull_and_merge
from kvrelay.tools.harness import Harness
from kvrelay.tools.loadgen.grpc_client import GrpcClient


class Table:
    def __init__(self, harness: Harness, suites: Collection[str], on_gpu: bool) -> None:
        self.sizes = engine.GPU_SIZES if on_gpu else engine.CPU_SIZES
        self.device: str | None = None
        self._harness, self._suites, self._on_gpu = harness, suites, on_gpu
        self._floors: dict[engine.Step, float] = {}
        self._transformers: dict[engine.Step, float | None] = {}

    def measure_references(self) -> None:
        sizes, steps = self.sizes, []
        if "decode" in self._suites:
            steps += [sizes.single_step, *map(sizes.decoding, sizes.batches)]
        if "prefill" in self._suites:
            steps += map(sizes.prefilling, sizes.prompts)
        if steps and self._on_gpu:
            report = self._harness.measure("the floor", "kvrelay.tools.bench.floor", steps=steps)
            self.device, self._floors = report["device"], dict(zip(steps, report["seconds"], strict=True))
        if steps and "transformers" in self._suites:
            module = "kvrelay.tools.bench.transformers_steps"
            report = self._harness.measure("transformers", module, steps=steps, on_gpu=self._on_gpu)
            self._transformers = dict(zip(steps, report["seconds"], strict=True))

    async def on_split_cluster(self, client: GrpcClient) -> AsyncIterator[Figure]:
        sizes = self.sizes
        # Prefills of one token leave the decode node idle, so the prompt node has the device.
        for prompt in sizes.prompts if "prefill" in self._suites else ():
            self._harness.announce(f"prefilling {prompt:,}-token prompts")
            step = sizes.prefilling(prompt)
            yield self._compared(await engine.prefill(client, sizes, self._floors.get(step), prompt), step)
        if "handoff" in self._suites:
            self._harness.announce("handing over")
            for figure in await pull_and_merge(client, sizes):
                yield figure
            yield await handoff_left(client, self._handoff_tokens)

    async def on_own_clusters(self) -> AsyncIterator[Figure]:
        if "tcp" in self._suites:
            async with self._harness.changed(kv_transport="tcp").split() as (client, _, _):
                self._harness.announce("handing over")
                figure = await handoff_left(client, self._handoff_tokens)
                figure.name += "_tcp"
                yield figure
        if {"start", "decode", "memory"} & set(self._suites):
            async with engine.for_decoding(self._harness).one_node() as (client, _, launched_at):
                async for figure in self._on_one_node(client, launched_at):
                    yield figure

    async def _on_one_node(self, client: GrpcClient, launched_at: float) -> AsyncIterator[Figure]:
        sizes, floors = self.sizes, self._floors
        if "start" in self._suites:
            await client.send_all([client.request(sizes.single_in, 1)], concurrency=1)
            yield Figure("start", "Start to first token", time.perf_counter() - launched_at, "s")
        if "decode" in self._suites:
            self._harness.announce("decoding")
            step = sizes.single_step
            yield self._compared(await engine.decode_alone(client, sizes, floors.get(step)), step)
            for step in map(sizes.decoding, sizes.batches):
                floor = floors.get(step)
                yield self._compared(await engine.decode_batch(client, sizes, floor, step[0]), step)
                yield await engine.decode_batch(client, sizes, floor, step[0], sampled=True)
        if "memory" in self._suites:
            yield await engine.kv_share(client)

    @property
    def _handoff_tokens(self) -> int:
        return GPU_TOKENS if self._on_gpu else self.sizes.handoff

    def _compared(self, figure: Figure, step: engine.Step) -> Figure:
        if step in self._transformers:
            (sequences, _, new), seconds = step, self._transformers[step]
            figure.details["transformers"] = sequences * new / seconds if seconds else "out of memory"
        return figure
