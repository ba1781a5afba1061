"""Starts a coordinator's nodes as child processes, and restarts those that die."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import threading
from pathlib import Path

from coordinator.pools.roster import Roster
from kvrelay.launch.child import Child, Report
from kvrelay.launch.placement import NodePlan
from kvrelay.launch.process import Progress
from kvrelay_proto.errors import StartupError

log = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 30.0
# A node that has served for this long before it dies is not one that keeps crashing.
_STEADY_SECONDS = 30.0
# A node that has been declared dead gets this long to come back before it is replaced.
_FROZEN_SECONDS = 20.0
_CHECK_SECONDS = 0.25


def start_node(folder: Path, plan: NodePlan, log_level: str) -> Child:
    orders = {"folder": str(folder), "log_level": log_level, **dataclasses.asdict(plan)}
    threads = {"OMP_NUM_THREADS": str(plan.engine.threads)} if plan.engine.threads else {}
    return Child("kvrelay.launch.node_process", orders, threads)


class LocalNodes:
    def __init__(
        self, folder: Path, roster: Roster, log_level: str, max_restarts: int, progress: Progress
    ) -> None:
        self._folder = folder
        self._roster = roster
        self._log_level = log_level
        self._max_restarts = max_restarts
        self._progress = progress
        self._children: dict[str, Child] = {}
        self._keepers: list[asyncio.Task[None]] = []
        self._started = False

    def start(self, plan: NodePlan) -> None:
        self._keepers.append(asyncio.create_task(self._keep_alive(plan)))

    async def until_ready(self) -> None:
        """Raises StartupError if a node exits first: what cannot start once is not tried again."""
        waiting = set(self._children)
        while waiting:
            for keeper in self._keepers:
                if keeper.done():
                    keeper.result()
            for member in self._roster.members.values():
                if member.ready and member.id in waiting:
                    waiting.remove(member.id)
                    self._progress(member.id, "ready")
            await asyncio.sleep(0.02)
        self._started = True

    def stop_restarting(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()

    def stop(self) -> None:
        """Blocks until every node has gone."""
        self.stop_restarting()
        for child in self._children.values():
            child.ask_to_stop()
        for child in self._children.values():
            child.stop()

    async def _keep_alive(self, plan: NodePlan) -> None:
        node_id, crashes, note = plan.host.node_id, 0, ""
        while True:
            child = self._children[node_id] = start_node(self._folder, plan, self._log_level)
            self._roster.expect(node_id, plan.host.role, plan.host.host, child.pid, note)
            report, served_seconds = await self._watch(node_id, child)
            child.stop()
            reason = report["exited"]
            if not self._started:
                raise StartupError(f"{node_id} did not start: {reason}")
            if report["status"] == 0:
                self._roster.note_exit(node_id, "drained")
                return
            crashes = 1 if served_seconds >= _STEADY_SECONDS else crashes + 1
            if crashes > self._max_restarts:
                log.error("%s has failed, and is left down: %s", node_id, reason)
                self._roster.note_exit(node_id, f"{reason} (crashes in a row: {crashes})", "failed")
                return
            pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(crashes - 1, 16), _LONGEST_PAUSE_SECONDS)
            log.warning("%s has stopped, and restarts in %g s: %s", node_id, pause, reason)
            self._roster.note_exit(node_id, reason)
            note = f"restarted because {reason}"
            await asyncio.sleep(pause)

    async def _watch(self, node_id: str, child: Child) -> tuple[Report, float]:
        """Returns the child's last report, and for how long it was a member."""
        loop = asyncio.get_running_loop()
        exited: asyncio.Future[Report] = loop.create_future()

        def take(report: Report) -> None:
            if "progress" in report and not self._started:
                self._progress(node_id, report["progress"])
            elif "exited" in report and not exited.done():
                exited.set_result(report)

        def forward_reports() -> None:
            for report in child.reports():
                loop.call_soon_threadsafe(take, report)

        threading.Thread(target=forward_reports, name=f"kvrelay-{node_id}", daemon=True).start()
        served = absent = 0.0
        while not (await asyncio.wait([exited], timeout=_CHECK_SECONDS))[0]:
            if node_id in self._roster.members:
                served, absent = served + _CHECK_SECONDS, 0.0
            elif served and (absent := absent + _CHECK_SECONDS) >= _FROZEN_SECONDS:
                child.kill()
                return {**await exited, "exited": f"it was silent for {_FROZEN_SECONDS:g} s"}, served
        return exited.result(), served
