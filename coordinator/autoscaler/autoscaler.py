"""Runs the policy once a second while this coordinator is the leader, and carries its decisions out."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import AsyncIterator, Sequence

from coordinator.autoscaler.decision_log import DecisionLog, describe
from coordinator.autoscaler.leader_election import SILENCE_SECONDS, Candidacy, ElectionResult, LeaderElection
from coordinator.autoscaler.policy import Decision, ScalingPolicy
from coordinator.autoscaler.rules import OTHER_POOL, Rules
from coordinator.autoscaler.snapshot import SnapshotTaker
from coordinator.cluster.provisioner import Provisioner, WantedNode
from coordinator.cluster.scaling import Scaler
from coordinator.observability.history import SAMPLE_SECONDS
from coordinator.observability.monitor import Monitor
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1.autoscaling_pb2 import AutoscalerStatus, PoolBounds

log = logging.getLogger(__name__)

STATES = ("acting", "dry-run", "standby", "paused")
_MOST_SAMPLES = 3


class Autoscaler:
    def __init__(
        self, rules: Rules, monitor: Monitor, scaler: Scaler, provisioner: Provisioner | None, address: str
    ) -> None:
        self.state = "standby"
        self.decision_log = DecisionLog(address, monitor.events, rules.dry_run)
        self._rules = rules
        self._monitor = monitor
        self._registry = monitor.registry
        self._events = monitor.events
        self._scaler = scaler
        self._provisioner = provisioner
        self._policy = ScalingPolicy(rules)
        self._snapshots = SnapshotTaker(monitor, provisioner, rules)
        self._election = LeaderElection(monitor.registry)
        self._candidacy = Candidacy(address, (rules.dry_run, provisioner is None, time.time()))
        self._candidacy.summary = "It is starting."
        self._posting = asyncio.Lock()  # so that an older record never overwrites a newer one
        self._commands = 0  # operators' commands in progress on this coordinator
        self._is_deciding = False
        # The verdict and the policy read the same load. Its window is well under the time that a miss
        # must last, or one bad second would count for all of it.
        monitor.targets = rules.targets
        monitor.load_samples = max(1, min(_MOST_SAMPLES, int(rules.after_seconds / 2)))

    async def run(self) -> None:
        """Decisions run in their own task, so that a slow launcher does not delay the election."""
        deciding: asyncio.Task[None] | None = None
        try:
            while not self._registry.closing:
                await self._monitor.next_sample()
                election = await self._exchange_state()
                if election and self._may_decide(election) and (not deciding or deciding.done()):
                    deciding = asyncio.create_task(self._decide())
            self._enter("standby", "The coordinator is shutting down.")
        finally:
            if deciding:
                deciding.cancel()

    @contextlib.asynccontextmanager
    async def paused_for(self, command: str) -> AsyncIterator[None]:
        """Wraps an operator's command, and pauses afterwards unless the command was refused."""
        self._commands += 1
        is_refused = False
        try:
            await self._exchange_state()
            yield
        except RelayError:
            is_refused = True
            raise
        finally:
            self._commands -= 1
            if not is_refused:
                self._candidacy.command = command
                self._candidacy.paused_until = time.monotonic() + self._rules.pause_seconds
                self._show_pause()
        await self._exchange_state()  # the pause then outlives this coordinator

    def status(self) -> AutoscalerStatus:
        prompt, decode = (self._rules.bounds[pool] for pool in ("prompt", "decode"))
        return AutoscalerStatus(
            state=self.state,
            summary=self._candidacy.summary,
            prompt=PoolBounds(min_nodes=prompt.kept, max_nodes=prompt.most),
            decode=PoolBounds(min_nodes=decode.kept, max_nodes=decode.most),
            decisions=[dataclasses.asdict(each) for each in self.decision_log.newest_first],
        )

    async def _exchange_state(self) -> ElectionResult | None:
        note, policy = self._candidacy, self._policy
        async with self._posting:
            note.traffic, note.history = self._monitor.own_traffic, policy.history
            note.entries = self.decision_log.newest_first
            note.is_changing = self._is_deciding or self._has_operator_command
            try:
                election = await self._election.exchange(note)
            except RelayError as error:
                self.state, note.summary = "standby", f"It cannot decide, because {error.message}."
                self._monitor.peer_traffic = []
                return None
        self._monitor.peer_traffic = [each.traffic for each in election.present]
        for other in (*election.departed, *election.present):
            self.decision_log.take(other.entries)
            if other.history.revision > policy.history.revision:
                policy.history = other.history
                policy.reset_evidence()
            # Each hop adds its delay, so a pause that comes back must not count as a longer one.
            if other.command and other.paused_until > note.paused_until + SAMPLE_SECONDS * bool(note.command):
                note.command, note.paused_until = other.command, other.paused_until
        return election

    @property
    def _has_operator_command(self) -> bool:
        return bool(self._commands) or self._scaler.is_replacing

    def _may_decide(self, election: ElectionResult) -> bool:
        if self._candidacy.command and time.monotonic() < self._candidacy.paused_until:
            self._show_pause()
        elif leader := election.leader:
            self._enter("standby", f"{leader.coordinator} decides. {leader.summary}")
        elif self._has_operator_command or any(each.is_changing for each in election.present):
            self._enter("paused", "It waits for a change to the pools that is in progress.")
        else:
            if self.state in ("standby", "paused"):
                self._enter("dry-run" if self._rules.dry_run else "acting", "It is watching the targets.")
            return True
        self._policy.reset_evidence()
        return False

    def _show_pause(self) -> None:
        if (left := self._candidacy.paused_until - time.monotonic()) > 0:
            self._enter(
                "paused", f"It gives way to an operator's {self._candidacy.command} for {left:.0f} s more."
            )

    def _enter(self, state: str, summary: str) -> None:
        if state != self.state:
            log.info("the autoscaler is now %s. %s", state, summary)
            if "paused" in (state, self.state):
                self._events.add("autoscaler", f"Autoscaler: {summary}")
        self.state, self._candidacy.summary = state, summary

    async def _decide(self) -> None:
        began = time.monotonic()
        try:
            wanted = await self._provisioner.wanted() if self._provisioner else []
            if time.monotonic() - began > SILENCE_SECONDS or self.state in ("standby", "paused"):
                return
            decision = self._policy.decide(self._snapshots.snapshot(wanted), time.monotonic())
            self._candidacy.summary = self._policy.finding
            if decision and (
                decision.action != "add" or await self._snapshots.capacity.confirm(decision.pool)
            ):
                await self._follow(decision, wanted)
        except RelayError as error:
            self._candidacy.summary = f"It cannot decide, because {error.message}"

    async def _follow(self, decision: Decision, wanted: Sequence[WantedNode]) -> None:
        switching = (
            self._snapshots.switchable(OTHER_POOL[decision.pool], wanted)
            if decision.action == "switch"
            else []
        )
        names = [each.id for each in switching[: decision.nodes]]
        if decision.action == "hold" or self._rules.dry_run:
            self._candidacy.summary = describe(decision, names, self._rules.dry_run)
            self.decision_log.record(decision, names)
            return
        self._is_deciding, revision = True, self._policy.history.revision
        try:
            # This announces the change, so that the others wait. It also shows any that announced one first.
            announced = await self._exchange_state()
            if announced and self._may_decide(announced) and self._policy.history.revision == revision:
                await self._carry_out(decision, names)
        finally:
            self._is_deciding = False

    async def _carry_out(self, decision: Decision, names: Sequence[str]) -> None:
        self._policy.note(decision, time.monotonic())
        self.decision_log.record(decision, names)
        self._candidacy.summary = describe(decision, names)
        await self._exchange_state()  # so that a successor knows of it, however this coordinator ends
        try:
            if decision.action == "switch":
                for node_id in names:
                    await self._scaler.set_role(node_id, decision.pool)
            else:
                await self._scaler.resize(
                    decision.pool, decision.nodes * (1 if decision.action == "add" else -1)
                )
        except RelayError as error:
            self.decision_log.record_failure(decision, error.message)
            if decision.action == "add":
                self._policy.note_failure(decision.pool, time.monotonic())
