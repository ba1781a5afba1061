"""Starts and stops a coordinator's nodes as child processes, and restarts those that die."""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
import logging
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from coordinator.cluster.provisioner import WantedNode
from coordinator.cluster.registry import Footprint
from kvrelay.launch.child import Child, Report
from kvrelay.launch.placement import NodePlan, Share, plan_node, plan_nodes, share_for_another
from kvrelay.launch.process import Progress, engine_variables
from kvrelay.launch.restarts import FROZEN_SECONDS, STEADY_SECONDS, pause_after, pause_after_failure
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_proto.errors import Reason, RelayError, StartupError
from node_runtime.hardware.host_limits import usable_cores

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


class Registry(Protocol):
    """The part of a coordinator's NodeRegistry that its launcher uses."""

    def live_nodes(self) -> Mapping[str, bool]: ...

    def footprints(self) -> Mapping[str, Footprint]: ...

    def expect(self, node_id: str, role: str, host: str, pid: int, reason: str = "") -> None: ...

    def note_exit(self, node_id: str, reason: str, state: str = "dead") -> None: ...


@dataclasses.dataclass(eq=False, slots=True)
class LocalNode:
    plan: NodePlan
    revision: int
    task: asyncio.Task[None] | None = None
    child: Child | None = None  # None while no process runs
    retired: bool = False
    failure: str = ""  # it stays while the node is tried again, until that joins


class Machine:
    """The devices, memory and names that the nodes of all versions share."""

    def __init__(self) -> None:
        self.versions: list[LocalNodes] = []
        self.used_ids: set[str] = set()  # never used again, so that logs and metrics stay apart
        self._node_bytes = _PROCESS_BYTES

    def nodes(self) -> Iterator[LocalNode]:
        for version in self.versions:
            yield from version.nodes.values()

    def share(self, settings: ClusterSettings) -> Share | None:
        """Room for one more node with a pool's settings."""
        joined = self._footprints()
        for each in joined.values():
            # A CPU pool takes its pages only as they are written.
            needed = max(each.held_bytes, each.weights_and_pool_bytes + _PROCESS_BYTES)
            self._node_bytes = max(self._node_bytes, needed)
        plans = [node.plan for node in self.nodes() if node.child or not node.failure]
        ranks = [(plan.host.node_id, device) for plan in plans for device in plan.engine.rank_devices]
        loading = [device for name, device in ranks if name not in joined]
        return share_for_another(settings, [device for _, device in ranks], loading, self._node_bytes)

    def new_identity(self, role: str) -> dict[str, Any]:
        joined = self._footprints()
        names = (f"{role}-{index}" for index in itertools.count())
        node_id = next(name for name in names if name not in self.used_ids and name not in joined)
        taken = {each.cluster_id for each in joined.values()}
        taken |= {node.plan.host.cluster_id or 0 for node in self.nodes()}
        cluster_id = next(number for number in itertools.count(len(self.used_ids)) if number not in taken)
        return {"node_id": node_id, "cluster_id": cluster_id}

    def _footprints(self) -> dict[str, Footprint]:
        return {
            name: each for version in self.versions for name, each in version.registry.footprints().items()
        }


class LocalNodes:
    """A Provisioner for this machine, and for one version of the model."""

    def __init__(
        self,
        folder: Path,
        registry: Registry,
        settings: ClusterSettings,
        progress: Progress | None,
        coordinator: str,
        machine: Machine | None = None,
    ) -> None:
        """With `progress`, the cluster is starting: no node is restarted until `until_ready` has returned."""
        self.registry = registry
        # Further nodes start with these. A node restarts with its own.
        self.settings, self.revision = settings, 0
        self.nodes: dict[str, LocalNode] = {}
        self._folder = folder
        self._progress = progress
        self._coordinator = coordinator
        self._machine = machine or Machine()
        self._machine.versions.append(self)

    def start_all(self, settings: ClusterSettings) -> list[str]:
        """Divides a machine that has no node among the pools of `settings`."""
        for plan in plan_nodes(settings, self._coordinator):
            self.start(NodePlan(plan.engine, plan.host.replace(**self._machine.new_identity(plan.host.role))))
        return list(self.nodes)

    def start(self, plan: NodePlan) -> None:
        node = self.nodes[plan.host.node_id] = LocalNode(plan, self.revision)
        self._machine.used_ids.add(plan.host.node_id)
        self._launch(node, "")
        node.task = asyncio.create_task(self._keep_alive(node))

    async def until_ready(self) -> None:
        """Raises StartupError if a node exits first: a node that fails at start-up is not restarted."""
        assert self._progress
        waiting = set(self.nodes)
        while waiting:
            for node in self.nodes.values():
                if node.failure:
                    raise StartupError(f"{node.plan.host.node_id} did not start: {node.failure}")
            for node_id, is_ready in self.registry.live_nodes().items():
                if is_ready and node_id in waiting:
                    waiting.remove(node_id)
                    self._progress(node_id, "ready")
            waiting &= set(self.nodes)
            await asyncio.sleep(0.02)
        self._progress = None

    def stop_restarting(self) -> None:
        for node in self.nodes.values():
            if node.task:
                node.task.cancel()

    def stop(self) -> None:
        """Blocks until every node has gone."""
        self.stop_restarting()
        children = [node.child for node in self.nodes.values() if node.child]
        for child in children:
            child.ask_to_stop()
        for child in children:
            child.stop()

    async def wanted(self) -> list[WantedNode]:
        return [
            WantedNode(
                node_id,
                node.plan.host.role,
                bool(node.failure) and node_id not in self.registry.footprints(),
                node.failure,
                suits=self.settings.roles_with_layout(node.plan.engine.layout),
            )
            for node_id, node in self.nodes.items()
            if not node.retired
        ]

    async def add(self, role: str, most_ranks: int = 0) -> str:
        """`most_ranks` is how many will share the cores in the end, if others are about to leave."""
        pool = self.settings.for_pool(role)
        share = self._machine.share(pool)
        if not share:
            raise RelayError(
                Reason.CANNOT_SCALE,
                f"this machine has no room for another {role} node. Ask for fewer, "
                "serve with a smaller --kv-blocks, or use more machines with --ray-address.",
            )
        if most_ranks:
            share = dataclasses.replace(share, threads=max(1, usable_cores() // most_ranks))
        identity = self._machine.new_identity(role)
        self.start(plan_node(pool, share, role=role, join=(self._coordinator,), **identity))
        return str(identity["node_id"])

    async def has_room(self, role: str) -> bool:
        return self._machine.share(self.settings.for_pool(role)) is not None

    async def set_role(self, node_id: str, role: str) -> None:
        if node := self.nodes.get(node_id):
            node.plan = NodePlan(node.plan.engine, node.plan.host.replace(role=role))

    async def retire(self, node_id: str) -> None:
        if node := self.nodes.get(node_id):
            node.retired = True

    async def remove(self, node_id: str) -> None:
        if node := self.nodes.get(node_id):
            if node.task:
                node.task.cancel()
            if node.child:
                await asyncio.to_thread(node.child.stop)
            self.nodes.pop(node_id, None)

    def _launch(self, node: LocalNode, note: str) -> None:
        host = node.plan.host
        node.child = start_node(self._folder, node.plan, self.settings.log_level)
        if not node.failure:
            self.registry.expect(host.node_id, host.role, host.host, node.child.pid, note)

    async def _keep_alive(self, node: LocalNode) -> None:
        node_id, crashes, tries, has_served = node.plan.host.node_id, 0, 0, False
        while node.child:
            report, served_seconds = await self._watch(node, node.child)
            node.child.stop()
            node.child, reason = None, report["exited"]
            if not self._progress and (report["status"] == 0 or node.retired):
                self.registry.note_exit(node_id, reason if report["status"] else "drained")
                del self.nodes[node_id]
                return
            crashes, tries = (1, 0) if served_seconds >= STEADY_SECONDS else (crashes + 1, tries)
            has_served |= served_seconds > 0
            # A new node that has said why it cannot start would say so again, if it were restarted at once.
            if self._progress or (not has_served and report["status"] > 0):
                node.failure = reason
            elif node.failure or crashes > self.settings.max_restarts:
                node.failure = f"{reason} (crashes in a row: {crashes})"
            if node.failure:
                pause, tries = pause_after_failure(tries), tries + 1
                if not self._progress:
                    log.error("%s has failed, and is tried again in %g s: %s", node_id, pause, reason)
                self.registry.note_exit(node_id, node.failure, "failed")
            else:
                pause = pause_after(crashes)
                log.warning("%s has stopped, and restarts in %g s: %s", node_id, pause, reason)
                self.registry.note_exit(node_id, reason)
            await asyncio.sleep(pause)
            self._launch(node, f"restarted because {reason}")

    async def _watch(self, node: LocalNode, child: Child) -> tuple[Report, float]:
        """Returns the child's last report, and for how long it was registered."""
        loop, node_id = asyncio.get_running_loop(), node.plan.host.node_id
        exited: asyncio.Future[Report] = loop.create_future()

        def take(report: Report) -> None:
            if "progress" in report and self._progress:
                self._progress(node_id, report["progress"])
            elif "exited" in report and not exited.done():
                exited.set_result(report)

        def forward_reports() -> None:
            for report in child.reports():
                loop.call_soon_threadsafe(take, report)

        threading.Thread(target=forward_reports, name=f"kvrelay-{node_id}", daemon=True).start()
        served = absent = 0.0
        while not (await asyncio.wait([exited], timeout=_CHECK_SECONDS))[0]:
            if node_id in self.registry.live_nodes():
                served, absent, node.failure = served + _CHECK_SECONDS, 0.0, ""
            elif served and (absent := absent + _CHECK_SECONDS) >= FROZEN_SECONDS:
                child.kill()
                return {**await exited, "exited": f"it was silent for {FROZEN_SECONDS:g} s"}, served
        return exited.result(), served
