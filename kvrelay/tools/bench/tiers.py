"""One node with a host tier and then without: documents asked about again, agents, and no reuse."""

from __future__ import annotations

import asyncio
import contextlib
import math
import statistics
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import torch

from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.bench.load import agents_figure
from kvrelay.tools.harness import Harness
from kvrelay.tools.loadgen.agents import AgentLoad, Agents
from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.loadgen.http_client import BodyOptions, HttpClient, connect_http
from kvrelay.tools.loadgen.summary import Summary, Targets
from kvrelay.tools.loadgen.timing import BenchError, Timing, require_success
from kvrelay.tools.loadgen.workload import Prompts, Workload
from kvrelay.tools.traces import TraceRequest
from kvrelay_proto.v1 import admin_pb2
from node_runtime.settings import HEARTBEAT_SECONDS

# The documents are this many times the pool.
_DOCUMENTS_TO_POOL = 1.14
_ASKED_IN_POOL = 9
# A tier that has not grown for so long has all that it wants.
_GROWTH_SECONDS = 1.5
_COPY_BYTES = 256 << 20


@dataclass(frozen=True, slots=True)
class TierLoad:
    # The pool for the documents, and that for the other loads, unless --kv-blocks is given.
    document_blocks: int
    agent_blocks: int
    host_cache_gib: float  # unless --host-cache-gib is given
    document: int
    question: int
    turns: int
    added: int
    output: int
    pause_seconds: float
    new_prompt: int  # in the load with no reuse
    new_users: int
    new_rounds: int


# The documents' pool is about what Llama-3.1-8B leaves of an H100.
GPU_LOAD = TierLoad(27_500, 8192, 32, 16_000, 32, 2, 256, 64, 0.2, 4096, 16, 4)
CPU_LOAD = TierLoad(64, 64, 0.25, 240, 8, 2, 16, 8, 0.01, 128, 4, 4)


class NodeUnderTest:
    def __init__(self, harness: Harness, load: TierLoad, client: GrpcClient, http: HttpClient) -> None:
        self._harness, self._load, self._client, self._http = harness, load, client, http
        self._options = BodyOptions(client.vocab_size)
        self._targets = Targets(harness.settings.ttft_slo_ms, harness.settings.itl_slo_ms)

    async def documents(self) -> list[Figure]:
        load, http, prompts = self._load, self._http, Prompts(self._client.vocab_size)
        count = math.ceil(_DOCUMENTS_TO_POOL * await self._pool_tokens() / load.document)
        documents = [prompts.token_ids(TraceRequest(0.0, load.document, 1)) for _ in range(count)]
        self._harness.announce("asking about documents", 3 * count + _ASKED_IN_POOL + 1)

        async def ask(document: list[int]) -> Timing:
            question = prompts.token_ids(TraceRequest(0.0, load.question, 1))
            require_success([timing := await http.send(http.body(document + question, 1, {}))])
            return timing

        for document in documents:
            await ask(document)
        waited = await self._until_pinned()
        laps = [await ask(document) for document in documents * 2]
        in_pool = [await ask(documents[-1]) for _ in range(_ASKED_IN_POOL + 1)][1:]
        if min(each.cached_tokens or 0 for each in laps) < load.document // 2:
            raise BenchError("a document was computed again. Raise --host-cache-gib, or lower --kv-blocks.")
        (node,) = await self._settled_nodes()
        if not node.host_cache.loaded_bytes:
            raise BenchError("no document was loaded from the host tier.")
        times, rate = _first_tokens_ms(laps), node.host_cache.load_bytes_per_second
        what = f"{load.document:,}-token document"
        return [
            Figure(
                "document_again",
                f"First token for a {what} of {count} asked about in turn, at worst",
                max(times),
                "ms",
                details={
                    "median": statistics.median(times),
                    "host_tokens": node.host_cache.hit_tokens,
                    "waited_for_pinning_s": waited,
                },
                curves={"first_token_ms": times},
            ),
            Figure(
                "document_in_pool",
                f"First token for a {what} that is in the pool",
                statistics.median(_first_tokens_ms(in_pool)),
                "ms",
            ),
            Figure(
                "host_load",
                "Loading from the host tier",
                rate / 1e9,
                "GB/s",
                _plain_copy_rate(node.device) / 1e9,
            ),
        ]

    async def agents(self) -> Figure:
        """Their histories total twice the pool."""
        load = self._load
        count = math.ceil(2 * await self._pool_tokens() / load.document)
        agents = AgentLoad(count, load.turns, load.document, load.added, load.output, load.pause_seconds)
        self._harness.announce("running agents", count * (1 + load.turns))
        running = Agents(self._http, agents, self._options)
        await running.first_turns()
        waited = await self._until_pinned()
        trial = await running.further_turns()
        require_success(trial.timings)
        figure = agents_figure(agents, trial, self._targets)
        figure.details["waited_for_pinning_s"] = waited
        return figure

    async def no_reuse(self) -> Figure:
        """Run it on a full pool, so that each new block evicts one."""
        load = self._load
        requests = [TraceRequest(0.0, load.new_prompt, load.question)] * (load.new_users * load.new_rounds)
        self._harness.announce("sending new prompts", len(requests))
        trial = await self._http.run(Workload(requests, load.new_users), self._options)
        require_success(trial.timings)
        description = f"Prompts of {load.new_prompt:,} tokens with no reuse"
        return Figure(
            "no_reuse",
            description,
            Summary(trial, self._targets).details()["prompt_tokens_per_s"],
            "tokens/s",
        )

    async def _pool_tokens(self) -> int:
        (node,) = await self._client.nodes()
        return node.blocks.total * node.blocks.size

    async def _until_pinned(self) -> float:
        """A tier pins its memory once, and kernel launches wait meanwhile. Returns the seconds waited."""
        began, allocated = time.perf_counter(), -1
        while True:
            (node,) = await self._client.nodes()
            tier = node.host_cache
            if node.device == "cpu" or tier.allocated_bytes in (allocated, tier.total_bytes):
                return time.perf_counter() - began
            allocated = tier.allocated_bytes
            await asyncio.sleep(_GROWTH_SECONDS)

    async def _settled_nodes(self) -> list[admin_pb2.NodeStatus]:
        await asyncio.sleep(2 * HEARTBEAT_SECONDS)
        return await self._client.nodes()


@contextlib.asynccontextmanager
async def start_node(
    harness: Harness, load: TierLoad, blocks: int, has_tier: bool = True
) -> AsyncIterator[NodeUnderTest]:
    harness = harness.with_defaults(kv_blocks=blocks, host_cache_gib=load.host_cache_gib)
    harness = harness if has_tier else harness.changed(host_cache_gib=0)
    async with (
        harness.one_node() as (client, cluster, _),
        connect_http(cluster.url, None, cluster.access, keep_alive=True) as http,
    ):
        http.on_finish = harness.on_finish
        yield NodeUnderTest(harness, load, client, http)


async def figures(harness: Harness, load: TierLoad) -> AsyncIterator[Figure]:
    async with contextlib.AsyncExitStack() as stack:
        node = await stack.enter_async_context(start_node(harness, load, load.document_blocks))
        for figure in await node.documents():
            yield figure
        if load.agent_blocks != load.document_blocks and not harness.settings.kv_blocks:
            await stack.aclose()
            node = await stack.enter_async_context(start_node(harness, load, load.agent_blocks))
        with_tier = [await node.agents(), await node.no_reuse()]
    async with start_node(harness, load, load.agent_blocks, has_tier=False) as node:
        for figure, without in zip(with_tier, [await node.agents(), await node.no_reuse()], strict=True):
            figure.details |= {"without_the_tier": without.value, "times_that": figure.value / without.value}
            yield figure


def _first_tokens_ms(timings: list[Timing]) -> list[float]:
    return [each.first_token_seconds * 1000 for each in timings]


def _plain_copy_rate(device: str) -> float:
    """Bytes a second, from one piece of pinned memory to the device."""
    source = torch.ones(_COPY_BYTES, dtype=torch.uint8, pin_memory=device != "cpu")
    target, rates = torch.zeros(_COPY_BYTES, dtype=torch.uint8, device=device), []
    for _ in range(5):
        began = time.perf_counter()
        target.copy_(source)
        rates.append(_COPY_BYTES / (time.perf_counter() - began))
    return statistics.median(rates)
