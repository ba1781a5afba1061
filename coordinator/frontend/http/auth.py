"""Checks each HTTP request's key. A cluster with no key refuses calls from other sites' pages instead."""

from __future__ import annotations

import functools
import ipaddress
import urllib.parse

from starlette.types import ASGIApp, Receive, Scope, Send

from coordinator.access import Access, caller
from coordinator.frontend.http.errors import ErrorResponse
from kvrelay_common.auth import BearerAuth
from kvrelay_common.client_access import LORA_PATHS
from kvrelay_proto.errors import Reason, RelayError

# A path that is in none of these lists needs the admin key.
_OPEN_PATHS = ("/health", "/", "/metrics/load")
# The dashboard's files hold no data, and a browser cannot send a key for them.
_OPEN_PREFIX = "/dashboard/"
_INFERENCE_PATHS = ("/tokenize", "/detokenize", "/version", "/openapi.json")
_INFERENCE_PREFIX = "/v1/"


def is_inference_path(path: str) -> bool:
    return (path.startswith(_INFERENCE_PREFIX) and path not in LORA_PATHS) or path in _INFERENCE_PATHS


class AuthMiddleware:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = None if scope["type"] == "lifespan" else self._refusal(scope)
        if error is None:
            await self._app(scope, receive, send)
        else:
            challenge = {"www-authenticate": "Bearer"} if error.reason is Reason.UNAUTHENTICATED else None
            await ErrorResponse(error, headers=challenge)(scope, receive, send)

    def _refusal(self, scope: Scope) -> RelayError | None:
        path, access = scope["path"], self._access
        caller.set("")  # a connection's next request may start from the context of its last
        if path in _OPEN_PATHS or path.startswith(_OPEN_PREFIX):
            return None
        headers = dict(scope["headers"])
        if auth := access.inference if is_inference_path(path) else access.operations:
            try:
                caller.set(_admit(auth, headers))
            except RelayError as error:
                return error
            return None
        is_allowed = scope.get("state", {}).get("has_allowed_origin")
        if not is_allowed and _is_from_another_site(scope.get("method"), headers):
            return RelayError(
                Reason.FORBIDDEN,
                "a web page from another origin may not call a cluster that has no key. "
                "Set --api-key, or list the origin in --allowed-origins.",
            )
        if access.is_local and not _cannot_be_rebound(headers.get(b"host", b"localhost"), access.host):
            return RelayError(
                Reason.FORBIDDEN,
                "the Host header does not name this machine. Use localhost or 127.0.0.1, "
                "or set --api-key to serve under another name.",
            )
        return None


def _admit(auth: BearerAuth, headers: dict[bytes, bytes]) -> str:
    """Anthropic's clients send x-api-key. Some send both headers, with a placeholder in one of them."""
    if key := headers.get(b"x-api-key"):
        try:
            return auth.admit(b"Bearer " + key)
        except RelayError:
            if b"authorization" not in headers:
                raise
    return auth.admit(headers.get(b"authorization"))


def _is_from_another_site(method: str | None, headers: dict[bytes, bytes]) -> bool:
    if (origin := headers.get(b"origin")) is not None:
        return origin.partition(b"://")[2].lower() != headers.get(b"host", b"?").lower()
    if headers.get(b"sec-fetch-site", b"none") in (b"none", b"same-origin"):
        return False
    # Following a link changes nothing, and the page that had the link cannot read the reply.
    return not (method == "GET" and headers.get(b"sec-fetch-dest") == b"document")


@functools.lru_cache(maxsize=64)
def _cannot_be_rebound(host_header: bytes, own_name: str) -> bool:
    """A site can point its own name at 127.0.0.1, and a browser then takes this server for that site."""
    try:
        name = (urllib.parse.urlsplit(f"//{host_header.decode()}").hostname or "").removesuffix(".")
        if name not in ("localhost", own_name.lower()) and not name.endswith(".localhost"):
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
