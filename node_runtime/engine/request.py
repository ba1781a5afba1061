"""Whose each request is. A request lives only as long as its owner stays attached."""

from __future__ import annotations

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1.node_pb2 import Inventory, Prompt
from node_runtime.engine.events import EventQueue
from node_runtime.engine.request_trace import RequestTrace
from node_runtime.kv_cache.lease import Lease
from node_runtime.scheduler.quota import Quota
from node_runtime.scheduler.sequence import Sequence

T = TypeVar("T")

# A completion overtakes its start by moments, so only the latest need be remembered.
_REMEMBERED_COMPLETIONS = 8192


@dataclass(eq=False, slots=True)
class Request:
    """One attempt at a request on this node, and everything that it holds here."""

    owner: Session
    id: int
    attempt: int
    trace: RequestTrace
    sequences: list[Sequence] = field(default_factory=list)
    lease: Lease | None = None
    prompt_digest: bytes = b""
    lent_prompt: Prompt | None = None  # kept for FindPrompt, if the owner is manual
    stepped: asyncio.Future[tuple[int, bytes] | RelayError] | None = None  # its last manual step
    ended: bool = False
    # While it is only a reservation: for how long its owner has shown no interest in it.
    unrenewed_seconds: float | None = None
    # Set when its staging, its lease or `ended` may have changed.
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    tasks: set[asyncio.Task[Any]] = field(default_factory=set)

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Awaits work that is to stop when the request ends."""
        task = asyncio.create_task(work)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())  # the caller may be gone
        self.tasks.add(task)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            self.tasks.discard(task)
        if task.cancelled():
            raise completed_error(self.id)
        return task.result()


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

    def inventory(self) -> Inventory:
        inventory = Inventory()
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


def completed_error(request_id: int) -> RelayError:
    return RelayError(
        Reason.REQUEST_CANCELLED, f"request {request_id} has been completed. Use a new id or a later attempt."
    )


def over_quota_error() -> RelayError:
    return RelayError(
        Reason.NO_FREE_BLOCKS,
        "the client's quota has no room for this. Complete a request, release a prefix, or ask for more.",
    )
