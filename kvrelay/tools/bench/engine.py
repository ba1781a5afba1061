"""Decoding, prefill and memory, each measured while its node has the device to itself."""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import psutil

from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.harness import Harness
from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.loadgen.timing import BenchError, Timing
from kvrelay.tools.node_driver import NodeDriver, attach_to
from kvrelay_common.cache_sizes import CacheSizes
from kvrelay_common.rpc import join_address
from kvrelay_proto.layout import groups_of
from kvrelay_proto.v1.node_pb2 import ExpertUse

# A step's number of sequences, the context length of each, and the new tokens of each.
Step = tuple[int, int, int]

_SAMPLED: dict[str, Any] = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
# A batch is timed over this many steps on each side of its context, and starts this many before it.
_REACH, _LEAD = 48, 112
_WARM_UP_TOKENS = 8
# A small model on a busy machine can be far into one stream before another has begun.
_BATCH_TRIES = 4
_EXPERT_SAMPLE_SECONDS = 0.05
_CHOSEN_PREFILL_STEPS = 6


@dataclass(frozen=True, slots=True)
class Floor:
    """The least that a step can take, in its parts."""

    bytes_a_second: float  # in a plain copy
    weight_bytes: int  # without the routed experts
    cache_bytes: int
    expert_bytes: int  # of one expert in every layer
    most_experts: int  # that the step's tokens can choose in a layer
    attention_seconds: float
    # In cuBLAS, which has no quantised formats. The experts' arithmetic counts at the rate of a large GEMM.
    gemm_seconds: float = 0.0
    expert_gemm_seconds: float = 0.0

    def copy_seconds(self, experts: float) -> float:
        """For the bytes alone, if each layer uses so many experts."""
        return (self.weight_bytes + self.cache_bytes + experts * self.expert_bytes) / self.bytes_a_second

    def seconds(self, experts: float) -> float:
        dense = self.gemm_seconds or self.weight_bytes / self.bytes_a_second
        routed = max(self.expert_gemm_seconds, experts * self.expert_bytes / self.bytes_a_second)
        return dense + routed + self.cache_bytes / self.bytes_a_second + self.attention_seconds


class Cases(NamedTuple):
    """The cases of the decode and prefill suites that the user named."""

    batches: Sequence[int] = ()
    context: int | None = None
    prompts: Sequence[int] = ()


@dataclass(frozen=True, slots=True)
class Sizes:
    single_in: int
    single_out: int
    batch: int
    context: int
    prompt: int
    prompts_a_step: int
    prefill_steps: int
    handoff: int
    memory_requests: int
    memory_prompt: int
    repeats: int
    # What the table measures. A batch of 1 has `single_in` and `single_out`.
    batches: tuple[int, ...]
    prompts: tuple[int, ...]

    def only(self, cases: Cases) -> Sizes:
        """Named cases are also repeated less often."""
        return dataclasses.replace(
            self,
            batches=tuple(cases.batches) or self.batches,
            context=cases.context or self.context,
            prompts=tuple(cases.prompts) or self.prompts,
            repeats=1,
            prefill_steps=min(self.prefill_steps, _CHOSEN_PREFILL_STEPS),
        )

    def decoding(self, batch: int) -> Step:
        return batch, self.context if batch > 1 else self.single_in + self.single_out // 2, 1

    @property
    def lead(self) -> int:
        return min(_LEAD, self.context * 4 // 9)

    def lengths(self, batch: int) -> tuple[int, int]:
        """Of each stream's prompt and output."""
        if batch == 1:
            return self.single_in, self.single_out
        return self.context - self.lead, self.lead * 7 // 4

    def prefilling(self, prompt: int) -> Step:
        return max(1, self.prompts_a_step * self.prompt // prompt), prompt, prompt


GPU_SIZES = Sizes(
    128, 256, 128, 1152, 1024, 8, 24, 4096, 2000, 256, 3, (1, 32, 128, 256), (1024, 4096, 16384)
)
CPU_SIZES = Sizes(32, 64, 8, 144, 256, 2, 4, 1024, 100, 32, 2, (1, 8), (256,))


def for_decoding(harness: Harness) -> Harness:
    """A loose inter-token target lets all of a batch's prompts start at once. Timed steps are unaffected."""
    return harness.with_defaults(itl_slo_ms=10_000)


def measure_floors(harness: Harness, steps: list[Step], on_gpu: bool) -> tuple[str | None, dict[Step, Floor]]:
    """The GPU's name, and the floors. A generic model has none."""
    report = harness.measure(
        "the floor",
        "kvrelay.tools.bench.floor",
        steps=steps,
        on_gpu=on_gpu,
        quantization=harness.settings.quantization,
        fp8_kv=harness.settings.kv_cache_dtype == "fp8",
    )
    return report["device"], {
        step: Floor(**parts) for step, parts in zip(steps, report["floors"], strict=False)
    }


async def obstacle(client: GrpcClient, streams: int, tokens: int) -> str | None:
    """Why the first node cannot run so many streams together, each to `tokens`, if it cannot."""
    status, *_ = await client.nodes()
    async with attach_to(join_address(status.host, status.port)) as driver:
        node, blocks = driver.info, status.blocks.total
    sizes = CacheSizes(groups_of(node.layout), node.layout.block_size)
    needed = (streams - 1) * sizes.blocks_held(tokens) + sizes.blocks_for(tokens)
    if tokens > node.max_model_len:
        return f"it needs {tokens:,} tokens a sequence, and --max-model-len is {node.max_model_len:,}"
    if streams > node.max_num_seqs:
        return f"--max-num-seqs is {node.max_num_seqs:,}"
    return f"it needs {needed:,} KV blocks, and the pool has {blocks:,}" if needed > blocks else None


def _against(floor: Floor | None, figure: Figure, tokens: int, experts: float | None = None) -> Figure:
    """`tokens` is a decoding step's. By default they use as many experts as they can."""
    if floor:
        experts = floor.most_experts if experts is None else experts
        figure.floor = tokens / floor.seconds(experts)
        figure.details["of_copy_floor"] = figure.value * floor.copy_seconds(experts) / tokens
    return figure


async def decode_alone(client: GrpcClient, sizes: Sizes, floor: Floor | None) -> Figure:
    outputs = [_WARM_UP_TOKENS] + [sizes.single_out] * sizes.repeats
    requests = [client.request(sizes.single_in, output) for output in outputs]
    timings = (await client.send_all(requests, concurrency=1))[1:]
    rates = [(sizes.single_out - 1) / (each.arrivals[-1] - each.arrivals[0]) for each in timings]
    first_token = statistics.median(each.first_token_seconds for each in timings)
    figure = Figure(
        "decode_alone",
        f"Decode, batch 1, {sizes.single_in} in, {sizes.single_out} out",
        statistics.median(rates),
        "tokens/s",
        details={"runs": rates, "first_token_ms": first_token * 1000},
    )
    return _against(floor, figure, 1)


async def _watch_experts(node: NodeDriver, sending: asyncio.Future[list[Timing]]) -> dict[float, ExpertUse]:
    """The node's kernels count the experts that they read. This is their count at many moments."""
    samples = {}
    while not sending.done():
        asked_at = time.perf_counter()
        samples[asked_at] = (await node.call("GetBlockStatus")).expert_use
        await asyncio.wait([sending], timeout=_EXPERT_SAMPLE_SECONDS)
    return samples


def _experts_a_layer(samples: dict[float, ExpertUse], timings: list[Timing]) -> float:
    """While every stream was decoding. The device is up to two steps ahead of the client."""
    start, end = max(each.arrivals[0] for each in timings), min(each.arrivals[-3] for each in timings)
    uses = [use for moment, use in samples.items() if start < moment < end]
    if not uses or uses[0].layers_run == uses[-1].layers_run:
        raise BenchError("the streams ended too soon for their experts to be counted. Raise --context.")
    return (uses[-1].experts_read - uses[0].experts_read) / (uses[-1].layers_run - uses[0].layers_run)


async def decode_batch(
    client: GrpcClient,
    sizes: Sizes,
    floor: Floor | None,
    batch: int = 0,
    sampled: bool = False,
    models: Sequence[str] = (),
) -> Figure:
    """Times the stretch in which every stream is decoding and their mean context passes the given one.

    The streams take turns at the LoRA adapters that `models` names.
    """
    batch, context, lead = batch or sizes.batch, sizes.context, sizes.lead
    reach, experts = min(_REACH, context // 18), None
    for _ in range(_BATCH_TRIES):
        requests = [client.request(*sizes.lengths(batch)) for _ in range(batch)]
        for request, model in zip(requests, itertools.cycle(models)):
            request.model = model
        for request in requests if sampled else ():
            request.sampling.MergeFrom(type(request.sampling)(**_SAMPLED))
        if floor and floor.expert_bytes:
            (node,) = await client.nodes()
            async with attach_to(join_address(node.host, node.port)) as driver:
                sending = asyncio.ensure_future(client.send_all(requests, concurrency=batch))
                samples = await _watch_experts(driver, sending)
            timings = await sending
        else:
            samples, timings = {}, await client.send_all(requests, concurrency=batch)
        arrivals = sorted(arrival for timing in timings for arrival in timing.arrivals)
        stretch = np.array(arrivals[batch * (lead - reach) : batch * (lead + reach)])
        if all(timing.arrivals[0] < stretch[0] and timing.arrivals[-1] > stretch[-1] for timing in timings):
            break
    else:
        raise BenchError(f"{batch} streams did not decode together. Raise --max-num-seqs or --kv-blocks.")
    # Tokens come in bursts, so a line fitted to all of them is more accurate than the two ends.
    seconds_a_token = np.polyfit(np.arange(len(stretch)), stretch - stretch[0], 1)[0]
    figure = Figure(
        "decode_batch" + (f"_{batch}" if batch != sizes.batch else "") + ("_sampled" if sampled else ""),
        f"Decode, {batch} x {context:,} context" + (", top-k and top-p" if sampled else ""),
        float(1 / seconds_a_token),
        "tokens/s",
        details=dict(_SAMPLED) if sampled else {},
    )
    if samples:
        figure.details["experts_a_layer"] = experts = _experts_a_layer(samples, timings)
    return _against(floor, figure, batch, experts)


async def prefill(client: GrpcClient, sizes: Sizes, floor: Floor | None, prompt: int = 0) -> Figure:
    """From the first prompt sent to the last one's token, with enough waiting to fill every step."""
    together, prompt, _ = sizes.prefilling(prompt or sizes.prompt)
    concurrency = 8 * together
    prompts = max(1, sizes.prefill_steps * sizes.prompts_a_step * sizes.prompt // prompt)
    await client.send_all([client.request(prompt, 1) for _ in range(together)], concurrency)
    timings = await client.send_all([client.request(prompt, 1) for _ in range(prompts)], concurrency)
    has_prompt_node = any(node.role == "prompt" for node in await client.nodes())
    if has_prompt_node and not all(timing.route.prompt_node for timing in timings):
        raise BenchError("a prompt did not run on the prompt node.")
    seconds = max(timing.arrivals[0] for timing in timings) - min(timing.sent_at for timing in timings)
    return Figure(
        "prefill" + (f"_{prompt}" if prompt != sizes.prompt else ""),
        f"Prefill, {prompt:,}-token prompts",
        prompts * prompt / seconds,
        "tokens/s",
        # A quantised prefill is bound by arithmetic for which there is no plain measure.
        together * prompt / floor.seconds(floor.most_experts) if floor and floor.gemm_seconds else None,
    )


async def kv_share(client: GrpcClient) -> Figure:
    (node,) = await client.idle_nodes()
    memory = node.memory
    return Figure(
        "kv_share",
        "KV pool, of the memory that the weights leave",
        100 * memory.kv_pool / (memory.total - memory.weights),
        "%",
        details={"total": memory.total, "weights": memory.weights, "kv_pool": memory.kv_pool},
    )


async def memory_growth(client: GrpcClient, sizes: Sizes, coordinator_pid: int) -> Figure:
    """Growth over split requests of mixed lengths. Half as many are sent first, to warm the caches."""

    async def held_after(count: int) -> dict[str, int]:
        lengths = ((sizes.memory_prompt // 4 * (1 + number % 7), 2 + number % 11) for number in range(count))
        await client.send_all([client.request(*each) for each in lengths], concurrency=sizes.batch)
        nodes = await client.idle_nodes()
        pids = {"coordinator": coordinator_pid, **{node.id: node.pid for node in nodes}}
        held = {f"{name} host": psutil.Process(pid).memory_info().rss for name, pid in pids.items()}
        return held | {f"{node.id} device": node.memory.held for node in nodes}

    before, after = await held_after(sizes.memory_requests // 2), await held_after(sizes.memory_requests)
    growth = {name: (after[name] - before[name]) / 2**20 for name in before}
    return Figure(
        "memory_growth",
        f"Most that a node's device memory grew over {sizes.memory_requests:,} requests",
        max(mebibytes for name, mebibytes in growth.items() if name.endswith("device")),
        "MiB",
        details={"growth_mib": growth},
    )
