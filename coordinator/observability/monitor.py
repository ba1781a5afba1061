"""Follows the registry and the requests, and takes a sample of both every second."""

from __future__ import annotations

import asyncio
import dataclasses
import operator
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from coordinator.cluster.node_client import NodeClient
from coordinator.cluster.registry import NodeRegistry
from coordinator.job import Origin
from coordinator.observability import outcomes
from coordinator.observability.bottleneck import Health, Verdict, judge
from coordinator.observability.counters import LOAD_TOTALS, POOLS, Counters, CountersByNode, Scales, pool_of
from coordinator.observability.events import Events
from coordinator.observability.histogram import added
from coordinator.observability.history import SAMPLE_SECONDS, STALL_SECONDS, History, Interval
from coordinator.observability.load import LatencyTargets, Load, Traffic, measure_load, measure_traffic
from coordinator.observability.request_log import log_failure
from coordinator.observability.timeline import Timelines
from kvrelay_proto.v1 import admin_pb2
from kvrelay_proto.v1.common_pb2 import ROLE_DECODE

# The dashboard's figures cover this many samples.
WINDOW_SAMPLES = 10
_read_totals = operator.attrgetter(*LOAD_TOTALS)


@dataclass(slots=True)
class _Followed:
    """A node as it was last seen."""

    counters: Counters
    totals: list[int]
    state: str = "starting"


@dataclass(frozen=True, slots=True)
class NodeSample:
    """One sample's details by node, which are kept for the window only."""

    # By node, whatever its role is now: streams outlast a change of role.
    prefill_tokens: Counter[str]
    generated_tokens: Counter[str]
    link_bytes: Counter[tuple[str, str]]  # by source and reader


@dataclass(slots=True)
class ApiServerStatus:
    name: str
    pid: int = 0  # 0 unless it serves
    restarts: int = 0


class Monitor:
    def __init__(
        self, registry: NodeRegistry, ttft_slo_ms: float, itl_slo_ms: float, split: str = "auto"
    ) -> None:
        self.registry = registry
        self.targets = LatencyTargets(ttft_slo_ms, itl_slo_ms, split)
        self.scales = Scales(ttft_slo_ms, itl_slo_ms)
        self.counters = CountersByNode(self.scales)
        self.timelines = Timelines(self.counters)
        self.history = History()
        self.node_samples: deque[NodeSample] = deque(maxlen=WINDOW_SAMPLES)
        self.events = Events()
        self.api_servers: list[ApiServerStatus] = []
        self.outcomes = dict.fromkeys(outcomes.USUAL, 0)
        self.losses = dict.fromkeys(POOLS, 0)
        self._followed: dict[NodeClient, _Followed] = {}
        self._sampled_at = time.monotonic()
        self._sampled_totals: dict[Counters, dict[str, int]] = {}
        self._ended: Counter[str] = Counter()
        self._sampled = asyncio.Event()
        # An autoscaler shortens the load's window, and adds the traffic of the other coordinators.
        self.load_samples = WINDOW_SAMPLES
        self.peer_traffic: list[Traffic] = []
        # These two are renewed with each sample.
        self.own_traffic = Traffic()
        self.load = Load(self.own_traffic, dict.fromkeys(POOLS, 0))
        self.events.add("coordinator", "The coordinator has started")

    def verdict(self) -> Verdict:
        registry = self.registry
        health = Health(
            registry.serving, registry.closing, bool(registry.ready(ROLE_DECODE)), registry.live_requests
        )
        return judge(health, self.load, self.targets, self.history.last(WINDOW_SAMPLES))

    def status(self) -> admin_pb2.ClusterStatus:
        """The monitor's fields of the cluster's status."""
        return admin_pb2.ClusterStatus(
            verdict=dataclasses.asdict(self.verdict()), queued_requests=self.timelines.queued()
        )

    async def next_sample(self) -> None:
        await self._sampled.wait()

    def count_request(self, origin: Origin, outcome: str) -> None:
        """Call once for each request that has ended, refused ones too."""
        self.outcomes[outcome] = self.outcomes.get(outcome, 0) + 1
        self._ended[outcome] += 1
        self.timelines.usage[origin.team].outcomes[outcome] += 1
        if outcome not in outcomes.NOT_ERRORS:
            log_failure(origin, outcome, is_ours=outcome not in (*outcomes.INVALID, *outcomes.LIMITS))

    async def run(self) -> None:
        while True:
            await self.registry.changed(max(0.0, self._sampled_at + SAMPLE_SECONDS - time.monotonic()))
            self.catch_up()
            # Timers may fire a little early.
            if time.monotonic() - self._sampled_at >= 0.95 * SAMPLE_SECONDS:
                self.take_sample()

    def catch_up(self) -> None:
        """Takes in the nodes' latest heartbeats, arrivals and departures."""
        for client in self.registry.clients.values():
            if client not in self._followed and client.attached.is_set():
                # What it did before it joined this coordinator is not counted.
                counters = self.counters.of(pool_of(client), client.id)
                self._followed[client] = _Followed(counters, _totals(client))
        for client, followed in list(self._followed.items()):
            totals = _totals(client)
            for name, now, before in zip(LOAD_TOTALS, totals, followed.totals, strict=True):
                followed.counters.totals[name] += max(0, now - before)
            # A heartbeat can be overtaken by a status call's reply.
            followed.totals = list(map(max, totals, followed.totals))
            self._note_changes(client, followed)
        self.counters.keep_only(self.registry.clients, time.monotonic())

    def take_sample(self) -> None:
        now = time.monotonic()
        seconds, self._sampled_at = now - self._sampled_at, now
        amounts = defaultdict(float, self.timelines.take_time_spent(now))
        by_node = NodeSample(Counter(), Counter(), self.timelines.link_bytes.copy())
        self.timelines.link_bytes.clear()
        before, self._sampled_totals = self._sampled_totals, {}
        for counters in self.counters:
            totals = self._sampled_totals[counters] = dict(counters.totals)
            if totals == before.get(counters):
                continue
            growth = counters.totals - Counter(before.get(counters))
            for name, amount in growth.items():
                amounts[counters.pool, name] += amount
            by_node.prefill_tokens[counters.node] += growth["prefill_tokens"]
            by_node.generated_tokens[counters.node] += growth["generated_tokens"]
        for client, followed in self._followed.items():
            pool, blocks = followed.counters.pool, client.load.blocks
            amounts[pool, "waiting"] += client.waiting * seconds
            amounts[pool, "blocks"] += blocks.total * seconds
            amounts[pool, "blocks_taken"] += (blocks.in_use + blocks.pinned) * seconds
        amounts["coordinator", "unanswered"], self.timelines.unanswered = self.timelines.unanswered, 0
        ended, self._ended = self._ended, Counter()
        first_tokens = added(counters.first_tokens.take_news() for counters in self.counters)
        token_gaps = added(counters.token_gaps.take_news() for counters in self.counters)
        self.history.samples.append(
            Interval(
                time.time(), seconds, first_tokens, token_gaps, dict(amounts), ended, self.registry.serving
            )
        )
        self.node_samples.append(by_node)
        if seconds > STALL_SECONDS:
            self.events.add("coordinator", f"The coordinator stood still for {seconds:.0f} s", is_fault=True)
        self._measure_load()
        self._sampled.set()
        self._sampled.clear()

    def _measure_load(self) -> None:
        recent = self.history.last(self.load_samples)
        prefill_tokens: Counter[str] = Counter()
        for sample in list(self.node_samples)[-self.load_samples :]:
            prefill_tokens.update(sample.prefill_tokens)
        self.own_traffic = measure_traffic(recent, self.timelines.live, self.registry, self.targets)
        traffic = Traffic.total([self.own_traffic, *self.peer_traffic])
        self.load = measure_load(traffic, recent, prefill_tokens, self.registry, self.targets)

    def _note_changes(self, client: NodeClient, followed: _Followed) -> None:
        pool = pool_of(client)
        if client.lost.is_set():
            del self._followed[client]
            self._note_departure(client, pool)
            return
        if pool != followed.counters.pool:
            followed.counters = self.counters.of(pool, client.id)
            self.events.add("role", f"{client.id} is now a {pool} node")
        state = "draining" if client.draining.is_set() else "ready" if client.ready else followed.state
        if state != followed.state:
            followed.state = state
            self.events.add("node", f"{client.id} is {state}")

    def _note_departure(self, client: NodeClient, pool: str) -> None:
        if client.drained:
            self.events.add("node", f"{client.id} has left, after draining")
        elif self.registry.closing:
            self.events.add("node", f"{client.id} has stopped: {client.loss_reason}")
        else:
            self.losses[pool] += 1
            when = " while it drained" if client.draining.is_set() else ""
            self.events.add("node", f"{client.id} was lost{when}: {client.loss_reason}", is_fault=True)


def _totals(client: NodeClient) -> list[int]:
    return list(_read_totals(client.load))
