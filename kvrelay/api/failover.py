"""Finds each coordinator's gRPC address, and decides where a call goes and whether it is tried again."""

from __future__ import annotations

import os
import threading
import time
import urllib.parse
from collections.abc import Sequence
from concurrent.futures import Future

import grpc

from kvrelay.api.admin_client import AdminClient, none_serves
from kvrelay.api.errors import call_error, invalid, is_from_coordinator, shown
from kvrelay_common.client_access import ClientAccess, FilePath
from kvrelay_common.rpc import join_address
from kvrelay_proto.errors import Reason, RelayError, StartupError

DEFAULT_URL = "http://127.0.0.1:8000"

# One URL, several with commas between them, or a list.
Urls = str | Sequence[str]

# A call fails after it has tried every coordinator this often without receiving a token.
ROUNDS = 3
# The pause after each round is a channel's longest reconnect back-off.
ROUND_PAUSE_SECONDS = 1.0
_HEALTH_SECONDS = 10


def read_access(api_key: str | None, admin_key: str | None, ssl_ca_certs: FilePath | None) -> ClientAccess:
    if not isinstance(ssl_ca_certs, str | os.PathLike | None):
        raise invalid("ssl_ca_certs must be the path of a PEM file.", "ssl_ca_certs")
    try:
        return ClientAccess.resolve(api_key, admin_key, ssl_ca_certs)
    except StartupError as error:
        raise invalid(str(error)) from None


class CoordinatorAddress:
    """One URL, and its gRPC address. Calls that need the address at the same time share one look-up."""

    def __init__(self, url: str, access: ClientAccess | None = None) -> None:
        self._access = access or read_access(None, None, None)
        try:
            self.url = url.strip()
            parts = urllib.parse.urlsplit(self.url if "://" in self.url else f"//{self.url}")
            self._scheme, self._host, self._port = parts.scheme, parts.hostname or "", parts.port or 0
            usable = self._host and (
                self._scheme in ("http", "https") or (self._scheme in ("", "grpc", "grpcs") and self._port)
            )
        except (AttributeError, TypeError, ValueError):
            usable = False
        if not usable:
            raise invalid(
                f"the URL is {shown(url)}. Give http://HOST:PORT, grpc://HOST:GRPC_PORT or HOST:PORT, "
                "or for TLS https:// or grpcs://.",
                "url",
            )
        is_secure = self._scheme in ("https", "grpcs") if self._scheme else bool(self._access.ca_file)
        try:
            self.credentials = self._access.credentials(is_secure)
        except StartupError as error:
            raise invalid(str(error), "ssl_ca_certs") from None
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
            lookup.set_result(self._find_address())
        except Exception as error:
            lookup.set_exception(error)

    def _find_address(self) -> str:
        """Blocks while it asks the HTTP port. A bare HOST:PORT may be either port."""
        if self._scheme in ("grpc", "grpcs"):
            return join_address(self._host, self._port)
        try:
            port = (
                AdminClient(self.url, self._access)
                .call("GET", "/health", timeout=_HEALTH_SECONDS)
                .get("grpc_port")
            )
        except RelayError as error:
            if error.reason is Reason.UNAUTHENTICATED:
                raise
            port = None if self._scheme else self._port
        if not isinstance(port, int):
            raise RelayError(
                Reason.NOT_SERVING,
                f"no kvrelay coordinator answers HTTP at {self.url}. "
                "Start one with `kvrelay serve`, or change the URL. For a gRPC port, write grpc://HOST:PORT. "
                "One with TLS needs https:// or grpcs://.",
            )
        return join_address(self._host, port)


class Coordinators:
    """A client's coordinators. Calls go to the same one until it fails."""

    def __init__(self, urls: Urls, access: ClientAccess | None = None) -> None:
        given = urls.split(",") if isinstance(urls, str) else urls
        if isinstance(given, list | tuple) and not given:
            raise invalid(f"the URL is {shown(urls)}. Give at least one coordinator's.", "url")
        self.all = [
            CoordinatorAddress(url, access)
            for url in (given if isinstance(given, list | tuple) else [str(urls)])
        ]
        self.preferred = self.all[0]

    def preferred_first(self) -> list[CoordinatorAddress]:
        place = self.all.index(self.preferred)
        return self.all[place:] + self.all[:place]


class Tries:
    """The coordinators that one call tries, in order. With `only`, it makes one try at that coordinator."""

    def __init__(
        self, coordinators: Coordinators, timeout: float | None = None, only: CoordinatorAddress | None = None
    ) -> None:
        self._coordinators = coordinators
        self._order = [only] if only else coordinators.preferred_first()
        self._timeout = timeout
        self._started_at = time.monotonic()
        self._failures = 0
        self._errors_in_a_row: list[RelayError] = []

    @property
    def coordinator(self) -> CoordinatorAddress:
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
        self._errors_in_a_row.clear()

    def move_on(self, failure: grpc.RpcError | RelayError, address: str) -> float:
        """Returns the seconds to wait before the next try, or raises the error that ends the call."""
        coordinators, count = self._coordinators, len(self._order)
        error = failure if isinstance(failure, RelayError) else call_error(failure, address)
        if count == 1 or not self._another_may_serve(failure, error):
            raise error from None
        failed = self.coordinator
        failed.forget_address()
        self._failures += 1
        if coordinators.preferred is failed:
            coordinators.preferred = self.coordinator
        self._errors_in_a_row.append(error)
        if len(self._errors_in_a_row) >= ROUNDS * count:
            raise none_serves(self._errors_in_a_row[-count:]) from None
        pause = 0.0 if len(self._errors_in_a_row) % count else ROUND_PAUSE_SECONDS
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
