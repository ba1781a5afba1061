"""The autoscaler's decisions in words, for the log, the dashboard, the status and the metrics."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from coordinator.autoscaler.policy import Decision
from coordinator.autoscaler.rules import OTHER_POOL
from coordinator.observability.events import Events

log = logging.getLogger(__name__)

ACTIONS = ("switch", "add", "drain", "hold")
_KEPT_ENTRIES = 20
_LONGEST_TEXT = 500
# A decision that changes nothing comes again every second, and is recorded anew only after such a break.
_BREAK_SECONDS = 30.0


@dataclass(frozen=True, slots=True)
class LoggedDecision:
    """The fields of AutoscalerDecision."""

    time: float
    action: str
    pool: str
    nodes: int
    text: str
    dry_run: bool
    coordinator: str


class DecisionLog:
    def __init__(self, coordinator: str, events: Events, dry_run: bool) -> None:
        self.newest_first: list[LoggedDecision] = []
        self.counts: Counter[tuple[str, str]] = Counter()  # of its own, by action and pool
        self._coordinator = coordinator
        self._events = events
        self._dry_run = dry_run
        self._standing: dict[tuple[str, str, str], float] = {}  # when each was last made

    def record(self, decision: Decision, names: Iterable[str] = ()) -> None:
        action, pool, now = decision.action, decision.pool, time.monotonic()
        if action == "hold" or self._dry_run:
            key = action, pool, decision.obstacle
            self._standing = {each: at for each, at in self._standing.items() if now - at < _BREAK_SECONDS}
            is_repeat, self._standing[key] = key in self._standing, now
            if is_repeat:
                return
        else:
            self._standing.clear()
        text = describe(decision, names, self._dry_run)
        log.log(logging.WARNING if action == "hold" else logging.INFO, "%s", text)
        self.counts[action, pool] += 1
        fields = action, pool, decision.nodes, text[:_LONGEST_TEXT], self._dry_run, self._coordinator
        self.take([LoggedDecision(time.time(), *fields)])

    def record_failure(self, decision: Decision, cause: str) -> None:
        self.record(
            Decision("hold", decision.pool, 0, decision.reason, f"the {decision.action} failed: {cause}")
        )

    def take(self, entries: Iterable[LoggedDecision]) -> None:
        known = set(self.newest_first)
        self.newest_first = sorted(known.union(entries), key=lambda each: -each.time)[:_KEPT_ENTRIES]
        for entry in reversed(self.newest_first):
            if entry not in known:
                self._events.add("autoscaler", f"Autoscaler: {entry.text}", at=entry.time)


def describe(decision: Decision, names: Iterable[str] = (), dry_run: bool = False) -> str:
    action, pool, count = decision.action, decision.pool, decision.nodes
    if action == "hold":
        return f"The {pool} pool stays as it is, although {decision.reason}: {decision.obstacle.rstrip('.')}."
    source = OTHER_POOL[pool] if action == "switch" else pool
    nodes = ", ".join(names) or f"{count} {source} node{'s' * (count != 1)}"
    verb = f"Would {action}" if dry_run else f"{action.capitalize()}ing"
    return f"{verb} {nodes}{f' from {source} to {pool}' * (action == 'switch')}, because {decision.reason}."
