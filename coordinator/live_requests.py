"""The live requests of all front ends. It is kept beside the dispatcher, so that they all agree."""

from __future__ import annotations

import random
import secrets
from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol

from coordinator.bad_input import quoted
from coordinator.job import Origin
from coordinator.team_limits import TeamLimits
from kvrelay_proto.errors import Reason, RelayError

# Ends a request of one front end, by its number. Returns whether it had not ended yet.
Cancel = Callable[[int], Awaitable[bool]]


class Opening(NamedTuple):
    """A request that has arrived, and has not been tokenized yet."""

    origin: Origin
    # Each caller has its own ids, so none can find or cancel another's.
    caller: str
    # If the id is taken, the request gets a longer one and is not refused.
    may_rename: bool
    prompts: int
    priority: int = 0


class Opened(NamedTuple):
    request_id: str
    # One for each prompt, for a request that gives none.
    seeds: list[int]


class RequestDirectory(Protocol):
    """LiveRequests, as a front end sees it."""

    async def open(self, opening: Opening, cancel: Cancel) -> Opened:
        """Raises at a limit, or DUPLICATE_REQUEST. `close` must follow, whether or not this returns."""

    def close(self, origin: Origin, outcome: str) -> None: ...

    async def cancel_own(self, caller: str, request_id: str) -> bool: ...


class LiveRequest(NamedTuple):
    origin: Origin
    caller: str
    cancel: Cancel


class LiveRequests:
    def __init__(
        self,
        seed: int | None = None,
        on_end: Callable[[Origin, str], object] = lambda origin, outcome: None,
        limits: TeamLimits | None = None,
    ) -> None:
        """`on_end` is told the outcome of each request, refused ones too."""
        self.by_number: dict[int, LiveRequest] = {}
        self._by_id: dict[tuple[str, str], LiveRequest] = {}
        self._seeds = random.Random(seed)
        self._on_end = on_end
        self._limits = limits or TeamLimits()

    def add(self, opening: Opening, cancel: Cancel) -> Opened:
        origin, caller = opening.origin, opening.caller
        if (caller, origin.request_id) in self._by_id:
            if not opening.may_rename:
                raise RelayError(
                    Reason.DUPLICATE_REQUEST,
                    f"a live request has the id {quoted(origin.request_id)}. "
                    "Choose another, or leave it empty.",
                    "request_id",
                )
            origin = origin._replace(request_id=f"{origin.request_id}-{secrets.token_hex(8)}")
        self._limits.open(origin, opening.prompts, opening.priority)
        request = LiveRequest(origin, caller, cancel)
        self.by_number[origin.number] = self._by_id[caller, origin.request_id] = request
        return Opened(origin.request_id, [self._seeds.getrandbits(64) for _ in range(opening.prompts)])

    async def open(self, opening: Opening, cancel: Cancel) -> Opened:
        return self.add(opening, cancel)

    def close(self, origin: Origin, outcome: str) -> None:
        if request := self.by_number.pop(origin.number, None):
            del self._by_id[request.caller, request.origin.request_id]
        self._limits.close(origin)
        self._on_end(origin, outcome)

    async def cancel_own(self, caller: str, request_id: str) -> bool:
        if request := self._by_id.get((caller, request_id)):
            await request.cancel(request.origin.number)
        return request is not None
