"""The suites that measure the engine, with the floor and transformers beside them."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Callable, Collection

from kvrelay.tools.bench import engine
from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.bench.handoff import GPU_TOKENS, every_cache, handoff_left, labelled, pull_and_merge
from kvrelay.tools.harness import Harness
from kvrelay.tools.loadgen.grpc_client import GrpcClient


class Table:
    def __init__(
        self,
        harness: Harness,
        suites: Collection[str],
        on_gpu: bool,
        cases: engine.Cases,
        warn: Callable[[str], object],
    ) -> None:
        sizes = engine.GPU_SIZES if on_gpu else engine.CPU_SIZES
        self._named = any(cases)
        self.sizes = sizes.only(cases) if self._named else sizes
        self.device: str | None = None
        # Named cases share one node, which starts sooner than two and leaves room for a large model.
        self.splits_prefill = "prefill" in suites and not self._named
        self._harness, self._suites, self._on_gpu, self._warn = harness, suites, on_gpu, warn
        self._floors: dict[engine.Step, engine.Floor] = {}
        self._transformers: dict[engine.Step, float | None] = {}

    def measure_references(self) -> None:
        sizes = self.sizes
        steps = [*map(sizes.decoding, sizes.batches)] if "decode" in self._suites else []
        if "prefill" in self._suites:
            steps += map(sizes.prefilling, sizes.prompts)
        if steps and self._on_gpu:
            self.device, self._floors = engine.measure_floors(self._harness, steps, on_gpu=True)
        if steps and "transformers" in self._suites:
            module = "kvrelay.tools.bench.transformers_steps"
            report = self._harness.measure("transformers", module, steps=steps, on_gpu=self._on_gpu)
            self._transformers = dict(zip(steps, report["seconds"], strict=True))

    async def on_split_cluster(self, client: GrpcClient) -> AsyncIterator[Figure]:
        sizes = self.sizes
        # Prefills of one token leave the decode node idle, so the prompt node has the device.
        if self.splits_prefill:
            async for figure in self._prefills(client):
                yield figure
        if "handoff" in self._suites:
            self._harness.announce("handing over")
            for figure in await pull_and_merge(client, sizes):
                yield labelled(figure, self._harness)
            yield labelled(await handoff_left(client, self._handoff_tokens), self._harness)

    async def on_own_clusters(self) -> AsyncIterator[Figure]:
        if "tcp" in self._suites:
            async with self._harness.changed(kv_transport="tcp").split() as (client, _, _):
                self._harness.announce("handing over")
                figure = await handoff_left(client, self._handoff_tokens)
                figure.name += "_tcp"
                yield labelled(figure, self._harness)
        if "caches" in self._suites:
            async for figure in every_cache(self._harness, self._handoff_tokens):
                yield figure
        if {"start", "decode", "memory"} & set(self._suites) or self._prefills_unsplit:
            harness = engine.for_decoding(self._harness)
            if self._named:  # room for more streams would only add graphs to capture
                batches = self.sizes.batches if "decode" in self._suites else ()
                harness = harness.with_defaults(max_num_seqs=max(self.sizes.prompts_a_step, 1, *batches))
            async with harness.one_node() as (client, _, launched_at):
                async for figure in self._on_one_node(client, launched_at):
                    yield figure

    async def _on_one_node(self, client: GrpcClient, launched_at: float) -> AsyncIterator[Figure]:
        sizes = self.sizes
        if "start" in self._suites:
            await client.send_all([client.request(sizes.single_in, 1)], concurrency=1)
            yield Figure("start", "Start to first token", time.perf_counter() - launched_at, "s")
        for batch in sizes.batches if "decode" in self._suites else ():
            async for figure in self._decoding(client, batch):
                yield figure
        if self._prefills_unsplit:
            async for figure in self._prefills(client):
                yield figure
        if "memory" in self._suites:
            yield await engine.kv_share(client)

    async def _decoding(self, client: GrpcClient, batch: int) -> AsyncIterator[Figure]:
        sizes, step = self.sizes, self.sizes.decoding(batch)
        if obstacle := await engine.obstacle(client, batch, sum(sizes.lengths(batch))):
            self._warn(f"Decode, {batch} x {step[1]:,} context, is left out: {obstacle}.")
            return
        self._harness.announce(f"decoding {batch} at a time")
        floor = self._floors.get(step)
        if batch == 1:
            yield self._compared(await engine.decode_alone(client, sizes, floor), step)
            return
        yield self._compared(await engine.decode_batch(client, sizes, floor, batch), step)
        if not self._named:
            yield await engine.decode_batch(client, sizes, floor, batch, sampled=True)

    async def _prefills(self, client: GrpcClient) -> AsyncIterator[Figure]:
        for prompt in self.sizes.prompts:
            if obstacle := await engine.obstacle(client, 1, prompt + 1):
                self._warn(f"Prefill, {prompt:,}-token prompts, is left out: {obstacle}.")
                continue
            self._harness.announce(f"prefilling {prompt:,}-token prompts")
            step = self.sizes.prefilling(prompt)
            figure = await engine.prefill(client, self.sizes, self._floors.get(step), prompt)
            yield self._compared(figure, step)

    @property
    def _prefills_unsplit(self) -> bool:
        return "prefill" in self._suites and self._named

    @property
    def _handoff_tokens(self) -> int:
        return GPU_TOKENS if self._on_gpu else self.sizes.handoff

    def _compared(self, figure: Figure, step: engine.Step) -> Figure:
        figure.details["step"] = list(step)
        if step in self._transformers:
            (sequences, _, new), seconds = step, self._transformers[step]
            figure.details["transformers"] = sequences * new / seconds if seconds else "out of memory"
        return figure
