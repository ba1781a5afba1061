"""Moves a deployment's processes to a revision while they serve.

Each step looks at what runs now. So the same steps undo a change, and go on with one that was interrupted.
"""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import itertools
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from kvrelay.launch.changes.plan import needs_between, needs_new_node
from kvrelay.launch.changes.revisions import ROLES, Change, History, Revision
from kvrelay.launch.coordinator_host import CoordinatorHost, CoordinatorOrders
from kvrelay_common.settings.changes import Needs
from kvrelay_proto.errors import RelayError, StartupError

log = logging.getLogger(__name__)

NEEDS_PAUSE = (
    "there is no room for a new node beside one that serves. Free a device, or add --allow-pause, "
    "with which requests wait while the new nodes load."
)
_CHECK_SECONDS = 0.1


class LaunchedNode(NamedTuple):
    id: str
    role: str
    revision: int
    ready: bool
    failure: str = ""
    pending: bool = False
    retired: bool = False


class Launcher(Protocol):
    """What runs the processes. Its calls may raise StartupError and RelayError."""

    def nodes(self) -> list[LaunchedNode]: ...

    def coordinators(self) -> Mapping[str, CoordinatorHost]: ...

    def can_overlap(self, goal: Revision) -> bool:
        """Whether a decode node of the goal fits while at least one of the present nodes stays."""

    async def pin(self, goal: Revision, current: Revision) -> dict[str, Any]:
        """Checks and finds all that it can without starting a process. Returns the goal's `pinned`."""

    async def start_successor(self, orders: CoordinatorOrders) -> str:
        """As `CoordinatorHost.start_successor`."""

    async def add_nodes(self, goal: Revision, roles: Sequence[str]) -> list[str]:
        """Starts nodes in this order until one does not fit. Returns their ids."""

    async def remove(self, node_id: str) -> None: ...

    def save(self) -> None:
        """The history has changed."""


class Rollout:
    def __init__(self, launcher: Launcher, history: History, change: Change, goal: Revision) -> None:
        self._launcher = launcher
        self._history = history
        self._change = change
        self._goal = goal
        self._is_undoing = change.state == "undoing"
        self._standing_by: list[CoordinatorHost] = []  # those with a successor that waits for the address

    async def run(self) -> None:
        history, goal, hosts = self._history, self._goal, self._launcher.coordinators()
        running = {name: await host.revision() for name, host in hosts.items()}
        history.serving |= {name: number for name, number in running.items() if number is not None}
        history.is_paused &= None in running.values()
        outdated = {name: host for name, host in hosts.items() if self._is_outdated(name)}
        if history.is_paused or any(history.of_coordinator(name).version != goal.version for name in hosts):
            await self._change_version(outdated)
        elif outdated:
            await self._start_successors(outdated)
            await self._promote(outdated)
        for name, host in hosts.items():
            if name not in outdated:
                await self._update(name, host)
        if self._foreign_nodes():
            await self._remove_foreign_nodes()
        await self._resize()
        await self._until_handed_over()
        await self._replace_nodes()
        for host in hosts.values():
            await host.keep_only(goal.version)

    def say(self, step: str) -> None:
        log.info("%s", step)
        self._change.steps.append(step)
        self._launcher.save()

    async def unless_cancelled(self, work: Awaitable[Any]) -> Any:
        """Only for work that does no harm if it is left half done."""
        task = asyncio.ensure_future(work)
        try:
            await self._until(task.done)
        finally:
            task.cancel()
        return task.result()

    # Coordinators

    def _is_outdated(self, coordinator: str) -> bool:
        running, goal = self._history.of_coordinator(coordinator), self._goal
        restarts = (
            self._change.restarts_coordinators and not self._is_undoing and running.number != goal.number
        )
        return (
            restarts
            or self._history.is_paused
            or running.version != goal.version
            or Needs.NEW_COORDINATORS in needs_between(running, goal)
        )

    async def _start_successors(self, hosts: Mapping[str, CoordinatorHost]) -> None:
        self.say(f"Starting a successor for {_listed(hosts)}.")
        addresses = self._history.versions[self._goal.version].addresses
        for name, host in hosts.items():
            orders = self._history.orders(name, self._goal)
            orders = dataclasses.replace(orders, is_restart=self._is_undoing)
            addresses[name] = await self.unless_cancelled(self._launcher.start_successor(orders))
            self._standing_by.append(host)
            self._launcher.save()

    async def _promote(self, hosts: Mapping[str, CoordinatorHost]) -> None:
        await self._check()
        self._standing_by.clear()
        for name, host in hosts.items():
            # Keys may have been replaced through the old one's API while it stood by.
            await host.call_successor("reconfigure", self._goal.full_values)
            await host.promote()
            self._history.serving[name] = self._goal.number
            self._history.versions[self._goal.version].adapters = self._goal.adapters
            self.say(f"The new {name} takes the requests. The old one finishes its own.")
        self._history.is_paused = False

    async def _update(self, name: str, host: CoordinatorHost) -> None:
        history, goal = self._history, self._goal
        running = history.of_coordinator(name)
        if running.number != goal.number:
            await host.reconfigure(history.orders(name, goal))
            history.serving[name] = goal.number
            self._launcher.save()
        is_retrained = any(running.stamps.get(each) != goal.stamps[each] for each in goal.stamps)
        if goal.adapters != await host.call("adapter_paths") or (goal.adapters and is_retrained):
            await host.call("set_adapters", goal.adapters)
            self.say(f"Adapters on {name}: {_listed(goal.adapters) or 'none'}.")

    async def _until_handed_over(self) -> None:
        for host in self._launcher.coordinators().values():
            await host.until_handed_over()

    # A new version

    async def _change_version(self, hosts: Mapping[str, CoordinatorHost]) -> None:
        history = self._history
        old = next(iter(hosts.values()))
        if history.is_paused:
            await self._pause(hosts)
        elif not self._is_undoing:
            self._change.prefixes = await old.call("prefixes")
        await self._start_successors(hosts)
        try:
            await self._start_first_nodes(hosts, old)
        except (StartupError, RelayError):
            if self._is_undoing and history.is_paused:  # someone must answer, and say what is wrong
                await self._promote(hosts)
            raise
        await self._promote(hosts)

    async def _start_first_nodes(self, hosts: Mapping[str, CoordinatorHost], old: CoordinatorHost) -> None:
        await self._remove([node for node in self._own_nodes() if node.failure])  # of an earlier attempt
        await self._make_room(old)
        if not self._own_nodes():
            if not (self._change.allow_pause or self._is_undoing):
                raise StartupError(NEEDS_PAUSE)
            await self._pause(hosts)
            await self._add_what_fits()
        await self._until(lambda: any(node.ready for node in self._checked(self._own_nodes())))
        for host in hosts.values():
            await host.call_successor("preload", self._change.prefixes)

    async def _pause(self, hosts: Mapping[str, CoordinatorHost]) -> None:
        self._history.is_paused = True
        self.say("Requests wait from now on, until the next nodes have loaded.")
        for host in hosts.values():
            await host.vacate()
        await self._remove_foreign_nodes()

    async def _make_room(self, old: CoordinatorHost) -> None:
        """Drains old nodes for new ones until the new version has at least as large a part of its nodes."""
        old_total = len(self._foreign_nodes())
        while True:
            await self._add_what_fits()
            left = [node for node in self._foreign_nodes() if not (node.failure or node.retired)]
            has_enough = len(self._own_nodes()) * old_total >= len(left) * sum(self._goal.sizes.values())
            if has_enough or len(left) < 2 or self._change.pauses:
                return
            sizes = Counter(node.role for node in left)
            role = "prompt" if sizes["prompt"] >= sizes["decode"] else "decode"
            self.say(f"Draining an old {role} node, to make room.")
            await old.call("scale", {role: sizes[role] - 1})
            await self._until(lambda: not any(node.retired for node in self._foreign_nodes()))

    async def _add_what_fits(self) -> None:
        have = Counter(node.role for node in self._own_nodes())
        # Decode first, since a decode node can serve alone.
        lacking = ([role] * (self._goal.sizes[role] - have[role]) for role in reversed(ROLES))
        roles = [role for pair in itertools.zip_longest(*lacking) for role in pair if role]
        if added := await self._launcher.add_nodes(self._goal, roles):
            await self._until_ready(added)

    async def _remove_foreign_nodes(self) -> None:
        await self._until_handed_over()
        await self._remove(self._foreign_nodes())

    # Nodes of one version

    async def _resize(self) -> None:
        await self._call("until_replaced")  # Ray's supervisor may have restarted in the middle of that
        await self._remove([node for node in self._outdated_nodes() if node.pending or node.failure])
        before = self._own_nodes()
        sizes = Counter(node.role for node in before if not node.failure)
        if all(sizes[role] == self._goal.sizes[role] for role in ROLES):
            return
        await self._until(self._is_settled)
        self.say("Scaling to {prompt} prompt and {decode} decode nodes.".format(**self._goal.sizes))
        await self._call("scale", self._goal.sizes)
        known = {node.id for node in before}
        await self._until_ready([node.id for node in self._own_nodes() if node.id not in known])
        await self._until(lambda: not any(node.retired for node in self._launcher.nodes()))

    async def _replace_nodes(self) -> None:
        while outdated := self._outdated_nodes():
            await self._until(self._is_settled)
            old, known = outdated[0].id, {node.id for node in self._launcher.nodes()}
            self.say(f"Replacing {old}.")
            replacing = asyncio.ensure_future(self._call("replace", old))
            while not (await asyncio.wait([replacing], timeout=_CHECK_SECONDS))[0]:
                if self._change.is_cancelled and not self._is_undoing:  # the coordinator then gives up
                    await self._remove([n for n in self._own_nodes() if n.id not in known and not n.ready])
            if replacing.exception():
                self._check_cancelled()
            self.say(f"{old} is replaced by {replacing.result()}.")

    def _is_settled(self) -> bool:
        """A coordinator that has just restarted would remove a node that it cannot yet drain."""
        waited_for = (node for node in self._own_nodes() if not (node.pending or node.failure))
        abandoned = self._change.goal if self._is_undoing else None
        return all(node.ready or node.revision == abandoned for node in waited_for)

    def _outdated_nodes(self) -> list[LaunchedNode]:
        """A node that changed its role during this change still has its first pool's settings."""

        @functools.cache  # reading the settings for each of many nodes is slow
        def is_outdated(revision: int, first_role: str, role: str) -> bool:
            return needs_new_node(self._history.revisions[revision], self._goal, role, first_role)

        roles = self._change.roles
        return [
            node
            for node in self._own_nodes()
            if is_outdated(node.revision, roles.get(node.id, node.role), node.role)
        ]

    def _own_nodes(self) -> list[LaunchedNode]:
        return [node for node in self._launcher.nodes() if self._is_own(node) and not node.retired]

    def _foreign_nodes(self) -> list[LaunchedNode]:
        return [node for node in self._launcher.nodes() if not self._is_own(node)]

    def _is_own(self, node: LaunchedNode) -> bool:
        return self._history.revisions[node.revision].version == self._goal.version

    async def _remove(self, nodes: Sequence[LaunchedNode]) -> None:
        if nodes:
            self.say(f"Stopping {_listed(node.id for node in nodes)}.")
            await asyncio.gather(*(self._launcher.remove(node.id) for node in nodes))

    async def _until_ready(self, node_ids: Sequence[str]) -> None:
        def are_ready() -> bool:
            nodes = [node for node in self._own_nodes() if node.id in node_ids]
            if len(nodes) < len(node_ids):
                raise StartupError("a new node was stopped while it started.")
            return all(node.ready or node.pending for node in self._checked(nodes))

        if node_ids:
            self.say(f"Starting {_listed(node_ids)}.")
            await self._until(are_ready)

    def _checked(self, nodes: list[LaunchedNode]) -> list[LaunchedNode]:
        if not nodes:
            raise StartupError("there is no room for a decode node with these settings.")
        for node in nodes:
            if node.failure:
                raise StartupError(f"{node.id} did not start: {node.failure}")
        return nodes

    async def _call(self, method: str, *arguments: object) -> Any:
        return await next(iter(self._launcher.coordinators().values())).call(method, *arguments)

    async def _until(self, condition: Callable[[], bool]) -> None:
        await self._check()
        while not condition():
            await asyncio.sleep(_CHECK_SECONDS)
            await self._check()

    async def _check(self) -> None:
        """Nothing restarts a successor, and without it the new nodes would never be ready."""
        self._check_cancelled()
        for host in self._standing_by:
            await host.check_successor()

    def _check_cancelled(self) -> None:
        if self._change.is_cancelled and not self._is_undoing:
            raise StartupError("the change was cancelled.")


def _listed(names: Iterable[str]) -> str:
    return ", ".join(names)
