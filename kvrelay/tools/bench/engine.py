"""Decoding, prefill and memory, each measured while its node has the device to itself."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil

from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.harness import Harness
from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.loadgen.timing import BenchError

# A step's number of sequences, the context length of each, and the new tokens of each.
Step = tuple[int, int, int]

_SAMPLED: dict[str, Any] = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
# A batch is timed over this many steps on each side of its context, and starts this many before it.
_REACH, _LEAD = 48, 112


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
    # What the table measures. They include `batch` and `prompt`.
    batches: tuple[int, ...]
    prompts: tuple[int, ...]

    @property
    def single_step(self) -> Step:
        return 1, self.single_in + self.single_out // 2, 1

    def decoding(self, batch: int) -> Step:
        return batch, self.context, 1

    def prefilling(self, prompt: int) -> Step:
        return max(1, self.prompts_a_step * self.prompt // prompt), prompt, prompt


GPU_SIZES = Sizes(128, 256, 128, 1152, 1024, 8, 24, 4096, 2000, 256, 3, (32, 128, 256), (1024, 4096, 16384))
CPU_SIZES = Sizes(32, 64, 8, 144, 256, 2, 4, 1024, 100, 32, 2, (8,), (256,))


def for_decoding(harness: Harness) -> Harness:
    """A loose inter-token target lets all of a batch's prompts start at once. Timed steps are unaffected."""
    return harness.with_defaults(itl_slo_ms=10_000)


async def decode_alone(client: GrpcClient, sizes: Sizes, floor_seconds: float | None) -> Figure:
    requests = [client.request(sizes.single_in, sizes.single_out) for _ in range(1 + sizes.repeats)]
    timings = (await client.send_all(requests, concurrency=1))[1:]
    rates = [(sizes.single_out - 1) / (each.arrivals[-1] - each.arrivals[0]) for each in timings]
    first_token = statistics.median(each.first_token_seconds for each in timings)
    return Figure(
        "decode_alone",
        f"Decode, batch 1, {sizes.single_in} in, {sizes.single_out} out",
        statistics.median(rates),
        "tokens/s",
        floor_seconds and 1 / floor_seconds,
        {"runs": rates, "first_token_ms": first_token * 1000},
    )


async def decode_batch(
    client: GrpcClient, sizes: Sizes, floor_seconds: float | None, batch: int = 0, sampled: bool = False
) -> Figure:
    """Times the stretch in which every stream is decoding and their mean context passes the given one."""
    batch, context = batch or sizes.batch, sizes.context
    lead, reach = min(_LEAD, context * 4 // 9), min(_REACH, context // 18)
    requests = [client.request(context - lead, lead * 7 // 4) for _ in range(batch)]
    for request in requests if sampled else ():
        request.sampling.MergeFrom(type(request.sampling)(**_SAMPLED))
    timings = await client.send_all(requests, concurrency=batch)
    arrivals = sorted(arrival for timing in timings for arrival in timing.arrivals)
    stretch = np.array(arrivals[batch * (lead - reach) : batch * (lead + reach)])
    if not all(timing.arrivals[0] < stretch[0] and timing.arrivals[-1] > stretch[-1] for timing in timings):
        raise BenchError(f"{batch} streams did not decode together. Raise --max-num-seqs or --kv-blocks.")
    # Tokens come in bursts, so a line fitted to all of them is more accurate than the two ends.
    seconds_a_token = np.polyfit(np.arange(len(stretch)), stretch - stretch[0], 1)[0]
    return Figure(
        "decode_batch" + (f"_{batch}" if batch != sizes.batch else "") + ("_sampled" if sampled else ""),
        f"Decode, {batch} x {context:,} context" + (", top-k and top-p" if sampled else ""),
        float(1 / seconds_a_token),
        "tokens/s",
        floor_seconds and batch / floor_seconds,
        dict(_SAMPLED) if sampled else {},
    )


async def prefill(client: GrpcClient, sizes: Sizes, floor_seconds: float | None, prompt: int = 0) -> Figure:
    """From the first prompt sent to the last one's token, with enough waiting to fill every step."""
    together, prompt, _ = sizes.prefilling(prompt or sizes.prompt)
    concurrency, prompts = 8 * together, sizes.prefill_steps * sizes.prompts_a_step * sizes.prompt // prompt
    await client.send_all([client.request(prompt, 1) for _ in range(together)], concurrency)
    timings = await client.send_all([client.request(prompt, 1) for _ in range(prompts)], concurrency)
    if not all(timing.route.prompt_node for timing in timings):
        raise BenchError("a prompt did not run on the prompt node.")
    seconds = max(timing.arrivals[0] for timing in timings) - min(timing.sent_at for timing in timings)
    return Figure(
        "prefill" + (f"_{prompt}" if prompt != sizes.prompt else ""),
        f"Prefill, {prompt:,}-token prompts",
        prompts * prompt / seconds,
        "tokens/s",
        floor_seconds and together * prompt / floor_seconds,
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
