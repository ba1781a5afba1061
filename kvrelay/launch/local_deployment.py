"""`kvrelay serve` on one machine. The coordinator and the nodes are its children, and each may restart."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from coordinator.cluster.registry import Footprint
from kvrelay.launch.changes.changer import Changer
from kvrelay.launch.changes.revisions import ROLES, History, Revision
from kvrelay.launch.changes.rollout import LaunchedNode
from kvrelay.launch.child import Report
from kvrelay.launch.coordinator_host import CoordinatorHost, CoordinatorOrders
from kvrelay.launch.local_cluster import check_nodes, checked_folder
from kvrelay.launch.local_nodes import LocalNodes, Machine
from kvrelay.launch.preflight import check_adapters, check_model, fetch_model
from kvrelay.launch.process import Progress, on_sigterm
from kvrelay.launch.requirements import require
from kvrelay.launch.restarts import STEADY_SECONDS, pause_after
from kvrelay_proto.errors import StartupError

log = logging.getLogger(__name__)

_COORDINATOR = "coordinator"
_WATCH_SECONDS = 5.0
# A node that has left by itself is shown for this long.
_LISTED_SECONDS = 600.0


async def run_deployment(first: Revision, progress: Progress, on_ready: Callable[[str, str], object]) -> None:
    """Serves until cancelled. `on_ready` is given the HTTP URL and the gRPC address."""
    first.pinned = _pinned(await checked_folder(first.settings, progress))
    with contextlib.closing(LocalDeployment(first, progress)) as deployment:
        on_ready(*await deployment.start())
        terminated = asyncio.Event()
        on_sigterm(terminated.set)
        await terminated.wait()
        await deployment.finish_streams()


class _RemoteRegistry:
    """Stands for the registry of one version's coordinator, and outlives that process."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.listed: dict[str, Report] = {}
        self._members: dict[str, bool] = {}
        self._footprints: dict[str, Footprint] = {}
        self._on_change = on_change

    def take_members(self, members: dict[str, bool], footprints: dict[str, list[int]]) -> None:
        self._members = members
        self._footprints = {name: Footprint(*each) for name, each in footprints.items()}
        for name in members.keys() & self.listed.keys():
            if self.listed[name]["state"] != "dead":  # the note may be older than the exit
                self._update(name, state="up", reason="")

    def lose_coordinator(self) -> None:
        """It may have died before its nodes had joined it again, which must not count as their silence."""
        self._members = {name: False for name, each in self.listed.items() if each["state"] == "up"}

    def live_nodes(self) -> dict[str, bool]:
        return self._members

    def footprints(self) -> dict[str, Footprint]:
        return self._footprints

    def expect(self, node_id: str, role: str, host: str, pid: int, reason: str = "") -> None:
        self._update(node_id, id=node_id, role=role, host=host, pid=pid, reason=reason, state="starting")

    def note_exit(self, node_id: str, reason: str, state: str = "dead") -> None:
        self._members.pop(node_id, None)
        self._footprints.pop(node_id, None)
        self._update(node_id, reason=reason, state=state, exited_at=time.monotonic())

    def _update(self, node_id: str, **changes: Any) -> None:
        before = self.listed.get(node_id, {})
        if before != before | changes:
            self.listed[node_id] = before | changes
            self._on_change()


class LocalDeployment:
    """The Launcher of kvrelay/launch/changes, and what answers the coordinator's RemoteNodes."""

    def __init__(self, first: Revision, progress: Progress) -> None:
        settings = first.settings
        self._history = History.starting_with(first)
        self._changer = Changer(self, self._history)
        self._progress: Progress | None = progress
        self._machine = Machine()
        self._versions: dict[int, LocalNodes] = {}
        self._registries: dict[int, _RemoteRegistry] = {0: _RemoteRegistry(self.save)}
        self._serial = 1
        self._changed = asyncio.Event()
        self._first_start: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._serving_since: float | None = None
        self._crashes = 0
        self._restart: asyncio.TimerHandle | None = None
        self._is_closing = False
        ports = settings.port, settings.grpc_port
        self._host = CoordinatorHost(settings.host, ports, "127.0.0.1", self._answer, self._take_report)

    async def start(self) -> tuple[str, str]:
        first = self._history.revisions[0]
        address = self._host.start(self._history.orders(_COORDINATOR, first), Path(first.pinned["folder"]))
        self._history.versions[0].addresses[_COORDINATOR] = address
        nodes = self._nodes_of(0)
        nodes.start_all(nodes.settings)
        await asyncio.gather(self._first_start, nodes.until_ready())
        self._progress = None
        return self._host.addresses(first.settings)

    async def finish_streams(self) -> None:
        self._stop_restarting()
        await self._host.terminate()

    def close(self) -> None:
        """Blocks until every process has gone."""
        self._stop_restarting()
        for nodes in self._versions.values():
            nodes.stop_restarting()
        self._host.close()
        for nodes in self._versions.values():
            nodes.stop()

    # As a Launcher

    def nodes(self) -> list[LaunchedNode]:
        return [
            LaunchedNode(
                name,
                node.plan.host.role,
                node.revision,
                ready=version.registry.live_nodes().get(name, False),
                failure=node.failure,
                retired=node.retired,
            )
            for version in self._versions.values()
            for name, node in version.nodes.items()
        ]

    def coordinators(self) -> dict[str, CoordinatorHost]:
        return {_COORDINATOR: self._host}

    def can_overlap(self, goal: Revision) -> bool:
        pool = goal.settings.for_pool("decode")
        if self._machine.share(pool):
            return True
        engines = [node.plan.engine for node in self._machine.nodes() if not node.failure]
        cards = [device for engine in engines for device in engine.rank_devices if device != "cpu"]
        # Nodes that divide a card's whole memory can be started only all together.
        divide_a_card = len(set(cards)) < len(cards) and not (pool.kv_blocks or pool.kv_tokens)
        return len(engines) > 1 and not divide_a_card

    async def pin(self, goal: Revision, current: Revision) -> dict[str, Any]:
        settings = goal.settings.replace(prompt_nodes=goal.sizes["prompt"])
        for role in ROLES:
            require(settings.for_pool(role))
        await asyncio.to_thread(check_nodes, settings)
        folder = Path(current.pinned["folder"])
        if not goal.has_model_of(current):
            folder = await asyncio.to_thread(fetch_model, settings)
        elif goal.version != current.version:
            await asyncio.to_thread(check_model, settings, folder)
        # Those that commands loaded go on from their copies. Only a new version could fail to fit them.
        checked = {
            name: path
            for name, path in goal.adapters.items()
            if settings.lora_modules.get(name) == path
            or (goal.version != current.version and Path(path).exists())
        }
        await asyncio.to_thread(check_adapters, settings.replace(lora_modules=checked), folder)
        return _pinned(folder)

    async def start_successor(self, orders: CoordinatorOrders) -> str:
        self._registries.setdefault(orders.version, _RemoteRegistry(self.save))
        folder = Path(self._history.revisions[orders.revision].pinned["folder"])
        return await self._host.start_successor(orders, folder)

    async def add_nodes(self, goal: Revision, roles: Sequence[str]) -> list[str]:
        nodes, added = self._nodes_of(goal.version), []
        if not any(self._machine.nodes()):
            return nodes.start_all(
                nodes.settings.replace(**{f"{role}_nodes": goal.sizes[role] for role in ROLES})
            )
        for role in roles:
            if not await nodes.has_room(role):
                break
            added.append(await nodes.add(role, self._ranks_of(goal)))
        return added

    async def remove(self, node_id: str) -> None:
        for version, nodes in list(self._versions.items()):
            await nodes.remove(node_id)
            if node_id in (registry := self._registries[version]).listed:
                registry.note_exit(node_id, "it was removed")
                del registry.listed[node_id]
        self.save()

    def save(self) -> None:
        """Nothing is stored, since the deployment ends with this process. Coordinators hear of the change."""
        for version in self._versions.keys() - self._history.versions.keys():
            self._machine.versions.remove(self._versions.pop(version))
        for version in self._registries.keys() - self._history.versions.keys():
            del self._registries[version]
        self._serial += 1
        self._changed.set()
        self._changed = asyncio.Event()

    # The coordinator's calls

    async def _answer(self, version: int, method: str, arguments: list[Any]) -> Any:
        if method == "watch":
            return await self._watch(version, *arguments)
        if method == "change":
            if self._progress and arguments[0] != "note_access":
                raise StartupError("the cluster is still starting. Try again when it serves.")
            return await self._changer.answer(*arguments)
        if method == "note_members":
            return self._registries[version].take_members(*arguments)
        if method in ("note_adapters", "note_weights_digest"):
            return setattr(self._history.versions[version], method.removeprefix("note_"), arguments[0])
        if method == "remove":
            return await self.remove(*arguments)
        if method == "add":
            latest = self._history.latest(version)
            ranks = self._ranks_of(latest) if self._history.is_changing else 0
            return await self._nodes_of(version).add(arguments[0], ranks)
        assert method in ("has_room", "set_role", "retire")
        result = await getattr(self._nodes_of(version), method)(*arguments)
        self.save()
        return result

    async def _watch(self, version: int, serial: int) -> Report:
        if serial == self._serial:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _WATCH_SECONDS)
        processes = []
        if version in self._versions:
            wanted = {node.id: node for node in await self._nodes_of(version).wanted()}
            listed = self._registries[version].listed
            for name, listing in list(listed.items()):
                if node := wanted.get(name):
                    listing |= {"state": "failed", "reason": node.reason} if node.failed else {}
                    processes.append(listing | {"role": node.role, "suits": node.suits, "retired": False})
                elif (
                    name in self._versions[version].nodes
                    or time.monotonic() < listing["exited_at"] + _LISTED_SECONDS
                ):
                    processes.append(listing | {"retired": True})
                else:
                    del listed[name]
        changing = self._history.is_changing
        return {"serial": self._serial, "changing": changing, "waits_for_room": False, "processes": processes}

    def _nodes_of(self, version: int) -> LocalNodes:
        latest = self._history.latest(version)
        if version not in self._versions:
            address = self._history.versions[version].addresses[_COORDINATOR]
            self._versions[version] = LocalNodes(
                Path(latest.pinned["folder"]),
                self._registries[version],
                latest.settings,
                self._progress,
                address,
                self._machine,
            )
            self._versions[version].revision = latest.number
        nodes = self._versions[version]
        if nodes.revision != latest.number:
            nodes.settings, nodes.revision = latest.settings, latest.number
        return nodes

    def _ranks_of(self, revision: Revision) -> int:
        settings = revision.settings
        return sum(size * settings.layout_of(role).ranks for role, size in revision.sizes.items())

    # The coordinator's process

    def _take_report(self, report: Report) -> None:
        if "serving" in report:
            self._serving_since = time.monotonic()
        if self._first_start.done():
            if "exited" in report and not self._is_closing:
                self._registries[self._history.of_coordinator(_COORDINATOR).version].lose_coordinator()
                self._restart_later(report["exited"])
        elif "exited" in report:
            self._first_start.set_exception(StartupError(report["exited"]))
        elif self._progress and (what := "ready" if "serving" in report else report.get("progress")):
            self._progress(_COORDINATOR, what)
            if "serving" in report:
                self._first_start.set_result(None)

    def _restart_later(self, reason: str) -> None:
        """For as long as it takes. Without a coordinator, the nodes are of no use."""
        was_steady = self._serving_since and time.monotonic() - self._serving_since >= STEADY_SECONDS
        self._crashes, self._serving_since = 1 if was_steady else self._crashes + 1, None
        pause = pause_after(self._crashes)
        log.warning("the coordinator has stopped, and restarts in %g s: %s", pause, reason)
        self._restart = asyncio.get_running_loop().call_later(pause, self._restart_coordinator)

    def _restart_coordinator(self) -> None:
        folder = Path(self._history.of_coordinator(_COORDINATOR).pinned["folder"])
        try:
            if not self._history.is_paused:
                self._host.start(self._history.restart_orders(_COORDINATOR), folder)
        except OSError as error:  # the system has no memory or processes left
            self._restart_later(str(error))

    def _stop_restarting(self) -> None:
        self._is_closing = True
        self._changer.close()
        if self._restart:
            self._restart.cancel()


def _pinned(folder: Path) -> dict[str, Any]:
    """Links are followed now, so that a version restarts from its own files after a link has moved on."""
    return {"folder": str(folder.resolve())}
