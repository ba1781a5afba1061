"""Decoding and prefill with weights and KV in FP8, against the same model without, and the loading peak."""

from __future__ import annotations

from collections.abc import AsyncIterator

from kvrelay.tools.bench import engine
from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.harness import Harness


async def figures(harness: Harness, sizes: engine.Sizes) -> AsyncIterator[Figure]:
    plain = harness.changed(quantization=None, kv_cache_dtype="auto")
    without = {figure.name: figure.value async for figure in _measure(plain, sizes)}
    async for figure in _measure(harness.changed(quantization="fp8", kv_cache_dtype="fp8"), sizes):
        figure.details["without_fp8"] = without[figure.name]
        if figure.unit == "tokens/s":
            figure.details["times_as_fast"] = figure.value / without[figure.name]
        figure.name, figure.description = f"fp8_{figure.name}", f"{figure.description}, in FP8"
        yield figure


async def _measure(harness: Harness, sizes: engine.Sizes) -> AsyncIterator[Figure]:
    async with engine.for_decoding(harness).one_node() as (client, _, _):
        harness.announce("decoding")
        yield await engine.decode_alone(client, sizes, None)
        yield await engine.decode_batch(client, sizes, None)
        (node,) = await client.idle_nodes()
    if peak := node.memory.loading_peak:
        yield Figure(
            "loading_peak",
            "Peak device memory while loading",
            peak / node.memory.weights,
            "times the loaded weights",
            details={"peak_bytes": peak, "weight_bytes": node.memory.weights},
        )
    async with harness.split() as (client, _, _):
        harness.announce("prefilling")
        yield await engine.prefill(client, sizes, None)
