"""The Prometheus series. They are read off the monitor at each scrape, so they go when their node does."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import psutil
from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from coordinator.autoscaler.autoscaler import STATES, Autoscaler
from coordinator.autoscaler.decision_log import ACTIONS
from coordinator.cluster.node_client import NodeClient
from coordinator.observability.counters import POOLS, TIERS, pool_of
from coordinator.observability.histogram import Histogram
from coordinator.observability.monitor import Monitor
from kvrelay_proto import RELEASE
from kvrelay_proto.v1.common_pb2 import ROLE_DECODE, ROLE_PROMPT

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_NODE = ("pool", "node")
_NODE_STATES = ("starting", "ready", "draining", "dead", "failed")
_BLOCK_STATES = ("free", "cached", "pinned", "in_use")
_BOTTLENECKS = ("prompt", "decode", "transfer", "coordinator")

# By key in Counters.totals: the series, and its help.
_TOTALS = {
    "steps": ("steps", "Forward passes."),
    "prefill_tokens": ("prefill_tokens", "Tokens computed as a prefill, recomputed ones included."),
    "generated_tokens": ("generated_tokens", "Tokens drawn."),
    "drafted_tokens": ("drafted_tokens", "Drafts that speculative decoding has verified."),
    "accepted_tokens": ("accepted_tokens", "Drafts that were accepted, each of which spared a step."),
    "preemptions": ("preemptions", "Sequences that gave up their KV blocks, to be loaded or computed again."),
    "kv_bytes_sent": ("kv_sent_bytes", "KV that other nodes have read from this one."),
    "kv_bytes_received": ("kv_received_bytes", "KV that this node has read from others."),
    "transfer_bytes": ("kv_transfer_bytes", "KV that this node has read for this coordinator's requests."),
    "prefix_queried_tokens": ("prefix_queried_tokens", "Prompt tokens looked up in the prefix cache."),
    "prefix_hit_tokens": ("prefix_hit_tokens", "Prompt tokens found in the prefix cache."),
    "fetched_tokens": ("fetched_tokens", "Prompt tokens that this node has fetched from others' caches."),
    "disk_cache.failed_blocks": ("disk_cache_failed_blocks", "Blocks that could not be written or read."),
    "moves": ("moves", "Requests that left this node with their KV while it drained."),
}
_LEVELS: dict[str, tuple[str, Callable[[NodeClient], float]]] = {
    "waiting_sequences": ("The depth of the node's queue.", lambda client: client.waiting),
    "running_sequences": ("Sequences in the batch or in staging.", lambda client: client.load.running),
    "stalled_seconds": (
        "How long the step in flight has shown no progress.",
        lambda client: client.load.stalled_seconds,
    ),
    "device_memory_bytes": ("What the node holds on its device.", lambda client: client.load.memory.held),
    "failed_links": (
        "Nodes that this one cannot pull KV from.",
        lambda client: sum(each.startswith("failed") for each in client.links.values()),
    ),
}

_Rows = Iterable[tuple[tuple[str, ...], float]]
# Gives the names of the running LoRA adapters, and of the waiting ones.
_LiveAdapters = Callable[[], tuple[set[str], set[str]]]


class _Scrape:
    """It is built on the event loop and collected in a thread, since histograms are most of the work."""

    def __init__(self, monitor: Monitor, model_name: str, autoscaler: Autoscaler | None, load: _Load) -> None:
        monitor.catch_up()
        self._families = [*_of_cluster(monitor, model_name), *_of_nodes(monitor), *_of_autoscaler(autoscaler)]
        self._families += [*load.collect(), *_of_teams(monitor), *_of_api_servers(monitor)]
        self._teams = list(monitor.timelines.usage.items())
        self._node_counters = list(monitor.counters)
        self._coordinator = monitor.counters.coordinator

    def collect(self) -> Iterator[Metric]:
        yield from self._families
        yield _histogram(
            "time_to_first_token_seconds",
            "From a request's arrival to its first token, by the node that drew it.",
            _NODE,
            (((each.pool, each.node), each.first_tokens) for each in self._node_counters),
        )
        yield _histogram(
            "inter_token_latency_seconds",
            "Between an answer's tokens, as they reach the coordinator.",
            _NODE,
            (
                ((each.pool, each.node), each.token_gaps)
                for each in self._node_counters
                if each.pool == "decode"
            ),
        )
        yield _histogram(
            "phase_seconds",
            "The length of each phase of a request.",
            (*_NODE, "phase"),
            (
                ((each.pool, each.node, phase), histogram)
                for each in (self._coordinator, *self._node_counters)
                for phase, histogram in each.phases.items()
            ),
        )
        yield _histogram(
            "team_time_to_first_token_seconds",
            "From a request's arrival to its first token, by team.",
            ("team",),
            (((team,), usage.first_tokens) for team, usage in self._teams),
        )
        yield from ProcessCollector(registry=None).collect()


class _Load:
    """What Kubernetes' inference gateway routes by, under vLLM's names, which it reads by default."""

    def __init__(self, monitor: Monitor, live_adapters: _LiveAdapters) -> None:
        self._monitor = monitor
        self._live_adapters = live_adapters

    def collect(self) -> Iterator[Metric]:
        registry = self._monitor.registry
        clients = registry.clients.values()
        # A node's queue also holds the requests of other coordinators.
        queued = self._monitor.timelines.queued() + sum(client.waiting for client in clients)
        waiting = min(queued, registry.live_requests)
        yield GaugeMetricFamily("vllm:num_requests_waiting", "Prompts in any queue.", waiting)
        yield GaugeMetricFamily(
            "vllm:num_requests_running", "The other live prompts.", registry.live_requests - waiting
        )
        pools = [[each.load.blocks for each in registry.ready(role)] for role in (ROLE_DECODE, ROLE_PROMPT)]
        totals = [sum(blocks.total for blocks in pool) for pool in pools]
        held = [sum(blocks.in_use + blocks.pinned for blocks in pool) for pool in pools]
        yield GaugeMetricFamily(
            "vllm:kv_cache_usage_perc",
            "The share of the fuller pool's KV blocks that cannot be evicted, from 0 to 1.",
            max((part / total for part, total in zip(held, totals, strict=True) if total), default=1),
        )
        if registry.layout and any(totals):
            labels = {"block_size": registry.layout.block_size, "num_gpu_blocks": totals[0] or totals[1]}
            info = GaugeMetricFamily(
                "vllm:cache_config_info", "The decode pool's KV blocks.", labels=[*labels]
            )
            info.add_metric([*map(str, labels.values())], 1)
            yield info
        if slots := sum(each.info.lora.max_loras for each in registry.decoders()):
            names = "max_lora", "running_lora_adapters", "waiting_lora_adapters"
            lora = GaugeMetricFamily(
                "vllm:lora_requests_info", "The time, with the adapters of live prompts.", labels=names
            )
            lora.add_metric(
                [str(slots), *(",".join(sorted(each)) for each in self._live_adapters())], time.time()
            )
            yield lora


def metrics_routes(
    monitor: Monitor, model_name: str, autoscaler: Autoscaler | None, live_adapters: _LiveAdapters
) -> APIRouter:
    router, gauges = APIRouter(), _Load(monitor, live_adapters)

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        text = await asyncio.to_thread(generate_latest, _Scrape(monitor, model_name, autoscaler, gauges))
        return Response(text, media_type=_CONTENT_TYPE)

    @router.get("/metrics/load", response_class=PlainTextResponse)
    async def load() -> Response:
        """Only the gauges that a gateway polls many times a second."""
        return Response(generate_latest(gauges), media_type=_CONTENT_TYPE)

    return router


def _of_cluster(monitor: Monitor, model_name: str) -> Iterator[Metric]:
    registry, scales = monitor.registry, monitor.scales
    yield _gauge("info", "Always 1.", ("model", "version"), [((model_name, RELEASE), 1)])
    yield _gauge("serving", "1 while a new request can be served.", (), [((), registry.serving)])
    yield _gauge("live_requests", "Prompts that are queued or running.", (), [((), registry.live_requests)])
    yield _gauge(
        "queued_requests",
        "Prompts that wait in the coordinator with no node chosen.",
        (),
        [((), monitor.timelines.queued())],
    )
    yield _counter(
        "requests",
        "Requests that have ended, refused ones too.",
        ("outcome",),
        (((outcome,), count) for outcome, count in monitor.outcomes.items()),
    )
    for name, scale in (
        ("time_to_first_token", scales.first_token),
        ("inter_token_latency", scales.token_gap),
    ):
        yield _gauge(f"{name}_target_seconds", "The target for its p95.", (), [((), scale.target or 0)])
    bottleneck = monitor.verdict().state
    yield _gauge(
        "bottleneck",
        "1 for what holds requests back, if anything does.",
        ("stage",),
        (((stage,), stage == bottleneck) for stage in _BOTTLENECKS),
    )
    states = Counter((node.role, node.state) for node in registry.statuses())
    yield _gauge(
        "nodes",
        "Nodes by state.",
        ("pool", "state"),
        (((pool, state), states[pool, state]) for pool in POOLS for state in _NODE_STATES),
    )
    yield _counter(
        "node_losses",
        "Nodes that went without finishing a drain.",
        ("pool",),
        (((pool,), count) for pool, count in monitor.losses.items()),
    )


def _of_teams(monitor: Monitor) -> Iterator[Metric]:
    usage = monitor.timelines.usage
    live = Counter(timeline.origin.team for timeline in monitor.timelines.live)
    yield _gauge(
        "team_live_requests",
        "A team's prompts that are queued or running.",
        ("team",),
        (((team,), live[team]) for team in usage),
    )
    yield _counter(
        "team_requests",
        "A team's requests that have ended, refused ones too.",
        ("team", "outcome"),
        (((team, outcome), count) for team in usage for outcome, count in usage[team].outcomes.items()),
    )
    yield _counter(
        "team_tokens",
        "A team's prompt tokens, those of them that were cached, and its generated tokens.",
        ("team", "kind"),
        (
            ((team, kind), getattr(usage[team], f"{kind}_tokens"))
            for team in usage
            for kind in ("prompt", "cached", "generated")
        ),
    )


def _of_api_servers(monitor: Monitor) -> Iterator[Metric]:
    servers = [((each.name,), each) for each in monitor.api_servers]
    cpu, memory = [], []
    for name, server in servers:
        with contextlib.suppress(psutil.Error):  # it may have died just now
            if server.pid:
                process = psutil.Process(server.pid)
                cpu.append((name, sum(process.cpu_times()[:2])))
                memory.append((name, process.memory_info().rss))
    label = ("server",)
    yield _gauge(
        "api_server_up", "1 while it serves.", label, ((name, bool(each.pid)) for name, each in servers)
    )
    yield _counter(
        "api_server_restarts",
        "Times that it was lost.",
        label,
        ((name, each.restarts) for name, each in servers),
    )
    yield _counter("api_server_cpu_seconds", "Its process's processor time.", label, cpu)
    yield _gauge("api_server_memory_bytes", "Its process's resident memory.", label, memory)


def _of_autoscaler(autoscaler: Autoscaler | None) -> Iterator[Metric]:
    current, counts = (autoscaler.state, autoscaler.decision_log.counts) if autoscaler else ("off", Counter())
    yield _gauge(
        "autoscaler_state",
        "1 for the state of this coordinator's autoscaler.",
        ("state",),
        (((state,), state == current) for state in ("off", *STATES)),
    )
    yield _counter(
        "autoscaler_decisions",
        "Decisions of this coordinator's autoscaler, those of a dry run too.",
        ("action", "pool"),
        (((action, pool), counts[action, pool]) for action in ACTIONS for pool in POOLS),
    )


def _of_nodes(monitor: Monitor) -> Iterator[Metric]:
    clients = [((pool_of(each), each.id), each) for each in monitor.registry.clients.values()]
    counters = [((each.pool, each.node), each) for each in monitor.counters]
    for name, (explanation, read) in _LEVELS.items():
        yield _gauge(name, explanation, _NODE, ((node, read(client)) for node, client in clients))
    yield _gauge(
        "kv_blocks",
        "KV blocks by state.",
        (*_NODE, "state"),
        (
            ((*node, state), getattr(client.load.blocks, state))
            for node, client in clients
            for state in _BLOCK_STATES
        ),
    )
    yield _gauge(
        "cache_tier_bytes",
        "What each of the node's tiers holds, and may hold.",
        (*_NODE, "tier", "state"),
        (
            ((*node, tier, state), getattr(use, f"{state}_bytes"))
            for node, client in clients
            for tier, use in zip(TIERS, (client.load.host_cache, client.load.disk_cache), strict=True)
            for state in (("used", "total") if use.total_bytes else ())
        ),
    )
    yield _counter(
        "cache_hit_tokens",
        "Tokens that the node neither computed nor was handed, by where it found them.",
        (*_NODE, "tier"),
        (((*node, tier), tokens) for node, each in counters for tier, tokens in _hits_by_tier(each.totals)),
    )
    yield _gauge(
        "cost_model_error_ratio",
        "The median relative error of the node's predictions of its recent steps' times.",
        _NODE,
        ((node, client.load.cost_error) for node, client in clients if client.load.HasField("cost_error")),
    )
    for key, (name, explanation) in _TOTALS.items():
        yield _counter(
            name, explanation, _NODE, ((node, counters.totals[key]) for node, counters in counters)
        )
    yield _counter(
        "kv_transfer_seconds",
        "Time spent copying and confirming kvrelay_kv_transfer_bytes_total.",
        _NODE,
        ((node, counters.transfer_seconds) for node, counters in counters),
    )
    yield _counter(
        "recoveries",
        "Requests that went on elsewhere after this node, or a hand-off to it, failed.",
        (*_NODE, "cause"),
        (
            ((*node, cause), counters.totals[f"{cause}_recoveries"])
            for node, counters in counters
            for cause in ("node", "handoff")
        ),
    )


def _hits_by_tier(totals: Counter[str]) -> list[tuple[str, int]]:
    loaded = [(tier, totals[f"{tier}_cache.hit_tokens"]) for tier in TIERS]
    return [("pool", totals["cached_tokens"] - sum(tokens for _, tokens in loaded)), *loaded]


def _histogram(
    name: str, explanation: str, labels: tuple[str, ...], rows: Iterable[tuple[tuple[str, ...], Histogram]]
) -> Metric:
    family = HistogramMetricFamily(f"kvrelay_{name}", explanation, labels=labels)
    for values, histogram in rows:
        family.add_metric(values, histogram.buckets(), histogram.total)
    return family


def _gauge(name: str, explanation: str, labels: tuple[str, ...], rows: _Rows) -> Metric:
    family = GaugeMetricFamily(f"kvrelay_{name}", explanation, labels=labels)
    for values, number in rows:
        family.add_metric(values, number)
    return family


def _counter(name: str, explanation: str, labels: tuple[str, ...], rows: _Rows) -> Metric:
    family = CounterMetricFamily(f"kvrelay_{name}", explanation, labels=labels)
    for values, number in rows:
        family.add_metric(values, number)
    return family
