"""Keeps a coordinator's address while its processes crash, restart and take over from one another."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import socket
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from kvrelay.launch.calls import Calls
from kvrelay.launch.child import Child, Report
from kvrelay.launch.kept_adapters import KeptAdapters
from kvrelay_common.auth import hub_tokens
from kvrelay_common.rpc import join_address, listen, reserve_port
from kvrelay_common.secret_store import is_made, recorded
from kvrelay_common.settings.cluster import ServeSettings
from kvrelay_proto.errors import Reason, RelayError, StartupError

_CHECK_SECONDS = 0.1
# For a coordinator that has crashed to be back.
RESTART_SECONDS = 120.0

# Answers a coordinator's call, given its version, the method and the arguments.
AnswerForVersion = Callable[[int, str, list[Any]], Awaitable[Any]]


@dataclasses.dataclass(frozen=True)
class CoordinatorOrders:
    """What one process starts with."""

    id: str
    revision: int
    version: int
    settings: dict[str, Any] = dataclasses.field(repr=False)
    adapters: dict[str, str]
    # An adapter that can no longer be read must not keep the cluster down.
    is_restart: bool = False
    # Where the version's nodes join, if they know a port already.
    membership_port: int = 0
    weights_digest: str = ""


class _Process:
    def __init__(
        self,
        child: Child,
        orders: CoordinatorOrders,
        adapters: KeptAdapters,
        answer: Callable[[_Process, str, list[Any]], Awaitable[Any]],
        on_report: Callable[[_Process, Report], None],
    ) -> None:
        self.child = child
        self.adapters = adapters
        self.revision, self.version, self.settings = orders.revision, orders.version, orders.settings
        self.is_ready = False
        self.why_exited = ""
        # A frozen child's full pipe must not stop the event loop. One thread keeps the order.
        self._writer = ThreadPoolExecutor(1, "kvrelay-coordinator")
        self._calls = Calls(
            lambda message: self._writer.submit(child.tell, message),
            lambda method, arguments: answer(self, method, arguments),
        )
        self.call = self._calls.call
        self._on_report = on_report
        loop = asyncio.get_running_loop()

        def forward_reports() -> None:
            for report in child.reports():
                loop.call_soon_threadsafe(self._take, report)

        threading.Thread(target=forward_reports, name="kvrelay-reports", daemon=True).start()

    async def until_gone(self) -> None:
        while not self.why_exited:
            await asyncio.sleep(_CHECK_SECONDS)

    def _take(self, report: Report) -> None:
        self._calls.take(report)
        self.is_ready |= "serving" in report
        if "exited" in report:
            self.child.stop()
            self.adapters.close()
            self.why_exited = report["exited"]
            self._calls.close(f"the coordinator has stopped: {self.why_exited}")
        self._on_report(self, report)


class CoordinatorHost:
    """One process has the address. Beside it, a successor may stand by, and predecessors may be finishing.

    The HTTP socket stays open here, so a connection that comes between two processes waits for the second.
    """

    def __init__(
        self,
        host: str,
        ports: tuple[int, int],
        membership_host: str,
        answer: AnswerForVersion,
        on_report: Callable[[Report], object],
    ) -> None:
        """`on_report` hears from the process that has the address: its "pid", "progress", "serving" and
        "exited". It hears nothing of the end of one that was told to hand over.
        """
        with contextlib.ExitStack() as stack:
            self._http = stack.enter_context(listen(host, ports[0], "--port"))
            grpc = stack.enter_context(reserve_port(host, range(ports[1], ports[1] + 1), "--grpc-port"))
            self._sockets = stack.pop_all()
        self.port: int = self._http.getsockname()[1]
        self.grpc_port: int = grpc.getsockname()[1]
        self._host = host
        self._membership_host = membership_host
        self._membership: dict[int, socket.socket] = {}  # by version
        self._answer = answer
        self._on_report = on_report
        self._current: _Process | None = None
        self._successor: _Process | None = None
        self._latest: _Process | None = None  # the last that had the address, even if it has gone
        self._processes: list[_Process] = []
        self._records = contextlib.ExitStack()
        self._recorded: dict[str, str] = {}

    def start(self, orders: CoordinatorOrders, folder: Path) -> str:
        """Starts a process that takes the address as soon as it can. Returns where its nodes join."""
        if not self._current:
            self._current = self._latest = self._launch(orders, folder, stands_by=False)
            self._record_secrets(self._current)
        self._report_current(self._current)
        return self._membership_address(orders.version)

    def addresses(self, settings: ServeSettings, own_address: str = "") -> tuple[str, str]:
        """The HTTP URL and the gRPC address. `own_address` is used if the host stands for all."""
        loopback = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self._host)
        host = (own_address or loopback) if loopback else self._host
        scheme = "https" if settings.tls_dir or settings.ssl_certfile else "http"
        return f"{scheme}://{join_address(host, self.port)}", join_address(host, self.grpc_port)

    async def start_successor(self, orders: CoordinatorOrders, folder: Path) -> str:
        """Returns where its nodes join, once it stands by. It has attached to any that its version has."""
        await self._discard_successor()
        successor = self._successor = self._launch(orders, folder, stands_by=True)
        while not successor.is_ready:
            if successor.why_exited:
                raise StartupError(f"the new coordinator did not start: {successor.why_exited}")
            await asyncio.sleep(_CHECK_SECONDS)
        await self._pass_nodes_on(successor)
        return self._membership_address(orders.version)

    async def check_successor(self) -> None:
        """Raises StartupError if it no longer stands by."""
        if why := self._successor.why_exited if self._successor else "its host has restarted":
            raise StartupError(f"the new coordinator has stopped: {why}")

    async def promote(self) -> None:
        """The successor opens the ports, and only then does the process that had them leave them."""
        successor = self._successor
        assert successor
        await self._pass_nodes_on(successor)
        await successor.call("open_ports")
        await self.check_successor()
        predecessor, self._current, self._successor = self._current, successor, None
        self._latest = successor
        self._record_secrets(successor)
        self._report_current(successor)
        await self._dismiss(
            predecessor, keeps_nodes=bool(predecessor and predecessor.version != successor.version)
        )

    async def vacate(self) -> None:
        """The process leaves the address before any other has it."""
        predecessor, self._current = self._current, None
        await self._dismiss(predecessor, keeps_nodes=True)

    async def until_handed_over(self) -> None:
        for process in list(self._processes):
            if process not in (self._current, self._successor):
                await process.until_gone()

    async def revision(self) -> int | None:
        """That of the process which has the address."""
        return self._current.revision if self._current else None

    async def reconfigure(self, orders: CoordinatorOrders) -> None:
        """Gives the running process those of the settings that it can take."""
        process = await self._serving()
        await process.call("reconfigure", self._with_ports(orders.settings))
        process.revision, process.settings = orders.revision, orders.settings
        self._record_secrets(process)

    async def call(self, method: str, *arguments: object) -> Any:
        return await (await self._serving()).call(method, *arguments)

    async def call_successor(self, method: str, *arguments: object) -> Any:
        assert self._successor
        return await self._successor.call(method, *arguments)

    async def keep_only(self, version: int) -> None:
        """Ends a successor that was not promoted, and frees the ports of other versions."""
        await self._discard_successor()
        for other in self._membership.keys() - {version}:
            self._membership.pop(other).close()

    async def terminate(self) -> None:
        """Asks every process for an orderly end, and waits for it."""
        processes = list(self._processes)
        for process in processes:
            process.child.terminate()
        for process in processes:
            await process.until_gone()

    def close(self) -> None:
        """Blocks until every process has gone."""
        processes = list(self._processes)
        for process in processes:
            process.child.ask_to_stop()
        for process in processes:
            process.child.stop()
            process.adapters.close()
        self._records.close()  # before the ports are free for another program
        self._sockets.close()
        for reserved in self._membership.values():
            reserved.close()

    def _launch(self, orders: CoordinatorOrders, folder: Path, stands_by: bool) -> _Process:
        if orders.version not in self._membership:
            settings = ServeSettings(**orders.settings)
            first, last = settings.port_range or settings.for_pool("decode").port_range or (0, 0)
            first, last = (orders.membership_port,) * 2 if orders.membership_port else (first, last)
            # From the top, because nodes take theirs from the bottom.
            ports = range(last, first - 1, -1)
            self._membership[orders.version] = reserve_port(self._membership_host, ports, "--port-range")
        inherited = latest.adapters.table if (latest := self._latest) else {}
        if latest and latest.is_ready and latest.version == orders.version and not stands_by:
            # The orders have what any of the coordinators reported last. This one goes on with its own.
            sources = {name: each.source for name, each in inherited.items()}
            orders = dataclasses.replace(orders, adapters=sources)
        adapters = KeptAdapters(
            {name: each for name, each in inherited.items() if orders.adapters.get(name) == each.source}
        )
        full = dataclasses.asdict(orders) | {
            **adapters.orders(),
            "settings": self._with_ports(orders.settings),
            "folder": str(folder),
            "stands_by": stands_by,
            "hub_tokens": hub_tokens(),
            "http_socket": self._http.fileno(),
            "membership": [self._membership_host, self._membership[orders.version].getsockname()[1]],
            "from_main_thread": threading.current_thread() is threading.main_thread(),
        }
        with adapters.childs_end:
            descriptors = [self._http.fileno(), *adapters.descriptors()]
            child = Child("kvrelay.launch.coordinator_process", full, descriptors=descriptors)
        self._processes.append(_Process(child, orders, adapters, self._answer_process, self._take))
        return self._processes[-1]

    def _with_ports(self, settings: dict[str, Any]) -> dict[str, Any]:
        return settings | {"port": self.port, "grpc_port": self.grpc_port}

    def _membership_address(self, version: int) -> str:
        return join_address(self._membership_host, self._membership[version].getsockname()[1])

    async def _serving(self) -> _Process:
        for _ in range(int(RESTART_SECONDS / _CHECK_SECONDS)):
            if self._current and self._current.is_ready:
                return self._current
            await asyncio.sleep(_CHECK_SECONDS)
        raise RelayError(Reason.NOT_SERVING, f"the coordinator has been down for {RESTART_SECONDS:g} s.")

    async def _pass_nodes_on(self, successor: _Process) -> None:
        if self._current and self._current.version == successor.version:
            await successor.call("adopt", await self.call("node_addresses"))

    async def _dismiss(self, process: _Process | None, keeps_nodes: bool) -> None:
        if process and process.is_ready:
            with contextlib.suppress(RelayError):  # it has gone already
                await process.call("hand_over", keeps_nodes)
        elif process:
            await asyncio.to_thread(process.child.stop)

    async def _discard_successor(self) -> None:
        successor, self._successor = self._successor, None
        if successor:
            await asyncio.to_thread(successor.child.stop)

    async def _answer_process(self, process: _Process, method: str, arguments: list[Any]) -> Any:
        if method == "keep_adapter":
            return process.adapters.keep(*arguments)
        if method == "drop_adapter":
            return process.adapters.drop(*arguments)
        current = self._current
        has_speaker = current and current is not process and current.version == process.version
        if method.startswith("note_") and has_speaker:
            return None  # of two processes with the same nodes, the launcher believes the one that serves
        return await self._answer(process.version, method, arguments)

    def _take(self, process: _Process, report: Report) -> None:
        is_current = process is self._current
        if process.why_exited:
            self._processes.remove(process)
            self._current = None if is_current else self._current
        if is_current and report.keys() & {"progress", "serving", "exited"}:
            self._on_report(report)

    def _report_current(self, process: _Process) -> None:
        self._on_report({"pid": process.child.pid})
        if process.is_ready:
            self._on_report({"serving": True})

    def _record_secrets(self, process: _Process) -> None:
        secrets = {name: process.settings.get(name) for name in ("admin_key", "cluster_token")}
        made = {name: str(secret) for name, secret in secrets.items() if is_made(secret)}
        if made != self._recorded:
            self._records.close()
            self._recorded = made
            for port in (self.port, self.grpc_port):
                self._records.enter_context(recorded(self._host, port, **made))
