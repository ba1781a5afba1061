"""Runs this host's ranks of the verification's two nodes, when those span hosts."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from kvrelay.launch.child import Child, Report
from kvrelay.launch.local_nodes import start_node
from kvrelay.launch.placement import NodePlan, plan_nodes
from kvrelay.launch.process import Progress
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_proto.errors import StartupError

_POLL_SECONDS = 0.2
_DRAIN_SECONDS = 20.0


class HostPlace(NamedTuple):
    node_rank: int = 0
    master_addr: str = ""
    master_port: int = 0  # the prompt node's. The decode node takes the next


class HostRanks:
    def __init__(self, children: dict[str, Child], progress: Progress) -> None:
        self._running, self._progress = dict(children), progress
        self._reports: queue.SimpleQueue[tuple[str, Report]] = queue.SimpleQueue()
        for name, child in children.items():
            threading.Thread(target=self._forward, args=(name, child), daemon=True).start()

    @classmethod
    @contextlib.contextmanager
    def start(
        cls, folder: Path, settings: ClusterSettings, place: HostPlace, coordinator: str, progress: Progress
    ) -> Iterator[HostRanks]:
        """Only host 0 knows the `coordinator`, and it tells the others."""
        children = {}
        with contextlib.ExitStack() as stack:
            for number, plan in enumerate(plan_nodes(settings, coordinator)):
                own = place._replace(master_port=place.master_port + number)._asdict()
                host = plan.host.replace(**own, host=settings.host, join=(coordinator,) * bool(coordinator))
                child = children[host.node_id] = start_node(folder, NodePlan(plan.engine, host), "warning")
                stack.callback(child.stop)
            yield cls(children, progress)

    def wait(self, is_done: Callable[[], bool] = lambda: False) -> None:
        """Returns then, or when both nodes have stopped. Raises StartupError if one fails."""
        while self._running and not is_done():
            with contextlib.suppress(queue.Empty):
                name, report = self._reports.get(timeout=_POLL_SECONDS)
                if "progress" in report:
                    self._progress(name, report["progress"])
                elif report.get("status"):
                    raise StartupError(f"{name} did not run: {report['exited']}")
                elif "exited" in report:
                    del self._running[name]

    def drain(self) -> None:
        """So that the other hosts see their nodes stop, and not fail."""
        for child in self._running.values():
            child.terminate()
        deadline = time.monotonic() + _DRAIN_SECONDS
        self.wait(lambda: time.monotonic() > deadline)

    def _forward(self, name: str, child: Child) -> None:
        for report in child.reports():
            self._reports.put((name, report))
