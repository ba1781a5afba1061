"""Starts and stops a coordinator's nodes as child processes, and restarts those that die."""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
import logging
import threading
from pathlib import Path

from coordinator.cluster.provisioner import WantedNode
from coordinator.cluster.registry import NodeRegistry
from kvrelay.launch.child import Child, Report
from kvrelay.launch.placement import NodePlan, Share, plan_node, share_for_another
from kvrelay.launch.process import Progress, engine_variables
from kvrelay.launch.restarts import FROZEN_SECONDS, STEADY_SECONDS, pause_after, pause_after_failure
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_proto.errors import Reason, RelayError, StartupError

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.25
# About what a rank holds beside its weights and its pool.
_PROCESS_BYTES = 512 * 2**20


def start_node(folder: Path, plan: NodePlan, log_level: str) -> Child:
    orders: dict[str, object] = {
        "folder": str(folder),
        "log_level": log_level,
        "engine": plan.engine.model_dump(),
        "host": plan.host.model_dump(),
    }
    orders["from_main_thread"] = threading.current_thread() is threading.main_thread()
    return Child("kvrelay.launch.node_process", orders, engine_variables(plan.engine))


@dataclasses.dataclass(eq=False, slots=True)
class _LocalNode:
    plan: NodePlan
    task: asyncio.Task[None] | None = None
    child: Child | None = None  # None while no process runs
    retired: bool = False
    failure: str = ""  # it stays while the node is tried again, until that joins


class LocalNodes:
    """A Provisioner for this machine."""

    def __init__(
        self,
        folder: Path,
        registry: NodeRegistry,
        settings: ClusterSettings,
        progress: Progress,
        coordinator: str,
    ) -> None:
        self._folder = folder
        self._registry = registry
        self._settings = settings
        self._progress = progress
        self._coordinator = coordinator
        self._nodes: dict[str, _LocalNode] = {}
        self._used_ids: set[str] = set()  # never used again, so that logs and metrics stay apart
        self._node_bytes = _PROCESS_BYTES
        self._started = False

    def start(self, plan: NodePlan) -> None:
        node = self._nodes[plan.host.node_id] = _LocalNode(plan)
        self._used_ids.add(plan.host.node_id)
        self._launch(node, "")
        node.task = asyncio.create_task(self._keep_alive(node))

    async def until_ready(self) -> None:
        """Raises StartupError if a node exits first: a node that fails at start-up is not restarted."""
        waiting = set(self._nodes)
        while waiting:
            for node in self._nodes.values():
                if node.failure:
                    raise StartupError(f"{node.plan.host.node_id} did not start: {node.failure}")
            for client in self._registry.clients.values():
                if client.ready and client.id in waiting:
                    waiting.remove(client.id)
                    self._progress(client.id, "ready")
            waiting &= set(self._nodes)
            await asyncio.sleep(0.02)
        self._started = True

    def stop_restarting(self) -> None:
        for node in self._nodes.values():
            if node.task:
                node.task.cancel()

    def stop(self) -> None:
        """Blocks until every node has gone."""
        self.stop_restarting()
        children = [node.child for node in self._nodes.values() if node.child]
        for child in children:
            child.ask_to_stop()
        for child in children:
            child.stop()

    async def wanted(self) -> list[WantedNode]:
        return [
            WantedNode(
                node_id,
                node.plan.host.role,
                bool(node.failure) and node_id not in self._registry.clients,
                node.failure,
                suits=self._settings.roles_with_layout(node.plan.engine.layout),
            )
            for node_id, node in self._nodes.items()
            if not node.retired
        ]

    async def add(self, role: str) -> str:
        share = self._share(role)
        if not share:
            raise RelayError(
                Reason.CANNOT_SCALE,
                f"this machine has no room for another {role} node. Ask for fewer, "
                "serve with a smaller --kv-blocks, or use more machines with --ray-address.",
            )
        clients = self._registry.clients
        node_id = next(
            name
            for index in itertools.count()
            if (name := f"{role}-{index}") not in self._used_ids and name not in clients
        )
        taken = {client.info.cluster_id for client in clients.values()}
        taken |= {node.plan.host.cluster_id or 0 for node in self._nodes.values()}
        cluster_id = next(number for number in itertools.count(len(self._used_ids)) if number not in taken)
        own = {"role": role, "join": (self._coordinator,), "node_id": node_id, "cluster_id": cluster_id}
        self.start(plan_node(self._settings.for_pool(role), share, **own))
        return node_id

    async def has_room(self, role: str) -> bool:
        return self._share(role) is not None

    async def set_role(self, node_id: str, role: str) -> None:
        if node := self._nodes.get(node_id):
            node.plan = NodePlan(node.plan.engine, node.plan.host.replace(role=role))

    async def retire(self, node_id: str) -> None:
        if node := self._nodes.get(node_id):
            node.retired = True

    async def remove(self, node_id: str) -> None:
        if node := self._nodes.get(node_id):
            if node.task:
                node.task.cancel()
            if node.child:
                await asyncio.to_thread(node.child.stop)
            self._nodes.pop(node_id, None)

    def _share(self, role: str) -> Share | None:
        clients = self._registry.clients
        for memory in (client.load.memory for client in clients.values()):
            # A CPU pool takes its pages only as they are written.
            needed = max(memory.held, memory.weights + memory.kv_pool + _PROCESS_BYTES)
            self._node_bytes = max(self._node_bytes, needed)
        engines = {
            name: node.plan.engine for name, node in self._nodes.items() if node.child or not node.failure
        }
        ranks = [(name, device) for name, engine in engines.items() for device in engine.rank_devices]
        loading = [device for name, device in ranks if name not in clients]
        return share_for_another(
            self._settings.for_pool(role), [device for _, device in ranks], loading, self._node_bytes
        )

    def _launch(self, node: _LocalNode, note: str) -> None:
        host = node.plan.host
        node.child = start_node(self._folder, node.plan, self._settings.log_level)
        if not node.failure:
            self._registry.expect(host.node_id, host.role, host.host, node.child.pid, note)

    async def _keep_alive(self, node: _LocalNode) -> None:
        node_id, crashes, tries, has_served = node.plan.host.node_id, 0, 0, False
        while node.child:
            report, served_seconds = await self._watch(node, node.child)
            node.child.stop()
            node.child, reason = None, report["exited"]
            if self._started and (report["status"] == 0 or node.retired):
                self._registry.note_exit(node_id, reason if report["status"] else "drained")
                del self._nodes[node_id]
                return
            crashes, tries = (1, 0) if served_seconds >= STEADY_SECONDS else (crashes + 1, tries)
            has_served |= served_seconds > 0
            # A new node that has said why it cannot start would say so again, if it were restarted at once.
            if not self._started or (not has_served and report["status"] > 0):
                node.failure = reason
            elif node.failure or crashes > self._settings.max_restarts:
                node.failure = f"{reason} (crashes in a row: {crashes})"
            if node.failure:
                pause, tries = pause_after_failure(tries), tries + 1
                if self._started:
                    log.error("%s has failed, and is tried again in %g s: %s", node_id, pause, reason)
                self._registry.note_exit(node_id, node.failure, "failed")
            else:
                pause = pause_after(crashes)
                log.warning("%s has stopped, and restarts in %g s: %s", node_id, pause, reason)
                self._registry.note_exit(node_id, reason)
            await asyncio.sleep(pause)
            self._launch(node, f"restarted because {reason}")

    async def _watch(self, node: _LocalNode, child: Child) -> tuple[Report, float]:
        """Returns the child's last report, and for how long it was registered."""
        loop, node_id = asyncio.get_running_loop(), node.plan.host.node_id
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
            if node_id in self._registry.live_nodes():
                served, absent, node.failure = served + _CHECK_SECONDS, 0.0, ""
            elif served and (absent := absent + _CHECK_SECONDS) >= FROZEN_SECONDS:
                child.kill()
                return {**await exited, "exited": f"it was silent for {FROZEN_SECONDS:g} s"}, served
        return exited.result(), served
