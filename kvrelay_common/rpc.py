"""gRPC plumbing that every kvrelay server and caller shares."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import os
import re
import socket
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import grpc
import psutil
from google.protobuf import descriptor, message_factory
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvrelay_common.auth import BearerAuth, caller
from kvrelay_common.credentials import Credentials
from kvrelay_common.tracing import caller_traceparent
from kvrelay_proto.errors import REASON_METADATA, RETRY_AFTER_METADATA, Reason, RelayError, StartupError

log = logging.getLogger(__name__)

# When the Inference call that is being served runs out of time, on time.monotonic()'s clock.
call_deadline: ContextVar[float] = ContextVar("call_deadline", default=math.inf)

# Logits and prompt logprobs make replies far larger than gRPC's default of 4 MiB.
UNLIMITED = -1
# Status text travels in a header, and gRPC drops the status if that is over 8 KiB once escaped.
_MAX_STATUS_BYTES = 2000
_PENDING_CALLS = 2**16
_FREE_PORT_TRIES = 8
# A server that shares its port asks each client to connect again this often, give or take a tenth.
_CONNECTION_SECONDS = 5.0

# Gives the authentication that a service needs, by the service's full name.
AuthOfService = Callable[[str], BearerAuth | None]

_OPEN_SERVICES = (
    "grpc.health.v1.Health",
    "grpc.reflection.v1.ServerReflection",
    "grpc.reflection.v1alpha.ServerReflection",
)

# These end a connection whose other end is frozen or cut off, which TCP alone would keep for hours.
_PINGS = (
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
)
CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", UNLIMITED),
    ("grpc.enable_http_proxy", 0),
    # A shared subchannel would hand a restarted peer the back-off of the dead one.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    *_PINGS,
)
_ABANDONED_CALL_SECONDS = 60.0

T = TypeVar("T")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def open_channel(
    address: str, credentials: Credentials | None = None, *, small_replies: bool = False
) -> grpc.aio.Channel:
    """`small_replies` spares the ping with which gRPC measures the link's bandwidth after each reply."""
    options = (*CHANNEL_OPTIONS, ("grpc.http2.bdp_probe", int(not small_replies)))
    return (credentials or Credentials()).channel(grpc.aio, address, options)


def open_blocking_channel(address: str, credentials: Credentials | None = None) -> grpc.Channel:
    return (credentials or Credentials()).channel(grpc, address, CHANNEL_OPTIONS)


@contextlib.contextmanager
def relay_errors() -> Iterator[None]:
    """Raises a failed call's status as a RelayError."""
    try:
        yield
    except grpc.RpcError as error:
        raise RelayError.from_rpc(error) from None
    except grpc.aio.UsageError as error:
        raise RelayError(Reason.NOT_SERVING, f"the connection is closed: {error}") from None


def outlasting_cancellation(call: Awaitable[T]) -> asyncio.Future[T]:
    """For a unary call that its server will soon answer anyway. Cancelling the result leaves it running.

    grpc.aio leaks about a kilobyte for each call that is cancelled in flight. So the call is cancelled only
    if it is still unanswered much later, as when it was lost.
    """
    answer = asyncio.ensure_future(call)
    result: asyncio.Future[T] = answer.get_loop().create_future()

    def pass_on(_: object) -> None:
        error = None if answer.cancelled() else answer.exception()
        if answer.cancelled() or result.done():
            result.cancel()
        elif error:
            result.set_exception(error)
        else:
            result.set_result(answer.result())

    def give_up_later(_: object) -> None:
        if not answer.done():
            timer = answer.get_loop().call_later(_ABANDONED_CALL_SECONDS, answer.cancel)
            answer.add_done_callback(lambda _: timer.cancel())

    answer.add_done_callback(pass_on)
    result.add_done_callback(give_up_later)
    return result


def listen(host: str, port: int, flag: str) -> socket.socket:
    """A listening socket, or an error that names the flag to change."""
    try:
        family, *_, place = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
        both_families = place[0] == "::" and socket.has_dualstack_ipv6()  # as gRPC takes "::"
        return socket.create_server((host, port), family=family, backlog=2048, dualstack_ipv6=both_families)
    except (OSError, OverflowError) as error:
        cause = re.sub(r" \(while attempting.*", "", getattr(error, "strerror", None) or str(error))
        raise StartupError(
            f"cannot listen on {join_address(host, port)}: {cause}. "
            f"Stop what is using the port, or change {flag} or --host."
        ) from None


def reserve_port(host: str, ports: range, flag: str) -> socket.socket:
    """Keeps the first free one of the ports for shared RpcServers, without listening there."""
    for port in ports:
        try:
            with listen(host, port, flag) as trial:
                family, place = trial.family, trial.getsockname()
        except StartupError:
            if len(ports) == 1:
                raise
            continue
        reserved = socket.socket(family)
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        reserved.bind(place)
        # With this option, any program could bind the port while no server listens there.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        return reserved
    raise StartupError(f"no port from {ports[0]} to {ports[-1]} is free on {host}. Widen {flag}.")


def bind_first(
    server: grpc.Server | grpc.aio.Server,
    host: str,
    ports: range,
    flag: str,
    tls: grpc.ServerCredentials | None,
) -> int:
    """Gives the server the first of the ports that is free, and returns it. Port 0 stands for any."""
    # Another process may take a free port before gRPC does.
    for port in [0] * _FREE_PORT_TRIES if ports == range(1) else ports:
        try:
            with listen(host, port, flag) as trial:  # gRPC's own failure does not give the cause
                ip, port = trial.getsockname()[:2]
            address = join_address(host if "%" in host else ip, port)  # the ip lacks an IPv6 zone
            with _without_ipv6(ip, port):
                return server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
        except StartupError as error:
            failure = error
        except RuntimeError:
            failure = StartupError(f"cannot listen on {address}. Change {flag} or --host.")
    if len(ports) > 1:
        raise StartupError(f"no port from {ports[0]} to {ports[-1]} is free on {host}. Widen {flag}.")
    raise failure


def _bind_shared(server: grpc.aio.Server, host: str, port: int, tls: grpc.ServerCredentials | None) -> int:
    ip = str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    address = join_address(host if "%" in host else ip, port)
    try:
        with _without_ipv6(ip, port):
            return server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(f"cannot listen on {address}, which another program has taken.") from None


@contextlib.contextmanager
def _without_ipv6(ip: str, port: int) -> Iterator[None]:
    """gRPC takes 0.0.0.0 to mean IPv6 too, and listens on IPv4 alone only if it finds the IPv6 port taken."""
    with contextlib.ExitStack() as stack:
        if ip == "0.0.0.0":
            with contextlib.suppress(OSError):  # there is no IPv6, or the port is taken there already
                stack.enter_context(socket.create_server(("::", port), family=socket.AF_INET6))
        yield


class RpcServer:
    """A grpc.aio server with health and reflection, whose handlers are plain methods.

    `RunPrompt` is served by `run_prompt(request)`. A handler that streams its replies is also given
    `send`, and one that is sent a stream is given it in place of the request. Any may raise RelayError.
    """

    def __init__(
        self,
        host: str,
        port: int | range,
        flag: str,
        max_request_bytes: int = UNLIMITED,
        *,
        pings: bool = False,
        auth_of: AuthOfService | None = None,
        tls: grpc.ServerCredentials | None = None,
        shared: bool = False,
    ) -> None:
        """With `pings`, the calls of a caller that has been frozen or cut off for 15 s are ended.

        A `shared` server takes a port from `reserve_port`, beside other processes. It is given its part of
        the new connections from this call on, so start it soon.
        """
        self._server = grpc.aio.server(
            interceptors=[AuthInterceptor(auth_of)] if auth_of else None,
            options=(
                ("grpc.max_receive_message_length", max_request_bytes),
                # gRPC's default lets a second server share the port silently.
                ("grpc.so_reuseport", int(shared)),
                ("grpc.http2.max_ping_strikes", 0),
                # Above its default of 1,000, gRPC cancels calls that our own limits would queue or refuse.
                ("grpc.server.max_pending_requests", _PENDING_CALLS),
                ("grpc.server.max_pending_requests_hard_limit", _PENDING_CALLS),
                # By default it also cancels a call that has waited for 30 s, whatever its deadline.
                ("grpc.server_max_unrequested_time_in_server", 24 * 3600),
                *(_PINGS if pings else ()),
                # Stopping a server cancels the calls that have just arrived. This is the only other way to
                # send clients to another process, and it lets their open calls go on.
                *([("grpc.max_connection_age_ms", int(_CONNECTION_SECONDS * 1000))] if shared else ()),
            ),
        )
        ports = range(port, port + 1) if isinstance(port, int) else port
        if shared:
            self.port = _bind_shared(self._server, host, ports[0], tls)
        else:
            self.port = bind_first(self._server, host, ports, flag, tls)
        self._services: list[str] = []
        self._health = health.aio.HealthServicer()

    def add(self, service: descriptor.ServiceDescriptor, *implementers: object) -> None:
        """Serves each of the service's calls from the one implementer that has a method for it."""
        handlers = {}
        for method in service.methods:
            name = re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower()
            (function,) = (getattr(each, name) for each in implementers if hasattr(each, name))
            handlers[method.name] = _handler(method, function)
        self._server.add_generic_rpc_handlers(
            (grpc.method_handlers_generic_handler(service.full_name, handlers),)
        )
        self._services.append(service.full_name)

    async def start(self, *, unready: Iterable[str] = ()) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )
        await self.set_serving(True, *self._services)
        await self.set_serving(False, *unready)
        await self._server.start()

    async def start_with_fallback(self, fallback: grpc.GenericRpcHandler) -> None:
        """`fallback` gets the calls of every service that was not added, health and reflection included."""
        self._server.add_generic_rpc_handlers((fallback,))
        await self._server.start()

    async def set_serving(self, serving: bool, *services: str) -> None:
        """The empty name stands for the server as a whole."""
        states = health_pb2.HealthCheckResponse
        for name in services:
            await self._health.set(name, states.SERVING if serving else states.NOT_SERVING)

    async def stop_listening(self) -> None:
        """Leaves a shared port to the other processes, and returns once no new call can arrive."""
        # gRPC has no call that closes only its listening sockets, so idle ones are put in their place.
        for each in await self._sockets(psutil.CONN_LISTEN):
            with socket.socket(each.family) as idle:
                os.dup2(idle.fileno(), each.fd, inheritable=False)
        deadline = time.monotonic() + 1.3 * _CONNECTION_SECONDS
        while await self._sockets(psutil.CONN_ESTABLISHED) and time.monotonic() < deadline:
            await asyncio.sleep(0.5)

    async def _sockets(self, status: str) -> list[Any]:
        own = await asyncio.to_thread(psutil.Process().net_connections, "tcp")
        return [each for each in own if each.status == status and each.laddr.port == self.port]

    async def stop(self, grace: float | None = None) -> None:
        await self._server.stop(grace)


def _handler(method: descriptor.MethodDescriptor, function: Callable[..., Awaitable[Any]]) -> Any:
    streams_replies = method.server_streaming
    # Between kvrelay's own processes, a request's ticket carries the trace.
    joins_traces = method.containing_service.name == "Inference"

    parse = message_factory.GetMessageClass(method.input_type).FromString

    def parse_or_refuse(data: bytes) -> Any:
        """Raising here would give the caller UNKNOWN, and the log a traceback."""
        try:
            return parse(data)
        except DecodeError as error:
            return RelayError(Reason.BAD_REQUEST, f"{error}. Send valid protobuf, with its text in UTF-8.")

    async def serve(request: Any, context: grpc.aio.ServicerContext[Any, Any]) -> Any:
        if joins_traces:
            caller_traceparent.set(str(dict(context.invocation_metadata() or ()).get("traceparent", "")))
            if (seconds := context.time_remaining()) is not None:
                call_deadline.set(time.monotonic() + seconds)
        try:
            if isinstance(request, RelayError):
                raise request
            return await (function(request, context.write) if streams_replies else function(request))
        except RelayError as error:
            failure = error
        except Exception as error:
            if context.done():
                return None  # a write raced the caller's hang-up
            log.exception("%s failed", method.full_name)
            failure = RelayError(Reason.INTERNAL_ERROR, f"{method.name} failed: {type(error).__name__}")
        details = failure.message.encode(errors="replace")[:_MAX_STATUS_BYTES].decode(errors="ignore")
        metadata = [(REASON_METADATA, failure.reason.name)]
        if failure.retry_after:
            metadata.append((RETRY_AFTER_METADATA, str(failure.retry_after)))
        return await context.abort(failure.reason.grpc_code, details, tuple(metadata))

    kinds: dict[tuple[bool, bool], Callable[..., Any]] = {
        (False, False): grpc.unary_unary_rpc_method_handler,
        (False, True): grpc.unary_stream_rpc_method_handler,
        (True, True): grpc.stream_stream_rpc_method_handler,
    }
    return kinds[method.client_streaming, streams_replies](
        serve,
        request_deserializer=parse if method.client_streaming else parse_or_refuse,
        response_serializer=message_factory.GetMessageClass(method.output_type).SerializeToString,
    )


class AuthInterceptor(grpc.aio.ServerInterceptor):
    """Refuses a call that lacks its secret, before any of the request is parsed."""

    def __init__(self, auth_of: AuthOfService) -> None:
        self._auth_of = auth_of

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        service = handler_call_details.method.removeprefix("/").rpartition("/")[0]
        auth = None if service in _OPEN_SERVICES else self._auth_of(service)
        offered = dict(handler_call_details.invocation_metadata or ()).get("authorization", "")
        try:
            # gRPC runs the handler in this task, or in one that it starts from here.
            caller.set(auth.admit(offered.encode(errors="replace")) if auth else "")
        except RelayError as error:
            return _refusal(error)
        return await continuation(handler_call_details)


def _refusal(error: RelayError) -> Any:
    async def refuse(requests: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        await context.abort(error.reason.grpc_code, error.message, ((REASON_METADATA, error.reason.name),))

    return grpc.stream_stream_rpc_method_handler(refuse)
