"""The actor that keeps a deployment's processes running. Requests do not need it, so it may restart."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import os
import time
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from kvrelay.launch.changes.changer import Changer
from kvrelay.launch.changes.revisions import History, Revision, stamps_of
from kvrelay.launch.process import configure_logging
from kvrelay.launch.ray_cluster import records
from kvrelay.launch.ray_cluster.deployment_spec import COORDINATOR, DeploymentSpec, shortage
from kvrelay.launch.ray_cluster.further_hosts import FurtherHosts
from kvrelay.launch.ray_cluster.launcher import RayLauncher
from kvrelay.launch.ray_cluster.process_actor import WATCH_SECONDS, ProcessActor, ProcessRun
from kvrelay.launch.ray_cluster.records import DeploymentRecord, Process
from kvrelay.launch.ray_cluster.resources import SUPERVISOR, DeploymentResources, group_state, hosts
from kvrelay.launch.restarts import FROZEN_SECONDS, STEADY_SECONDS, pause_after, pause_after_failure
from kvrelay_common.settings.cluster import ServeSettings
from kvrelay_common.settings.sections import layout_values
from kvrelay_proto.errors import StartupError

log = logging.getLogger(__name__)

_TICK_SECONDS = 1.0
_RETRY_SECONDS = 0.1
# Ray takes a moment to place even what fits, and to count what has been freed.
_PLACING_SECONDS = 1.5
_CALL_SECONDS = 15.0
_LOST = "Ray lost its actor or its host"


class Supervisor:
    def __init__(self, spec: DeploymentSpec, first: Revision, driver_group: PlacementGroup) -> None:
        """Ray removes `driver_group` when the command ends. A deployment that is not detached ends too."""
        settings = spec.settings
        self._name = settings.deployment
        # For looking up new versions. This process starts no child that could inherit them.
        os.environ.update(spec.hub_variables, HF_HUB_DISABLE_PROGRESS_BARS="1")
        configure_logging(SUPERVISOR, settings.log_level, settings.log_format)
        # Ray warns that removing an actor's placement group ends it for good, which is what is wanted.
        logging.getLogger("ray.actor").setLevel(logging.ERROR)
        self._driver_group = driver_group
        self._resources = DeploymentResources(settings.deployment)
        self._record = records.load(settings.deployment) or DeploymentRecord()
        self._processes = self._record.processes
        self._actors: dict[str, Any] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        # By the coordinator and its version: its nodes, and whether they are ready.
        self._members: dict[tuple[str, int], dict[str, bool]] = {}
        self._absent_seconds: dict[str, float] = {}
        self._retired_seconds: dict[str, float] = {}
        self._frozen: set[str] = set()
        self._failures: dict[str, str] = {}  # of nodes that are being tried again, and have yet to join
        self._serial = time.time_ns()  # differs from any that a caller had before a restart
        self._changed = asyncio.Event()
        if not self._processes:
            records.erase(self._name)  # the previous deployment may have saved its digest late
        # Later stamps are taken on this host, whose copy of a folder has times of its own.
        first.pinned, first.stamps = spec.pinned, stamps_of(first.values)
        self._history = records.load_history(self._name) or History.starting_with(first)
        self._launcher = RayLauncher(self, spec, self._history, self._processes)
        if not self._processes:
            prompt, decode = settings.prompt_nodes or 0, settings.decode_nodes or 1
            # If resources are short, one decode node can serve alone.
            roles = [COORDINATOR] * settings.coordinators + ["decode"] + ["prompt"] * prompt
            for role in roles + ["decode"] * (decode - 1):
                self._add_process(role, first)
            self.publish()
        for process in self._processes.values():
            self._supervise(process)
        self._changer = Changer(self._launcher, self._history)
        self._ticking = asyncio.ensure_future(self._tick())

    async def watch(self, serial: int = 0) -> dict[str, Any]:
        """Returns when anything has changed since the reply that had `serial`, or after a while."""
        if serial == self._serial:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), WATCH_SECONDS)
        return {
            "serial": self._serial,
            "closing": self._record.closing,
            "changing": self._history.is_changing,
            "waits_for_room": True,
            "processes": list(map(self.describe, self._processes.values())),
        }

    async def answer(self, coordinator: str, version: int, method: str, arguments: list[Any]) -> Any:
        """The calls of a coordinator's RemoteNodes. It is told only of its own version's nodes."""
        if method == "watch":
            view = await self.watch(*arguments)
            own = {each.id for each in self._processes.values() if self._is_node_of(each, version)}
            return view | {"processes": [each for each in view["processes"] if each["id"] in own]}
        if method == "note_members":
            return self._note_members((coordinator, version), arguments[0])
        if method == "note_adapters":
            self._history.versions[version].adapters = arguments[0]
            return self._launcher.save()
        if method == "change":
            return await self._change(*arguments)
        if method == "add":
            return self.add(self._history.latest(version), *arguments)
        if method == "has_room":
            return self._launcher.has_room(self._history.latest(version), *arguments)
        assert method in ("set_role", "retire", "remove")
        return await getattr(self, method)(*arguments)

    def add(self, revision: Revision, role: str, ticket: str) -> str:
        process = next((each for each in self._processes.values() if each.ticket == ticket), None)
        if not process:
            process = self._add_process(role, revision)
            self._update(process, ticket=ticket)
            self._supervise(process)
        return process.id

    def actor_of(self, process_id: str) -> Any | None:
        return self._actors.get(process_id)

    async def set_role(self, node_id: str, role: str) -> None:
        if node := self._node(node_id):
            self._update(node, role=role)

    async def retire(self, node_id: str) -> None:
        if node := self._node(node_id):
            self._update(node, retired=True)

    async def remove(self, node_id: str) -> None:
        if node := self._node(node_id):
            if task := self._tasks.pop(node_id, None):
                task.cancel()
            await self._forget(node)

    async def detach(self) -> None:
        self._record.detached = True
        self.publish()

    async def wind_down(self, finish_streams: bool) -> None:
        """Stops every process. The caller then releases what the deployment holds."""
        self._record.closing = True
        self._changer.close()
        self.publish()
        for task in self._tasks.values():
            task.cancel()
        for process in self._processes.values():
            if process.state == "up" and (actor := self._resources.find(process.id)):
                self._actors[process.id] = actor
        coordinators = [each.id for each in self._coordinators()]
        if finish_streams:
            seconds = self._applied_settings.drain_seconds + _CALL_SECONDS
            await asyncio.gather(*(self._call_actor(each, "terminate", seconds) for each in coordinators))
        for names in (coordinators, list(self._actors)):
            await asyncio.gather(*(self._call_actor(each, "stop") for each in names))
        self.publish()  # ends the last watches, which Ray would otherwise report as failed

    def _note_members(self, key: tuple[str, int], members: dict[str, bool]) -> None:
        if self._members.get(key) != members:
            self._members[key] = members
            # Not as soon as it listens, since a coordinator may yet refuse it.
            for node in filter(None, map(self._node, members)):
                node.has_served = True
                self._failures.pop(node.id, None)
            self.publish()

    async def _change(self, action: str, arguments: list[Any]) -> dict[str, Any]:
        away = [each for each in self._coordinators() if each.state != "up"]
        if away and action in ("apply", "rollout") and not self._history.is_changing:
            raise StartupError(f"{away[0].id} is {away[0].state}, and would miss the change. Wait for it.")
        return await self._changer.answer(action, arguments)

    @property
    def _applied_settings(self) -> ServeSettings:
        return self._launcher.settings_of(self._history.revisions[self._history.applied])

    def _version_of(self, node: Process) -> int:
        return self._history.revisions[node.revision].version

    def _is_node_of(self, process: Process, version: int) -> bool:
        return process.role != COORDINATOR and self._version_of(process) == version

    def describe(self, process: Process) -> dict[str, Any]:
        view = dataclasses.asdict(process) | {"ready": self._is_ready(process)}
        if process.role != COORDINATOR:
            settings = self._launcher.settings_of(self._history.latest(self._version_of(process)))
            view["suits"] = settings.roles_with_layout(process.layout)
        if process.id in self._failures:
            view |= {"state": "failed", "reason": self._failures[process.id]}
        return view

    def _add_process(self, role: str, revision: Revision) -> Process:
        added = self._record.ever_added
        index = added.get(role, 0)
        number = index if role == COORDINATOR else added.get("prompt", 0) + added.get("decode", 0)
        added[role] = index + 1
        spec = self._launcher.spec_of(revision)
        layout = {} if role == COORDINATOR else layout_values(spec.settings.layout_of(role))
        process = Process(
            f"{role}-{index}", role, number, spec.bundle(role, number), revision=revision.number, **layout
        )
        self._processes[process.id] = process
        return process

    def _supervise(self, process: Process) -> None:
        if not self._record.closing:
            self._tasks[process.id] = asyncio.ensure_future(self._keep_running(process))

    async def _keep_running(self, process: Process) -> None:
        """A failed node gives its resources back, and asks for them again after a long pause."""
        tries = 0
        while True:
            began = time.monotonic()
            await self._run_until_failed(process)
            if process.state != "failed" or process.role == COORDINATOR:
                return
            if process.id not in self._failures and time.monotonic() - began >= STEADY_SECONDS:
                tries = 0
            self._failures[process.id] = process.reason
            self.publish()
            await asyncio.sleep(pause_after_failure(tries))
            tries += 1
            self._update(process, state="dead")

    async def _run_until_failed(self, process: Process) -> None:
        while process.state != "failed":
            try:
                await self._until_placed(process)
                run, served_seconds = await self._follow(process)
            except ray.exceptions.RayError as error:
                if isinstance(error, ray.exceptions.RayTaskError) or getattr(
                    error, "actor_init_failed", False
                ):
                    cause = str(error).strip().splitlines()[-1]
                    self._fail(process, f"its actor did not start ({cause}). Install kvrelay on every host.")
                    continue
                self._actors.pop(process.id, None)
                if process.state == "up":
                    log.warning("%s has stopped: %s", process.id, _LOST)
                    self._update(process, state="dead", reason=_LOST)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            except Exception as error:  # such as a bundle that Ray refuses
                self._fail(process, f"{type(error).__name__}: {error}")
                continue
            if process.retired:
                await self._forget(process)
                return
            await self._after_exit(process, run, served_seconds)
        self._actors.pop(process.id, None)
        self._resources.release(process.id)

    async def _until_placed(self, process: Process) -> None:
        group, began = self._resources.group(process), time.monotonic()
        while group_state(group) not in ("CREATED", "REMOVED"):
            is_slow = time.monotonic() - began > _PLACING_SECONDS
            if is_slow and (reason := shortage(process.bundle, hosts(), process.nnodes)):
                self._update(process, state="pending", reason=reason, host="", pid=0)
            await asyncio.sleep(_TICK_SECONDS if is_slow else _RETRY_SECONDS)
        if process.state == "pending":
            self._update(process, state="starting", reason="")

    async def _follow(self, process: Process) -> tuple[ProcessRun, float]:
        """Starts the process unless it runs. Returns how it ended, and for how long it was up."""
        actor = self._actors[process.id] = self._resources.actor(ProcessActor, process)
        run = await actor.watch.remote(None)
        if run.phase == "idle" or (run.phase == "exited" and process.state == "dead"):
            if process.retired:
                return run, 0.0
            await self._start(process, actor)
            reason = f"restarted because {process.reason}" if process.state == "dead" else ""
            self._update(process, state="starting", reason=reason)
            run = await actor.watch.remote(None)
        up_at = None
        async with FurtherHosts(self._resources, self._spec_of(process), process, actor) as further:
            while run.phase in ("starting", "up"):
                self._update(process, state=run.phase, progress=run.progress, host=run.host, pid=run.pid)
                if run.url:
                    self._update(process, url=run.url, grpc_address=run.grpc_address)
                if run.membership:
                    self._launcher.note_address(process.id, *run.membership)
                if run.phase == "up":
                    up_at = up_at or time.monotonic()
                    self._update(
                        process, has_served=process.has_served or process.role == COORDINATOR, reason=""
                    )
                if process.role != COORDINATOR and set(run.join).isdisjoint(self._join_list(process)):
                    await actor.stop.remote()  # every coordinator that it knows has moved
                further.join(run)
                run = await actor.watch.remote(run)
        return further.failed_run or run, time.monotonic() - up_at if up_at else 0.0

    async def _start(self, process: Process, actor: Any) -> None:
        if process.role == COORDINATOR:
            history = self._history
            orders = history.orders(process.id, history.of_coordinator(process.id))
            orders = history.restart_orders(process.id) if process.has_served else orders
            await actor.start_coordinator.remote(self._spec_of(process), process, orders)
            return
        while not self._join_list(process):
            await self._changed.wait()
        await actor.start.remote(self._spec_of(process), process, self._join_list(process))

    def _spec_of(self, process: Process) -> DeploymentSpec:
        if process.role == COORDINATOR:
            return self._launcher.spec_of(self._history.of_coordinator(process.id))
        return self._launcher.spec_of(self._history.revisions[process.revision])

    async def _after_exit(self, process: Process, run: ProcessRun, served_seconds: float) -> None:
        reason = run.why_exited or _LOST
        if process.id in self._frozen:
            self._frozen.remove(process.id)
            reason = f"it was silent for {FROZEN_SECONDS:g} s"
        self._members.pop((process.id, self._history.of_coordinator(process.id).version), None)
        crashes = 1 if served_seconds >= STEADY_SECONDS or not run.status else process.crashes + 1
        # A new process that has said why it cannot start would only say so again.
        if not process.has_served and (run.status or 0) > 0:
            self._fail(process, f"on {run.host_name}: {reason}")
        elif process.id in self._failures or (
            crashes > self._applied_settings.max_restarts and run.status and process.role != COORDINATOR
        ):
            process.crashes = crashes
            self._fail(process, f"on {run.host_name}: {reason} (crashes in a row: {crashes})")
        else:
            pause = pause_after(crashes)
            log.warning("%s has stopped, and restarts in %g s: %s", process.id, pause, reason)
            self._update(process, state="dead", reason=reason, crashes=crashes)
            await asyncio.sleep(pause)

    def _fail(self, process: Process, reason: str) -> None:
        if any(each.has_served for each in self._processes.values() if each.role != COORDINATOR):
            log.error("%s has failed: %s", process.id, reason)
        self._update(process, state="failed", reason=reason)

    async def _forget(self, node: Process) -> None:
        if node.state in ("starting", "up"):
            await self._call_actor(node.id, "stop")
        self._resources.release(node.id)
        for table in (
            self._processes,
            self._actors,
            self._failures,
            self._absent_seconds,
            self._retired_seconds,
        ):
            table.pop(node.id, None)
        self.publish()

    async def _tick(self) -> None:
        """Time is counted in ticks, so that a stall of this actor does not make nodes look silent."""
        while self._record.detached or group_state(self._driver_group) != "REMOVED":
            await asyncio.sleep(_TICK_SECONDS)
            if not self._record.closing:
                nodes = [each for each in self._processes.values() if each.role != COORDINATOR]
                await asyncio.gather(*map(self._check, nodes))
        await self.wind_down(finish_streams=False)
        self._resources.release_all()
        self._resources.release(SUPERVISOR)

    async def _check(self, node: Process) -> None:
        if node.id not in self._processes:  # it was removed during this tick
            return
        version = self._version_of(node)
        reported = [
            self._members.get((each.id, version)) for each in self._coordinators() if each.state == "up"
        ]
        views = [members for members in reported if members is not None]
        is_absent = node.state == "up" and views and not any(node.id in members for members in views)
        absent = self._absent_seconds.get(node.id, 0.0) + _TICK_SECONDS if is_absent else 0.0
        self._absent_seconds[node.id] = absent
        if absent >= FROZEN_SECONDS:
            self._frozen.add(node.id)
            await self._call_actor(node.id, "kill")
        if node.retired:  # the coordinator that retired it may have died before it could drain it
            retired = self._retired_seconds[node.id] = self._retired_seconds.get(node.id, 0.0) + _TICK_SECONDS
            if retired > self._spec_of(node).settings.drain_seconds + _CALL_SECONDS:
                await self.remove(node.id)

    async def _call_actor(self, process_id: str, method: str, seconds: float = _CALL_SECONDS) -> None:
        """An actor that cannot be reached has lost its child too, or is about to be killed."""
        if actor := self._actors.get(process_id):
            with contextlib.suppress(ray.exceptions.RayError, asyncio.TimeoutError):
                await asyncio.wait_for(getattr(actor, method).remote(), seconds)

    def _node(self, node_id: str) -> Process | None:
        process = self._processes.get(node_id)
        return process if process and process.role != COORDINATOR else None

    def _coordinators(self) -> list[Process]:
        return [each for each in self._processes.values() if each.role == COORDINATOR]

    def _join_list(self, node: Process) -> tuple[str, ...]:
        """Empty until every coordinator has an address."""
        known = self._history.versions[self._version_of(node)].addresses
        addresses = tuple(known.get(each.id, "") for each in self._coordinators() if each.state != "failed")
        return addresses if all(addresses) else ()

    def _is_ready(self, process: Process) -> bool:
        if process.state != "up" or process.role == COORDINATOR:
            return process.state == "up"
        version = self._version_of(process)
        return all(self._members.get((each.id, version), {}).get(process.id) for each in self._coordinators())

    def _update(self, process: Process, **changes: Any) -> None:
        if any(getattr(process, name) != value for name, value in changes.items()):
            for name, value in changes.items():
                setattr(process, name, value)
            self.publish()

    def publish(self) -> None:
        records.save(self._name, self._record)
        self._serial += 1
        self._changed.set()
        self._changed = asyncio.Event()
