"""Calls a coordinator's HTTP routes for operators."""

from __future__ import annotations

import contextlib
import http.client
import json
import ssl
import urllib.parse
from collections.abc import Sequence
from typing import Any

from kvrelay_common.client_access import ClientAccess
from kvrelay_common.rpc import join_address
from kvrelay_common.secret_store import find_secret
from kvrelay_common.tls import trusting
from kvrelay_proto.errors import Reason, RelayError

# A drain, a new node, or a long prefix on a CPU, can take minutes.
SLOW_CALL_SECONDS = 3600
# With several coordinators, one that is silent for this long is passed over.
_PROBE_SECONDS = 5


class AdminClient:
    """`url` may list several coordinators of the same pools, with commas between them."""

    def __init__(self, url: str, access: ClientAccess | None = None) -> None:
        self.access = access or ClientAccess.resolve()
        scheme = "https" if self.access.ca_file else "http"
        listed = [each.strip() for each in url.split(",") if each.strip()]
        if not listed:
            raise RelayError(Reason.BAD_REQUEST, f"--url is {url!r}. Give a coordinator's http://HOST:PORT.")
        self._urls = [each if "://" in each else f"{scheme}://{each}" for each in listed]

    @property
    def url(self) -> str:
        """Of the coordinator that is asked first."""
        return self.urls[0]

    @property
    def urls(self) -> list[str]:
        return [each.rstrip("/").removesuffix("/v1") for each in self._urls]

    def each_coordinator(self) -> list[AdminClient]:
        return [AdminClient(url, self.access) for url in self._urls]

    def operations_key(self) -> str | None:
        return self.access.operations_key(self._address())

    def made_secret(self, name: str) -> str | None:
        return find_secret(self._address(), name)

    def _address(self) -> str:
        self.call("GET", "/health")
        with contextlib.closing(
            self._connection(urllib.parse.urlsplit(self.url), _PROBE_SECONDS)
        ) as connection:
            return _connect(connection)

    def status(self) -> dict[str, Any]:
        return self.call("GET", "/admin/status")

    def call(self, method: str, path: str, body: object = None, timeout: float = 30) -> dict[str, Any]:
        """Raises RelayError for a refusal, and for anything that is not a coordinator's reply.

        A call is sent only once, because it may have taken effect even if no reply comes.
        """
        url = self._urls[0] if len(self._urls) == 1 else self._first_that_answers()
        return self._call_at(url, method, path, body, timeout)

    def _first_that_answers(self) -> str:
        """That one is asked first from then on."""
        failures = []
        for place, url in enumerate(self._urls):
            try:
                self._call_at(url, "GET", "/health", None, _PROBE_SECONDS)
            except RelayError as error:
                failures.append(error)
            else:
                self._urls = self._urls[place:] + self._urls[:place]
                return url
        raise none_serves(failures)

    def _call_at(self, url: str, method: str, path: str, body: object, timeout: float) -> dict[str, Any]:
        try:
            parts = urllib.parse.urlsplit(url)
            connection = self._connection(parts, timeout)
            headers = {"Content-Type": "application/json"}
            try:
                if key := self.access.key_for(path, _connect(connection)):
                    headers["Authorization"] = f"Bearer {key}"
                content = None if body is None else json.dumps(body)
                root = parts.path.rstrip("/").removesuffix("/v1")  # an OpenAI base URL will do
                connection.request(method, root + path, content, headers)
                answer: dict[str, Any] = dict(json.load(connection.getresponse()))
            finally:
                connection.close()
        except ssl.SSLCertVerificationError as error:
            raise RelayError(
                Reason.UNAUTHENTICATED,
                f"the certificate at {url} is not trusted: {error.verify_message.rstrip('.')}. "
                "Give its CA with --ssl-ca-certs or KVRELAY_SSL_CA_CERTS, and use a name that it lists.",
            ) from None
        except (OSError, ValueError, TypeError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or (
                "timed out" if isinstance(error, TimeoutError) else ""
            )
            raise RelayError(
                Reason.NOT_SERVING,
                f"no kvrelay coordinator answers HTTP at {url}{f' ({cause})' if cause else ''}. "
                "Start one with `kvrelay serve`, or change --url. One with TLS needs https://.",
            ) from None
        if isinstance(failure := answer.get("error"), dict):
            raise RelayError(Reason.named(failure.get("reason")), str(failure.get("message")))
        return answer

    def _connection(self, parts: urllib.parse.SplitResult, timeout: float) -> http.client.HTTPConnection:
        host = parts.hostname or ""
        if parts.scheme == "https":
            context = trusting(self.access.ca_file, "--ssl-ca-certs")
            return http.client.HTTPSConnection(host, parts.port, timeout=timeout, context=context)
        if parts.scheme != "http":
            raise ValueError(parts.scheme)
        return http.client.HTTPConnection(host, parts.port, timeout=timeout)


def _connect(connection: http.client.HTTPConnection) -> str:
    """Returns the IP:PORT that answered, since a name may stand for several."""
    connection.connect()
    return join_address(*connection.sock.getpeername()[:2])


def none_serves(errors: Sequence[RelayError]) -> RelayError:
    """`errors` has one for each coordinator."""
    if len(errors) == 1:
        return errors[0]
    causes = "".join(f"\n  {error.message}" for error in errors)
    return RelayError(Reason.NOT_SERVING, f"none of the {len(errors)} coordinators can serve:{causes}")
