"""Assembles the HTTP application."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Sequence

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.responses import JSONResponse

from coordinator.access import Access
from coordinator.bad_input import quoted
from coordinator.frontend.http import reply_schemas
from coordinator.frontend.http.anthropic.routes import anthropic_routes
from coordinator.frontend.http.auth import AuthMiddleware
from coordinator.frontend.http.cors import InferenceCorsMiddleware
from coordinator.frontend.http.errors import ErrorResponse, validation_error
from coordinator.frontend.http.middleware import RequestMiddleware
from coordinator.frontend.http.openai.routes import OpenAIRoutes
from coordinator.frontend.http.openapi import JsonRoute, openapi_document
from coordinator.frontend.http.response import Responder
from coordinator.frontend.http.responses.routes import responses_routes
from coordinator.frontend.request_processor import RequestProcessor
from kvrelay_proto import RELEASE
from kvrelay_proto.errors import Reason, RelayError

_REASON_OF_STATUS = {408: Reason.TIMED_OUT, 413: Reason.TOO_LARGE, 429: Reason.OVERLOADED}


def create_app(processor: RequestProcessor) -> FastAPI:
    """Routes that are added later get request ids, the body limit and OpenAI's errors too."""
    # FastAPI's own documentation pages load their scripts from another site.
    app = FastAPI(title="kvrelay", openapi_url=None)
    responder = Responder(processor)
    # It is made at the first call, when every route has been added.
    document = functools.cache(lambda: JSONResponse(openapi_document(app)).body)

    async def describe_api(request: Request) -> Response:
        """Gives this document."""
        return Response(await asyncio.to_thread(document), media_type="application/json")

    async def get_version(request: Request) -> Response:
        """Gives kvrelay's release."""
        return JSONResponse({"version": RELEASE})

    app.router.routes += [
        *OpenAIRoutes(responder).routes(),
        *responses_routes(responder),
        *anthropic_routes(responder),
        JsonRoute("/version", get_version, None, reply_schemas.Version),
        JsonRoute("/openapi.json", describe_api, None, reply_schemas.OpenAPIDocument),
    ]
    app.add_middleware(RequestMiddleware)

    @app.exception_handler(RelayError)
    async def refuse(request: Request, error: RelayError) -> Response:
        return ErrorResponse(error)

    @app.exception_handler(RequestValidationError)
    async def refuse_invalid(request: Request, error: RequestValidationError) -> Response:
        return ErrorResponse(validation_error(error.errors()))

    @app.exception_handler(HTTPException)
    async def refuse_http(request: Request, error: HTTPException) -> Response:
        reason = _REASON_OF_STATUS.get(error.status_code, Reason.BAD_REQUEST)
        message = str(error.detail)
        if error.status_code in (404, 405):
            message = f"{message}: {request.method} {quoted(request.scope['path'])}."
        return ErrorResponse(RelayError(reason, message), error.status_code, error.headers)

    return app


def guard(app: FastAPI, access: Access, allowed_origins: Sequence[str]) -> None:
    app.user_middleware.append(Middleware(AuthMiddleware, access))  # last, so that refusals have ids
    if allowed_origins:  # first, so that a page can read refusals too
        app.add_middleware(InferenceCorsMiddleware, allowed_origins)
