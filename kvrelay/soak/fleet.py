"""The soak's own node processes, and the faults that it does to them."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import random
import signal
import threading
from pathlib import Path

from kvrelay.launch.child import Child
from kvrelay.launch.local_nodes import start_node
from kvrelay.launch.placement import NodePlan
from kvrelay_proto.errors import StartupError
from kvrelay_proto.rpc import relay_errors
from kvrelay_proto.v1 import admin_pb2, admin_pb2_grpc

FAULTS = ("kill", "freeze", "drain", "restart")
# Shorter and longer than it takes to be declared dead.
_FREEZE_SECONDS = (1.0, 4.0, 4.0)


class Fleet:
    def __init__(self, folder: Path, plans: list[NodePlan], admin: admin_pb2_grpc.AdminStub) -> None:
        self._folder = folder
        self._plans = {plan.host.node_id: plan for plan in plans}
        self._admin = admin
        self._children: dict[str, Child] = {}
        self._exits: dict[int, str] = {}  # by pid
        self._out: set[str] = set()

    async def start(self) -> None:
        await asyncio.gather(*(self._bring_up(node_id) for node_id in self._plans))

    def stop(self) -> None:
        for child in self._children.values():
            child.stop()

    async def nodes(self) -> dict[str, admin_pb2.NodeStatus]:
        with relay_errors():
            status = await self._admin.GetStatus(admin_pb2.GetStatusRequest())
        return {node.id: node for node in status.nodes}

    def take_victim(self, draw: random.Random, spare: str | None = None) -> str | None:
        """One node a role is out at a time, until `suffer` returns. The role `spare` is left alone."""
        hurt = {spare, *(self._plans[node_id].host.role for node_id in self._out)}
        candidates = [node_id for node_id, plan in self._plans.items() if plan.host.role not in hurt]
        victim = draw.choice(candidates) if candidates else None
        self._out.update(filter(None, [victim]))
        return victim

    async def suffer(self, node_id: str, fault: str, draw: random.Random) -> None:
        """Returns when the node, or its replacement, is ready again."""
        child, port = self._children[node_id], 0
        if fault == "freeze":
            os.kill(child.pid, signal.SIGSTOP)
            await asyncio.sleep(draw.choice(_FREEZE_SECONDS))
            os.kill(child.pid, signal.SIGCONT)
            await self._until_ready(node_id)
        else:
            if fault == "drain":
                with relay_errors():
                    await self._admin.DrainNode(admin_pb2.DrainNodeRequest(node_id=node_id))
            else:
                port = (await self.nodes())[node_id].port if fault == "restart" else 0
                child.kill()
            while child.pid not in self._exits:
                await asyncio.sleep(0.05)
            child.stop()
            await self._bring_up(node_id, port)
        self._out.remove(node_id)

    async def _bring_up(self, node_id: str, port: int = 0) -> None:
        plan = self._plans[node_id]
        plan = dataclasses.replace(plan, host=dataclasses.replace(plan.host, port=port))
        child = self._children[node_id] = start_node(self._folder, plan, "error")

        def note_exit() -> None:
            *_, last = child.reports()
            self._exits[child.pid] = last["exited"]

        threading.Thread(target=note_exit, name=f"kvrelay-{node_id}", daemon=True).start()
        await self._until_ready(node_id)

    async def _until_ready(self, node_id: str) -> None:
        pid = self._children[node_id].pid
        while not ((node := (await self.nodes()).get(node_id)) and (node.pid, node.state) == (pid, "ready")):
            if pid in self._exits:
                raise StartupError(f"{node_id} stopped by itself: {self._exits[pid]}")
            await asyncio.sleep(0.25)
