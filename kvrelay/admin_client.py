"""Calls a coordinator's HTTP routes for operators."""

from __future__ import annotations

import http.client
import json
import urllib.parse
from typing import Any

from kvrelay_proto.errors import Reason, RelayError


class AdminClient:
    def __init__(self, url: str) -> None:
        self.url = url if "://" in url else f"http://{url}"

    def status(self) -> dict[str, Any]:
        return self.call("GET", "/admin/status")

    def call(self, method: str, path: str, body: object = None, timeout: float = 30) -> dict[str, Any]:
        """Raises RelayError for a refusal, and for anything that is not a coordinator's answer."""
        try:
            parts = urllib.parse.urlsplit(self.url)
            kinds = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
            connection = kinds[parts.scheme](parts.hostname or "", parts.port, timeout=timeout)
            try:
                content = None if body is None else json.dumps(body)
                root = parts.path.rstrip("/").removesuffix("/v1")  # an OpenAI base URL will do
                connection.request(method, root + path, content, {"Content-Type": "application/json"})
                answer: dict[str, Any] = dict(json.load(connection.getresponse()))
            finally:
                connection.close()
        except (OSError, ValueError, TypeError, KeyError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or (
                "timed out" if isinstance(error, TimeoutError) else ""
            )
            raise RelayError(
                Reason.NOT_SERVING,
                f"no kvrelay coordinator answers HTTP at {self.url}{f' ({cause})' if cause else ''}. "
                "Start one with `kvrelay serve`, or change --url.",
            ) from None
        if isinstance(failure := answer.get("error"), dict):
            raise RelayError(Reason.named(failure.get("reason")), str(failure.get("message")))
        return answer
