"""Running totals by pool and node."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Container, Iterator

from coordinator.cluster.node_client import NodeClient
from coordinator.cluster.registry import ROLE_NAMES
from coordinator.observability.histogram import Histogram, Scale

POOLS = ("prompt", "decode")
TIERS = ("host", "disk")
# The fields of NodeLoad that count up through one life of a node.
LOAD_TOTALS = (
    "steps",
    "prefill_tokens",
    "generated_tokens",
    "drafted_tokens",
    "accepted_tokens",
    "preemptions",
    "kv_bytes_sent",
    "kv_bytes_received",
    "cached_tokens",
    "fetched_tokens",
    "host_cache.hit_tokens",
    "disk_cache.hit_tokens",
    "disk_cache.failed_blocks",
)

_PHASES = {
    "coordinator": ("prepare", "queue"),
    "prompt": ("queue", "prefill", "transfer"),
    "decode": ("queue", "prefill", "transfer", "decode"),
}
# A node that has gone keeps its series for a last few scrapes, but only so many nodes do.
KEPT_SECONDS = 300.0
MAX_DEPARTED = 64


def pool_of(client: NodeClient) -> str:
    return ROLE_NAMES[client.role]


class Counters:
    """One node's totals in one pool. They go on through its restarts."""

    def __init__(self, pool: str, node: str, scales: Scales) -> None:
        self.pool = pool
        self.node = node
        self.first_tokens = Histogram(scales.first_token)
        self.token_gaps = Histogram(scales.token_gap)
        self.phases = {name: Histogram(scales.phase) for name in _PHASES[pool]}
        self.totals: Counter[str] = Counter()
        self.transfer_seconds = 0.0
        self.seen_at = time.monotonic()


class Scales:
    def __init__(self, ttft_slo_ms: float, itl_slo_ms: float) -> None:
        self.first_token = Scale(ttft_slo_ms / 1000)
        self.token_gap = Scale(itl_slo_ms / 1000)
        self.phase = Scale()


class CountersByNode:
    def __init__(self, scales: Scales) -> None:
        self.scales = scales
        self.coordinator = Counters("coordinator", "", scales)
        self._nodes: dict[tuple[str, str], Counters] = {}

    def __iter__(self) -> Iterator[Counters]:
        return iter(self._nodes.values())

    def of(self, pool: str, node: str) -> Counters:
        counters = self._nodes.get((pool, node))
        if counters is None:
            counters = self._nodes[pool, node] = Counters(pool, node, self.scales)
        return counters

    def keep_only(self, nodes: Container[str], now: float) -> None:
        """Nodes that left lately are kept too, and so are a node's counters from its earlier role."""
        departed = []
        for counters in self:
            if counters.node in nodes:
                counters.seen_at = now
            else:
                departed.append(counters)
        departed.sort(key=lambda each: -each.seen_at)
        for place, counters in enumerate(departed):
            if place >= MAX_DEPARTED or now - counters.seen_at > KEPT_SECONDS:
                del self._nodes[counters.pool, counters.node]
