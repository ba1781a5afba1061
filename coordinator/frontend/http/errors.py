"""The server's error replies. Every route uses OpenAI's shape for them, the admin routes too."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from starlette.responses import JSONResponse

from coordinator import limits
from coordinator.bad_input import bad_request
from kvrelay_proto.errors import Reason, RelayError

# Clients act on these codes of OpenAI's. The other codes are the reasons' names.
_CODES = {
    Reason.TOO_LONG: "context_length_exceeded",
    Reason.UNKNOWN_MODEL: "model_not_found",
    Reason.OVERLOADED: "rate_limit_exceeded",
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


def error_response(
    error: RelayError, status: int | None = None, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    status = status or error.reason.http_status
    response = JSONResponse(error_body(error, status), status, headers)
    if status in (429, 503):
        response.headers["retry-after"] = str(limits.RETRY_AFTER_SECONDS)
    return response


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
