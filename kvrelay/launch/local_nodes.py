"""Starts a coordinator's nodes as child processes, and watches them."""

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


def start_node(folder: Path, plan: NodePlan, log_level: str) -> Child:
    orders = {"folder": str(folder), "log_level": log_level, **dataclasses.asdict(plan)}
    threads = {"OMP_NUM_THREADS": str(plan.engine.threads)} if plan.engine.threads else {}
    return Child("kvrelay.launch.node_process", orders, threads)


class LocalNodes:
    def __init__(self, folder: Path, roster: Roster, log_level: str, progress: Progress) -> None:
        self._folder = folder
        self._roster = roster
        self._log_level = log_level
        self._progress = progress
        self._children: dict[str, Child] = {}
        self._loop = asyncio.get_running_loop()
        self._first_exit: asyncio.Future[str] = self._loop.create_future()
        self._serving = False

    def start(self, plan: NodePlan) -> None:
        node_id = plan.host.node_id
        child = self._children[node_id] = start_node(self._folder, plan, self._log_level)
        self._roster.expect(node_id, plan.host.role, plan.host.host, child.pid)

        def forward_reports() -> None:
            for report in child.reports():
                self._loop.call_soon_threadsafe(self._on_report, node_id, report)

        threading.Thread(target=forward_reports, name=f"kvrelay-{node_id}", daemon=True).start()

    async def until_ready(self) -> None:
        """Raises StartupError if a node exits first."""
        waiting = set(self._children)
        while True:
            for member in self._roster.members.values():
                if member.ready and member.id in waiting:
                    waiting.remove(member.id)
                    self._progress(member.id, "ready")
            if self._first_exit.done():
                raise StartupError(self._first_exit.result())
            if not waiting:
                self._serving = True
                return
            await asyncio.sleep(0.02)

    def stop(self) -> None:
        """Blocks until every node has gone."""
        self._serving = False
        for child in self._children.values():
            child.ask_to_stop()
        for child in self._children.values():
            child.stop()

    def _on_report(self, node_id: str, report: Report) -> None:
        if "progress" in report:
            self._progress(node_id, report["progress"])
        elif "exited" in report:
            self._roster.note_exit(node_id, report["exited"])
            if self._serving:
                log.error("%s has stopped: %s", node_id, report["exited"])
            elif not self._first_exit.done():
                self._first_exit.set_result(f"{node_id} did not start: {report['exited']}")
