"""Calls a coordinator's HTTP routes for operators."""

from __future__ import annotations

import http.client
import json
import ssl
import urllib.parse
from typing import Any

from kvrelay.client_access import ClientAccess
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.tls import trusting

# A drain, a new node, or a long prefix on a CPU, can take minutes.
SLOW_CALL_SECONDS = 3600


class AdminClient:
    def __init__(self, url: str, access: ClientAccess | None = None) -> None:
        self._access = access or ClientAccess.resolve()
        scheme = "https" if self._access.ca_file else "http"
        self.url = url if "://" in url else f"{scheme}://{url}"

    def status(self) -> dict[str, Any]:
        return self.call("GET", "/admin/status")

    def call(self, method: str, path: str, body: object = None, timeout: float = 30) -> dict[str, Any]:
        """Raises RelayError for a refusal, and for anything that is not a coordinator's answer."""
        try:
            parts = urllib.parse.urlsplit(self.url)
            connection = self._connection(parts, timeout)
            headers = {"Content-Type": "application/json"}
            if key := self._access.key_for_path(path):
                headers["Authorization"] = f"Bearer {key}"
            try:
                content = None if body is None else json.dumps(body)
                root = parts.path.rstrip("/").removesuffix("/v1")  # an OpenAI base URL will do
                connection.request(method, root + path, content, headers)
                answer: dict[str, Any] = dict(json.load(connection.getresponse()))
            finally:
                connection.close()
        except ssl.SSLCertVerificationError as error:
            raise RelayError(
                Reason.UNAUTHENTICATED,
                f"the certificate at {self.url} is not trusted: {error.verify_message.rstrip('.')}. "
                "Give its CA with --ssl-ca-certs or KVRELAY_SSL_CA_CERTS, and use a name that it lists.",
            ) from None
        except (OSError, ValueError, TypeError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or (
                "timed out" if isinstance(error, TimeoutError) else ""
            )
            raise RelayError(
                Reason.NOT_SERVING,
                f"no kvrelay coordinator answers HTTP at {self.url}{f' ({cause})' if cause else ''}. "
                "Start one with `kvrelay serve`, or change --url. One with TLS needs https://.",
            ) from None
        if isinstance(failure := answer.get("error"), dict):
            raise RelayError(Reason.named(failure.get("reason")), str(failure.get("message")))
        return answer

    def _connection(self, parts: urllib.parse.SplitResult, timeout: float) -> http.client.HTTPConnection:
        host = parts.hostname or ""
        if parts.scheme == "https":
            context = trusting(self._access.ca_file, "--ssl-ca-certs")
            return http.client.HTTPSConnection(host, parts.port, timeout=timeout, context=context)
        if parts.scheme != "http":
            raise ValueError(parts.scheme)
        return http.client.HTTPConnection(host, parts.port, timeout=timeout)
