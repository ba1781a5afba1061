"""What is left of a hand-off once its prefill has ended, when chunks are pulled as they are computed."""

from __future__ import annotations

import asyncio
import statistics
from dataclasses import dataclass

from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.loadgen.timing import BenchError
from kvrelay.tools.node_driver import NodeDriver, attach_to
from kvrelay_common.rpc import join_address
from kvrelay_proto.layout import block_bytes
from kvrelay_proto.v1 import node_pb2

GPU_TOKENS = 8192
# The first run opens connections and touches memory for the first time.
_WARM_UPS = 1


@dataclass(frozen=True, slots=True)
class _Run:
    prefill_ms: float
    left_ms: float
    pulled: node_pb2.PullKvReply


async def handoff_left(client: GrpcClient, tokens: int, repeats: int = 5) -> Figure:
    """From the prefill's last step landing to the KV being confirmed and merged, by the nodes' own clocks.

    The cluster has a node of each role, both on one host, and is otherwise idle.
    """
    nodes = {node.role: node for node in await client.nodes()}
    if not {"prompt", "decode"} <= nodes.keys() or nodes["prompt"].host != nodes["decode"].host:
        raise BenchError("timing a hand-off needs a prompt node and a decode node on one host.")
    lender, taker = (join_address(nodes[role].host, nodes[role].port) for role in ("prompt", "decode"))
    runs = []
    async with attach_to(lender) as source, attach_to(taker) as reader:
        await reader.link(source)
        for number in range(_WARM_UPS + repeats):
            runs.append(await _hand_off(source, reader, number, client.prompt(tokens)))
            client.on_answer()
    del runs[:_WARM_UPS]
    left_ms = statistics.median(run.left_ms for run in runs)
    prefill_ms = statistics.median(run.prefill_ms for run in runs)
    pulled = runs[-1].pulled
    return Figure(
        "handoff_left",
        f"Hand-off left after a prefill of {tokens:,} tokens, by {pulled.transport}",
        left_ms,
        "ms",
        details={
            "runs": [run.left_ms for run in runs],
            "prefill_ms": prefill_ms,
            "of_prefill": left_ms / prefill_ms,
            "transport": pulled.transport,
            "kv_bytes": pulled.kv_bytes,
            "copy_and_confirm_ms": statistics.median(run.pulled.transfer_ms for run in runs),
        },
    )


async def _hand_off(source: NodeDriver, reader: NodeDriver, number: int, token_ids: list[int]) -> _Run:
    """The coordinator's calls, in its order."""
    prompt, staging, lent = node_pb2.Prompt(token_ids=token_ids), reader.ticket(number), source.ticket(number)
    await reader.call("ReserveKv", ticket=staging, prompt=prompt)
    await source.call("RunPrompt", ticket=lent, prompt=prompt, sampling={"max_tokens": 2}, lend=True)
    pulled, merged = await asyncio.gather(
        reader.call("PullKv", ticket=staging, source=lent),
        reader.call("MergeKv", ticket=staging, after_pull=True),
    )
    await source.next_token(number)
    await reader.call("CompleteRequest", ticket=staging)
    prefill, layout = source.last_prefill, reader.info.layout
    blocks = -(-len(token_ids) // layout.block_size)
    expected = blocks * block_bytes(layout) * layout.kv_heads // layout.head_count
    if (prefill.computed_tokens, pulled.kv_bytes) != (len(token_ids), expected):
        raise BenchError(
            f"{prefill.computed_tokens} tokens of {len(token_ids)} were computed, and "
            f"{pulled.kv_bytes} bytes of {expected} were received."
        )
    if not (prefill.ended_at and merged.merged_at):
        raise BenchError("these nodes do not say when a prefill and a merge end. Use the native back end.")
    return _Run(prefill.prefill_ms, (merged.merged_at - prefill.ended_at) * 1000, pulled)
