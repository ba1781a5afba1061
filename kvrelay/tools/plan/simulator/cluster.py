"""Runs traffic through a simulated cluster."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from coordinator.routing.node_view import NodeView
from coordinator.routing.router import Router, RoutingRequest
from decode_node.policy import DecodePolicy
from kvrelay.tools.plan.setup import PoolSizes, Setup
from kvrelay.tools.plan.simulator.clock import Clock
from kvrelay.tools.plan.simulator.node import SimulatedNode
from kvrelay.tools.plan.simulator.record import Cause, Record
from kvrelay.tools.plan.simulator.replica import SimulatedReplica
from kvrelay.tools.plan.simulator.simulated_request import SimulatedRequest, root_key_of
from kvrelay.tools.plan.simulator.tiers import SimulatedDisk, SimulatedTiers
from kvrelay.tools.plan.simulator.traffic import Arrival, PromptMaker, Traffic
from kvrelay_common.cost_model.link_meter import LinkMeter
from kvrelay_common.cost_model.model import LinkCost
from kvrelay_common.cost_model.profile import CostProfile
from kvrelay_common.cost_model.token_budget import TokenBudget
from kvrelay_proto.block_hash import extend_keys, short_key
from node_runtime.scheduler.policy import SchedulingPolicy
from node_runtime.settings import HEARTBEAT_SECONDS
from prompt_node.policy import PromptPolicy

# Is called with the share of a run that is done.
OnProgress = Callable[[float], None]
_REQUESTS_A_REPORT = 256
_BLOCK_EFFORT = 0.015  # a host tier triples it
_GPUS_A_HOST = 8


def simulate(
    setup: Setup,
    pools: PoolSizes,
    traffic: Traffic,
    stop_if: Callable[[Record], bool] = lambda record: False,
    on_progress: OnProgress = lambda share: None,
) -> Record:
    """Runs until every judged request has ended, or `stop_if` says so. Each must fit `setup.token_limit`."""
    return SimulatedCluster(setup, pools, traffic, stop_if, on_progress).run()


def is_decided(record: Record) -> bool:
    return record.passed or record.failed


def is_hopeless(record: Record) -> bool:
    return record.failed


class SimulatedCluster:
    def __init__(
        self,
        setup: Setup,
        pools: PoolSizes,
        traffic: Traffic,
        stop_if: Callable[[Record], bool],
        on_progress: OnProgress,
    ) -> None:
        self.setup = setup
        self.clock = Clock()
        self.record = Record(traffic.judged, setup.on_target)
        self.replicas: dict[NodeView, SimulatedReplica] = {}
        self._pools = pools
        self._gpus = 0
        self._disks: dict[tuple[int, str], SimulatedDisk] = {}  # by host and layout
        self._router = Router(pools.split, setup.targets.first_token_ms, pools.cache_aware)
        self._prompt_nodes, self._prompt_views = self._add_pool(
            PromptPolicy, setup.prompt, pools.prompt_nodes
        )
        _, self._decode_views = self._add_pool(DecodePolicy, setup.decode, pools.decode_nodes)
        ports = min(setup.prompt.parallel.replica_ranks, setup.decode.parallel.replica_ranks)
        link = LinkCost(ports * setup.link.bytes_per_second, setup.link.latency_seconds)
        sources = {view.epoch: LinkMeter(link) for view in self.replicas}
        for view in self.replicas:
            view.sources = sources
        self._arrivals = traffic.arrivals()
        self._concurrency = traffic.concurrency
        self._prompts = PromptMaker()
        self._stop_if, self._on_progress = stop_if, on_progress
        self._live = self._finished = 0
        self._has_heartbeat = False
        self._recent: deque[SimulatedRequest] = deque()  # judged, and sent within the first-token target

    def run(self) -> Record:
        for _ in range(min(self._concurrency or 1, self.record.judged)):
            self._send_next()
        self.clock.run()
        record = self.record
        record.seconds = self.clock.now + self.setup.profile.request_seconds / 2
        counters = [replica.scheduler.counters for replica in self.replicas.values()]
        record.preemptions = sum(each.preemptions for each in counters)
        record.steps = sum(each.steps for each in counters)
        if self._prompt_nodes:
            busy_seconds = sum(node.busy_seconds for node in self._prompt_nodes)
            record.busy["prompt"] = min(1.0, busy_seconds / len(self._prompt_nodes) / record.seconds)
            ports = min(
                sum(self.replicas[view].ports for view in pool)
                for pool in (self._prompt_views, self._decode_views)
            )
            link_seconds = record.kv_bytes / self.setup.link.bytes_per_second
            record.busy["link"] = min(1.0, link_seconds / ports / record.seconds)
        return record

    def judge(self, miss: Cause | None) -> None:
        record = self.record
        if miss:
            record.missed += 1
            record.misses[miss] += 1
        else:
            record.on_target += 1
        if self._stop_if(record):
            self._stop()

    def on_finished(self, arrival: Arrival) -> None:
        self._live -= 1
        if arrival.judged:
            self._finished += 1
            if self._finished == self.record.judged:
                self._stop()
            elif not self._finished % _REQUESTS_A_REPORT:
                self._on_progress(self._finished / self.record.judged)
        if self._concurrency:
            self._send_next()

    def _stop(self) -> None:
        self.clock.after(0.0, self.clock.stop)

    def _add_pool(
        self, policy: Callable[[], SchedulingPolicy], profile: CostProfile, count: int
    ) -> tuple[list[SimulatedNode], list[NodeView]]:
        budget = _token_budget(profile, self.setup, self._pools)
        replicas = [
            self._add_replica(policy(), profile, budget) for _ in range(count * profile.parallel.data)
        ]
        together = profile.parallel.data if profile.in_lockstep else 1
        nodes = [
            SimulatedNode(
                replicas[first : first + together], profile, self.clock, self.record, self.setup.drafting
            )
            for first in range(0, len(replicas), together)
        ]
        return nodes, [replica.view for replica in replicas]

    def _add_replica(
        self, policy: SchedulingPolicy, profile: CostProfile, token_budget: TokenBudget
    ) -> SimulatedReplica:
        view = NodeView(
            len(self.replicas),
            profile.block_size,
            self.setup.max_model_len,
            profile.max_num_seqs,
            step_tokens=profile.step_tokens,
            pipeline_depth=profile.pipeline_depth + profile.parallel.pipeline - 1,
            stages=profile.parallel.pipeline,
            lockstep_replicas=profile.parallel.data if profile.in_lockstep else 1,
            groups=profile.groups,
            hardware=str(profile.parallel),
            local_transport="tcp",  # any name will do, since all links are open
            token_budget=token_budget,
            unpinned_blocks=profile.kv_blocks,
        )
        replica = self.replicas[view] = SimulatedReplica(view, policy, profile, self.clock)
        sizes = self.setup.tiers
        host_bytes, disk_bytes = sizes.host_bytes(replica.ports), int(sizes.disk_cache_gib * 2**30)
        if host_bytes or disk_bytes:
            place = self._gpus // _GPUS_A_HOST, view.hardware
            disk = self._disks.setdefault(place, SimulatedDisk(disk_bytes)) if disk_bytes else None
            replica.tiers = SimulatedTiers(replica.scheduler, view, profile, host_bytes, disk, self.clock)
        self._gpus += replica.ports
        return replica

    def _send_next(self) -> None:
        arrival = next(self._arrivals, None)
        # Once a run has failed, the traffic that follows the judged requests would only pile up.
        if arrival and (arrival.judged or not self.record.failed):
            reply_at = self.clock.now + self.setup.profile.request_seconds / 2 * bool(self._finished)
            self.clock.at(reply_at if self._concurrency else arrival.moment, lambda: self._route(arrival))

    def _route(self, arrival: Arrival) -> None:
        request, size = arrival.request, self.setup.block_size
        tokens = self._prompts.tokens(request)
        keys: list[bytes] = []
        extend_keys(keys, root_key_of(arrival), tokens, size, len(tokens) // size)
        demand = RoutingRequest(request.prompt_tokens, request.output_tokens, 1, list(map(short_key, keys)))
        placement = self._router.place(demand, self._prompt_views, self._decode_views)
        assert placement, "the request can never fit"
        simulated = SimulatedRequest(self, arrival, tokens, keys, placement)
        if arrival.judged:
            self.record.lead_in_seconds = min(self.record.lead_in_seconds, self.clock.now)
            if not self._concurrency:  # or else requests cannot pile up
                self._recent.append(simulated)
        self._live += 1
        self.record.effort += 1 + len(keys) * _BLOCK_EFFORT * (1 + 2 * bool(self.setup.tiers.host_bytes(1)))
        self.record.most_live_requests = max(self.record.most_live_requests, self._live)
        if not self._has_heartbeat:
            self._heartbeat()
        if not self._concurrency:
            self._send_next()

    def _heartbeat(self) -> None:
        for replica in self.replicas.values():
            replica.report_load()
        while self._recent and self._recent[0].deadline < self.clock.now:
            self._recent.popleft().miss_if_waiting()
        self._has_heartbeat = self._live > 0  # a lull then costs nothing, however long it is
        if self._has_heartbeat:
            self.clock.after(HEARTBEAT_SECONDS, self._heartbeat)


@dataclass(frozen=True, slots=True)
class _FixedChunks(TokenBudget):
    """Steps of a fixed size, to compare kvrelay's token budget with."""

    chunk_tokens: int = 0  # in a step, its decoding rows included

    def step_limit(self, rows: int, context: float) -> float:
        return math.inf

    def prompt_tokens(self, rows: int, context: float, step_tokens: int, token_seconds: float = 0.0) -> int:
        return max(0, min(self.chunk_tokens, step_tokens) - rows)

    def efficient_tokens(self, rows: int, context: float, budget: int) -> int:
        return budget


def _token_budget(profile: CostProfile, setup: Setup, pools: PoolSizes) -> TokenBudget:
    costs, target = profile.costs, setup.targets.inter_token_ms / 1000 / profile.parallel.pipeline
    if pools.chunk_tokens:
        return _FixedChunks(costs, target, chunk_tokens=pools.chunk_tokens)
    return TokenBudget(costs, target)
