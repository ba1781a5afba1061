"""The clients that are attached to a node, and their requests. Every backend keeps them the same way.

A session is one Attach call, by a coordinator or a manual client. Its id is the wire's `owner` field.
When a session ends, so do its requests.
"""

from __future__ import annotations

import abc
import asyncio
import contextlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from kvrelay_proto.epochs import new_epoch
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2
from node_runtime.engine.events import EventQueue
from node_runtime.engine.request_trace import RequestTrace
from node_runtime.kv_cache.lease import Lease
from node_runtime.scheduler.quota import Quota
from node_runtime.scheduler.sequence import Sequence

T = TypeVar("T")

# Twice what one coordinator can send.
MAX_WAITING = 8192
# A CompleteRequest may arrive just before the call that starts its request, so the latest are remembered.
_REMEMBERED_COMPLETIONS = 8192


@dataclass(eq=False, slots=True)
class Request:
    """One attempt at a request on this node, and everything that it holds here."""

    session: Session
    id: int
    attempt: int
    trace: RequestTrace
    sequences: list[Sequence] = field(default_factory=list)
    lease: Lease | None = None
    prompt_digest: bytes = b""
    lent_prompt: node_pb2.Prompt | None = None  # kept for FindPrompt, if the session is manual
    stepped: asyncio.Future[tuple[int, bytes] | RelayError] | None = None  # its last manual step
    ended: bool = False
    refusal: RelayError | None = None  # what a call that is waiting for it is told, if the node has ended it
    # While it is only a reservation: the time since its session last used or renewed it.
    unrenewed_seconds: float | None = None
    # Set when its staging, its lease or `ended` may have changed.
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    tasks: set[asyncio.Task[Any]] = field(default_factory=set)

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Awaits `work`, which is cancelled if the request ends first."""
        task = asyncio.create_task(work)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())  # the caller may be gone
        self.tasks.add(task)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            self.tasks.discard(task)
        if task.cancelled():
            raise self.ended_error()
        return task.result()

    def ended_error(self) -> RelayError:
        return self.refusal or completed_error(self.id)

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Checks `condition` again each time that `changed` is set."""
        while not condition():
            self.changed.clear()
            await self.changed.wait()


class Session:
    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        # These two are set for a manual client.
        self.quota: Quota | None = None
        self.cluster_id: int | None = None
        self.on_detach: list[Callable[[], object]] = []
        self.events = EventQueue()
        self.requests: dict[int, Request] = {}
        self.calls: Counter[tuple[int, int]] = Counter()  # in progress, by request id and attempt
        self._completed: OrderedDict[int, int] = OrderedDict()  # request id: last attempt

    def find(self, request_id: int, attempt: int) -> Request | None:
        request = self.requests.get(request_id)
        return request if request and request.attempt == attempt else None

    def inventory(self) -> node_pb2.Inventory:
        inventory = node_pb2.Inventory()
        for key in {*self.calls, *((each.id, each.attempt) for each in self.requests.values())}:
            inventory.tickets.add(request_id=key[0], attempt=key[1], calls=self.calls[key])
        return inventory

    def renew_reservations(self) -> None:
        for request in self.requests.values():
            if request.unrenewed_seconds:
                request.unrenewed_seconds = 0.0

    def is_completed(self, request_id: int, attempt: int) -> bool:
        return attempt <= self._completed.get(request_id, -1)

    def remember_completed(self, request_id: int, attempt: int) -> None:
        self._completed[request_id] = max(attempt, self._completed.pop(request_id, 0))
        if len(self._completed) > _REMEMBERED_COMPLETIONS:
            self._completed.popitem(last=False)


class SessionManager(abc.ABC):
    """The base of every backend's engine."""

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.epoch_ended = asyncio.Event()
        self.draining = False
        self._sessions: dict[int, Session] = {}

    @abc.abstractmethod
    def end(self, request: Request, failure: RelayError | None = None) -> None:
        """Frees all that the request holds, at whatever stage it is."""

    @abc.abstractmethod
    def load(self) -> node_pb2.NodeLoad: ...

    @abc.abstractmethod
    def tick(self) -> None:
        """Sends each session a heartbeat."""

    def take_new_epoch(self) -> None:
        """Ends every session, request and lease of the old epoch."""
        self.epoch = new_epoch()
        self.epoch_ended.set()
        self.epoch_ended = asyncio.Event()
        for session in self.sessions:
            self.detach(session)

    @contextlib.contextmanager
    def track_call(self, ticket: node_pb2.Ticket) -> Iterator[None]:
        """Lists a running call in its session's inventory, so that a slow call is not taken as lost."""
        calls, key = self.session(ticket.owner).calls, (ticket.request_id, ticket.attempt)
        calls[key] += 1
        try:
            yield
        finally:
            calls[key] -= 1
            if not calls[key]:
                del calls[key]

    def detach(self, session: Session) -> None:
        if self._sessions.get(session.epoch) is session:
            del self._sessions[session.epoch]
        for request in list(session.requests.values()):
            self.end(request)
        while session.on_detach:
            session.on_detach.pop()()
        session.events.close()

    def expire_reservations(self, elapsed: float, limit: float) -> None:
        """Called on a timer. A manual client's reservations use its own quota, so they never expire."""
        for session in self.sessions:
            for request in [] if session.quota else list(session.requests.values()):
                if request.unrenewed_seconds is None:
                    continue
                is_in_use = (request.id, request.attempt) in session.calls
                request.unrenewed_seconds = 0.0 if is_in_use else request.unrenewed_seconds + elapsed
                if request.unrenewed_seconds > limit:
                    message = f"the reservation for request {request.id} went unused for {limit:g} s."
                    self.end(request, RelayError(Reason.LEASE_ENDED, message))

    @property
    def sessions(self) -> list[Session]:
        return list(self._sessions.values())

    @property
    def manual_sessions(self) -> dict[int, Session]:
        return {each.cluster_id: each for each in self._sessions.values() if each.cluster_id is not None}

    def session(self, session_id: int) -> Session:
        if session_id not in self._sessions:
            raise RelayError(Reason.STALE_EPOCH, f"owner {session_id} is not attached. Call Attach first.")
        return self._sessions[session_id]

    def find(self, ticket: node_pb2.Ticket) -> Request | None:
        self._check_epoch(ticket.node_epoch)
        return self.session(ticket.owner).find(ticket.request_id, ticket.attempt)

    def _new_session(self, session_id: int, node_epoch: int) -> Session:
        """Ends any earlier session with this id. The caller registers the new one."""
        self._check_epoch(node_epoch)
        if self.draining:
            raise RelayError(Reason.NOT_SERVING, "the node is draining. Use another.")
        if not session_id:
            raise RelayError(Reason.BAD_REQUEST, "owner is 0. Give a random 64-bit number.")
        if session_id in self._sessions:
            self.detach(self._sessions[session_id])
        return Session(session_id)

    def _new_request(self, ticket: node_pb2.Ticket) -> Request:
        """Registers a new attempt at a request, and ends any earlier attempt."""
        if self.find(ticket):
            raise RelayError(
                Reason.DUPLICATE_REQUEST, f"request {ticket.request_id} is live here already. Use a new id."
            )
        session = self.session(ticket.owner)
        earlier = session.requests.get(ticket.request_id)
        if session.is_completed(ticket.request_id, ticket.attempt) or (
            earlier and earlier.attempt > ticket.attempt
        ):
            raise completed_error(ticket.request_id)
        if earlier:
            self.end(earlier)
        request = Request(session, ticket.request_id, ticket.attempt, RequestTrace(ticket))
        session.requests[ticket.request_id] = request
        return request

    def _check_epoch(self, node_epoch: int) -> None:
        if node_epoch != self.epoch:
            raise RelayError(
                Reason.STALE_EPOCH, "the node has restarted since that epoch. Call Describe for the new one."
            )


def overloaded_error() -> RelayError:
    return RelayError(Reason.OVERLOADED, f"{MAX_WAITING} requests wait at the node. Try again later.")


def completed_error(request_id: int) -> RelayError:
    return RelayError(
        Reason.REQUEST_CANCELLED, f"request {request_id} has been completed. Use a new id or a later attempt."
    )


def displaced_error(request_id: int) -> RelayError:
    return RelayError(Reason.DISPLACED, f"the room of request {request_id} went to another. Reserve again.")


def over_quota_error() -> RelayError:
    return RelayError(
        Reason.NO_FREE_BLOCKS,
        "the client's quota has no room for this. Complete a request, release a prefix, or ask for more.",
    )
