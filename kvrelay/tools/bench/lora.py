"""Decoding and prefill over many LoRA adapters, against the same model on a node that has LoRA off."""

from __future__ import annotations

import dataclasses
import json
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from kvrelay.tools.bench import engine
from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.harness import Harness
from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.loadgen.timing import BenchError
from kvrelay_common.lora.peft_folder import CONFIG_FILE, WEIGHTS_FILE
from kvrelay_common.settings.sections import EngineSection
from kvrelay_proto.v1.lora_pb2 import LoraSupport
from node_runtime.models.lora_targets import fused_support
from node_runtime.models.registry import is_fused
from node_runtime.settings import EngineSettings


class LoraLoad(NamedTuple):
    streams: int
    adapters: int
    rank: int


GPU_LOAD, CPU_LOAD = LoraLoad(64, 16, 16), LoraLoad(8, 4, 16)
_FIRST_PROMPT_TOKENS = 16


def write_random_adapter(
    folder: Path, support: LoraSupport, rank: int, seed: int, gain: float = 0.05
) -> None:
    """It changes every target. Its terms are about `gain` times as large as their inputs."""
    random, tensors = np.random.default_rng(seed), {}
    for name, shape in sorted(support.targets.items()):
        for half, size, spread in ("A", (rank, shape.inputs), 1.0), ("B", (shape.outputs, rank), gain):
            numbers = random.standard_normal(size, np.float32) * (spread / size[1] ** 0.5)
            tensors[f"base_model.model.{name}.lora_{half}.weight"] = numbers.astype(np.float16)
    folder.mkdir()
    (folder / CONFIG_FILE).write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    save_file(tensors, folder / WEIGHTS_FILE)


async def figures(harness: Harness, sizes: engine.Sizes, load: LoraLoad) -> AsyncIterator[Figure]:
    if not is_fused(folder := harness.model_folder()):
        raise BenchError("the lora suite makes its adapters for fused models only. Choose one of those.")
    harness, sizes = engine.for_decoding(harness), dataclasses.replace(sizes, batch=load.streams)
    async with harness.changed(enable_lora=False, lora_modules={}).one_node() as (client, _, _):
        harness.announce("decoding without LoRA")
        plain = (await engine.decode_batch(client, sizes, None)).value
        plain_ms = await _first_token_ms(client, sizes.prompt, "")

    def against_plain(figure: Figure, name: str, words: str) -> Figure:
        details = {"of_plain": figure.value / plain, "plain": plain, **figure.details}
        return Figure(
            f"lora_{name}", f"{figure.description}, {words}", figure.value, figure.unit, details=details
        )

    harness = harness.with_defaults(max_loras=load.adapters, max_lora_rank=load.rank)
    support = fused_support(folder, EngineSettings(**harness.settings.values_of(EngineSection)))
    with tempfile.TemporaryDirectory(prefix="kvrelay-adapters-") as root:
        harness.announce("writing adapters")
        paths = {f"adapter-{seed}": Path(root, str(seed)) for seed in range(load.adapters)}
        for seed, path in enumerate(paths.values()):
            write_random_adapter(path, support, load.rank, seed)
        async with harness.changed(enable_lora=True, lora_modules=paths).one_node() as (client, _, _):
            harness.announce("decoding over adapters")
            names = list(paths)
            paging = await _paging(client, names)
            mixed = await engine.decode_batch(client, sizes, None, models=names)
            yield against_plain(mixed, "decode", f"over {load.adapters} adapters of rank {load.rank}")
            yield against_plain(
                await engine.decode_batch(client, sizes, None), "unused", "with LoRA on but unused"
            )
            yield paging
            first_ms = await _first_token_ms(client, sizes.prompt, names[0])
            description = f"First token of a {sizes.prompt:,}-token prompt with an adapter"
            yield Figure("lora_first_token", description, first_ms, "ms", details={"plain": plain_ms})


async def _paging(client: GrpcClient, names: Sequence[str]) -> Figure:
    """Each adapter's first request waits for it to be sent, checked and copied."""
    warm = await _first_token_ms(client, _FIRST_PROMPT_TOKENS, "")
    cold = [await _first_token_ms(client, _FIRST_PROMPT_TOKENS, name, repeats=1) for name in names]
    description = "First token of a short prompt whose adapter the node lacks"
    return Figure("lora_paging", description, float(np.median(cold)), "ms", details={"plain": warm})


async def _first_token_ms(client: GrpcClient, prompt: int, model: str, repeats: int = 5) -> float:
    requests = [client.request(prompt, 1) for _ in range(repeats)]
    for request in requests:
        request.model = model
    timings = await client.send_all(requests, concurrency=1)
    return float(np.median([each.first_token_seconds for each in timings])) * 1000
