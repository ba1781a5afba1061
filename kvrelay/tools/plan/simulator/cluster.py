"""Runs traffic through a simulated cluster."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from coordinator.routing.node_view import NodeView
from coordinator.routing.router import Router, RoutingRequest
from decode_node.policy import DecodePolicy
from kvrelay.tools.plan.setup import Layout, Setup
from kvrelay.tools.plan.simulator.clock import Clock
from kvrelay.tools.plan.simulator.node import SimulatedNode
from kvrelay.tools.plan.simulator.record import Cause, Record
from kvrelay.tools.plan.simulator.simulated_request import SimulatedRequest, root_key_of
from kvrelay.tools.plan.simulator.traffic import Arrival, PromptMaker, Traffic
from kvrelay_common.cost_model.link_meter import LinkMeter
from kvrelay_common.cost_model.token_budget import TokenBudget
from kvrelay_proto.block_hash import extend_keys, short_key
from node_runtime.scheduler.policy import SchedulingPolicy
from node_runtime.settings import HEARTBEAT_SECONDS
from prompt_node.policy import PromptPolicy

# Is called with the share of a run that is done.
OnProgress = Callable[[float], None]
_REQUESTS_A_REPORT = 256


def simulate(
    setup: Setup,
    layout: Layout,
    traffic: Traffic,
    stop_if: Callable[[Record], bool] = lambda record: False,
    on_progress: OnProgress = lambda share: None,
) -> Record:
    """Runs until every judged request has ended, or `stop_if` says so. Each must fit `setup.token_limit`."""
    return SimulatedCluster(setup, layout, traffic, stop_if, on_progress).run()


def is_decided(record: Record) -> bool:
    return record.passed or record.failed


def is_hopeless(record: Record) -> bool:
    return record.failed


class SimulatedCluster:
    def __init__(
        self,
        setup: Setup,
        layout: Layout,
        traffic: Traffic,
        stop_if: Callable[[Record], bool],
        on_progress: OnProgress,
    ) -> None:
        self.setup = setup
        self.clock = Clock()
        self.record = Record(traffic.judged)
        self.nodes: dict[NodeView, SimulatedNode] = {}
        self._layout = layout
        self._router = Router(layout.split, setup.targets.first_token_ms, layout.cache_aware)
        self._token_budget = _token_budget(setup, layout)
        self._prompt_views = [self._add_node(PromptPolicy()) for _ in range(layout.prompt_nodes)]
        self._decode_views = [self._add_node(DecodePolicy()) for _ in range(layout.decode_nodes)]
        for view in self._decode_views:
            view.sources = {source.epoch: LinkMeter(setup.link) for source in self._prompt_views}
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
        record.preemptions = sum(node.scheduler.counters.preemptions for node in self.nodes.values())
        record.steps = sum(node.scheduler.counters.steps for node in self.nodes.values())
        if ports := min(self._layout.prompt_nodes, self._layout.decode_nodes):
            busy_seconds = sum(self.nodes[view].busy_seconds for view in self._prompt_views)
            record.busy["prompt"] = min(1.0, busy_seconds / len(self._prompt_views) / record.seconds)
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

    def _add_node(self, policy: SchedulingPolicy) -> NodeView:
        setup, profile = self.setup, self.setup.profile
        view = NodeView(
            len(self.nodes),
            setup.block_size,
            setup.max_model_len,
            profile.max_num_seqs,
            step_tokens=profile.step_tokens,
            pipeline_depth=profile.pipeline_depth,
            groups=setup.groups,
            token_budget=self._token_budget,
            unpinned_blocks=setup.kv_blocks,
        )
        self.nodes[view] = SimulatedNode(view, policy, setup, self.clock, self.record)
        return view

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
        self.record.most_live_requests = max(self.record.most_live_requests, self._live)
        if not self._has_heartbeat:
            self._heartbeat()
        if not self._concurrency:
            self._send_next()

    def _heartbeat(self) -> None:
        for node in self.nodes.values():
            node.report_load()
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


def _token_budget(setup: Setup, layout: Layout) -> TokenBudget:
    costs, target = setup.profile.costs, setup.targets.inter_token_ms / 1000
    if layout.chunk_tokens:
        return _FixedChunks(costs, target, chunk_tokens=layout.chunk_tokens)
    return TokenBudget(costs, target)
