"""A coordinator's process on Ray. Its Provisioner passes each call to the supervisor, through its actor."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import signal
import uuid
from pathlib import Path
from typing import Any

from coordinator.cluster.provisioner import WantedNode
from coordinator.cluster.registry import NodeRegistry
from kvrelay.launch.child import Parent, Report
from kvrelay.launch.importing import lasting_imports
from kvrelay.launch.local_cluster import make_coordinator, until_terminated
from kvrelay.launch.process import configure_logging, run_until_signal, settle_in
from kvrelay_common.settings.cluster import ServeSettings
from kvrelay_proto.errors import Reason, RelayError

_CALL_SECONDS = 60.0
_RETRY_SECONDS = 1.0
# Joined nodes are reported when they change, and this often for a supervisor that has restarted.
_REPORT_SECONDS = 5.0


class RayNodes:
    """A Provisioner. It keeps no state of its own, so each of several coordinators may restart."""

    waits_for_room = True

    def __init__(self, parent: Parent, registry: NodeRegistry) -> None:
        self._parent = parent
        self._registry = registry
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[Report]] = {}
        self._nodes: dict[str, Report] = {}
        self._listed: dict[str, tuple[Any, ...]] = {}  # as the registry was last told

    def take(self, reply: Report) -> None:
        if (waiting := self._replies.get(reply["call"])) and not waiting.done():
            waiting.set_result(reply)

    async def wanted(self) -> list[WantedNode]:
        await self._refresh()
        return [
            WantedNode(
                node["id"],
                node["role"],
                failed=node["state"] == "failed",
                reason=node["reason"],
                pending=node["state"] == "pending",
                suits=tuple(node["suits"]),
            )
            for node in self._nodes.values()
            if not node["retired"]
        ]

    async def add(self, role: str) -> str:
        return str(await self._call("add", role, uuid.uuid4().hex))

    async def has_room(self, role: str) -> bool:
        return bool(await self._call("has_room", role))

    async def set_role(self, node_id: str, role: str) -> None:
        await self._call("set_role", node_id, role)

    async def retire(self, node_id: str) -> None:
        await self._call("retire", node_id)

    async def remove(self, node_id: str) -> None:
        await self._call("remove", node_id)
        await self._refresh()

    async def follow_supervisor(self) -> None:
        serial = 0
        while True:
            try:
                serial = await self._refresh(serial)
            except RelayError:
                await asyncio.sleep(_RETRY_SECONDS)

    async def follow_registry(self, own_id: str) -> None:
        while True:
            self._list_unregistered()
            reported = self._registry.live_nodes()
            with contextlib.suppress(RelayError):
                await self._call("note_members", own_id, reported)
            if self._registry.live_nodes() == reported:
                await self._registry.changed(_REPORT_SECONDS)

    async def _refresh(self, serial: int = 0) -> int:
        view = await self._call("watch", serial)
        self._nodes = {each["id"]: each for each in view["processes"] if each["role"] != "coordinator"}
        self._list_unregistered()
        return int(view["serial"])

    def _list_unregistered(self) -> None:
        """Tells the registry about nodes that have not joined. It knows more than Ray about the others."""
        registry = self._registry
        for node_id in self._listed.keys() - self._nodes.keys() - registry.clients.keys():
            del self._listed[node_id]
            registry.unlist(node_id)
        for node_id, node in self._nodes.items():
            listing = (node["role"], node["host"], node["pid"], node["reason"], node["state"])
            if node_id in registry.clients:
                if node["state"] == "up":
                    self._listed[node_id] = listing
            elif self._listed.get(node_id) != listing:
                self._listed[node_id] = listing
                registry.expect(node_id, *listing[:4])
                if node["state"] in ("dead", "failed"):
                    registry.note_exit(node_id, node["reason"], node["state"])

    async def _call(self, method: str, *arguments: object) -> Any:
        number = next(self._numbers)
        self._replies[number] = asyncio.get_running_loop().create_future()
        try:
            self._parent.report(call=number, method=method, arguments=arguments)
            reply = await asyncio.wait_for(self._replies[number], _CALL_SECONDS)
        except asyncio.TimeoutError:
            reply = {"failure": f"no reply in {_CALL_SECONDS:g} s"}
        finally:
            del self._replies[number]
        if "failure" in reply:
            raise RelayError(Reason.NOT_SERVING, f"the supervisor on Ray failed: {reply['failure']}")
        return reply["result"]


async def _serve(parent: Parent, settings: ServeSettings) -> None:
    coordinator = make_coordinator(settings, Path(parent.orders["folder"]))
    # The model outlives this process: after a restart, a node with other weights is still refused.
    coordinator.registry.weights_digest = parent.orders.get("weights_digest", "")
    coordinator.registry.on_weights_digest = lambda digest: parent.report(weights_digest=digest)
    nodes, loop = RayNodes(parent, coordinator.registry), asyncio.get_running_loop()
    parent.when_gone(
        lambda: os.kill(os.getpid(), signal.SIGINT),
        lambda reply: loop.call_soon_threadsafe(nodes.take, reply),
    )
    parent.report(url=coordinator.url, grpc_address=coordinator.grpc_address)
    parent.report(progress="loading the tokenizer")
    async with contextlib.AsyncExitStack() as stack:
        with lasting_imports():  # of transformers
            await stack.enter_async_context(coordinator.serve(nodes))
        tasks = asyncio.gather(nodes.follow_supervisor(), nodes.follow_registry(parent.orders["id"]))
        try:
            settle_in()
            parent.report(serving=True)
            await until_terminated(coordinator)
        finally:
            tasks.cancel()
            await asyncio.gather(tasks, return_exceptions=True)


def main() -> None:
    parent = Parent()
    settings = ServeSettings(**parent.orders["settings"])
    configure_logging(parent.orders["id"], settings.log_level, settings.log_format)
    run_until_signal(_serve(parent, settings), lambda error: parent.report(error=error))


if __name__ == "__main__":
    main()
