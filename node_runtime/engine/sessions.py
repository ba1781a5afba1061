"""The record of owners and their requests that every back end keeps."""

from __future__ import annotations

import abc

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2
from node_runtime.engine.request import Request, Session, completed_error
from node_runtime.engine.request_trace import RequestTrace

# Twice what one coordinator can send.
MAX_WAITING = 8192


class SessionManager(abc.ABC):
    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.draining = False
        self._owners: dict[int, Session] = {}

    @abc.abstractmethod
    def end(self, request: Request, failure: RelayError | None = None) -> None:
        """Frees all that the request holds, at whatever stage it is."""

    def detach(self, owner: Session) -> None:
        if self._owners.get(owner.epoch) is owner:
            del self._owners[owner.epoch]
        for request in list(owner.requests.values()):
            self.end(request)
        while owner.on_detach:
            owner.on_detach.pop()()
        owner.events.close()

    def expire_reservations(self, elapsed: float, limit: float) -> None:
        """Call on a timer. A manual client's reservations come out of its own quota, so they last."""
        for owner in self.owners:
            for request in [] if owner.quota else list(owner.requests.values()):
                if request.unrenewed_seconds is None:
                    continue
                is_in_use = (request.id, request.attempt) in owner.calls
                request.unrenewed_seconds = 0.0 if is_in_use else request.unrenewed_seconds + elapsed
                if request.unrenewed_seconds > limit:
                    message = f"the reservation for request {request.id} went unused for {limit:g} s."
                    self.end(request, RelayError(Reason.LEASE_ENDED, message))

    @property
    def owners(self) -> list[Session]:
        return list(self._owners.values())

    @property
    def manual_owners(self) -> dict[int, Session]:
        return {each.cluster_id: each for each in self._owners.values() if each.cluster_id is not None}

    def owner(self, owner_epoch: int) -> Session:
        if owner_epoch not in self._owners:
            raise RelayError(Reason.STALE_EPOCH, f"owner {owner_epoch} is not attached. Call Attach first.")
        return self._owners[owner_epoch]

    def find(self, ticket: node_pb2.Ticket) -> Request | None:
        self._check_epoch(ticket.node_epoch)
        return self.owner(ticket.owner).find(ticket.request_id, ticket.attempt)

    def _new_owner(self, owner_epoch: int, node_epoch: int) -> Session:
        """Ends the caller's earlier attachment. The new one is not listed yet."""
        self._check_epoch(node_epoch)
        if self.draining:
            raise RelayError(Reason.NOT_SERVING, "the node is draining. Use another.")
        if not owner_epoch:
            raise RelayError(Reason.BAD_REQUEST, "owner is 0. Give a random 64-bit number.")
        if owner_epoch in self._owners:
            self.detach(self._owners[owner_epoch])
        return Session(owner_epoch)

    def _new_request(self, ticket: node_pb2.Ticket) -> Request:
        """Lists a new attempt, in place of any earlier one."""
        if self.find(ticket):
            raise RelayError(
                Reason.DUPLICATE_REQUEST, f"request {ticket.request_id} is live here already. Use a new id."
            )
        owner = self.owner(ticket.owner)
        earlier = owner.requests.get(ticket.request_id)
        if owner.is_completed(ticket.request_id, ticket.attempt) or (
            earlier and earlier.attempt > ticket.attempt
        ):
            raise completed_error(ticket.request_id)
        if earlier:
            self.end(earlier)
        request = Request(owner, ticket.request_id, ticket.attempt, RequestTrace(ticket))
        owner.requests[ticket.request_id] = request
        return request

    def _check_epoch(self, node_epoch: int) -> None:
        if node_epoch != self.epoch:
            raise RelayError(
                Reason.STALE_EPOCH, "the node has restarted since that epoch. Call Describe for the new one."
            )


def overloaded_error() -> RelayError:
    return RelayError(Reason.OVERLOADED, f"{MAX_WAITING} requests wait at the node. Try again later.")
