"""Lets the web pages of --allowed-origins call inference. Operations stay closed to other sites."""

from __future__ import annotations

from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from coordinator.frontend.http.auth import is_inference_path


class InferenceCorsMiddleware(CORSMiddleware):
    def __init__(self, app: ASGIApp, origins: Sequence[str]) -> None:
        exposed = ["x-request-id", "retry-after"]
        super().__init__(app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        if not (is_inference_path(path) or path == "/health"):
            await self.app(scope, receive, send)
            return
        if (origin := Headers(scope=scope).get("origin")) and self.is_allowed_origin(origin):
            scope.setdefault("state", {})["has_allowed_origin"] = True  # for AuthMiddleware
        await super().__call__(scope, receive, send)
