"""Changes the pools while they serve: their sizes, a node's role, or a node for a new one."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Coroutine, Iterable, Mapping
from typing import Any, TypeVar

from coordinator.bad_input import quoted
from coordinator.cluster.node_client import NodeClient
from coordinator.cluster.provisioner import Changes, Provisioner, WantedNode
from coordinator.cluster.registry import ROLE_NAMES, NodeRegistry
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2
from kvrelay_proto.v1.common_pb2 import ROLE_DECODE, ROLE_PROMPT

log = logging.getLogger(__name__)

_ROLES = {name: role for role, name in ROLE_NAMES.items()}
_POOL_SIZES = {"prompt": range(1025), "decode": range(1, 1025)}
_CHECK_SECONDS = 0.25
# No other change is taken during a replacement, so it cannot wait for ever for resources.
_PENDING_SECONDS = 30.0

_Result = TypeVar("_Result")


class Scaler:
    """A change that has begun runs to its end, also if its caller hangs up."""

    def __init__(self, registry: NodeRegistry, provisioner: Provisioner | None) -> None:
        self.has_launcher = provisioner is not None
        self.changes = provisioner if isinstance(provisioner, Changes) else None
        self._registry = registry
        self._provisioner = provisioner
        self._known: list[WantedNode] = []
        self._changing = asyncio.Lock()
        self._replacing = ""
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def is_replacing(self) -> bool:
        return bool(self._replacing) or self._is_applying

    @property
    def _is_applying(self) -> bool:
        return bool(self.changes and self.changes.is_changing)

    def refuse_if_applying(self) -> None:
        """For operators' commands. The launcher's own calls are part of its change."""
        if self._is_applying:
            raise RelayError(Reason.CANNOT_SCALE, "a change is being applied. Try again afterwards.")

    def refuse_if_busy(self) -> None:
        """Before the launcher begins a change, which could replace this coordinator in mid-command."""
        if not self._is_applying and (self._replacing or self._changing.locked()):
            raise RelayError(Reason.CANNOT_SCALE, "the pools are being changed. Try again afterwards.")

    async def until_replaced(self) -> None:
        while self._replacing:
            await asyncio.sleep(_CHECK_SECONDS)

    async def last_known(self, timeout: float) -> list[WantedNode]:
        """The launcher's nodes, or its last reply if it is slow or away."""
        if self._provisioner:
            with contextlib.suppress(RelayError, asyncio.TimeoutError):
                self._known = await asyncio.wait_for(self._provisioner.wanted(), timeout)
        return self._known

    async def scale(self, counts: Mapping[str, int]) -> None:
        """Returns once the new nodes have been asked for, and the leaving ones have begun to drain."""
        if not counts:
            raise RelayError(Reason.BAD_REQUEST, "give the size of the prompt pool, the decode pool or both.")
        for role, count in counts.items():
            if count not in (sizes := _POOL_SIZES[role]):
                message = f"{role} is {count}. It must be from {sizes[0]} to {sizes[-1]}."
                raise RelayError(Reason.BAD_REQUEST, message, role)
        await asyncio.shield(self._spawn(self._scale(self._launcher(), counts)))

    async def resize(self, role: str, change: int) -> None:
        """Grows or shrinks a pool by `change` nodes. It adds as many as fit."""
        launcher = self._launcher()
        async with self._changing:
            for node in await launcher.wanted():
                # A coordinator that died in the middle of a switch has not told the launcher.
                client = self._registry.clients.get(node.id)
                if client and client.ready and ROLE_NAMES[client.role] != node.role:
                    await launcher.set_role(node.id, ROLE_NAMES[client.role])
        for count, step in enumerate([1] * change if change > 0 else [change]):
            if count and not await launcher.has_room(role):
                return
            size = sum(node.role == role and not node.failed for node in await launcher.wanted())
            await self.scale({role: size + step})

    async def drain(self, client: NodeClient) -> None:
        """Drains a node, and tells the launcher not to restart it."""
        if self._provisioner:
            await self._provisioner.retire(client.node_id)
        await self._drain_replicas(client)

    async def set_role(self, node_id: str, role: str) -> NodeClient:
        if role not in _ROLES:
            raise RelayError(
                Reason.BAD_REQUEST, f"the role is {quoted(role)}. It must be prompt or decode.", "role"
            )

        async def switch() -> NodeClient:
            async with self._changing:
                client = self._registry.client(node_id)
                await self._switch(client, role)
                return client

        return await asyncio.shield(self._spawn(switch()))

    async def note_on_layout(self, client: NodeClient) -> str:
        """What a switch of its role could not change, if the node is unlike those of its new pool."""
        role = ROLE_NAMES[client.role]
        wanted = next(
            (each for each in await self.last_known(_CHECK_SECONDS) if each.id == client.node_id), None
        )
        others = {each.layout for each in self._registry.ready(client.role)} - {client.layout}
        if role in wanted.suits if wanted else not others:
            return ""
        pool = f", and the pool's other nodes have {' or '.join(sorted(map(str, others)))}" if others else ""
        fix = f"run `kvrelay rollout {client.node_id}`" if wanted else "start it again with the pool's flags"
        return (
            f"It keeps its layout ({client.layout}){pool}. It serves in that layout, and KV crosses any two. "
            f"Taking the {role} pool's layout means loading the weights again: {fix}."
        )

    async def replace(self, node_id: str) -> NodeClient:
        launcher = self._launcher()
        if client := self._registry.clients.get(node_id):
            node_id = client.node_id
        self._replacing = node_id

        async def replace() -> NodeClient:
            try:
                async with self._changing:
                    pass  # a change that began earlier ends first
                return await self._replace(launcher, node_id)
            finally:
                self._replacing = ""

        return await asyncio.shield(self._spawn(replace()))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _launcher(self) -> Provisioner:
        if not self._provisioner:
            raise RelayError(
                Reason.CANNOT_SCALE,
                "this coordinator has no launcher. Start nodes with `kvrelay node` and stop them with "
                "`kvrelay drain`, or run the cluster with `kvrelay serve`.",
            )
        if self._replacing:
            raise RelayError(
                Reason.CANNOT_SCALE, f"{quoted(self._replacing)} is being replaced. Try again afterwards."
            )
        return self._provisioner

    async def _scale(self, launcher: Provisioner, counts: Mapping[str, int]) -> None:
        async with self._changing:
            wanted = await launcher.wanted()
            for node in wanted:
                if node.failed and node.role in counts:
                    await launcher.retire(node.id)
                    await self._drain_and_remove(launcher, node.id)
            spare, lacking = {}, {}
            for role in _ROLES:
                pool = self._in_order_of_removal([n for n in wanted if n.role == role and not n.failed])
                excess = len(pool) - counts.get(role, len(pool))
                spare[role], lacking[role] = pool[: max(0, excess)], max(0, -excess)
            for role, other in (("decode", "prompt"), ("prompt", "decode")):
                suited = {node.id for node in wanted if role in node.suits}
                for node_id in spare[other][::-1]:
                    if lacking[role] and node_id in suited and await self._try_switch(node_id, role):
                        spare[other].remove(node_id)
                        lacking[role] -= 1
            leaving = [*spare["prompt"], *spare["decode"]]
            for node_id in leaving:
                await launcher.retire(node_id)
            removals = [self._spawn(self._drain_and_remove(launcher, node_id)) for node_id in leaving]
            roles = ["decode"] * lacking["decode"] + ["prompt"] * lacking["prompt"]
            await self._add_all(launcher, roles, removals)

    async def _add_all(
        self, launcher: Provisioner, roles: list[str], removals: list[asyncio.Task[None]]
    ) -> None:
        """Adds all of the nodes or none, so that a mistyped size does not leave the machine full."""
        added: list[str] = []
        try:
            for role in roles:
                if removals and not await launcher.has_room(role):
                    await asyncio.wait(removals)
                added.append(await launcher.add(role))
        except RelayError as error:
            if error.reason is not Reason.CANNOT_SCALE or not added:
                raise
            for node_id in added:
                await launcher.retire(node_id)
            await asyncio.gather(*(self._drain_and_remove(launcher, node_id) for node_id in added))
            outcome = f"Only {len(added)} of the {len(roles)} new nodes would fit, so none was added."
            raise RelayError(error.reason, f"{error.message} {outcome}") from None

    def _in_order_of_removal(self, pool: list[WantedNode]) -> list[str]:
        """Those that do not serve come first, then the least busy, and of equals the newest."""

        def burden(node: WantedNode) -> tuple[bool, int]:
            client = self._registry.clients.get(node.id)
            if not client:
                return False, -1
            return client.ready, sum(len(each.handlers) for each in self._registry.replicas_of(client))

        return [node.id for node in sorted(pool, key=burden, reverse=True)][::-1]

    async def _try_switch(self, node_id: str, role: str) -> bool:
        try:
            await self._switch(self._registry.client(node_id), role)
        except RelayError as error:
            log.info("%r keeps its role: %s", node_id, error)
            return False
        return True

    async def _switch(self, client: NodeClient, role: str) -> None:
        if not client.ready:
            raise RelayError(
                Reason.CANNOT_SCALE, f"{client.id} is starting or draining. Choose a ready node."
            )
        replicas = self._registry.replicas_of(client)
        if role == "prompt" and _node_ids(self._registry.ready(ROLE_DECODE)) == {client.node_id}:
            raise RelayError(
                Reason.CANNOT_SCALE,
                f"{client.node_id} is the last decode node, and the pool may not be left empty. "
                "Add another, or switch a prompt node's role, first.",
            )
        request = node_pb2.SetRoleRequest(role=_ROLES[role])
        await asyncio.gather(*(each.call_until_answered("SetRole", request) for each in replicas))
        if self._provisioner:
            await self._provisioner.set_role(client.node_id, role)
        while not all(each.ready and each.role == _ROLES[role] for each in replicas):
            if client.lost.is_set() or client.draining.is_set():
                raise RelayError(Reason.NOT_SERVING, f"{client.id} left while it changed its role.")
            await self._registry.changed(_CHECK_SECONDS)

    async def _replace(self, launcher: Provisioner, node_id: str) -> NodeClient:
        wanted = await launcher.wanted()
        old = next((node for node in wanted if node.id == node_id), None)
        if not old:
            raise RelayError(
                Reason.UNKNOWN_NODE,
                f"the launcher has no node called {quoted(node_id)}. `kvrelay status` lists the nodes.",
            )
        if await launcher.has_room(old.role):
            new = await self._start(launcher, old.role)
            await launcher.retire(node_id)
            await self._drain_and_remove(launcher, node_id)
            return new
        if pending := next((node for node in wanted if node.pending), None):
            raise RelayError(
                Reason.CANNOT_SCALE,
                f"{pending.id} is {pending.reason}, and could take the room that a replacement needs. "
                "Wait until it serves, or withdraw it with `kvrelay scale`.",
            )
        if _node_ids(each for each in self._registry.clients.values() if each.ready) == {node_id}:
            raise _no_cover(node_id)
        stand_in = await self._cover_for(node_id)
        await launcher.retire(node_id)
        await self._drain_and_remove(launcher, node_id)
        new = await self._start(launcher, old.role)  # if this fails, the stand-in must go on decoding
        if stand_in:
            await self._try_switch(stand_in.id, "prompt")
        return new

    async def _cover_for(self, node_id: str) -> NodeClient | None:
        """A prompt node decodes while the last decode node is away."""
        if _node_ids(self._registry.ready(ROLE_DECODE)) != {node_id}:
            return None
        for client in self._registry.ready(ROLE_PROMPT):
            if await self._try_switch(client.id, "decode"):
                return client
        raise _no_cover(node_id)

    async def _start(self, launcher: Provisioner, role: str) -> NodeClient:
        node_id, placed_at = await launcher.add(role), time.monotonic()
        while not ((client := self._registry.clients.get(node_id)) and client.ready):
            node = next((node for node in await launcher.wanted() if node.id == node_id), None)
            if not node or node.failed:
                await launcher.retire(node_id)
                await self._drain_and_remove(launcher, node_id)
                cause = node.reason if node else "it was stopped"
                raise RelayError(Reason.CANNOT_SCALE, f"the new node {node_id} did not start: {cause}")
            if not node.pending:
                placed_at = time.monotonic()
            elif time.monotonic() - placed_at > _PENDING_SECONDS:
                raise RelayError(
                    Reason.CANNOT_SCALE,
                    f"the new node {node_id} is {node.reason}. It stays pending, unless `kvrelay scale` "
                    "withdraws it. Go on with the rollout once it serves.",
                )
            await self._registry.changed(_CHECK_SECONDS)
        return client

    async def _drain_and_remove(self, launcher: Provisioner, node_id: str) -> None:
        if client := self._registry.clients.get(node_id):
            with contextlib.suppress(RelayError):  # it was lost, so its requests have gone on elsewhere
                await self._drain_replicas(client)
        await launcher.remove(node_id)
        self._registry.note_exit(node_id, "it was removed")
        self._registry.unlist(node_id)

    async def _drain_replicas(self, client: NodeClient) -> None:
        await asyncio.gather(*(each.drain() for each in self._registry.replicas_of(client)))

    def _spawn(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.warning("the pools were not changed as asked: %s", error)


def _node_ids(clients: Iterable[NodeClient]) -> set[str]:
    return {client.node_id for client in clients}


def _no_cover(node_id: str) -> RelayError:
    return RelayError(
        Reason.CANNOT_SCALE,
        f"there is no room for a new node beside {node_id}, and no other node could decode meanwhile. "
        "Free a device, or restart the cluster.",
    )
