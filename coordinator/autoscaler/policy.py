"""Decides how the pools change. It does no I/O, and is given its clock.

Three things keep it from flapping. A cause must last. A pool gives up a node only if the rest would stay
well below the load at which it last missed. And a pool that has grown keeps its nodes for a time that
doubles whenever it has to grow back.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from coordinator.autoscaler.rules import OTHER_POOL, Rules
from coordinator.observability.diagnosis import Diagnosis, diagnose
from coordinator.observability.load import Load

# After a pool shrinks, a node's load may be at most this, and this share of the last overload level.
_COMFORTABLE = 0.6
_BELOW_STRAIN = 0.7
_STRAIN_SECONDS = 3600.0
# One change moves at most this share of a pool, or one node.
_STEP = 0.25
# A backlog that has fallen to this share is being worked off.
_CATCHING_UP = 0.6
_LONGEST_KEEP_SECONDS = 900.0
# Growing again this soon after shrinking, or within twice the time that it keeps nodes, is a reversal.
_REVERSAL_SECONDS = 300.0
# A switch that is allowed this soon is worth waiting for, because a new node takes as long.
_START_SECONDS = 30.0
_RETRY_SECONDS = 60.0
_LONGEST_RETRY_SECONDS = 1800.0
# A longer gap between readings is no evidence that a cause has lasted.
_LONGEST_TICK_SECONDS = 2.0
_MOMENTS = ("grew_at", "shrank_at", "failed_at")


@dataclass(frozen=True, slots=True)
class Pool:
    ready: int = 0
    starting: int = 0  # restarting and pending ones too
    pending: int = 0  # they wait for resources
    draining: int = 0
    failed: int = 0
    switchable: int = 0  # ready, and able to take the other role
    removable: int = 0  # by the launcher
    has_room: bool = False  # for one more, now
    replicas: float = 1.0  # data-parallel ones, in its average node. Loads are measured in these

    @property
    def size(self) -> int:
        return self.ready + self.starting


@dataclass(frozen=True, slots=True)
class Snapshot:
    load: Load
    pools: Mapping[str, Pool]
    has_launcher: bool = True
    launcher_waits_for_room: bool = False  # a node that does not fit stays pending


@dataclass(slots=True)
class PoolHistory:
    grew_at: float | None = None
    shrank_at: float | None = None
    reversals: int = 0  # how often in a row it had to grow soon after it had shrunk
    overload_level: float = 1.0  # the load per node at which it last missed a target
    failed_at: float | None = None  # when a node of it was found to have failed
    failures: int = 0  # in a row
    has_lent: bool = False  # it gave up a node that it should keep, because nothing else could decode


@dataclass(slots=True)
class ScalingHistory:
    revision: int = 0  # grows with each change, so that coordinators can tell the later history
    pools: dict[str, PoolHistory] = field(
        default_factory=lambda: {"prompt": PoolHistory(), "decode": PoolHistory()}
    )

    def on_clock(self, offset: float) -> ScalingHistory:
        """A copy for a clock that is `offset` seconds ahead."""
        pools = {name: replace(pool) for name, pool in self.pools.items()}
        for pool in pools.values():
            for name in _MOMENTS:
                if (moment := getattr(pool, name)) is not None:
                    setattr(pool, name, moment + offset)
        return ScalingHistory(self.revision, pools)


@dataclass(frozen=True, slots=True)
class Decision:
    action: Literal["switch", "add", "drain", "hold"]
    pool: str  # that gains the nodes, is drained, or stays short
    nodes: int
    reason: str
    obstacle: str = ""  # why the pool cannot grow
    overload_level: float | None = None  # the load per node, if the pool misses a target
    is_loan: bool = False  # the other pool is to get a node back


class ScalingPolicy:
    def __init__(self, rules: Rules) -> None:
        self.history = ScalingHistory()
        self.finding = "No target is missed."
        self._rules = rules
        self._read_at: float | None = None
        self._lasted: defaultdict[tuple[str, str], float] = defaultdict(float)  # by pool and cause
        self._backlogs: dict[str, float] = {}  # the highest since each shortage began

    def decide(self, snapshot: Snapshot, now: float) -> Decision | None:
        """Call about once a second. It changes no pool: tell `note` what was done."""
        found = diagnose(snapshot.load, self._rules.targets)
        self._follow_failures(snapshot, now)
        self._follow_causes(snapshot, found, now)
        self.finding = _finding(found)
        held = None
        for pool in sorted(("decode", "prompt"), key=lambda name: -found.backlogs[name]):
            decision = self._for_shortage(pool, snapshot, found, now)
            if decision and decision.action != "hold":
                return decision
            held = held or decision
        for pool in ("prompt", "decode"):
            if decision := self._for_surplus(pool, snapshot, found, now):
                return decision
        return held

    def note(self, decision: Decision, now: float) -> None:
        """Call just before a decision is carried out."""
        pools = self.history.pools
        self.history.revision += 1
        self.reset_evidence()
        if decision.action == "drain":
            pools[decision.pool].shrank_at = now
            return
        own = pools[decision.pool]
        if own.shrank_at is not None and (own.grew_at is None or own.shrank_at >= own.grew_at):
            is_soon = now - own.shrank_at < max(_REVERSAL_SECONDS, 2 * self._keep_seconds(decision.pool))
            own.reversals = own.reversals + 1 if is_soon else 0
        own.grew_at, own.has_lent = now, False
        if decision.overload_level is not None:
            own.overload_level = decision.overload_level
        if decision.action == "switch":
            donor = pools[OTHER_POOL[decision.pool]]
            donor.shrank_at, donor.has_lent = now, decision.is_loan
        else:
            own.failed_at = None

    def note_failure(self, pool: str, now: float) -> None:
        """A node could not be added."""
        own = self.history.pools[pool]
        own.failed_at, own.failures = now, own.failures + 1
        self.history.revision += 1

    def reset_evidence(self) -> None:
        """What was seen so far is no evidence about the pools as they are now."""
        self._lasted.clear()
        self._backlogs.clear()
        self._read_at = None

    def _follow_failures(self, snapshot: Snapshot, now: float) -> None:
        for name, pool in snapshot.pools.items():
            own = self.history.pools[name]
            if own.failed_at is None and pool.failed:
                self.note_failure(name, now)
            elif own.failed_at is None and own.failures and not pool.starting:
                own.failures = 0
                self.history.revision += 1

    def _follow_causes(self, snapshot: Snapshot, found: Diagnosis, now: float) -> None:
        seconds = 0.0 if self._read_at is None else min(now - self._read_at, _LONGEST_TICK_SECONDS)
        self._read_at, lasted, rules = now, self._lasted, self._rules
        can_serve = snapshot.pools["decode"].ready > 0  # until then, an idle pool proves nothing
        for name, pool in snapshot.pools.items():
            bounds, backlog, is_short = rules.bounds[name], found.backlogs[name], name in found.shortages
            # A good second cancels a bad one, so that neither a burst nor a lull decides.
            short = lasted[name, "short"] + (seconds if is_short else -seconds)
            lasted[name, "short"] = min(max(0.0, short), 2 * rules.after_seconds)
            highest = max(backlog, self._backlogs.get(name, 0.0)) if short > 0 else backlog
            if backlog < _CATCHING_UP * highest and highest - backlog > 2 * pool.ready:
                lasted[name, "short"], highest = 0.0, backlog
            self._backlogs[name] = highest
            for cause, holds in (
                ("small", pool.size < (bounds.kept if self.history.pools[name].has_lent else bounds.least)),
                ("large", pool.size > bounds.ceiling),
                ("spare", can_serve and self._spare(name, snapshot, found, now) > 0),
                ("unneeded", pool.pending > 0 and not is_short and pool.size > bounds.kept),
            ):
                lasted[name, cause] = lasted[name, cause] + seconds if holds else 0.0

    def _for_shortage(self, name: str, snapshot: Snapshot, found: Diagnosis, now: float) -> Decision | None:
        pool, bounds, after = snapshot.pools[name], self._rules.bounds[name], self._rules.after_seconds
        if self._lasted[name, "short"] >= after and name in found.shortages:
            load = found.loads[name] / pool.replicas
            reason, overload_level = found.shortages[name], min(1.0, load / max(1, pool.ready))
            wanted = min(_step(pool.ready), bounds.ceiling - pool.size)
        elif self._lasted[name, "small"] >= after:
            reason, overload_level = (
                f"it has {pool.size} nodes, and --min-{name}-nodes is {bounds.least}",
                None,
            )
            if (wanted := bounds.least - pool.size) <= 0:
                reason, wanted = "it lent its last node to the decode pool", 1
        else:
            return None

        def hold(obstacle: str) -> Decision:
            return Decision("hold", name, 0, reason, obstacle)

        other = OTHER_POOL[name]
        donor, spare = snapshot.pools[other], self._spare(other, snapshot, found, now)
        kept_for, has_lasted = self._kept_for(other, now), self._lasted[other, "spare"] >= after / 2
        is_loan = False
        if name == "decode" and not pool.ready and snapshot.load.traffic.unplaced:
            # No decode node is ready, so the prompt pool must give up a node even if it is busy.
            allowed = self._rules.bounds[other]
            spare, is_loan = min(1, donor.ready, donor.size - allowed.least), donor.size <= allowed.kept
            kept_for, has_lasted, overload_level = 0.0, True, None
        if wanted <= 0:
            if pool.pending and min(spare, donor.switchable) > 0 and kept_for <= 0 and pool.removable:
                return Decision("drain", name, 1, f"a pending node makes way for a spare {other} node")
            return None if pool.starting > pool.pending else hold(f"--max-{name}-nodes is {bounds.ceiling}")
        if min(spare, donor.switchable) > 0:
            if kept_for <= 0 and has_lasted:
                count = min(wanted, spare, donor.switchable)
                return Decision("switch", name, count, reason, overload_level=overload_level, is_loan=is_loan)
            if kept_for <= _START_SECONDS:
                return None
            no_switch = f"the {other} pool grew lately, and keeps its nodes for now"
        elif spare > 0:
            no_switch = f"no spare {other} node can take the role (its layout differs, or its role is fixed)"
        else:
            may_free_up = donor.switchable and donor.ready > self._rules.bounds[other].kept
            if may_free_up and other not in found.shortages and 0 < self._lasted[name, "short"] < 2 * after:
                return None  # when the load turns, the other pool first works off what it has
            no_switch = f"the {other} pool can spare no node"

        if not snapshot.has_launcher:
            return hold(f"{no_switch}, and this coordinator has no launcher")
        if pool.starting > pool.pending:
            return None  # a new node is starting
        if self._retry_in(name, now) > 0:
            return hold(f"{no_switch}, and a {name} node has failed, so the next start must wait")
        if not pool.pending and pool.has_room:
            return Decision("add", name, wanted, reason, overload_level=overload_level)
        if donor.draining:
            return None  # that may make room
        if spare > 0 and kept_for <= 0 and has_lasted and donor.removable:
            return Decision("drain", other, 1, f"the {name} pool needs its devices: {reason}")
        if snapshot.launcher_waits_for_room and not pool.pending:
            return Decision("add", name, wanted, reason, overload_level=overload_level)
        lack = "a new node is waiting for resources" if pool.pending else "there is no room for another"
        return hold(f"{no_switch}, and {lack}")

    def _for_surplus(self, name: str, snapshot: Snapshot, found: Diagnosis, now: float) -> Decision | None:
        pool, rules, other = snapshot.pools[name], self._rules, OTHER_POOL[name]
        bounds = rules.bounds[name]
        if pool.draining:
            return None
        if self._lasted[name, "large"] >= rules.after_seconds:
            reason = f"the {name} pool has {pool.size} nodes, and --max-{name}-nodes is {bounds.ceiling}"
            excess, space = (
                pool.size - bounds.ceiling,
                rules.bounds[other].ceiling - snapshot.pools[other].size,
            )
            if pool.removable:
                return Decision("drain", name, min(excess, pool.removable), reason)
            if (count := min(excess, space, pool.switchable, pool.ready - bounds.kept)) > 0:
                return Decision("switch", other, count, reason)
        if not pool.removable:
            return None
        if self._lasted[name, "unneeded"] >= rules.idle_seconds:
            count = min(pool.pending, pool.size - bounds.kept, pool.removable)
            return Decision("drain", name, count, "it meets its target without the nodes that are pending")
        # The other pool may be about to ask for them, and its queue hides this pool's load.
        if found.shortages or pool.starting or self._kept_for(name, now) > 0:
            return None
        if (idle := self._lasted[name, "spare"]) >= max(rules.idle_seconds, self._keep_seconds(name)):
            count = min(_step(pool.ready), self._spare(name, snapshot, found, now), pool.removable)
            reason = (
                f"it has had a node to spare for {idle:.0f} s, "
                f"and has work for {found.loads[name] / pool.replicas:.1f} of its {pool.ready}"
            )
            return Decision("drain", name, count, reason)
        return None

    def _spare(self, name: str, snapshot: Snapshot, found: Diagnosis, now: float) -> int:
        """The ready nodes that a pool could do without."""
        if name in found.shortages:
            return 0
        own, limit = self.history.pools[name], _COMFORTABLE
        if own.grew_at is not None and now - own.grew_at < _STRAIN_SECONDS:
            limit = min(limit, _BELOW_STRAIN * own.overload_level)
        needed = math.ceil(found.loads[name] / snapshot.pools[name].replicas / max(limit, 1e-6))
        return max(0, snapshot.pools[name].ready - max(needed, self._rules.bounds[name].kept))

    def _keep_seconds(self, name: str) -> float:
        after = self._rules.after_seconds
        return min(
            math.ldexp(after, min(self.history.pools[name].reversals, 32)), max(after, _LONGEST_KEEP_SECONDS)
        )

    def _kept_for(self, name: str, now: float) -> float:
        grew_at = self.history.pools[name].grew_at
        return 0.0 if grew_at is None else grew_at + self._keep_seconds(name) - now

    def _retry_in(self, name: str, now: float) -> float:
        own = self.history.pools[name]
        if own.failed_at is None:
            return 0.0
        pause = min(math.ldexp(_RETRY_SECONDS, min(own.failures - 1, 32)), _LONGEST_RETRY_SECONDS)
        return own.failed_at + pause - now


def _step(ready: int) -> int:
    return max(1, int(_STEP * ready))


def _finding(found: Diagnosis) -> str:
    if found.shortages:
        return " ".join(f"The {pool} pool is short: {reason}." for pool, reason in found.shortages.items())
    if found.other_cause:
        return f"More nodes would not help: {found.other_cause}."
    return "No target is missed."
