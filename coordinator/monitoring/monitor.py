"""Follows the roster and the requests, and takes a sample of both every second."""

from __future__ import annotations

import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from coordinator.job import Origin
from coordinator.monitoring.bottleneck import Verdict, judge
from coordinator.monitoring.events import Events
from coordinator.monitoring.histogram import added
from coordinator.monitoring.history import SAMPLE_SECONDS, History, Sample
from coordinator.monitoring.request_log import log_failure
from coordinator.monitoring.tallies import LOAD_TOTALS, POOLS, Scales, Tallies, Tally, pool_of
from coordinator.monitoring.timeline import Timelines
from coordinator.pools.member import Member
from coordinator.pools.roster import Roster
from kvrelay_proto.errors import Reason

# The verdict and the dashboard's figures cover this many samples.
WINDOW_SAMPLES = 10
# The outcomes that are the cluster's fault.
FAULTS = tuple(each.name.lower() for each in (Reason.INTERNAL_ERROR, Reason.NOT_SERVING, Reason.GAVE_UP))
# Their series exist from the start, or Prometheus would miss the first increase.
_USUAL_OUTCOMES = ("finished", "cancelled", "overloaded", "timed_out", *FAULTS)


@dataclass(slots=True)
class _Followed:
    """A member as it was last seen."""

    tally: Tally
    totals: list[int]
    state: str = "starting"


@dataclass(frozen=True, slots=True)
class Traffic:
    """One sample's details by node, which are kept for the window only."""

    tokens: Counter[str]  # computed, by node
    link_bytes: Counter[tuple[str, str]]  # by source and reader


class Monitor:
    def __init__(self, roster: Roster, ttft_slo_ms: float, itl_slo_ms: float) -> None:
        self.roster = roster
        self.scales = Scales(ttft_slo_ms, itl_slo_ms)
        self.tallies = Tallies(self.scales)
        self.timelines = Timelines(self.tallies)
        self.history = History()
        self.traffic: deque[Traffic] = deque(maxlen=WINDOW_SAMPLES)
        self.events = Events()
        self.outcomes = dict.fromkeys(_USUAL_OUTCOMES, 0)
        self.losses = dict.fromkeys(POOLS, 0)
        self._followed: dict[Member, _Followed] = {}
        self._sampled_at = time.monotonic()
        self._sampled_totals: dict[Tally, dict[str, int]] = {}
        self._ended: Counter[str] = Counter()

    def verdict(self) -> Verdict:
        return judge(self.history.last(WINDOW_SAMPLES), self.scales, self.roster.can_decode)

    def count_request(self, origin: Origin) -> None:
        """Call once for each request that has ended, refused ones too."""
        outcome = origin.outcome
        self.outcomes[outcome] = self.outcomes.get(outcome, 0) + 1
        self._ended["ended"] += 1
        self._ended["failed"] += outcome in (*FAULTS, "overloaded")
        if outcome not in ("finished", "cancelled"):
            log_failure(origin, is_ours=outcome in FAULTS)

    async def run(self) -> None:
        while True:
            await self.roster.changed(max(0.0, self._sampled_at + SAMPLE_SECONDS - time.monotonic()))
            self.catch_up()
            # Timers may fire a little early.
            if time.monotonic() - self._sampled_at >= 0.95 * SAMPLE_SECONDS:
                self.take_sample()

    def catch_up(self) -> None:
        """Takes in the members' latest heartbeats, arrivals and departures."""
        for member in self.roster.members.values():
            if member not in self._followed and member.attached.is_set():
                # What it did before it joined this coordinator is not counted.
                tally = self.tallies.of(pool_of(member), member.id)
                self._followed[member] = _Followed(tally, _totals(member))
        for member, followed in list(self._followed.items()):
            totals = _totals(member)
            for name, now, before in zip(LOAD_TOTALS, totals, followed.totals, strict=True):
                followed.tally.totals[name] += max(0, now - before)
            # A heartbeat can be overtaken by a status call's answer.
            followed.totals = list(map(max, totals, followed.totals))
            self._note_changes(member, followed)
        self.tallies.keep_only(self.roster.members, time.monotonic())

    def take_sample(self) -> None:
        now = time.monotonic()
        seconds, self._sampled_at = now - self._sampled_at, now
        amounts = defaultdict(float, self.timelines.take_time_spent(now))
        tokens: Counter[str] = Counter()
        before, self._sampled_totals = self._sampled_totals, {}
        for tally in self.tallies:
            totals = self._sampled_totals[tally] = dict(tally.totals)
            if totals == before.get(tally):
                continue
            growth = tally.totals - Counter(before.get(tally))
            for name, amount in growth.items():
                amounts[tally.pool, name] += amount
            tokens[tally.node] += growth["prefill_tokens" if tally.pool == "prompt" else "generated_tokens"]
        for member, followed in self._followed.items():
            pool, blocks = followed.tally.pool, member.load.blocks
            amounts[pool, "waiting"] += member.load.waiting * seconds
            amounts[pool, "blocks"] += blocks.total * seconds
            amounts[pool, "blocks_taken"] += (blocks.in_use + blocks.pinned) * seconds
        for name, count in self._ended.items():
            amounts["coordinator", name] = count
        self._ended.clear()
        first_tokens = added(tally.first_tokens.take_news() for tally in self.tallies)
        token_gaps = added(tally.token_gaps.take_news() for tally in self.tallies)
        self.history.samples.append(Sample(time.time(), seconds, first_tokens, token_gaps, dict(amounts)))
        self.traffic.append(Traffic(tokens, self.timelines.link_bytes.copy()))
        self.timelines.link_bytes.clear()

    def _note_changes(self, member: Member, followed: _Followed) -> None:
        pool = pool_of(member)
        if member.lost.is_set():
            del self._followed[member]
            is_fault = not (member.draining.is_set() or self.roster.closing)
            self.losses[pool] += is_fault
            verb = "was lost" if is_fault else "has left"
            self.events.add("node", f"{member.id} {verb}: {member.loss_reason}", is_fault)
            return
        if pool != followed.tally.pool:
            followed.tally = self.tallies.of(pool, member.id)
            self.events.add("role", f"{member.id} is now a {pool} node")
        state = "draining" if member.draining.is_set() else "ready" if member.ready else followed.state
        if state != followed.state:
            followed.state = state
            self.events.add("node", f"{member.id} is {state}")


def _totals(member: Member) -> list[int]:
    return [getattr(member.load, name) for name in LOAD_TOTALS]
