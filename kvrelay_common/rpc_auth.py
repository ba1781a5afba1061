"""Refuses gRPC calls that lack their secret, before any of the request is parsed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import grpc

from kvrelay_common.auth import BearerAuth, caller
from kvrelay_proto.errors import REASON_METADATA, RelayError

# Gives the lock on a service, by its full name.
AuthOfService = Callable[[str], BearerAuth | None]

_OPEN_SERVICES = (
    "grpc.health.v1.Health",
    "grpc.reflection.v1.ServerReflection",
    "grpc.reflection.v1alpha.ServerReflection",
)


class AuthInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, auth_of: AuthOfService) -> None:
        self._lock_of = auth_of

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        service = handler_call_details.method.removeprefix("/").rpartition("/")[0]
        lock = None if service in _OPEN_SERVICES else self._lock_of(service)
        offered = dict(handler_call_details.invocation_metadata or ()).get("authorization", "")
        try:
            # gRPC runs the handler in this task, or in one that it starts from here.
            caller.set(lock.admit(offered.encode(errors="replace")) if lock else "")
        except RelayError as error:
            return _refusal(error)
        return await continuation(handler_call_details)


def _refusal(error: RelayError) -> Any:
    async def refuse(requests: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        await context.abort(error.reason.grpc_code, error.message, ((REASON_METADATA, error.reason.name),))

    return grpc.stream_stream_rpc_method_handler(refuse)
