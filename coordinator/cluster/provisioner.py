"""What a coordinator needs of whoever starts its nodes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable


@dataclass(frozen=True, slots=True)
class WantedNode:
    """A node that the provisioner keeps running, or has given up on."""

    id: str
    role: str  # "prompt" or "decode"
    failed: bool = False
    # Why it has failed, or what it waits for, such as a GPU.
    reason: str = ""
    pending: bool = False  # it has no resources yet, and may never get them
    # The pools whose nodes have its parallel layout. Scaling moves it into no other.
    suits: tuple[str, ...] = ("prompt", "decode")


class Provisioner(Protocol):
    """It also tells the registry of nodes that have yet to join or have gone. Calls may raise RelayError.

    One that keeps a node pending until it fits, and does not refuse it, sets `waits_for_room = True`.
    """

    async def wanted(self) -> list[WantedNode]:
        """Oldest first. A node that has been drained or retired is not among them."""

    async def add(self, role: str) -> str:
        """Starts one more node, and returns its id without waiting for it."""

    async def has_room(self, role: str) -> bool:
        """Whether one more node could start now, without another leaving first."""

    async def set_role(self, node_id: str, role: str) -> None:
        """Notes the role in which a node restarts. A node that is not its own is ignored."""

    async def retire(self, node_id: str) -> None:
        """The node is about to drain, and is not to be restarted however it ends."""

    async def remove(self, node_id: str) -> None:
        """Ends a retired node's process if it still runs. Returns when its resources are free."""


@runtime_checkable
class Changes(Protocol):
    """A provisioner that also applies cluster files, and replaces coordinators."""

    is_changing: bool

    async def change(self, action: str, *arguments: object) -> dict[str, Any]:
        """Passes a call of coordinator/admin/changes.py to the launcher, and returns its reply."""
