"""The errors that users see, and how each travels over gRPC and HTTP."""

from __future__ import annotations

import enum

import grpc

from kvrelay_proto.v1 import common_pb2

REASON_METADATA = "kvrelay-reason"
RETRY_AFTER_METADATA = "retry-after"

_Code = grpc.StatusCode


class Reason(enum.Enum):
    """`Reason` of common.proto, with the status that each is sent under."""

    INTERNAL_ERROR = common_pb2.INTERNAL_ERROR, _Code.INTERNAL, 500
    BAD_REQUEST = common_pb2.BAD_REQUEST, _Code.INVALID_ARGUMENT, 400
    TOO_LONG = common_pb2.TOO_LONG, _Code.INVALID_ARGUMENT, 400
    UNKNOWN_MODEL = common_pb2.UNKNOWN_MODEL, _Code.NOT_FOUND, 404
    UNKNOWN_PREFIX = common_pb2.UNKNOWN_PREFIX, _Code.NOT_FOUND, 404
    PREFIX_EXISTS = common_pb2.PREFIX_EXISTS, _Code.ALREADY_EXISTS, 409
    DUPLICATE_REQUEST = common_pb2.DUPLICATE_REQUEST, _Code.ALREADY_EXISTS, 409
    OVERLOADED = common_pb2.OVERLOADED, _Code.RESOURCE_EXHAUSTED, 429
    TOO_LARGE = common_pb2.TOO_LARGE, _Code.RESOURCE_EXHAUSTED, 413
    NOT_SERVING = common_pb2.NOT_SERVING, _Code.UNAVAILABLE, 503
    REQUEST_CANCELLED = common_pb2.REQUEST_CANCELLED, _Code.CANCELLED, 499
    TIMED_OUT = common_pb2.TIMED_OUT, _Code.DEADLINE_EXCEEDED, 504
    INCOMPATIBLE = common_pb2.INCOMPATIBLE, _Code.FAILED_PRECONDITION, 409
    STALE_EPOCH = common_pb2.STALE_EPOCH, _Code.FAILED_PRECONDITION, 409
    WRONG_ROLE = common_pb2.WRONG_ROLE, _Code.FAILED_PRECONDITION, 409
    NOT_LINKED = common_pb2.NOT_LINKED, _Code.FAILED_PRECONDITION, 409
    LINK_FAILED = common_pb2.LINK_FAILED, _Code.UNAVAILABLE, 503
    KV_NOT_FOUND = common_pb2.KV_NOT_FOUND, _Code.NOT_FOUND, 404
    LEASE_ENDED = common_pb2.LEASE_ENDED, _Code.ABORTED, 409
    NO_FREE_BLOCKS = common_pb2.NO_FREE_BLOCKS, _Code.RESOURCE_EXHAUSTED, 409
    DUPLICATE_NODE = common_pb2.DUPLICATE_NODE, _Code.ALREADY_EXISTS, 409
    UNKNOWN_NODE = common_pb2.UNKNOWN_NODE, _Code.NOT_FOUND, 404
    UNAUTHENTICATED = common_pb2.UNAUTHENTICATED, _Code.UNAUTHENTICATED, 401
    FORBIDDEN = common_pb2.FORBIDDEN, _Code.PERMISSION_DENIED, 403
    CANNOT_SCALE = common_pb2.CANNOT_SCALE, _Code.FAILED_PRECONDITION, 409
    GAVE_UP = common_pb2.GAVE_UP, _Code.UNAVAILABLE, 503
    NUMERIC_OVERFLOW = common_pb2.NUMERIC_OVERFLOW, _Code.OUT_OF_RANGE, 422
    RATE_LIMITED = common_pb2.RATE_LIMITED, _Code.RESOURCE_EXHAUSTED, 429
    DISPLACED = common_pb2.DISPLACED, _Code.ABORTED, 409

    def __init__(self, number: common_pb2.Reason, grpc_code: grpc.StatusCode, http_status: int) -> None:
        self.number = number
        self.grpc_code = grpc_code
        self.http_status = http_status

    @classmethod
    def named(cls, name: object) -> Reason:
        """A newer peer may send a reason that this release does not know."""
        return cls.__members__.get(str(name), cls.INTERNAL_ERROR)

    @classmethod
    def numbered(cls, number: int) -> Reason:
        return next((reason for reason in cls if reason.number == number), cls.INTERNAL_ERROR)


# For failures that gRPC itself raises, which carry no reason.
_REASON_OF_CODE = {
    _Code.UNAVAILABLE: Reason.NOT_SERVING,
    _Code.INTERNAL: Reason.NOT_SERVING,  # gRPC's code for a connection that broke during a write
    _Code.CANCELLED: Reason.REQUEST_CANCELLED,
    _Code.DEADLINE_EXCEEDED: Reason.TIMED_OUT,
    _Code.RESOURCE_EXHAUSTED: Reason.TOO_LARGE,
    _Code.UNIMPLEMENTED: Reason.INCOMPATIBLE,
    _Code.UNAUTHENTICATED: Reason.UNAUTHENTICATED,
}


class RelayError(Exception):
    """A call failed. The message names the cause and the fix; `field` names the input at fault."""

    def __init__(
        self, reason: Reason, message: str, field: str | None = None, retry_after: int | None = None
    ) -> None:
        """`retry_after` is the number of seconds after which the same call may succeed."""
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.field = field
        self.retry_after = retry_after

    def __reduce__(self) -> tuple[type[RelayError], tuple[Reason, str, str | None, int | None]]:
        return type(self), (self.reason, self.message, self.field, self.retry_after)

    @classmethod
    def from_rpc(cls, error: grpc.RpcError) -> RelayError:
        metadata: dict[str, str] = dict(tuple(error.trailing_metadata() or ()))  # type: ignore[arg-type]
        if REASON_METADATA in metadata:
            seconds = metadata.get(RETRY_AFTER_METADATA, "")
            retry_after = int(seconds) if seconds.isdecimal() else None
            return cls(Reason.named(metadata[REASON_METADATA]), error.details() or "", None, retry_after)
        reason = _REASON_OF_CODE.get(error.code(), Reason.INTERNAL_ERROR)
        return cls(reason, error.details() or error.code().name)


class StartupError(Exception):
    """A process cannot start as it was configured. The message names the limit or the fix."""


class NodeFault(Exception):
    """A node cannot be trusted to go on, and must exit."""
