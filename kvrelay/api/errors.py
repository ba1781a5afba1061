"""The errors that the Python API raises."""

from __future__ import annotations

import reprlib

import grpc

from kvrelay_common.tls import is_handshake_failure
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


def is_from_coordinator(failure: grpc.RpcError) -> bool:
    """False for a status that gRPC itself made."""
    return any(item[0] == REASON_METADATA for item in failure.trailing_metadata() or ())  # type: ignore[index]


def call_error(failure: grpc.RpcError, address: str) -> RelayError:
    """A failed call's status as a RelayError, or as an InvalidInputError where that fits."""
    error = RelayError.from_rpc(failure)
    if error.reason in _CALLERS_FAULTS:
        return InvalidInputError(error.reason, error.message)
    if error.reason is Reason.NOT_SERVING and not is_from_coordinator(failure):
        if is_handshake_failure(error.message):
            return RelayError(
                Reason.UNAUTHENTICATED,
                f"TLS with {address} failed. Give its CA with --ssl-ca-certs or KVRELAY_SSL_CA_CERTS, and "
                "use a name that its certificate lists. If it has no TLS, write http:// or grpc://.",
            )
        cause = error.message.rpartition(": ")[2]
        return RelayError(
            Reason.NOT_SERVING,
            f"no kvrelay coordinator answers gRPC at {address} ({cause}). "
            "Start one with `kvrelay serve`, or change the URL. One with TLS needs https:// or grpcs://.",
        )
    return error
