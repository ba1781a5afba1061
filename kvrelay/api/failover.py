"""Decides which coordinator a call goes to, and whether it is tried again, for both clients."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future

import grpc

from kvrelay.api.admin_client import none_serves
from kvrelay.api.endpoint import Endpoint
from kvrelay.api.errors import call_error, invalid, is_from_coordinator, shown
from kvrelay_common.client_access import ClientAccess
from kvrelay_proto.errors import Reason, RelayError

# One URL, several with commas between them, or a list.
Urls = str | Sequence[str]

# With no progress in between, a call goes round the coordinators this often.
ROUNDS = 3
# As long as a channel may wait before it connects again.
ROUND_PAUSE_SECONDS = 1.0


class Coordinator:
    """One URL, and its gRPC address. Calls that need the address at the same time share one look-up."""

    def __init__(self, url: str, access: ClientAccess | None = None) -> None:
        self._endpoint = Endpoint(url, access)
        self.credentials = self._endpoint.credentials
        self._lookup: Future[str] | None = None
        self._lock = threading.Lock()

    def address(self) -> Future[str]:
        with self._lock:
            if self._lookup is None or (self._lookup.done() and self._lookup.exception()):
                self._lookup = Future()
                self._lookup.set_running_or_notify_cancel()  # so that one waiter cannot cancel it for all
                threading.Thread(
                    target=self._look_up, args=(self._lookup,), name="kvrelay-lookup", daemon=True
                ).start()
            return self._lookup

    def forget_address(self) -> None:
        """It may come back with another gRPC port."""
        with self._lock:
            if self._lookup is not None and self._lookup.done():
                self._lookup = None

    def _look_up(self, lookup: Future[str]) -> None:
        try:
            lookup.set_result(self._endpoint.grpc_address())
        except Exception as error:
            lookup.set_exception(error)


class Coordinators:
    """A client's coordinators. Calls go to the same one until it fails."""

    def __init__(self, urls: Urls, access: ClientAccess | None = None) -> None:
        given = urls.split(",") if isinstance(urls, str) else urls
        if isinstance(given, list | tuple) and not given:
            raise invalid(f"the URL is {shown(urls)}. Give at least one coordinator's.", "url")
        self.all = [
            Coordinator(url, access) for url in (given if isinstance(given, list | tuple) else [str(urls)])
        ]
        self.preferred = self.all[0]
        self.closed = threading.Event()

    def preferred_first(self) -> list[Coordinator]:
        place = self.all.index(self.preferred)
        return self.all[place:] + self.all[:place]


class Tries:
    """One call's way round the coordinators. `only` holds it to one try, there."""

    def __init__(
        self, coordinators: Coordinators, timeout: float | None = None, only: Coordinator | None = None
    ) -> None:
        self._coordinators = coordinators
        self._order = [only] if only else coordinators.preferred_first()
        self._timeout = timeout
        self._started_at = time.monotonic()
        self._failures = 0
        self._fruitless: list[RelayError] = []

    @property
    def coordinator(self) -> Coordinator:
        return self._order[self._failures % len(self._order)]

    @property
    def seconds_left(self) -> float | None:
        if self._timeout is None:
            return None
        return max(0.0, self._timeout - (time.monotonic() - self._started_at))

    def timed_out(self) -> RelayError:
        return RelayError(
            Reason.TIMED_OUT, f"no coordinator answered within the timeout of {self._timeout} s."
        )

    def note_progress(self) -> None:
        self._fruitless.clear()

    def move_on(self, failure: grpc.RpcError | RelayError, address: str) -> float:
        """Returns the seconds to wait before the next try, or raises the error that ends the call."""
        coordinators, count = self._coordinators, len(self._order)
        error = failure if isinstance(failure, RelayError) else call_error(failure, address)
        if count == 1 or coordinators.closed.is_set() or not self._another_may_serve(failure, error):
            raise error from None
        failed = self.coordinator
        failed.forget_address()
        self._failures += 1
        if coordinators.preferred is failed:
            coordinators.preferred = self.coordinator
        self._fruitless.append(error)
        if len(self._fruitless) >= ROUNDS * count:
            raise none_serves(self._fruitless[-count:]) from None
        pause = 0.0 if len(self._fruitless) % count else ROUND_PAUSE_SECONDS
        left = self.seconds_left
        return pause if left is None else min(pause, left)

    def _another_may_serve(self, failure: grpc.RpcError | RelayError, error: RelayError) -> bool:
        if error.reason is Reason.REQUEST_CANCELLED:
            # gRPC itself cancels the calls of a server that stops.
            return isinstance(failure, grpc.RpcError) and not is_from_coordinator(failure)
        if error.reason is Reason.DUPLICATE_REQUEST:
            # Back at a coordinator that has not yet noticed the end of the earlier try.
            return self._failures >= len(self._order)
        return error.reason is Reason.NOT_SERVING
