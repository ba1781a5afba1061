"""The actor that runs a coordinator, or one host's part of a node. The supervisor decides when."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import math
import os
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from kvrelay.launch.child import Child, Report
from kvrelay.launch.coordinator_host import CoordinatorHost, CoordinatorOrders
from kvrelay.launch.local_nodes import start_node
from kvrelay.launch.placement import NodePlan, engine_settings, host_settings
from kvrelay.launch.preflight import check_model
from kvrelay.launch.ray_cluster.deployment_spec import ACCELERATORS, COORDINATOR, DeploymentSpec
from kvrelay.launch.ray_cluster.records import Process, load_weights_digest, save_weights_digest
from kvrelay.launch.ray_cluster.resources import SUPERVISOR, DeploymentResources, own_errors
from kvrelay.launch.requirements import require
from kvrelay_common.model_overrides import model_folder
from kvrelay_common.settings.sections import layout_values
from kvrelay_proto.errors import StartupError

WATCH_SECONDS = 5.0
_VISIBLE_DEVICES = {"GPU": "CUDA_VISIBLE_DEVICES", "NPU": "ASCEND_RT_VISIBLE_DEVICES"}


@dataclass(frozen=True)
class ProcessRun:
    """One start of the child."""

    phase: str = "idle"  # then "starting", "up" and "exited"
    progress: str = ""
    host: str = ""
    host_name: str = ""  # for messages
    pid: int = 0
    join: tuple[str, ...] = ()  # of a node
    # Of a node that spans hosts: this one's number, and where the others join the first.
    node_rank: int = 0
    master: tuple[str, int] | None = None
    url: str = ""  # of a coordinator
    grpc_address: str = ""
    membership: tuple[int, str] | None = None  # the version that it began with, and where its nodes join
    why_exited: str = ""
    status: int | None = None


class ProcessActor:
    def __init__(self) -> None:
        self._address = ray.util.get_node_ip_address()
        self._idle = self._run = ProcessRun(
            host=self._address, host_name=f"{socket.gethostname()} ({self._address})"
        )
        self._changed = asyncio.Event()
        self._child: Child | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._node_address = ""
        # Of a coordinator. It keeps the ports, and has the children in place of `_child`.
        self._host: CoordinatorHost | None = None

    async def watch(self, seen: ProcessRun | None) -> ProcessRun:
        """Returns when the run differs from `seen`, or after a while."""
        if self._run == seen:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), WATCH_SECONDS)
        return self._run

    async def start(
        self,
        spec: DeploymentSpec,
        process: Process,
        join: tuple[str, ...],
        node_rank: int = 0,
        master: tuple[str, int] | None = None,
    ) -> None:
        if self._run.phase in ("idle", "exited"):
            self._run = dataclasses.replace(self._idle, join=join, node_rank=node_rank, master=master)
            self._update(phase="starting", progress=f"fetching {spec.settings.model}")
            self._spawn(self._run_child(spec, process))

    async def start_coordinator(
        self, spec: DeploymentSpec, process: Process, orders: CoordinatorOrders
    ) -> None:
        if self._run.phase in ("idle", "exited"):
            self._run = self._idle
            self._update(phase="starting", progress=f"fetching {spec.settings.model}")
            self._spawn(self._run_coordinator(spec, process, orders))

    async def start_successor(self, spec: DeploymentSpec, orders: CoordinatorOrders) -> str:
        assert self._host
        folder = await asyncio.to_thread(_fetch, spec, COORDINATOR)
        return await self._host.start_successor(_with_digest(spec, orders), folder)

    async def call_host(self, method: str, *arguments: object) -> Any:
        return await getattr(self._host, method)(*arguments)

    async def fetch(self, spec: DeploymentSpec, role: str) -> None:
        """Gets a new version's files onto this host, while the present one still runs."""
        await asyncio.to_thread(_fetch, spec, role)

    async def terminate(self) -> None:
        """Asks a coordinator for an orderly end, and waits for it."""
        if self._host:
            await self._host.terminate()

    async def stop(self) -> None:
        """Returns when the children have gone, and with them their ports and their device's memory."""
        for task in self._tasks:
            task.cancel()
        host, self._host = self._host, None
        if host:
            await asyncio.to_thread(host.close)
        if self._child:
            await asyncio.to_thread(self._child.stop)
        elif self._run.phase == "starting":
            self._update(phase="exited", why_exited="it was stopped", status=0)

    async def kill(self) -> None:
        if self._child:
            self._child.kill()

    async def _run_child(self, spec: DeploymentSpec, process: Process) -> None:
        with self._failing_start():
            folder = await asyncio.to_thread(_fetch, spec, process.role)
            _regain_priority()
            child = self._child = self._start_node(spec, process, folder)
            self._update(pid=child.pid)
            loop = asyncio.get_running_loop()

            def forward_reports() -> None:
                for report in child.reports():
                    loop.call_soon_threadsafe(self._take, report)

            threading.Thread(target=forward_reports, name="kvrelay-reports", daemon=True).start()

    async def _run_coordinator(
        self, spec: DeploymentSpec, process: Process, orders: CoordinatorOrders
    ) -> None:
        with self._failing_start():
            folder = await asyncio.to_thread(_fetch, spec, COORDINATOR)
            _regain_priority()
            host = self._host = self._host or self._make_host(spec, process)
            url, grpc_address = host.addresses(spec.settings, self._address)
            membership = orders.version, host.start(_with_digest(spec, orders), folder)
            self._update(url=url, grpc_address=grpc_address, membership=membership)

    @contextlib.contextmanager
    def _failing_start(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, StartupError) else f"{type(error).__name__}: {error}"
            self._update(phase="exited", why_exited=cause, status=1)

    def _start_node(self, spec: DeploymentSpec, process: Process, folder: Path) -> Child:
        settings = spec.settings.for_pool(process.role).replace(**layout_values(process.layout))
        ranks, address = process.layout.host_ranks, spec.node_address(self._address)
        engine = engine_settings(settings, *assigned_devices(settings.device, ranks))
        share = min(1.0, process.bundle.get(ACCELERATORS.get(settings.device, ""), 1.0))
        engine = engine.replace(
            gpu_memory_utilization=engine.gpu_memory_utilization * share,
            threads=max(1, math.floor(process.bundle.get("CPU", 1) / ranks)),
        )
        master_addr, master_port = self._run.master or (address, 0)
        self._node_address = address
        host = host_settings(
            settings,
            role=process.role,
            join=self._run.join,
            node_id=process.id,
            cluster_id=process.number,
            host=address,
            node_rank=self._run.node_rank,
            master_addr=master_addr,
            master_port=master_port,
        )
        return start_node(folder, NodePlan(engine, host), settings.log_level)

    def _make_host(self, spec: DeploymentSpec, process: Process) -> CoordinatorHost:
        settings = spec.settings
        supervisor: Any = DeploymentResources(settings.deployment).find(SUPERVISOR)

        async def answer(version: int, method: str, arguments: list[Any]) -> Any:
            """A coordinator reaches the supervisor through its parent, and so never loads Ray."""
            if method == "note_weights_digest":
                return save_weights_digest(settings.deployment, version, *arguments)
            with own_errors("the supervisor"):
                return await supervisor.answer.remote(process.id, version, method, arguments)

        if process.url:  # it keeps even ports that were chosen as free ones
            port, grpc_port = (int(each.rpartition(":")[2]) for each in (process.url, process.grpc_address))
        else:
            port, grpc_port = (each and each + process.number for each in (settings.port, settings.grpc_port))
        return CoordinatorHost(
            settings.host, (port, grpc_port), spec.node_address(self._address), answer, self._take
        )

    def _take(self, report: Report) -> None:
        if "pid" in report:
            self._update(pid=report["pid"])
        elif "master_port" in report:
            self._update(master=(self._node_address, report["master_port"]), progress=report["progress"])
        elif "progress" in report:
            self._update(progress=report["progress"])
        elif "address" in report or "serving" in report:
            self._update(phase="up")
        elif "exited" in report:
            if self._child:
                self._child.stop()
            self._child = None
            self._update(phase="exited", why_exited=report["exited"], status=report["status"])

    def _update(self, **changes: Any) -> None:
        self._run = dataclasses.replace(self._run, **changes)
        self._changed.set()
        self._changed = asyncio.Event()

    def _spawn(self, work: Any) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def assigned_devices(kind: str, size: int) -> list[str]:
    """The cards that Ray gave this actor, one a rank, by their places among those that the child will see."""
    if kind not in ACCELERATORS:
        return [kind] * size
    name = ACCELERATORS[kind]
    cards = map(str, ray.get_runtime_context().get_accelerator_ids()[name][:size])
    visible = os.environ.get(_VISIBLE_DEVICES[name])
    return [f"{kind}:{visible.split(',').index(card) if visible else card}" for card in cards]


def _with_digest(spec: DeploymentSpec, orders: CoordinatorOrders) -> CoordinatorOrders:
    return dataclasses.replace(
        orders, weights_digest=load_weights_digest(spec.settings.deployment, orders.version)
    )


def _regain_priority() -> None:
    """Ray runs workers at niceness 15, which a child would inherit. Undoing that takes a privilege."""
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, os.getppid()))


def _fetch(spec: DeploymentSpec, role: str) -> Path:
    """The hub's client locks each file, so a host's actors share one download."""
    settings, variables = spec.settings, dict(spec.hub_variables)
    weights = role != COORDINATOR
    require(settings.for_pool(role) if weights else settings, nodes=weights)
    token = variables.pop("HF_TOKEN", None)  # in the environment, children would inherit it
    os.environ.update(variables, HF_HUB_DISABLE_PROGRESS_BARS="1")  # before the client's import reads them
    return model_folder(
        settings.replace(model=spec.source),
        weights=weights,
        token=token,
        preflight=functools.partial(check_model, settings.for_pool(role)) if weights else None,
    )
