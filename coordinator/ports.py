"""A coordinator's HTTP and gRPC ports, on which either its own process or its API servers listen."""

from __future__ import annotations

import asyncio
import contextlib

from google.protobuf.descriptor import ServiceDescriptor
from starlette.types import ASGIApp

from coordinator.access import Access
from coordinator.api_servers.supervisor import ApiServers
from coordinator.cluster.registry import NodeRegistry
from coordinator.frontend.grpc import INFERENCE
from coordinator.frontend.listeners import HeldPorts, HttpListener
from coordinator.limits import MAX_BODY_BYTES
from kvrelay_common.rpc import RpcServer, join_address, listen, reserve_port
from kvrelay_proto.v1 import node_pb2

MEMBERSHIP = node_pb2.DESCRIPTOR.services_by_name["Membership"]
# In gRPC's health service, these follow /health. The others serve with no node too.
_NEEDS_NODES = ("", INFERENCE.full_name)
_LOOPBACK = "127.0.0.1"


class Ports:
    """Takes the ports at once, unless a launcher holds them. Nothing is served there before `open`."""

    def __init__(self, access: Access, held: HeldPorts | None, has_api_servers: bool) -> None:
        settings = access.settings
        self.api_servers: ApiServers | None = None
        self._access = access
        self._held = held
        self._services: dict[ServiceDescriptor, object] = {}
        self._http: HttpListener | None = None
        self._grpc: RpcServer | None = None
        self._members: RpcServer | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._holding = contextlib.ExitStack()
        if held:
            self.http_socket, self.grpc_port = held.http_socket, held.grpc_port
            return
        self.http_socket = listen(settings.host, settings.port, "--port")
        if has_api_servers:
            wanted = range(settings.grpc_port, settings.grpc_port + 1)
            reserved = self._holding.enter_context(reserve_port(settings.host, wanted, "--grpc-port"))
            self.grpc_port = reserved.getsockname()[1]
        else:
            self._grpc = self._public_server(settings.host, settings.grpc_port, shared=False)
            self.grpc_port = self._grpc.port

    def add(self, service: ServiceDescriptor, implementer: object) -> None:
        self._services[service] = implementer

    async def admit_launched_nodes(self) -> None:
        """They join at a port of their own, so that a coordinator has nodes before it has clients."""
        assert self._held
        self._members = self._public_server(
            self._held.membership_host, self._held.membership_port, shared=True
        )
        self._members.add(MEMBERSHIP, self._services[MEMBERSHIP])
        await self._members.start()

    async def open(self, app: ASGIApp, registry: NodeRegistry) -> None:
        access = self._access
        if self.api_servers:  # they forward to this port, which checks keys as a public one does
            self._grpc = RpcServer(
                _LOOPBACK, 0, "--grpc-port", MAX_BODY_BYTES, auth_of=access.auth_of_service
            )
        self._grpc = self._grpc or self._public_server(access.host, self.grpc_port, shared=True)
        for service, implementer in self._services.items():
            self._grpc.add(service, implementer)
        await self._grpc.start(unready=() if registry.serving else _NEEDS_NODES)
        self._tasks.append(asyncio.create_task(_report_health(self._grpc, registry)))
        if self.api_servers:
            await self.api_servers.listen(app, join_address(_LOOPBACK, self._grpc.port))
        else:
            self._http = HttpListener(app, self.http_socket, access.identity)
            await self._http.start()

    async def leave(self, keeps_nodes: bool) -> None:
        """Leaves held ports to another coordinator, and returns once no new request can arrive."""
        if self._members and not keeps_nodes:
            self._tasks.append(asyncio.create_task(self._members.stop_listening()))
        listeners = [self.api_servers] if self.api_servers else [self._http, self._grpc]
        await asyncio.gather(*(each.stop_listening() for each in listeners if each))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(
            *(each.stop() for each in (self._http, self.api_servers) if each),
            *(each.stop(grace=0.1) for each in (self._grpc, self._members) if each),
        )
        self.http_socket.close()
        self._holding.close()

    def _public_server(self, host: str, port: int, shared: bool) -> RpcServer:
        auth_of, tls = self._access.auth_of_service, self._access.grpc_tls()
        return RpcServer(host, port, "--grpc-port", MAX_BODY_BYTES, auth_of=auth_of, tls=tls, shared=shared)


async def _report_health(server: RpcServer, registry: NodeRegistry) -> None:
    while True:
        serving = registry.serving
        await server.set_serving(serving, *_NEEDS_NODES)
        while registry.serving == serving:
            await registry.changed()
