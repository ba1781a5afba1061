"""Finds a coordinator's gRPC address from whichever of its addresses the user has."""

from __future__ import annotations

import os
import urllib.parse

from kvrelay.api.admin_client import AdminClient
from kvrelay.api.errors import invalid, shown
from kvrelay_common.client_access import ClientAccess, FilePath
from kvrelay_common.rpc import join_address
from kvrelay_proto.errors import Reason, RelayError, StartupError

DEFAULT_URL = "http://127.0.0.1:8000"

_HEALTH_SECONDS = 10


def read_access(api_key: str | None, admin_key: str | None, ssl_ca_certs: FilePath | None) -> ClientAccess:
    if not isinstance(ssl_ca_certs, str | os.PathLike | None):
        raise invalid("ssl_ca_certs must be the path of a PEM file.", "ssl_ca_certs")
    try:
        return ClientAccess.resolve(api_key, admin_key, ssl_ca_certs)
    except StartupError as error:
        raise invalid(str(error)) from None


class Endpoint:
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

    def grpc_address(self) -> str:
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
