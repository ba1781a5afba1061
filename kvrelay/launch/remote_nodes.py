"""The Provisioner of a coordinator that is a child process. It passes each call to the launcher."""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from typing import Any

from coordinator.cluster.provisioner import WantedNode
from coordinator.cluster.registry import NodeRegistry
from kvrelay.launch.calls import Calls
from kvrelay.launch.child import Report
from kvrelay_proto.errors import Reason, RelayError

_CALL_SECONDS = 60.0
_RETRY_SECONDS = 1.0
_REJOIN_SECONDS = 10.0
# Joined nodes are reported when they change, and this often for a launcher that has restarted.
_REPORT_SECONDS = 5.0


class RemoteNodes:
    """It keeps no state of its own, so a coordinator may restart, and there may be several."""

    def __init__(self, calls: Calls, registry: NodeRegistry) -> None:
        self.is_changing = False
        self.waits_for_room = False
        self._calls = calls
        self._registry = registry
        self._nodes: dict[str, Report] = {}
        self._listed: dict[str, tuple[Any, ...]] = {}  # as the registry was last told

    async def change(self, action: str, *arguments: object) -> dict[str, Any]:
        reply: dict[str, Any] = await self._call("change", action, arguments)
        await self._refresh()
        return reply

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

    async def until_rejoined(self) -> None:
        """Returns when the nodes that ran before a restart are ready again, or have had their time."""

        async def rejoined() -> None:
            await self._refresh()
            running = [name for name, node in self._nodes.items() if node["state"] == "up"]
            while not all(map(self._registry.live_nodes().get, running)):
                await self._registry.changed()

        with contextlib.suppress(asyncio.TimeoutError, RelayError):
            await asyncio.wait_for(rejoined(), _REJOIN_SECONDS)

    async def follow_launcher(self) -> None:
        serial = 0
        while True:
            try:
                serial = await self._refresh(serial)
            except RelayError:
                await asyncio.sleep(_RETRY_SECONDS)

    async def follow_registry(self) -> None:
        while True:
            self._list_unregistered()
            reported = self._registry.live_nodes()
            with contextlib.suppress(RelayError):
                await self._call("note_members", reported, self._registry.footprints())
            if self._registry.live_nodes() == reported:
                await self._registry.changed(_REPORT_SECONDS)

    async def _refresh(self, serial: int = 0) -> int:
        view = await self._call("watch", serial)
        self._nodes = {each["id"]: each for each in view["processes"]}
        self.is_changing, self.waits_for_room = view["changing"], view["waits_for_room"]
        self._list_unregistered()
        return int(view["serial"])

    def _list_unregistered(self) -> None:
        """Tells the registry about nodes that have not joined. It knows best about the others."""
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
        try:
            return await asyncio.wait_for(self._calls.call(method, *arguments), _CALL_SECONDS)
        except asyncio.TimeoutError:
            raise RelayError(
                Reason.NOT_SERVING, f"the launcher gave no reply in {_CALL_SECONDS:g} s."
            ) from None
