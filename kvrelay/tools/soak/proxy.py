"""A proxy process between the soak's coordinator and each node, which loses calls when it is told to.

A node joins its proxy, which passes the call on with its own port in place of the node's. The coordinator
then dials the proxy. It has a process of its own so that the soak's load cannot delay heartbeats.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import random
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import grpc

from kvrelay.launch.child import Parent, Report
from kvrelay.launch.process import run_until_signal, settle_in
from kvrelay_common.credentials import PeerAccess
from kvrelay_common.rpc import UNLIMITED, AuthInterceptor, join_address, open_channel
from kvrelay_proto.v1 import node_pb2, requests_pb2
from node_runtime.server.registration import join_target
from node_runtime.settings import HostSettings

# The first three keep a call from the node. The others let the node act on it, and lose its reply.
LOSSES = ("dropped", "cancelled", "unavailable", "reply_dropped", "reply_unavailable")

_HOST = "127.0.0.1"
_METHODS = {
    f"/{service.full_name}/{method.name}": method
    for module in (node_pb2, requests_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
_SERVER_OPTIONS = (
    ("grpc.max_receive_message_length", UNLIMITED),
    ("grpc.so_reuseport", 0),
    ("grpc.http2.max_ping_strikes", 0),
)

_Context = grpc.aio.ServicerContext[Any, Any]


class Losses:
    """Chooses the messages to lose, and takes the ways of losing them in turn."""

    def __init__(self, seed: int, report: Callable[..., None]) -> None:
        self.share = 0.0
        self._rng = random.Random(seed)
        self._ways: Iterator[str] = itertools.cycle(LOSSES)
        self._report = report

    def choose(self, method: Any, way: str | None = None) -> str | None:
        """Only calls of the Node service are lost, since the others do not come from the coordinator."""
        if method.containing_service.name != "Node" or self._rng.random() >= self.share:
            return None
        way = way or next(self._ways)
        self._report(lost=way)
        return way


class Proxy(grpc.GenericRpcHandler):
    """For one node. It passes messages on as bytes, whatever their method."""

    def __init__(self, host: HostSettings, losses: Losses, report: Callable[..., None]) -> None:
        self._losses = losses
        self._report = report
        self._peers = peers = PeerAccess(host.cluster_token, host.tls_dir)
        self._coordinator = open_channel(*join_target(host.join[0], host, peers))
        self._node: grpc.aio.Channel | None = None
        self._node_pid = 0
        # It presents the cluster's token, so it must ask for it too.
        auth = AuthInterceptor(lambda service: peers.auth)
        self._server = grpc.aio.server(handlers=[self], interceptors=[auth], options=_SERVER_OPTIONS)
        address = join_address(_HOST, 0)
        if peers.server_tls:
            self.port = self._server.add_secure_port(address, peers.server_tls)
        else:
            self.port = self._server.add_insecure_port(address)

    async def start(self) -> None:
        await self._server.start()

    async def stop(self) -> None:
        await self._server.stop(None)
        for channel in filter(None, (self._coordinator, self._node)):
            await channel.close()

    def service(self, handler_call_details: Any) -> Any:
        path = handler_call_details.method
        if not (method := _METHODS.get(path)):
            return None
        if method.name == "Join":
            return grpc.unary_stream_rpc_method_handler(self._join)

        async def unary(request: bytes, context: _Context) -> bytes:
            return await self._pass_call(path, request, context)

        async def streaming(request: Any, context: _Context) -> None:
            await self._pass_stream(path, request, context)

        if method.client_streaming:
            return grpc.stream_stream_rpc_method_handler(streaming)
        if method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(streaming)
        return grpc.unary_unary_rpc_method_handler(unary)

    async def _join(self, request: bytes, context: _Context) -> None:
        info, was_member = node_pb2.NodeInfo.FromString(request), False
        if info.pid != self._node_pid:
            old, self._node_pid = self._node, info.pid
            address = join_address(info.host, info.port)
            self._node = open_channel(address, self._peers.credentials, small_replies=True)
            if old:
                await old.close()
        info.port = self.port
        join: Any = self._coordinator.unary_stream("/kvrelay.v1.Membership/Join")
        call = join(info.SerializeToString())
        try:
            async with _passing_status(call, context):
                async for welcome in call:
                    was_member = True
                    await context.write(welcome)
        finally:
            if was_member:
                self._report(left=info.pid)

    async def _pass_call(self, path: str, request: bytes, context: _Context) -> bytes:
        assert self._node
        method = _METHODS[path]
        loss = self._losses.choose(method)
        if loss and not loss.startswith("reply_"):
            await _lose(loss, context)
        send: Any = self._node.unary_unary(path)
        call = send(request)
        async with _passing_status(call, context):
            reply: bytes = await call
        if loss:
            await _lose(loss.removeprefix("reply_"), context)
        if method.name == "Describe":  # under mutual TLS, the coordinator takes the port from here
            info = node_pb2.NodeInfo.FromString(reply)
            info.port = self.port
            return info.SerializeToString()
        return reply

    async def _pass_stream(self, path: str, request: Any, context: _Context) -> None:
        """A node's own stream loses nothing, because gRPC ends a stream before it leaves a gap."""
        assert self._node
        method = _METHODS[path]
        if method.client_streaming:
            kept = (message async for message in request if not self._losses.choose(method, "dropped"))
            call: Any = self._node.stream_stream(path)(kept)
        else:
            call = self._node.unary_stream(path)(request)
        async with _passing_status(call, context):
            async for reply in call:
                await context.write(reply)


@contextlib.asynccontextmanager
async def _passing_status(call: Any, context: _Context) -> AsyncIterator[None]:
    """Gives the caller the call's failure, and ends the call if the caller hangs up."""
    try:
        yield
    except grpc.aio.AioRpcError as error:
        await context.abort(error.code(), error.details() or "", tuple(error.trailing_metadata() or ()))
    except Exception:
        if not context.done():  # or else a write raced the caller's hang-up
            raise
    finally:
        call.cancel()


async def _lose(way: str, context: _Context) -> None:
    if way == "dropped":
        await asyncio.Event().wait()  # until the caller gives up
    await context.abort(grpc.StatusCode[way.upper()], "the soak lost this call")


async def _serve(parent: Parent) -> None:
    loop, orders = asyncio.get_running_loop(), asyncio.Queue[Report]()
    parent.when_gone(lambda: os._exit(0), lambda order: loop.call_soon_threadsafe(orders.put_nowait, order))
    losses = Losses(parent.orders["seed"], parent.report)
    proxies: dict[str, Proxy] = {}
    settle_in()
    while True:
        order = await orders.get()
        if "lose" in order:
            losses.share = order["lose"]
            continue
        host = HostSettings(**order["open"])
        old, proxy = proxies.get(host.node_id), Proxy(host, losses, parent.report)
        proxies[host.node_id] = proxy
        await proxy.start()
        if old:
            await old.stop()
        parent.report(opened=host.node_id, address=join_address(_HOST, proxy.port))


def main() -> None:
    parent = Parent()
    run_until_signal(_serve(parent), lambda error: parent.report(error=error))


if __name__ == "__main__":
    main()
