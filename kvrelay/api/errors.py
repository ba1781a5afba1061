"""The errors that the Python API raises."""

from __future__ import annotations

import contextlib
import reprlib
from collections.abc import Iterator

import grpc

from kvrelay_proto.errors import REASON_METADATA, Reason, RelayError

_CALLERS_FAULTS = (
    Reason.BAD_REQUEST,
    Reason.TOO_LONG,
    Reason.TOO_LARGE,
    Reason.UNKNOWN_MODEL,
    Reason.UNKNOWN_PREFIX,
    Reason.PREFIX_EXISTS,
    Reason.DUPLICATE_REQUEST,
)


class InvalidInputError(RelayError, ValueError):
    """The caller's input is at fault, so the same call would fail again."""


def invalid(message: str, field: str | None = None) -> InvalidInputError:
    return InvalidInputError(Reason.BAD_REQUEST, message, field)


def shown(value: object) -> str:
    """A user's value, short enough for a message."""
    return reprlib.repr(value)


def closed_error() -> RelayError:
    return RelayError(Reason.NOT_SERVING, "this connection to the cluster was closed. Make a new one.")


@contextlib.contextmanager
def call_errors(address: str) -> Iterator[None]:
    """Raises a failed call's status as a RelayError, or as an InvalidInputError where that fits."""
    try:
        yield
    except grpc.RpcError as failure:
        error = RelayError.from_rpc(failure)
        if error.reason in _CALLERS_FAULTS:
            raise InvalidInputError(error.reason, error.message) from None
        from_coordinator = any(item[0] == REASON_METADATA for item in failure.trailing_metadata() or ())  # type: ignore[index]
        if error.reason is Reason.NOT_SERVING and not from_coordinator:
            cause = error.message.rpartition(": ")[2]
            raise RelayError(
                Reason.NOT_SERVING,
                f"no kvrelay coordinator answers gRPC at {address} ({cause}). "
                "Start one with `kvrelay serve`, or change the URL.",
            ) from None
        raise error from None
