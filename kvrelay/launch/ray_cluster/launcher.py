"""What a change needs of Ray: the Launcher of kvrelay/launch/changes, inside the supervisor."""

from __future__ import annotations

import asyncio
import functools
import uuid
from collections.abc import Sequence
from typing import Any, Protocol, cast

from kvrelay.launch.changes.revisions import ROLES, History, Revision
from kvrelay.launch.changes.rollout import LaunchedNode
from kvrelay.launch.coordinator_host import RESTART_SECONDS, CoordinatorHost, CoordinatorOrders
from kvrelay.launch.ray_cluster import records
from kvrelay.launch.ray_cluster.deployment_spec import COORDINATOR, DeploymentSpec, make_spec, shortage
from kvrelay.launch.ray_cluster.records import Process
from kvrelay.launch.ray_cluster.resources import DeploymentResources, group_state, hosts, own_errors
from kvrelay_common.settings.cluster import ServeSettings
from kvrelay_proto.errors import StartupError

_CHECK_SECONDS = 0.1


class Supervision(Protocol):
    """The supervisor, as its launcher uses it."""

    def describe(self, process: Process) -> dict[str, Any]: ...

    def actor_of(self, process_id: str) -> Any | None: ...

    def add(self, revision: Revision, role: str, ticket: str) -> str: ...

    async def remove(self, node_id: str) -> None: ...

    def publish(self) -> None: ...


class RayLauncher:
    def __init__(
        self, supervisor: Supervision, spec: DeploymentSpec, history: History, processes: dict[str, Process]
    ) -> None:
        self._supervisor = supervisor
        self._spec = spec
        self._name = spec.settings.deployment
        self._history = history
        self._processes = processes
        self._settings: dict[int, ServeSettings] = {}  # by revision, since each watch needs them

    def spec_of(self, revision: Revision) -> DeploymentSpec:
        return self._spec.for_revision(revision)

    def settings_of(self, revision: Revision) -> ServeSettings:
        if revision.number not in self._settings:
            self._settings[revision.number] = revision.settings
        return self._settings[revision.number]

    def has_room(self, revision: Revision, role: str) -> bool:
        spec = self.spec_of(revision)
        return not shortage(spec.bundle(role), hosts(), spec.settings.layout_of(role).hosts)

    def note_address(self, coordinator: str, version: int, address: str) -> None:
        known = self._history.versions.get(version)
        if known and known.addresses.get(coordinator) != address:
            known.addresses[coordinator] = address
            self.save()

    def nodes(self) -> list[LaunchedNode]:
        views = (
            self._supervisor.describe(each) for each in self._processes.values() if each.role != COORDINATOR
        )
        return [
            LaunchedNode(
                view["id"],
                view["role"],
                view["revision"],
                view["ready"],
                failure=view["reason"] if view["state"] == "failed" else "",
                pending=view["state"] == "pending",
                retired=view["retired"],
            )
            for view in views
        ]

    def coordinators(self) -> dict[str, CoordinatorHost]:
        names = (each.id for each in self._processes.values() if each.role == COORDINATOR)
        return {name: cast(CoordinatorHost, _RemoteHost(self, name)) for name in names}

    def can_overlap(self, goal: Revision) -> bool:
        placed = sum(not (node.pending or node.failure) for node in self.nodes())
        return placed > 1 or self.has_room(goal, "decode")

    async def pin(self, goal: Revision, current: Revision) -> dict[str, Any]:
        values: dict[str, Any] = goal.full_values | {f"{role}_nodes": goal.sizes[role] for role in ROLES}
        if goal.has_model_of(current):  # a branch may have moved on since
            kept = current.pinned["values"]
            values |= {
                name: each
                for name, each in kept.items()
                if name != "device" or goal.version == current.version
            }
        spec = await asyncio.to_thread(make_spec, ServeSettings(**values), hosts())
        if not goal.has_model_of(current):
            on_each_host = {
                each.host: each
                for each in self._processes.values()
                if each.role != COORDINATOR and each.state == "up"
            }
            await asyncio.gather(
                *(self.call_actor(each.id, "fetch", spec, each.role) for each in on_each_host.values())
            )
        return spec.pinned

    async def start_successor(self, orders: CoordinatorOrders) -> str:
        spec = self.spec_of(self._history.revisions[orders.revision])
        return str(await self.call_actor(orders.id, "start_successor", spec, orders))

    async def add_nodes(self, goal: Revision, roles: Sequence[str]) -> list[str]:
        """Ray is asked for each in turn, because its count of what is free lags behind."""
        added: list[str] = []
        for role in roles:
            node = self._processes[self._supervisor.add(goal, role, uuid.uuid4().hex)]
            group = DeploymentResources(self._name).group(node)
            while node.state == "starting" and group_state(group) != "CREATED":
                await asyncio.sleep(_CHECK_SECONDS)
            if node.state == "pending":
                await self.remove(node.id)
                break
            added.append(node.id)
        return added

    async def remove(self, node_id: str) -> None:
        await self._supervisor.remove(node_id)

    def save(self) -> None:
        self._settings = {
            number: each for number, each in self._settings.items() if number in self._history.revisions
        }
        records.save_history(self._name, self._history)
        self._supervisor.publish()

    async def call_actor(self, process_id: str, method: str, *arguments: object) -> Any:
        """Waits for a process that is restarting."""
        for _ in range(int(RESTART_SECONDS / _CHECK_SECONDS)):
            actor = self._supervisor.actor_of(process_id)
            if actor and self._processes[process_id].state == "up":
                with own_errors(process_id):
                    return await getattr(actor, method).remote(*arguments)
            await asyncio.sleep(_CHECK_SECONDS)
        raise StartupError(f"{process_id} has been down for {RESTART_SECONDS:g} s.")


class _RemoteHost:
    """The async methods of the CoordinatorHost in a coordinator's actor."""

    def __init__(self, launcher: RayLauncher, coordinator: str) -> None:
        self._call = functools.partial(launcher.call_actor, coordinator, "call_host")

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._call, method)
