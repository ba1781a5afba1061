"""A mixture of experts decoding a batch, against the time that the bytes of the experts it used take."""

from __future__ import annotations

import asyncio
import bisect
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from kvrelay.launch.placement import device_name
from kvrelay.tools.bench.copy_rate import copy_rate
from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.harness import Harness
from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.loadgen.timing import BenchError, Timing, require_success
from kvrelay.tools.node_driver import attach_to
from kvrelay_common.rpc import join_address
from kvrelay_proto.layout import groups_of, tensor_bytes
from kvrelay_proto.v1.node_pb2 import KvLayout, MemoryUse, NodeLoad
from node_runtime.models.config import ModelConfig
from node_runtime.models.registry import is_fused, read_config

BATCH = 32
# The tokens of each prompt and of each output.
GPU_LENGTHS = (1024, 256)
CPU_LENGTHS = (8, 128)
_SAMPLE_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class Decoding:
    """The stretch in which every stream was decoding."""

    tokens_a_second: float
    context: float
    experts_a_layer: float
    memory: MemoryUse
    layout: KvLayout


async def run(harness: Harness, on_gpu: bool) -> list[Figure]:
    config = read_mixture_config(harness.model_folder())
    # Room for more streams would only add graphs to capture.
    async with harness.with_defaults(max_num_seqs=BATCH).one_node() as (client, _, _):
        harness.announce("decoding", BATCH)
        decoding = await decode(client, *(GPU_LENGTHS if on_gpu else CPU_LENGTHS))
    return figures(decoding, config, device_name(harness.settings))


def read_mixture_config(folder: Path) -> ModelConfig:
    config = read_config(folder) if is_fused(folder) else None
    if config is None or config.moe is None:
        raise BenchError("the experts suite needs a Mixtral or Qwen3-MoE model, such as qwen3-30b-a3b.")
    return config


async def decode(client: GrpcClient, prompt: int, output: int) -> Decoding:
    """The node's kernels count the experts that they read, and it is asked for the count now and then."""
    (node,) = await client.idle_nodes()
    requests = [client.request(prompt, output) for _ in range(BATCH)]
    timings = [Timing() for _ in requests]
    samples: list[tuple[float, NodeLoad]] = []
    async with attach_to(join_address(node.host, node.port)) as driver:
        if driver.info.layout.width > 1:
            raise BenchError("the experts suite measures one device. Leave out --tensor-parallel-size.")
        sending = asyncio.gather(*map(client.send, requests, timings))
        while not sending.done():
            if all(timing.arrivals for timing in timings):
                load = await driver.call("GetBlockStatus")
                if load.running == BATCH and not load.preemptions:
                    samples.append((time.perf_counter(), load))
            await asyncio.wait([sending], timeout=_SAMPLE_SECONDS)
    require_success(await sending)

    arrivals = sorted(arrival for timing in timings for arrival in timing.arrivals)
    places = [bisect.bisect(arrivals, moment) for moment, _ in samples] or [0]
    first, tokens = places[0], (places[-1] - places[0] - 1) // BATCH * BATCH
    if tokens <= 0:
        raise BenchError(f"{BATCH} streams did not decode together. Raise --max-num-seqs or --kv-blocks.")
    before, after = samples[0][1].expert_use, samples[-1][1].expert_use
    return Decoding(
        tokens / (arrivals[first + tokens] - arrivals[first]),
        prompt + (first + tokens / 2) / BATCH,
        (after.experts_read - before.experts_read) / (after.layers_run - before.layers_run),
        node.memory,
        driver.info.layout,
    )


def _cache_traffic(layout: KvLayout, config: ModelConfig, context: float) -> float:
    """The bytes that one stream's step reads of its pages, and reads and writes of its state."""
    total = 0.0
    for group in groups_of(layout):
        for tensor in group.tensors:
            if group.state_blocks:
                total += 2 * tensor_bytes(tensor)
            else:
                read = min(config.windows[tensor.layer] or tensor.top_k or context, context)
                total += read * tensor_bytes(tensor) / layout.block_size
    return total


def figures(decoding: Decoding, config: ModelConfig, device: str) -> list[Figure]:
    """Call it when the node has gone, because the copy needs the device to itself."""
    bytes_a_second = copy_rate(torch.device(device))
    moe, layout = config.moe, decoding.layout
    assert moe is not None
    itemsize = getattr(torch, layout.compute_dtype or layout.dtype).itemsize
    # One expert in each layer.
    one_expert = len(moe.layers) * 3 * moe.intermediate_size * config.hidden_size
    one_expert *= 1 if layout.quantization else itemsize
    unread_embeddings = 0 if config.tied_embeddings else config.vocab_size * config.hidden_size * itemsize
    step_bytes = {
        "expert_bytes": round(decoding.experts_a_layer * one_expert),
        "other_weight_bytes": decoding.memory.weights - moe.num_experts * one_expert - unread_embeddings,
        "kv_bytes": round(BATCH * _cache_traffic(layout, config, decoding.context)),
    }
    details: dict[str, float | str] = {
        "experts_a_layer": decoding.experts_a_layer,
        "copy_gb_per_s": bytes_a_second / 1e9,
        "weights": decoding.memory.weights,
        "loading_peak": decoding.memory.loading_peak,
    }
    if device.startswith("cuda"):
        details["card"] = torch.cuda.get_device_name(device)
    floors = {
        "experts": (f"the {decoding.experts_a_layer:.1f} experts used a layer", step_bytes["expert_bytes"]),
        "experts_whole_step": ("those, the other weights and KV", sum(step_bytes.values())),
    }
    return [
        Figure(
            name,
            f"Decode, {BATCH} x {decoding.context:,.0f} context, against {what}",
            decoding.tokens_a_second,
            "tokens/s",
            BATCH * bytes_a_second / read,
            details | step_bytes,
        )
        for name, (what, read) in floors.items()
    ]
