"""Finds a coordinator's gRPC address from whichever of its addresses the user has."""

from __future__ import annotations

import urllib.parse

from kvrelay.admin_client import AdminClient
from kvrelay.api.errors import invalid, shown
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.rpc import join_address

DEFAULT_URL = "http://127.0.0.1:8000"

_HEALTH_SECONDS = 10


class Endpoint:
    def __init__(self, url: str) -> None:
        try:
            self.url = url.strip()
            parts = urllib.parse.urlsplit(self.url if "://" in self.url else f"//{self.url}")
            self._scheme, self._host, self._port = parts.scheme, parts.hostname or "", parts.port or 0
            usable = self._host and (self._scheme == "http" or (self._scheme in ("", "grpc") and self._port))
        except (AttributeError, TypeError, ValueError):
            usable = False
        if not usable:
            raise invalid(
                f"the URL is {shown(url)}. Give http://HOST:PORT, grpc://HOST:GRPC_PORT or HOST:PORT.", "url"
            )

    def grpc_address(self) -> str:
        """Blocks while it asks the HTTP port. A bare HOST:PORT may be either port."""
        if self._scheme == "grpc":
            return join_address(self._host, self._port)
        try:
            port = AdminClient(self.url).call("GET", "/health", timeout=_HEALTH_SECONDS).get("grpc_port")
        except RelayError:
            port = None if self._scheme else self._port
        if not isinstance(port, int):
            raise RelayError(
                Reason.NOT_SERVING,
                f"no kvrelay coordinator answers HTTP at {self.url}. "
                "Start one with `kvrelay serve`, or change the URL. For a gRPC port, write grpc://HOST:PORT.",
            )
        return join_address(self._host, port)
