"""Where one job's time goes: a run of phases, each on one node. It feeds metrics, logs and spans alike."""

from __future__ import annotations

import itertools
import secrets
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from time import monotonic, time

from coordinator.job import Job, Token
from coordinator.observability.counters import Counters, CountersByNode
from coordinator.observability.request_log import log_job
from coordinator.observability.team_usage import UsageByTeam
from kvrelay_common.tracing import COORDINATOR, remote_span
from kvrelay_proto.v1 import inference_pb2, node_pb2, requests_pb2

RECENT_REQUESTS = 100


@dataclass(slots=True)
class Phase:
    name: str
    place: Counters
    started_at: float


class Timelines:
    """The live jobs, the last to end, and what all of them have done since it was last asked."""

    def __init__(self, counters: CountersByNode) -> None:
        self.counters = counters
        self.usage = UsageByTeam(counters.scales.first_token)
        self.live: dict[Timeline, None] = {}  # oldest first
        self.recent: deque[Timeline] = deque(maxlen=RECENT_REQUESTS)
        self.link_bytes: Counter[tuple[str, str]] = Counter()  # by source and reader
        self.unanswered = 0  # jobs that ended past the target for first tokens, without one
        # The prefix keeps a handle from matching a job of another coordinator, or of its next life.
        self._handle_prefix = f"job-{secrets.token_hex(4)}-"
        self._numbers = itertools.count(1)
        self._spent: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._taken_at = self._counted_at = monotonic()
        self._prefills: Counter[Counters] = Counter()  # on each prompt node that has any

    def new_handle(self) -> str:
        return f"{self._handle_prefix}{next(self._numbers)}"

    def is_handle(self, name: str) -> bool:
        return name.startswith(self._handle_prefix)

    def queued(self) -> int:
        """The jobs that wait in the coordinator with no node chosen. No node's queue counts them."""
        last_phases = (timeline.phases[-1] for timeline in self.live)
        return sum(each.name == "queue" and each.place is self.counters.coordinator for each in last_phases)

    def take_time_spent(self, now: float) -> dict[tuple[str, str], float]:
        """Seconds by pool and phase, over all jobs. Phases in progress count, so a jam shows at once."""
        for timeline in self.live:
            self.spend(timeline.phases[-1], now)
        self._count_busy(now)
        spent, self._spent, self._taken_at = self._spent, defaultdict(float), now
        return spent

    def spend(self, phase: Phase, until: float) -> None:
        self._spent[phase.place.pool, phase.name] += max(0.0, until - max(phase.started_at, self._taken_at))

    def count_prefill(self, place: Counters, change: int, now: float) -> None:
        if place.pool == "prompt":
            self._count_busy(now)
            self._prefills[place] += change
            if not self._prefills[place]:
                del self._prefills[place]

    def _count_busy(self, now: float) -> None:
        self._spent["prompt", "busy"] += len(self._prefills) * (now - self._counted_at)
        self._counted_at = now


class Timeline:
    def __init__(self, timelines: Timelines, job: Job, route: inference_pb2.Route) -> None:
        self.handle = timelines.new_handle()
        self.origin = job.origin
        self.route = route
        self.prompt_index = job.prompt_index
        self.prompt_tokens = len(job.prompt.token_ids)
        self.cached_tokens = 0
        self.generated_tokens = 0
        self.phases = [Phase("prepare", timelines.counters.coordinator, job.origin.arrived_at)]
        self.outcome = ""
        self.ended_at: float | None = None
        self.ttft: float | None = None
        self._timelines = timelines
        self._usage = timelines.usage[job.origin.team]
        self._uncounted_tokens = job.given_tokens
        self._max_tokens = job.sampling.max_tokens * job.choices
        self._is_resumed = bool(job.resumed)
        self._prefilled_on = timelines.counters.coordinator
        self._span = remote_span(COORDINATOR, job.origin.traceparent)
        self._token_at = [0.0] * job.choices
        self._counted_lengths = [job.sampling.max_tokens] * job.choices
        self._gaps = timelines.counters.coordinator.token_gaps
        timelines.live[self] = None

    @property
    def last_token_at(self) -> float:
        return max(self._token_at)

    def place(self, pool: str, node: str) -> Counters:
        return self._timelines.counters.of(pool, node)

    def enter(self, name: str, place: Counters | None = None) -> None:
        """Begins a phase on a node, or on the coordinator if no place is given."""
        place, last = place or self._timelines.counters.coordinator, self.phases[-1]
        if self.ended_at is None and (last.name != name or last.place is not place):
            now = monotonic()
            self._close_phase(now)
            self.phases.append(Phase(name, place, now))
            self._timelines.count_prefill(last.place, -1, now)
            self._timelines.count_prefill(place, 1, now)
            if place.pool == "decode":
                self._gaps = place.token_gaps

    def note_prefill(self, report: node_pb2.PrefillReport) -> None:
        """Only now is it known how much of the phase was a wait in the node's queue."""
        phase, now = self.phases[-1], monotonic()
        began = max(phase.started_at, now - report.prefill_ms / 1000)
        phase.name = "queue"
        self._close_phase(began)
        self.phases.append(Phase("prefill", phase.place, began))
        self._prefilled_on = phase.place
        self.note_lookup(phase.place, report.cached_tokens + report.computed_tokens, report.cached_tokens)

    def note_lookup(self, place: Counters, tokens: int, cached_tokens: int) -> None:
        place.totals["prefix_queried_tokens"] += tokens
        place.totals["prefix_hit_tokens"] += cached_tokens

    def note_transfer(self, source: str, reader: Counters, pulled: node_pb2.PullKvReply) -> None:
        reader.totals["transfer_bytes"] += pulled.kv_bytes
        reader.transfer_seconds += pulled.transfer_ms / 1000
        self._timelines.link_bytes[source, reader.node] += pulled.kv_bytes

    def truncate(self, choice: int, length: int) -> None:
        """The client does not get the choice's later tokens, so `note_tokens` will not count them."""
        self._counted_lengths[choice] = length

    @staticmethod
    def note_tokens(timelines: Mapping[int, Timeline], tokens: Iterable[Token], now: float) -> None:
        """`timelines` is by job id. The tokens of a step mostly have one gap, which is then observed once."""
        gaps, gap_began, count = None, 0.0, 0
        for job_id, choice, index, _, _, _ in tokens:
            timeline = timelines.get(job_id)
            if timeline is None or index >= timeline._counted_lengths[choice]:
                continue
            token_at = timeline._token_at
            before, token_at[choice] = token_at[choice], now
            timeline.generated_tokens += 1
            timeline._usage.generated_tokens += 1
            if not before:
                timeline._note_first_token(now)
            elif before == gap_began and timeline._gaps is gaps:
                count += 1
            else:
                if gaps:
                    gaps.observe(now - gap_began, count)
                gaps, gap_began, count = timeline._gaps, before, 1
        if gaps:
            gaps.observe(now - gap_began, count)

    def _note_first_token(self, now: float) -> None:
        self._usage.prompt_tokens += self._uncounted_tokens
        self._uncounted_tokens = 0
        if self.ttft is None and not self._is_resumed:
            self.ttft = now - self.origin.arrived_at
            self._prefilled_on.first_tokens.observe(self.ttft)
            self._usage.first_tokens.observe(self.ttft)
            self._usage.cached_tokens += self.cached_tokens

    def end(self, outcome: str) -> None:
        if self.ended_at is None:
            self.outcome, self.ended_at = outcome, monotonic()
            self._close_phase(self.ended_at)
            self._timelines.count_prefill(self.phases[-1].place, -1, self.ended_at)
            if outcome != "finished" and not self.generated_tokens:
                target = self._timelines.counters.scales.first_token.target or 0.0
                self._timelines.unanswered += self.ended_at - self.origin.arrived_at > target
            del self._timelines.live[self]
            self._timelines.recent.appendleft(self)
            log_job(self.describe)

    def describe(self) -> requests_pb2.RequestInfo:
        now, arrived_at = monotonic(), self.origin.arrived_at
        until = self.ended_at or now
        info = requests_pb2.RequestInfo(
            request_id=self.origin.request_id,
            handle=self.handle,
            team=self.origin.team,
            prompt_index=self.prompt_index,
            trace_id=self.origin.trace_id,
            state=self.outcome or self.phases[-1].name,
            arrived_at=time() - (now - arrived_at),
            age_ms=(until - arrived_at) * 1000,
            prompt_tokens=self.prompt_tokens,
            generated_tokens=self.generated_tokens,
            max_tokens=self._max_tokens,
            ttft_ms=None if self.ttft is None else self.ttft * 1000,
            route=self.route,
        )
        ends = [*(phase.started_at for phase in self.phases[1:]), until]
        for phase, ended_at in zip(self.phases, ends, strict=True):
            info.phases.add(
                name=phase.name,
                pool=phase.place.pool,
                node=phase.place.node,
                start_ms=(phase.started_at - arrived_at) * 1000,
                duration_ms=(ended_at - phase.started_at) * 1000,
            )
        return info

    def _close_phase(self, until: float) -> None:
        phase = self.phases[-1]
        phase.place.phases[phase.name].observe(until - phase.started_at)
        self._timelines.spend(phase, until)
        self._span.add_child(
            phase.name, phase.started_at, until, pool=phase.place.pool, node=phase.place.node
        )
