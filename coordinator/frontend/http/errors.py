"""The server's error replies. They have OpenAI's shape, on the admin routes too, but not on Anthropic's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from coordinator import limits
from coordinator.bad_input import bad_request
from kvrelay_proto.errors import Reason, RelayError

# Clients act on these codes of OpenAI's. The other codes are the reasons' names.
_CODES = {
    Reason.TOO_LONG: "context_length_exceeded",
    Reason.UNKNOWN_MODEL: "model_not_found",
    Reason.OVERLOADED: "rate_limit_exceeded",
    Reason.RATE_LIMITED: "rate_limit_exceeded",
}
ANTHROPIC_PREFIX = "/v1/messages"
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_body(error: RelayError, status: int | None = None) -> dict[str, Any]:
    status = status or error.reason.http_status
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return {
        "error": {
            "message": error.message.encode(errors="replace").decode(),
            "type": kind,
            "param": error.field,
            "code": _CODES.get(error.reason, error.reason.name.lower()),
            "reason": error.reason.name,
        }
    }


def anthropic_error_body(
    error: RelayError, request_id: str | None, status: int | None = None
) -> dict[str, Any]:
    status = status or error.reason.http_status
    details = error_body(error, status)["error"]
    del details["code"]
    details["type"] = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    if error.reason is Reason.TOO_LONG:
        # Clients such as Claude Code know this error by Anthropic's opening words.
        details["message"] = f"prompt is too long. {details['message']}"
    if error.field == "thread":
        # The tool runner of Anthropic's client asks for a thread, and goes on without one after this code.
        details["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": details, "request_id": request_id}


class ErrorResponse(Response):
    """Takes the shape of the protocol whose path was called."""

    def __init__(
        self, error: RelayError, status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(status_code=status or error.reason.http_status)
        self._error = error
        self._extra_headers = headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error, status = self._error, self.status_code
        if scope["path"].startswith(ANTHROPIC_PREFIX):
            body = anthropic_error_body(error, scope.get("state", {}).get("request_id"), status)
        else:
            body = error_body(error, status)
        response = JSONResponse(body, status, self._extra_headers)
        if status in (429, 503):
            response.headers["retry-after"] = str(error.retry_after or limits.RETRY_AFTER_SECONDS)
        await response(scope, receive, send)


def internal_error(request_id: str) -> RelayError:
    return RelayError(Reason.INTERNAL_ERROR, f"kvrelay failed. Its log has the cause, under {request_id}.")


def validation_error(problems: Sequence[Mapping[str, Any]]) -> RelayError:
    """The first of pydantic's problems, without the input that it would quote."""
    problem = problems[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in problem["loc"])
    field = "".join(steps).removeprefix(".")
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "model_type":
        message = "Input should be a JSON object"
    return bad_request(f"{field or 'the request body'}: {message}.", field or None)
