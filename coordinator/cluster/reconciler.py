"""Keeps what a node holds equal to what the coordinator wants of it, whatever messages are lost.

Completions go out in batches until the node has heard them. While the node has work, it is also asked
for an inventory now and then, which shows its orphaned requests and any lost calls.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass

from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import node_pb2

INVENTORY_SECONDS = 2.0
_RETRY_SECONDS = 0.1
# How long to wait for an inventory before asking for another.
_PATIENCE_SECONDS = 60.0

TicketKey = tuple[int, int]  # the request id and the attempt


@dataclass(slots=True)
class _Wanted:
    on_missing: Callable[[], None]
    calls: int = 0  # that have not been answered
    # The last inventory lacked it, and no call has begun or ended since.
    is_suspect: bool = False


class Reconciler:
    def __init__(self, send: Callable[[node_pb2.ReconcileRequest], Awaitable[object]]) -> None:
        self._send = send
        self._wanted: dict[TicketKey, _Wanted] = {}
        self._completions: list[node_pb2.Completion] = []
        self._node_is_busy = False
        self._inventory_due = 0.0
        self._awaited_until = 0.0
        self._has_asked = False  # since the last inventory came
        self._has_work = asyncio.Event()
        self._clock = asyncio.get_running_loop().time

    def want(self, key: TicketKey, on_missing: Callable[[], None]) -> None:
        """Call before the node hears of the ticket."""
        if not self._needs_inventory:
            self._inventory_due = self._clock() + INVENTORY_SECONDS
            self._has_work.set()
        self._wanted.setdefault(key, _Wanted(on_missing))

    @contextlib.contextmanager
    def calling(self, key: TicketKey) -> Iterator[None]:
        wanted = self._wanted[key]
        wanted.calls, wanted.is_suspect = wanted.calls + 1, False
        try:
            yield
        finally:
            wanted.calls, wanted.is_suspect = wanted.calls - 1, False

    def forget(self, key: TicketKey) -> None:
        """Drops a ticket that the node has ended by itself."""
        self._wanted.pop(key, None)

    def complete(self, key: TicketKey, choice: int | None = None) -> None:
        """Has the node end the request, or one choice of it. Nobody waits for that."""
        if choice is None:
            self.forget(key)
        self._completions.append(node_pb2.Completion(request_id=key[0], attempt=key[1], choice=choice))
        self._has_work.set()

    def take_load(self, load: node_pb2.NodeLoad) -> None:
        was_needed = self._needs_inventory
        self._node_is_busy = bool(load.running or load.waiting or load.blocks.in_use)
        if self._node_is_busy and not was_needed:
            self._has_work.set()

    def take_inventory(self, inventory: node_pb2.Inventory) -> None:
        """A ticket counts as missing only in a second inventory, since a reply may be on its way.

        The second must have been asked for after the first was read. A busy coordinator reads a node's
        stream late, and both could otherwise be older than the ticket.
        """
        is_fresh, self._has_asked, self._awaited_until = self._has_asked, False, 0.0
        self._inventory_due = self._clock() + INVENTORY_SECONDS
        listed = {(entry.request_id, entry.attempt): entry for entry in inventory.tickets}
        for key in listed.keys() - self._wanted.keys():
            self.complete(key)
        missing = []
        for key, wanted in self._wanted.items():
            is_absent = key not in listed or listed[key].calls < wanted.calls
            if is_absent and wanted.is_suspect and is_fresh:
                missing.append(wanted)
            wanted.is_suspect = is_absent
        for wanted in missing:
            wanted.on_missing()

    async def run(self) -> None:
        """Runs for as long as the node is attached. An idle node gets no calls."""
        loop = asyncio.get_running_loop()
        while True:
            self._has_work.clear()
            is_due = self._needs_inventory and self._clock() >= self._inventory_due
            if self._completions or is_due:
                await self._call(is_due)
                continue
            timer = loop.call_at(self._inventory_due, self._has_work.set) if self._needs_inventory else None
            await self._has_work.wait()
            if timer:
                timer.cancel()

    @property
    def _needs_inventory(self) -> bool:
        return bool(self._wanted) or self._node_is_busy

    async def _call(self, is_due: bool) -> None:
        """Any call renews the node's reservations."""
        now = self._clock()
        if is_due:
            self._inventory_due = now + INVENTORY_SECONDS
        if asks_inventory := is_due and now >= self._awaited_until:
            self._has_asked, self._awaited_until = True, now + _PATIENCE_SECONDS
        count = len(self._completions)
        try:
            await self._send(
                node_pb2.ReconcileRequest(completions=self._completions, inventory=asks_inventory)
            )
            del self._completions[:count]
        except RelayError:
            if asks_inventory:
                self._awaited_until = 0.0
            await asyncio.sleep(_RETRY_SECONDS)
