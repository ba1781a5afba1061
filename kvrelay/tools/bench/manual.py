"""LLMEngine's manual decoding against the automatic path, on the same nodes."""

from __future__ import annotations

import asyncio
import itertools
import statistics
import time

from kvrelay.adapters.llm_engine import INVALID_ID, ClusterInfo, LLMEngine, LLMException, LLMReq
from kvrelay.tools.bench.engine import Sizes
from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.bench.handoff import blocks_for
from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.loadgen.timing import BenchError
from kvrelay_common.rpc import join_address
from kvrelay_proto.v1 import admin_pb2

_BATCH = 8
_PROMPT_CLUSTER, _DECODER_CLUSTER = 1, 2


async def manual_decoding(client: GrpcClient, sizes: Sizes) -> list[Figure]:
    """The three kinds of run take turns, after one round that warms up."""
    nodes = {node.role: node for node in await client.idle_nodes()}
    runs: dict[str, list[float]] = {"automatic": [], "manual": [], "manual_alone": []}
    spare = 2 * nodes["decode"].blocks.size  # a node does not step ahead into a quota's last blocks
    blocks = await blocks_for(nodes["decode"], sizes.single_in + sizes.single_out + spare)
    try:
        with LLMEngine(_PROMPT_CLUSTER) as prompter, LLMEngine(_DECODER_CLUSTER) as decoder:
            prompter.llm_engine_initialize(None, _options("Prompt", nodes["prompt"], blocks))
            decoder.llm_engine_initialize(None, _options("Decoder", nodes["decode"], blocks))
            peer = ClusterInfo(_PROMPT_CLUSTER, remote_ip_infos=prompter.listen_ip_infos)
            if failure := decoder.link_clusters([peer])[0]:
                raise BenchError(f"the engines did not link: {failure!s}.")
            req_ids = itertools.count()
            for _ in range(1 + sizes.repeats):
                runs["automatic"].append(await _automatic_rate(client, sizes))
                for kind, count in (("manual", _BATCH), ("manual_alone", 1)):
                    prompts = {next(req_ids): client.prompt(sizes.single_in) for _ in range(count)}
                    rate = await asyncio.to_thread(_manual_rate, prompter, decoder, prompts, sizes.single_out)
                    runs[kind].append(rate)
                    client.on_finish()
    except LLMException as error:
        raise BenchError(str(error)) from None
    runs = {kind: rates[1:] for kind, rates in runs.items()}
    automatic, manual, alone = map(statistics.median, runs.values())
    shape = f"{sizes.single_in} in, {sizes.single_out} out"
    return [
        Figure(
            "manual_decode",
            f"LLMEngine's decode, batch {_BATCH}, {shape}, against the automatic path",
            manual,
            "tokens/s",
            automatic,
            {
                "runs": runs["manual"],
                "automatic_runs": runs["automatic"],
                "extra_ms_a_step": 1000 * _BATCH * (1 / manual - 1 / automatic),
            },
        ),
        Figure(
            "manual_batching",
            f"LLMEngine's decode, batch {_BATCH} against batch 1, {shape}",
            manual / alone,
            "times",
            details={"batch_1_runs": runs["manual_alone"]},
        ),
    ]


def _options(role: str, node: admin_pb2.NodeStatus, blocks_each: int) -> dict[str, object]:
    return {
        "llm.Role": role,
        "llm.batch_mode": "manual",
        "llm.PagedAttentionMaxSeqsNum": _BATCH,
        "llm.PagedAttentionBlocksNum": _BATCH * blocks_each,
        "kvrelay.Batches": 1,
        "kvrelay.Node": join_address(node.host, node.port),
    }


async def _automatic_rate(client: GrpcClient, sizes: Sizes) -> float:
    """Counts only the stretch in which every stream is decoding."""
    requests = [client.request(sizes.single_in, sizes.single_out) for _ in range(_BATCH)]
    timings = await client.send_all(requests, concurrency=_BATCH)
    began, ended = max(each.arrivals[0] for each in timings), min(each.arrivals[-1] for each in timings)
    stretches = [[arrival for arrival in each.arrivals if began <= arrival <= ended] for each in timings]
    if any(len(set(stretch)) < 2 for stretch in stretches):
        raise BenchError(f"{_BATCH} streams did not decode together. Raise --max-num-seqs or --kv-blocks.")
    return sum((len(each) - each.count(each[0])) / (each[-1] - each[0]) for each in stretches)


def _manual_rate(prompter: LLMEngine, decoder: LLMEngine, prompts: dict[int, list[int]], count: int) -> float:
    reqs, idle = [LLMReq(req_id) for req_id in prompts], _BATCH - len(prompts)
    tokens = prompter.run_prompt(reqs, list(prompts.values())).token_ids + [0] * idle
    for index, req in enumerate(reqs):
        decoder.pull_kv(req)
        decoder.merge_kv(req.req_id, index)
    slots = [*prompts, *[INVALID_ID] * idle]
    began = time.perf_counter()
    for _ in range(count - 1):
        tokens = decoder.run_decoder(slots, tokens).token_ids
    seconds = time.perf_counter() - began
    for req in reqs:
        decoder.llm_req_complete(req)
    return len(reqs) * (count - 1) / seconds
