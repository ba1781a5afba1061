"""Decoding, prefill, hand-off and memory, each measured while its node has the device to itself."""

from __future__ import annotations

import asyncio
import itertools
import statistics
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil

from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.harness import Harness
from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.loadgen.timing import BenchError
from kvrelay.tools.node_driver import NodeDriver, attach_to
from kvrelay_common.rpc import join_address
from kvrelay_proto.v1 import node_pb2

# Sequences, the context of each, and its new tokens.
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
    soak_requests: int
    soak_prompt: int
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


def for_decoding(stage: Harness) -> Harness:
    """A loose target lets a batch's prompts in at once. It has no effect on the steps that are timed."""
    return stage.with_defaults(itl_slo_ms=10_000)


async def decode_alone(client: GrpcClient, sizes: Sizes, floor_seconds: float | None) -> Figure:
    requests = [client.request(sizes.single_in, sizes.single_out) for _ in range(1 + sizes.repeats)]
    timings = (await client.time_all(requests, at_once=1))[1:]
    rates = [(sizes.single_out - 1) / (each.arrivals[-1] - each.arrivals[0]) for each in timings]
    first_token = statistics.median(each.arrivals[0] - each.sent_at for each in timings)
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
    timings = await client.time_all(requests, at_once=batch)
    arrivals = sorted(arrival for timing in timings for arrival in timing.arrivals)
    stretch = np.array(arrivals[batch * (lead - reach) : batch * (lead + reach)])
    if not all(timing.arrivals[0] < stretch[0] and timing.arrivals[-1] > stretch[-1] for timing in timings):
        raise BenchError(f"{batch} streams did not decode together. Raise --max-num-seqs or --kv-blocks.")
    # Tokens come in bursts, so a line through all of them is surer than the two ends.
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
    at_once, prompts = 8 * together, sizes.prefill_steps * sizes.prompts_a_step * sizes.prompt // prompt
    await client.time_all([client.request(prompt, 1) for _ in range(together)], at_once)
    timings = await client.time_all([client.request(prompt, 1) for _ in range(prompts)], at_once)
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


async def handoff(client: GrpcClient, sizes: Sizes) -> list[Figure]:
    """PullKv and MergeKv of prompts that have been computed, so that no part of the copy is hidden.

    Most of the time is threads waking up, which takes far longer on cores that have been idle.
    """
    nodes = {node.role: node for node in await client.nodes()}
    lender, taker = (join_address(nodes[role].host, nodes[role].port) for role in ("prompt", "decode"))
    count, numbers, figures = 1 + 3 * sizes.repeats, itertools.count(), []
    # As a manual client, so that the first prompts are still lent when the last has been computed.
    quota = node_pb2.ManualClient(blocks=count * -(-sizes.handoff // nodes["prompt"].blocks.size))
    async with attach_to(lender, quota) as source, attach_to(taker) as reader:
        await reader.link(source)
        for name, manner, pause in (
            ("handoff", "one after another", 0),
            ("handoff_idle", "on idle nodes", 0.1),
        ):
            lent = [await _lend(client, source, reader, next(numbers), sizes.handoff) for _ in range(count)]
            times = []
            for number in lent:
                await asyncio.sleep(pause)
                began = time.perf_counter()
                pulled, _ = await asyncio.gather(  # together, as the coordinator sends them
                    reader.call("PullKv", ticket=reader.ticket(number), source=source.ticket(number)),
                    reader.call("MergeKv", ticket=reader.ticket(number), after_pull=True),
                )
                times.append((time.perf_counter() - began) * 1000)
            for number in lent:
                await reader.call("CompleteRequest", ticket=reader.ticket(number))
            details = {
                "runs": times[1:],
                "kv_bytes": pulled.kv_bytes,
                "copy_and_confirm_ms": pulled.transfer_ms,
            }
            description = f"Pull and merge of {sizes.handoff:,} tokens by {pulled.transport}, {manner}"
            figures.append(Figure(name, description, statistics.median(times[1:]), "ms", details=details))
    return figures


async def _lend(client: GrpcClient, source: NodeDriver, reader: NodeDriver, number: int, tokens: int) -> int:
    prompt = node_pb2.Prompt(token_ids=client.prompt(tokens))
    if (await reader.call("ReserveKv", ticket=reader.ticket(number), prompt=prompt)).cached_tokens:
        raise BenchError("the decode node had some of the prompt cached.")
    await source.call(
        "RunPrompt", ticket=source.ticket(number), prompt=prompt, sampling={"max_tokens": 2}, lend=True
    )
    await source.next_token(number)
    client.on_answer()
    return number


async def kv_share(client: GrpcClient) -> Figure:
    (node,) = await client.nodes()
    memory = node.memory
    return Figure(
        "kv_share",
        "KV pool, of the memory that the weights leave",
        100 * memory.kv_pool / (memory.total - memory.weights),
        "%",
        details={"total": memory.total, "weights": memory.weights, "kv_pool": memory.kv_pool},
    )


async def memory_growth(client: GrpcClient, sizes: Sizes, coordinator_pid: int) -> Figure:
    """Over split requests of mixed lengths, after half as many again have warmed the caches."""

    async def held_after(count: int) -> dict[str, int]:
        lengths = ((sizes.soak_prompt // 4 * (1 + number % 7), 2 + number % 11) for number in range(count))
        await client.time_all([client.request(*each) for each in lengths], at_once=sizes.batch)
        nodes = await client.nodes()
        pids = {"coordinator": coordinator_pid, **{node.id: node.pid for node in nodes}}
        held = {f"{name} host": psutil.Process(pid).memory_info().rss for name, pid in pids.items()}
        return held | {f"{node.id} device": node.memory.held for node in nodes}

    before, after = await held_after(sizes.soak_requests // 2), await held_after(sizes.soak_requests)
    growth = {name: (after[name] - before[name]) / 2**20 for name in before}
    return Figure(
        "memory_growth",
        f"Most that a node's device memory grew over {sizes.soak_requests:,} requests",
        max(mebibytes for name, mebibytes in growth.items() if name.endswith("device")),
        "MiB",
        details={"growth_mib": growth},
    )
