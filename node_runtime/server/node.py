"""A running node as its services see it: a backend, and the role in which it admits work."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import common_pb2
from node_runtime.engine.backend import Backend
from node_runtime.scheduler.policy import SchedulingPolicy


@dataclass(frozen=True, slots=True)
class Role:
    role: common_pb2.Role
    policy: SchedulingPolicy
    # Makes the object whose methods serve this role's part of the Node service.
    service: Callable[[Node], object]


class Node:
    def __init__(self, backend: Backend, roles: Sequence[Role]) -> None:
        self.backend = backend
        self.info = backend.info
        self.engine = backend.engine
        self.links = backend.links
        self.on_drain: Callable[[], None] = lambda: None
        self._policies = {each.role: each.policy for each in roles}

    def set_role(self, role: common_pb2.Role) -> None:
        if role not in self._policies:
            raise RelayError(Reason.BAD_REQUEST, "the role must be ROLE_PROMPT or ROLE_DECODE.")
        self.backend.set_role(role, self._policies[role])
        self.info.role = role

    def require_role(self, role: common_pb2.Role) -> None:
        """Only new work is checked, so that admitted work can finish after a change of role."""
        if self.info.role != role:
            name = common_pb2.Role.Name(role).removeprefix("ROLE_").lower()
            raise RelayError(Reason.WRONG_ROLE, f"this is not a {name} node. Send the call to one that is.")

    def drain(self) -> None:
        self.engine.draining = True
        self.engine.tick()  # tells the sessions at once
        self.on_drain()

    def take_new_epoch(self) -> None:
        """Drops all work, after a coordinator has declared the node dead."""
        self.engine.take_new_epoch()
        self.info.epoch = self.engine.epoch
