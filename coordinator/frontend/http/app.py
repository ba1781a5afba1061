"""Assembles the HTTP application."""

from __future__ import annotations

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from coordinator.bad_input import quoted
from coordinator.frontend.http.errors import error_response, validation_error
from coordinator.frontend.http.middleware import RequestMiddleware
from coordinator.frontend.http.openai.routes import OpenAIRoutes
from coordinator.frontend.request_processor import RequestProcessor
from kvrelay_proto.errors import Reason, RelayError

_REASON_OF_STATUS = {408: Reason.TIMED_OUT, 413: Reason.TOO_LARGE, 429: Reason.OVERLOADED}


def create_app(processor: RequestProcessor) -> FastAPI:
    """Routes that are added later get request ids, the body limit and OpenAI's errors too."""
    # FastAPI's own documentation pages load their scripts from another site.
    app = FastAPI(title="kvrelay", openapi_url=None)
    app.router.routes.extend(OpenAIRoutes(processor).routes())
    app.add_middleware(RequestMiddleware)

    @app.exception_handler(RelayError)
    async def refuse(request: Request, error: RelayError) -> Response:
        return error_response(error)

    @app.exception_handler(RequestValidationError)
    async def refuse_invalid(request: Request, error: RequestValidationError) -> Response:
        return error_response(validation_error(error.errors()))

    @app.exception_handler(HTTPException)
    async def refuse_http(request: Request, error: HTTPException) -> Response:
        reason = _REASON_OF_STATUS.get(error.status_code, Reason.BAD_REQUEST)
        message = str(error.detail)
        if error.status_code in (404, 405):
            message = f"{message}: {request.method} {quoted(request.scope['path'])}."
        return error_response(RelayError(reason, message), error.status_code, error.headers)

    return app
