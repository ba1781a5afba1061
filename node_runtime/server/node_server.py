"""What a node does on any back end: it listens, joins its coordinators, sends heartbeats and drains."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay_common.auth import require_token_off_loopback
from kvrelay_common.credentials import PeerAccess
from kvrelay_common.model_files import config_fingerprint, tokenizer_fingerprint
from kvrelay_common.rpc import RpcServer
from kvrelay_proto import PROTOCOL_VERSION, RELEASE
from kvrelay_proto.v1 import node_pb2
from node_runtime.engine.backend import Backend, Watchdog
from node_runtime.server.election_store import ELECTION_SERVICE, ElectionStore
from node_runtime.server.node import AnyNode
from node_runtime.server.registration import join_target, stay_joined
from node_runtime.settings import HEARTBEAT_SECONDS, HostSettings

# Several of the intervals at which a coordinator renews its reservations.
MIN_RESERVATION_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class Duties:
    _failure: asyncio.Future[BaseException]
    _upkeep: asyncio.Task[None]
    _joins: list[asyncio.Task[None]]

    async def run(self) -> None:
        """Returns when the node has drained. Raises a refusal by a coordinator, or a failed step."""
        watched: set[asyncio.Future[Any]] = {self._failure, self._upkeep, *self._joins}
        while not self._upkeep.done():
            done, watched = await asyncio.wait(watched, return_when=asyncio.FIRST_COMPLETED)
            for each in done:
                if error := each.result():
                    raise error


class NodeServer:
    """Make it before loading the model, in case the port is taken. Add services to `rpc`, then `start`."""

    def __init__(self, folder: Path, settings: HostSettings) -> None:
        require_token_off_loopback(settings.host, settings.cluster_token)
        self.peers = peers = PeerAccess(settings.cluster_token, settings.tls_dir)
        self._folder = folder
        self._settings = settings
        self._coordinators = [join_target(each, settings, peers) for each in settings.join]
        self.rpc = RpcServer(
            settings.host,
            settings.port or settings.ports,
            "--port" if settings.port else "--port-range",
            pings=True,
            auth_of=(lambda service: peers.auth) if peers.auth else None,
            tls=peers.server_tls,
        )

    def describe(self, **of_backend: Any) -> node_pb2.NodeInfo:
        settings = self._settings
        return node_pb2.NodeInfo(
            id=settings.node_id,
            cluster_id=settings.cluster_id,
            role=f"ROLE_{settings.role.upper()}",
            host=settings.advertise_host or _reachable_name(settings.host),
            port=self.rpc.port,
            pid=os.getpid(),
            protocol_version=PROTOCOL_VERSION,
            version=RELEASE,
            tokenizer_fingerprint=tokenizer_fingerprint(self._folder),
            config_fingerprint=config_fingerprint(self._folder),
            **of_backend,
        )

    async def start(self, node: AnyNode, watchdog: Watchdog, stack: contextlib.AsyncExitStack) -> Duties:
        """It stops when `stack` unwinds."""
        self.rpc.add(ELECTION_SERVICE, ElectionStore())
        await self.rpc.start()
        stack.push_async_callback(self.rpc.stop)
        naming = asyncio.Lock()
        joins = [
            asyncio.create_task(stay_joined(node, address, naming, credentials))
            for address, credentials in self._coordinators
        ]
        upkeep = asyncio.create_task(_keep_up(node.engine, watchdog, self._settings))
        for duty in (upkeep, *joins):
            stack.callback(duty.cancel)
        return Duties(watchdog.failure, upkeep, joins)


async def _keep_up(engine: Backend, watchdog: Watchdog, settings: HostSettings) -> None:
    """Returns when a drain is over. Time is counted in ticks, so time spent frozen does not count."""
    drained_for = 0.0
    while drained_for < settings.drain_seconds or not engine.draining:
        watchdog.check_progress(HEARTBEAT_SECONDS, settings.stall_seconds)
        engine.expire_reservations(
            HEARTBEAT_SECONDS, max(3 * settings.lease_seconds, MIN_RESERVATION_SECONDS)
        )
        engine.tick()
        if engine.draining:
            # A coordinator lets go by itself, once it has the last token. A manual client never does.
            if not any(session.requests or not session.quota for session in engine.sessions):
                return
            drained_for += HEARTBEAT_SECONDS
        await asyncio.sleep(HEARTBEAT_SECONDS)


def _reachable_name(host: str) -> str:
    return socket.gethostname() if host in ("0.0.0.0", "::") else host
