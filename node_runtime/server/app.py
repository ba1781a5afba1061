"""Runs a node on any backend: serves gRPC, joins the coordinators, sends heartbeats and drains."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay_common.auth import require_token_off_loopback
from kvrelay_common.credentials import PeerAccess
from kvrelay_common.model_files import config_fingerprint, tokenizer_fingerprint
from kvrelay_common.rpc import RpcServer
from kvrelay_common.settings.cluster import as_tuple
from kvrelay_proto import PROTOCOL_VERSION, RELEASE
from kvrelay_proto.v1 import common_pb2, node_pb2, requests_pb2
from node_runtime.distributed.replicas import Replicas
from node_runtime.engine.backend import Backend, StartBackend
from node_runtime.server.election_store import ELECTION_SERVICE, ElectionStore
from node_runtime.server.node import Node, Role
from node_runtime.server.registration import join_target, stay_joined
from node_runtime.server.service import CommonService
from node_runtime.settings import HEARTBEAT_SECONDS, HostSettings

# This is several times the interval at which a coordinator renews its reservations.
MIN_RESERVATION_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class HostedNode:
    node: Node
    _heartbeats: asyncio.Task[None]
    _joins: list[asyncio.Task[None]]

    async def run(self) -> None:
        """Returns when the node has drained. Raises if a coordinator refuses it or the backend fails."""
        watched: set[asyncio.Future[Any]] = {self.node.backend.failure, self._heartbeats, *self._joins}
        while not self._heartbeats.done():
            done, watched = await asyncio.wait(watched, return_when=asyncio.FIRST_COMPLETED)
            for each in done:
                if error := each.result():
                    raise error


@contextlib.asynccontextmanager
async def host_node(
    folder: Path,
    start_backend: StartBackend,
    settings: HostSettings,
    roles: Sequence[Role],
    replicas: Replicas | None = None,
) -> AsyncIterator[HostedNode]:
    """Serves the calls of all `roles`, and starts in the one that `settings` names.

    With `replicas`, the node drains and leaves together with its other replicas and hosts.
    """
    require_token_off_loopback(settings.host, settings.cluster_token)
    peers = PeerAccess(settings.cluster_token, settings.tls_dir, as_tuple(settings.extra_cluster_tokens))
    coordinators = [join_target(each, settings, peers) for each in settings.join]
    # The port is bound before the model is loaded, so that a port in use is reported at once.
    server = RpcServer(
        settings.host,
        settings.port or settings.ports,
        "--port" if settings.port else "--port-range",
        pings=True,
        auth_of=(lambda service: peers.auth) if peers.auth else None,
        tls=peers.server_tls,
    )
    role = common_pb2.ROLE_PROMPT if settings.role == "prompt" else common_pb2.ROLE_DECODE
    policy = next(each.policy for each in roles if each.role == role)
    async with contextlib.AsyncExitStack() as stack:
        backend = await stack.enter_async_context(start_backend(settings, peers, role, policy))
        node = Node(backend, roles)
        node.info.MergeFrom(_describe(folder, settings, server.port))
        node.info.role, node.info.epoch = role, node.engine.epoch
        if replicas:
            node.on_drain, replicas.on_drain = replicas.drain, node.drain
            node.engine.draining = replicas.draining

        common = CommonService(node)
        role_services = [each.service(node) for each in roles]
        server.add(node_pb2.DESCRIPTOR.services_by_name["Node"], common, *role_services)
        server.add(requests_pb2.DESCRIPTOR.services_by_name["NodeHolders"], common)
        server.add(ELECTION_SERVICE, ElectionStore())
        for service, implementer in backend.services.items():
            server.add(service, implementer)
        await server.start()
        stack.push_async_callback(server.stop)

        naming = asyncio.Lock()
        joins = [
            asyncio.create_task(stay_joined(node, address, naming, credentials))
            for address, credentials in coordinators
        ]
        heartbeats = asyncio.create_task(_live(backend, settings, replicas))
        for task in (heartbeats, *joins):
            stack.callback(task.cancel)
        yield HostedNode(node, heartbeats, joins)


def _describe(folder: Path, settings: HostSettings, port: int) -> node_pb2.NodeInfo:
    return node_pb2.NodeInfo(
        id=settings.node_id,
        cluster_id=settings.cluster_id,
        host=settings.advertised_host,
        port=port,
        pid=os.getpid(),
        protocol_version=PROTOCOL_VERSION,
        version=RELEASE,
        tokenizer_fingerprint=tokenizer_fingerprint(folder),
        config_fingerprint=config_fingerprint(folder),
    )


async def _live(backend: Backend, settings: HostSettings, replicas: Replicas | None) -> None:
    await _send_heartbeats(backend, settings)
    if replicas:
        await replicas.leave_together()


async def _send_heartbeats(backend: Backend, settings: HostSettings) -> None:
    """Returns when a drain is over. Time is counted in ticks, so time spent frozen does not count."""
    engine, drained_for = backend.engine, 0.0
    while drained_for < settings.drain_seconds or not engine.draining:
        backend.check_progress(HEARTBEAT_SECONDS, settings.stall_seconds)
        engine.expire_reservations(
            HEARTBEAT_SECONDS, max(3 * settings.lease_seconds, MIN_RESERVATION_SECONDS)
        )
        engine.tick()
        if engine.draining:
            # A coordinator detaches once it has the last token. A manual client stays attached.
            if not any(session.requests or not session.quota for session in engine.sessions):
                return
            drained_for += HEARTBEAT_SECONDS
        await asyncio.sleep(HEARTBEAT_SECONDS)
