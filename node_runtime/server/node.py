"""What a role's calls work on, and how a role is handed to a node."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from kvrelay_proto.epochs import new_epoch
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import common_pb2, node_pb2
from node_runtime.engine.backend import Backend, PeerLinks
from node_runtime.engine.core import Engine
from node_runtime.kv_transfer.links import Links
from node_runtime.scheduler.policy import Policy

BackendT = TypeVar("BackendT", bound=Backend, covariant=True)
LinksT = TypeVar("LinksT", bound=PeerLinks, covariant=True)
Handler = TypeVar("Handler", bound=Callable[[Any, Any], Awaitable[Any]])


@dataclass(frozen=True, slots=True)
class BaseNode(Generic[BackendT, LinksT]):
    """A node on any back end."""

    info: node_pb2.NodeInfo  # kept up to date by whoever changes what it says
    engine: BackendT
    links: LinksT
    lease_seconds: float

    def drain(self) -> None:
        self.engine.draining = True
        self.engine.tick()  # the sessions hear of it at once

    def take_new_epoch(self) -> None:
        """After being declared dead: all that was begun or lent before means nothing now."""
        self.info.epoch = self.engine.epoch = new_epoch()
        for session in self.engine.sessions:
            self.engine.detach(session)

    def require_role(self, role: common_pb2.Role) -> None:
        """Only new work is checked, so that what has been admitted outlives a change of role."""
        if self.info.role != role:
            name = common_pb2.Role.Name(role).removeprefix("ROLE_").lower()
            raise RelayError(Reason.WRONG_ROLE, f"this is not a {name} node. Send the call to one that is.")


AnyNode = BaseNode[Backend, PeerLinks]


def inventoried(handler: Handler) -> Handler:
    """Lists a running call in its session's inventory, so that a slow call is not taken for a lost one."""

    @functools.wraps(handler)
    async def counted(service: Any, call: Any) -> Any:
        calls = service._engine.session(call.ticket.owner).calls
        key = call.ticket.request_id, call.ticket.attempt
        calls[key] += 1
        try:
            return await handler(service, call)
        finally:
            calls[key] -= 1
            if not calls[key]:
                del calls[key]

    return counted  # type: ignore[return-value]


@dataclass(frozen=True, slots=True)
class Node(BaseNode[Engine, Links]):
    """A node on the native back end."""

    policies: Mapping[common_pb2.Role, Policy]

    def set_role(self, role: common_pb2.Role) -> None:
        if role not in self.policies:
            raise RelayError(Reason.BAD_REQUEST, "the role must be ROLE_PROMPT or ROLE_DECODE.")
        self.info.role = role
        self.engine.take_role(role, self.policies[role])


@dataclass(frozen=True, slots=True)
class Role:
    role: common_pb2.Role
    policy: Policy
    # Makes the object whose methods serve this role's part of the Node service.
    calls: Callable[[Node], object]
