"""The soak's own node processes and their proxy, and the faults that it injects into them."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import random
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from kvrelay.launch.child import Child, Report
from kvrelay.launch.local_nodes import start_node
from kvrelay.launch.placement import NodePlan
from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.soak.counters import HUNG_SECONDS, SoakCounters
from kvrelay_proto.errors import StartupError

NODE_FAULTS = ("kill", "freeze", "drain", "restart")
# Shorter and longer than it takes to be declared dead.
_SHORT_FREEZE_SECONDS, _LONG_FREEZE_SECONDS = 1.0, 4.0
# On a busy machine the soak may wake a node late, and it is then no longer sure to be healthy.
_HEALTHY_FREEZE_SECONDS = 1.5


@dataclass(slots=True)
class _Process:
    node_id: str
    child: Child
    was_ready: bool = False
    may_exit: bool = False
    may_leave: bool = False
    departures: int = 0  # how often it has left the cluster
    exit: Report | None = None


class Fleet:
    def __init__(
        self,
        folder: Path,
        plans: list[NodePlan],
        client: GrpcClient,
        counters: SoakCounters,
        seed: int,
        log_level: str,
    ) -> None:
        self._folder = folder
        self._plans = {plan.host.node_id: plan for plan in plans}
        self._client = client
        self._counters = counters
        self._log_level = log_level
        self._processes: dict[str, _Process] = {}
        self._proxy_addresses: dict[str, str] = {}
        self._out: set[str] = set()
        self._descendants: list[psutil.Process] = []  # of the nodes that were ended
        self._is_stopping = False
        self.losses: Counter[str] = Counter()  # control messages, by the way in which they were lost
        self.broken = asyncio.Event()  # a process has exited unexpectedly
        self._proxy = Child("kvrelay.tools.soak.proxy", {"seed": seed})
        _follow(self._proxy, self._take_proxy_report)

    async def start(self) -> None:
        await asyncio.gather(*(self._bring_up(node_id) for node_id in self._plans))

    def stop(self) -> None:
        self._is_stopping = True
        children = [*(process.child for process in self._processes.values()), self._proxy]
        for child in children:
            child.ask_to_stop()
        for child in children:
            child.stop()

    def stray_processes(self) -> int:
        """Ranks and workers that have outlived their nodes."""
        self._descendants = list(filter(_is_alive, self._descendants))
        return len(self._descendants)

    def lose_messages(self, share: float) -> None:
        self._proxy.tell({"lose": share})

    def take_victim(self, rng: random.Random, spare: str | None = None) -> str | None:
        """At most one node of each role is out, until `inject` returns. The role `spare` is left alone."""
        excluded = {spare, *(self._plans[node_id].host.role for node_id in self._out)}
        candidates = [node_id for node_id, plan in self._plans.items() if plan.host.role not in excluded]
        victim = rng.choice(candidates) if candidates else None
        self._out.update(filter(None, [victim]))
        return victim

    async def inject(self, node_id: str, fault: str, rng: random.Random) -> None:
        """Returns when the fault has taken effect, and the node or its replacement is ready again."""
        process = self._processes[node_id]
        if fault == "freeze":
            await self._freeze(process, is_long=rng.random() < 2 / 3)
        else:
            await self._end(process, drains=fault == "drain")
            await self._bring_up(node_id, same_port=fault == "restart")
        self._out.remove(node_id)

    async def _freeze(self, process: _Process, is_long: bool) -> None:
        before, began = process.departures, time.monotonic()
        process.may_leave = True
        os.kill(process.child.pid, signal.SIGSTOP)
        await asyncio.sleep(_LONG_FREEZE_SECONDS if is_long else _SHORT_FREEZE_SECONDS)
        if is_long:
            await self._counters.wait_until(
                lambda: process.departures > before, f"frozen {process.node_id} to be declared dead"
            )
        os.kill(process.child.pid, signal.SIGCONT)
        seconds = time.monotonic() - began
        await self._until_ready(process)
        process.may_leave = False
        if process.departures > before and seconds < _HEALTHY_FREEZE_SECONDS:
            self._counters.fail("false_deaths", f"{process.node_id} was frozen for only {seconds:.1f} s")
        self._counters.effects["frozen_and_declared_dead"] += process.departures > before

    async def _end(self, process: _Process, drains: bool) -> None:
        process.may_exit = process.may_leave = True
        self._descendants += psutil.Process(process.child.pid).children(recursive=True)
        if drains:
            await self._client.drain(process.node_id)
        else:
            process.child.kill()
        await self._counters.wait_until(lambda: process.exit, f"{process.node_id} to exit")
        assert process.exit
        if process.exit["status"] != (0 if drains else -signal.SIGKILL):
            self._counters.fail("unexpected_exits", f"{process.node_id}: {process.exit['exited']}")
        process.child.stop()

    async def _bring_up(self, node_id: str, same_port: bool = False) -> None:
        """To the coordinator, a node's port is its proxy's."""
        plan = self._plans[node_id]
        if not same_port:
            self._proxy_addresses.pop(node_id, None)
            self._proxy.tell({"open": plan.host.model_dump()})
            await self._counters.wait_until(lambda: node_id in self._proxy_addresses, "the proxy")
        # The proxy is the one that meets the coordinator's certificate.
        host = plan.host.replace(join=(self._proxy_addresses[node_id],), ssl_certfile=None, ssl_ca_certs=None)
        child = start_node(self._folder, dataclasses.replace(plan, host=host), self._log_level)
        is_first, process = node_id not in self._processes, _Process(node_id, child)
        self._processes[node_id] = process
        _follow(child, lambda report: self._take_node_report(process, report))
        await self._until_ready(process, is_first)
        process.was_ready = True

    async def _until_ready(self, process: _Process, is_first: bool = False) -> None:
        """A node's first start may take any time, and its failure is a start-up error, not a finding."""
        wanted, deadline = (process.child.pid, "ready"), time.monotonic() + HUNG_SECONDS
        while wanted not in [(node.pid, node.state) for node in await self._client.nodes()]:
            if process.exit:
                message = f"{process.node_id} stopped by itself: {process.exit['exited']}"
                raise StartupError(message) if is_first else self._counters.halt("unexpected_exits", message)
            if not is_first and time.monotonic() > deadline:
                raise self._counters.halt("hung", f"{process.node_id} did not become ready again")
            await asyncio.sleep(0.25)

    def _take_node_report(self, process: _Process, report: Report) -> None:
        if "exited" in report:
            process.exit = report
            if process.was_ready and not process.may_exit:
                self._report_exit(f"{process.node_id}: {report['exited']}")

    def _take_proxy_report(self, report: Report) -> None:
        if "opened" in report:
            self._proxy_addresses[report["opened"]] = report["address"]
        elif "lost" in report:
            self.losses[report["lost"]] += 1
        elif "exited" in report:
            self._report_exit(f"the soak's proxy: {report['exited']}")
        elif "left" in report and not self._is_stopping:
            for process in self._processes.values():
                if process.child.pid == report["left"]:
                    process.departures += 1
                    if not process.may_leave and not process.exit:
                        self._counters.fail("false_deaths", f"{process.node_id} ceased to be a member")

    def _report_exit(self, message: str) -> None:
        if not self._is_stopping:
            self._counters.fail("unexpected_exits", message)
            self.broken.set()


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _follow(child: Child, take: Callable[[Report], None]) -> None:
    """Calls `take` on the event loop with each of the child's reports."""
    loop = asyncio.get_running_loop()

    def read() -> None:
        for report in child.reports():
            try:
                loop.call_soon_threadsafe(take, report)
            except RuntimeError:  # the loop has closed
                return

    threading.Thread(target=read, name="kvrelay-soak-reports", daemon=True).start()
