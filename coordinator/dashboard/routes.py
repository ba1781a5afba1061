"""Serves the page's files, which hold no data and need no key, and the activity, which does."""

from __future__ import annotations

import hashlib
from importlib import resources
from pathlib import PurePath

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from coordinator.dashboard.activity import describe_activity
from coordinator.observability.monitor import Monitor

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# Nothing from elsewhere, nothing inline, no markup made from strings, and no framing by another page.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


def dashboard_routes(monitor: Monitor) -> APIRouter:
    router = APIRouter(include_in_schema=False)  # only the page itself relies on these routes
    folder = resources.files(__package__) / "static"
    files = {
        each.name: each.read_bytes() for each in folder.iterdir() if PurePath(each.name).suffix in _TYPES
    }

    @router.api_route("/", methods=["GET", "HEAD"])
    async def page(request: Request) -> Response:
        return await file("index.html", request)

    @router.get("/dashboard/{name}")
    async def file(name: str, request: Request) -> Response:
        if name not in files:
            raise HTTPException(404)
        headers = {**_HEADERS, "etag": f'"{hashlib.sha256(files[name]).hexdigest()[:32]}"'}
        if request.headers.get("if-none-match") == headers["etag"]:
            return Response(status_code=304, headers=headers)
        return Response(files[name], media_type=_TYPES[PurePath(name).suffix], headers=headers)

    @router.get("/admin/activity")
    async def activity(since: float = 0.0) -> JSONResponse:
        return JSONResponse(await describe_activity(monitor, since))

    return router
