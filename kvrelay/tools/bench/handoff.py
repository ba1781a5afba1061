"""The `handoff`, `tcp` and `caches` suites: a whole KV transfer, and the part that outlasts its prefill."""

from __future__ import annotations

import asyncio
import itertools
import json
import statistics
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from kvrelay.tools.bench.engine import Sizes
from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.harness import Harness
from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.loadgen.timing import BenchError
from kvrelay.tools.node_driver import NodeDriver, attach_to
from kvrelay_common.cache_sizes import CacheSizes
from kvrelay_common.rpc import join_address
from kvrelay_proto.layout import groups_of, hand_off_bytes
from kvrelay_proto.v1 import admin_pb2, node_pb2

GPU_TOKENS = 8192
# The first run opens connections and touches memory for the first time.
_WARM_UPS = 1

# A preset for each kind of cache. It is narrowed to fit a card twice, but keeps all its layers and heads, so
# that its cache has the published size.
_NARROWED = {"hidden_size": 1024, "intermediate_size": 1024}
_FEW_EXPERTS = _NARROWED | {"n_routed_experts": 4, "moe_intermediate_size": 256}
_GLM_5 = {"model_type": "glm_moe_dsa", "architectures": ["GlmMoeDsaForCausalLM"], "num_hidden_layers": 78}
CACHES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "full": ("Llama-3.1-8B", "llama-3.1-8b", _NARROWED),
    "window": ("Gemma-3-27B", "gemma-3-27b", _NARROWED),
    "latent": ("GLM-4.7-Flash", "glm-4.7-flash", _FEW_EXPERTS),
    "indexer": ("GLM-5", "glm-4.7-flash", _FEW_EXPERTS | _GLM_5),
    "state": ("Qwen3.5-27B", "qwen3.5-27b", _NARROWED),
}


@dataclass(frozen=True, slots=True)
class _Run:
    prefill_ms: float
    left_ms: float
    pulled: node_pb2.PullKvReply


async def pull_and_merge(client: GrpcClient, sizes: Sizes) -> list[Figure]:
    """PullKv and MergeKv of prompts that have been computed, so that no part of the copy is hidden.

    Most of the time is threads waking up, which takes far longer on cores that have been idle.
    """
    nodes = {node.role: node for node in await client.idle_nodes()}
    count, numbers, figures = 1 + 3 * sizes.repeats, itertools.count(), []
    # As a manual client, so that the first prompts are still held when the last has been computed.
    blocks = await blocks_for(nodes["prompt"], sizes.handoff)
    quota = node_pb2.ManualClient(blocks=count * blocks)
    async with (
        attach_to(_address(nodes["prompt"]), quota) as sender,
        attach_to(_address(nodes["decode"])) as receiver,
    ):
        await receiver.link(sender)
        for name, manner, pause in (
            ("handoff", "one after another", 0),
            ("handoff_idle", "on idle nodes", 0.1),
        ):
            prefilled = [
                await _prefill(client, sender, receiver, next(numbers), sizes.handoff) for _ in range(count)
            ]
            times = []
            for number in prefilled:
                await asyncio.sleep(pause)
                began = time.perf_counter()
                pulled, _ = await asyncio.gather(  # together, as the coordinator sends them
                    receiver.call("PullKv", ticket=receiver.ticket(number), source=sender.ticket(number)),
                    receiver.call("MergeKv", ticket=receiver.ticket(number), after_pull=True),
                )
                times.append((time.perf_counter() - began) * 1000)
            for number in prefilled:
                await receiver.call("CompleteRequest", ticket=receiver.ticket(number))
            details = {
                "runs": times[1:],
                "kv_bytes": pulled.kv_bytes,
                "copy_and_confirm_ms": pulled.transfer_ms,
            }
            description = f"Pull and merge of {sizes.handoff:,} tokens by {pulled.transport}, {manner}"
            figures.append(Figure(name, description, statistics.median(times[1:]), "ms", details=details))
    return figures


async def _prefill(
    client: GrpcClient, sender: NodeDriver, receiver: NodeDriver, number: int, tokens: int
) -> int:
    prompt = node_pb2.Prompt(token_ids=client.prompt(tokens))
    if (await receiver.call("ReserveKv", ticket=receiver.ticket(number), prompt=prompt)).cached_tokens:
        raise BenchError("the decode node had some of the prompt cached.")
    await sender.call(
        "RunPrompt", ticket=sender.ticket(number), prompt=prompt, sampling={"max_tokens": 2}, lend=True
    )
    await sender.next_token(number)
    client.on_finish()
    return number


async def every_cache(harness: Harness, tokens: int) -> AsyncIterator[Figure]:
    """The hand-off left for each of CACHES. The user's --hf-overrides apply after theirs."""
    for kind, (owner, preset, overrides) in CACHES.items():
        overrides = overrides | harness.settings.hf_overrides
        narrowed = harness.changed(model=preset, load_format="dummy", hf_overrides=overrides)
        async with narrowed.with_defaults(max_model_len=2 * tokens).split() as (client, _, _):
            harness.announce(f"handing over the cache of {owner}")
            figure = await handoff_left(client, tokens)
        figure.name += f"_{kind}"
        figure.description += f", with the cache of {owner}"
        yield labelled(figure, narrowed)


def labelled(figure: Figure, harness: Harness) -> Figure:
    """Says so if the model was changed, as it may have been to fit a card twice."""
    if overrides := harness.settings.hf_overrides:
        figure.description += ", on a changed model"
        figure.details["hf_overrides"] = json.dumps(overrides)
    return figure


def cache_kinds(layout: node_pb2.KvLayout) -> list[str]:
    kinds = {
        "state" if group.state_blocks else "window" if group.window else tensor.name
        for group in groups_of(layout)
        for tensor in group.tensors
    }
    return sorted(kinds)


async def handoff_left(client: GrpcClient, tokens: int, repeats: int = 5) -> Figure:
    """From the prefill's last step finishing to the KV being confirmed and merged, by the nodes' own clocks.

    The cluster has a node of each role, both on one host, and is otherwise idle.
    """
    nodes = {node.role: node for node in await client.idle_nodes()}
    if not {"prompt", "decode"} <= nodes.keys() or nodes["prompt"].host != nodes["decode"].host:
        raise BenchError("timing a hand-off needs a prompt node and a decode node on one host.")
    runs = []
    async with (
        attach_to(_address(nodes["prompt"])) as sender,
        attach_to(_address(nodes["decode"])) as receiver,
    ):
        await receiver.link(sender)
        for number in range(_WARM_UPS + repeats):
            runs.append(await _hand_off(sender, receiver, number, client.prompt(tokens)))
            client.on_finish()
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
            "caches": ", ".join(cache_kinds(receiver.info.layout)),
            "kv_bytes": pulled.kv_bytes,
            "copy_and_confirm_ms": statistics.median(run.pulled.transfer_ms for run in runs),
        },
    )


async def _hand_off(sender: NodeDriver, receiver: NodeDriver, number: int, token_ids: list[int]) -> _Run:
    """Makes the calls that the coordinator would, in the same order."""
    prompt = node_pb2.Prompt(token_ids=token_ids)
    target, origin = receiver.ticket(number), sender.ticket(number)
    await receiver.call("ReserveKv", ticket=target, prompt=prompt)
    await sender.call("RunPrompt", ticket=origin, prompt=prompt, sampling={"max_tokens": 2}, lend=True)
    pulled, merged = await asyncio.gather(
        receiver.call("PullKv", ticket=target, source=origin),
        receiver.call("MergeKv", ticket=target, after_pull=True),
    )
    await sender.next_token(number)
    await receiver.call("CompleteRequest", ticket=target)
    prefill, layout = sender.last_prefill, receiver.info.layout
    expected = hand_off_bytes(layout, len(token_ids))
    if (prefill.computed_tokens, pulled.kv_bytes) != (len(token_ids), expected):
        raise BenchError(
            f"{prefill.computed_tokens} tokens of {len(token_ids)} were computed, and "
            f"{pulled.kv_bytes} bytes of {expected} were received."
        )
    if not (prefill.ended_at and merged.merged_at):
        raise BenchError("these nodes do not say when a prefill and a merge end. Use the native back end.")
    return _Run(prefill.prefill_ms, (merged.merged_at - prefill.ended_at) * 1000, pulled)


async def blocks_for(node: admin_pb2.NodeStatus, tokens: int) -> int:
    """What one sequence needs of the node's pool, in all cache groups."""
    async with attach_to(_address(node)) as driver:
        layout = driver.info.layout
    return CacheSizes(groups_of(layout), layout.block_size).blocks_for(tokens)


def _address(node: admin_pb2.NodeStatus) -> str:
    return join_address(node.host, node.port)
