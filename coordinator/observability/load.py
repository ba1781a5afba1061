"""The cluster's load over the last few seconds, as the numbers that the diagnosis reads."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass

from coordinator.cluster.node_client import NodeClient
from coordinator.cluster.registry import NodeRegistry
from coordinator.observability.histogram import count_over
from coordinator.observability.history import SAMPLE_SECONDS, Interval
from coordinator.observability.timeline import Timeline
from coordinator.routing.router import SHORT_PROMPT_TOKENS
from kvrelay_proto.v1.common_pb2 import ROLE_DECODE, ROLE_PROMPT


@dataclass(frozen=True, slots=True)
class LatencyTargets:
    """The latency targets, and how requests may be routed to meet them."""

    ttft_slo_ms: float
    itl_slo_ms: float
    split: str = "auto"
    allows_prompt_nodes: bool = True


@dataclass(frozen=True, slots=True)
class Traffic:
    """The last few seconds. Several coordinators' figures add up."""

    prompts_done: float = 0.0
    # A request that has waited past a target counts as late before its token comes, or if none ever does.
    first_tokens: float = 0.0
    late_first_tokens: float = 0.0
    gaps: float = 0.0
    late_gaps: float = 0.0
    # The mean number of requests at each stage.
    preparing: float = 0.0
    unplaced: float = 0.0  # in the coordinator, with no node chosen
    awaiting_room: float = 0.0  # on a decode node
    on_prompt_nodes: float = 0.0
    in_transfer: float = 0.0
    prefilling_locally: float = 0.0  # on a decode node, or queued for that
    streams: float = 0.0
    # The mean number that have a prefill. Short prompts share steps, so it can be far below the requests.
    busy_prompt_nodes: float = 0.0

    @classmethod
    def total(cls, parts: Iterable[Traffic]) -> Traffic:
        return cls(*map(sum, zip(*map(astuple, parts), strict=True)))


@dataclass(frozen=True, slots=True)
class Load:
    traffic: Traffic
    ready: Mapping[str, int]  # nodes, by pool
    # How many decode nodes' worth of time, batch or KV its streams take, and of time its own prefills.
    stream_load: float = 0.0
    local_prefill_load: float = 0.0
    local_prompts_are_long: bool = False
    unused_prompt_nodes: int = 0  # ready, and given no work
    one_stream_is_too_slow: bool = False


def measure_traffic(
    recent: Interval, live: Iterable[Timeline], registry: NodeRegistry, targets: LatencyTargets
) -> Traffic:
    """Measures the traffic of this coordinator alone."""
    now, ttft, itl = time.monotonic(), targets.ttft_slo_ms / 1000, targets.itl_slo_ms / 1000
    overdue, stalled = recent.amounts.get(("coordinator", "unanswered"), 0.0), 0
    for timeline in live:
        if not timeline.generated_tokens:
            overdue += now - timeline.origin.arrived_at > ttft
        else:
            # A shorter gap ends in time to be counted by the next sample.
            stalled += now - timeline.last_token_at > max(itl, SAMPLE_SECONDS)
    decoders = registry.ready(ROLE_DECODE)
    requests = sum(len(each.handlers) for each in decoders)
    choices_each = sum(each.view.streams for each in decoders) / max(1, requests)
    return Traffic(
        prompts_done=count_over(recent.first_tokens),
        first_tokens=count_over(recent.first_tokens) + overdue,
        late_first_tokens=count_over(recent.first_tokens, ttft) + overdue,
        gaps=count_over(recent.token_gaps) + stalled,
        late_gaps=count_over(recent.token_gaps, itl) + stalled,
        preparing=recent.rate("coordinator", "prepare"),
        unplaced=recent.rate("coordinator", "queue"),
        awaiting_room=recent.rate("decode", "queue"),
        on_prompt_nodes=recent.rate("prompt", "queue", "prefill"),
        in_transfer=recent.rate("decode", "transfer"),
        prefilling_locally=recent.rate("decode", "prefill"),
        streams=recent.rate("decode", "decode") * max(1.0, choices_each),
        busy_prompt_nodes=recent.rate("prompt", "busy"),
    )


def measure_load(
    traffic: Traffic,
    recent: Interval,
    prefill_tokens: Counter[str],
    registry: NodeRegistry,
    targets: LatencyTargets,
) -> Load:
    """`traffic` is that of all known coordinators, and `prefill_tokens` are by node."""
    prompt_nodes, decoders = registry.ready(ROLE_PROMPT), registry.ready(ROLE_DECODE)
    measured = [each.view.token_budget for each in decoders if each.view.is_measured]
    local_tokens = recent.rate("decode", "prefill_tokens") * recent.seconds
    return Load(
        traffic,
        {"prompt": len(prompt_nodes), "decode": len(decoders)},
        stream_load=_stream_load(decoders, traffic.streams, targets.itl_slo_ms / 1000),
        local_prefill_load=_local_prefill_load(decoders, traffic, recent),
        local_prompts_are_long=local_tokens > SHORT_PROMPT_TOKENS * max(1, traffic.prompts_done),
        unused_prompt_nodes=sum(
            not (node.load.running or node.waiting or prefill_tokens[node.id]) for node in prompt_nodes
        ),
        one_stream_is_too_slow=bool(measured)
        and all(
            token_budget.costs.step_seconds(1, 1, 0) * 1000 > targets.itl_slo_ms for token_budget in measured
        ),
    )


def _stream_load(decoders: Sequence[NodeClient], streams: float, target_seconds: float) -> float:
    """The streams' share of each node's batch, KV or time between tokens, whichever is fullest, summed."""
    if not decoders or not streams:
        return 0.0
    # The other sequences hold their blocks for a prefill.
    own_share = min(1.0, streams / max(1, sum(each.load.running for each in decoders)))
    rows, load = streams / len(decoders), 0.0
    for view in (each.view for each in decoders):
        blocks = view.blocks_in_use * own_share
        shares = [rows / max(1, view.max_num_seqs), blocks / max(1, view.unpinned_blocks)]
        if view.is_measured and rows > 1:
            costs, batch = view.token_budget.costs, min(round(rows), view.max_num_seqs)
            context = view.context_of(view.cache.tokens_held(round(blocks), batch), batch)
            alone, step = costs.step_seconds(1, 1, 0), costs.step_seconds(batch, batch, context)
            shares.append((step - alone) / max(target_seconds - alone, alone))
        load += max(shares)
    return load


def _local_prefill_load(decoders: Sequence[NodeClient], traffic: Traffic, recent: Interval) -> float:
    load = min(traffic.prefilling_locally, len(decoders))
    if decoders and all(each.view.is_measured for each in decoders):
        token_seconds = max(each.view.token_budget.costs.token_seconds for each in decoders)
        return min(load, recent.rate("decode", "prefill_tokens") * token_seconds)
    return load
