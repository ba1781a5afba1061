"""The Membership service: takes a node from its first call to being ready, and notices when it goes."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable

from coordinator.cluster.adapters import AdapterCatalog
from coordinator.cluster.links import link_newcomer, unlink_departed
from coordinator.cluster.node_client import LOST_CALL_REASONS, NodeClient
from coordinator.cluster.prefixes import PrefixCatalog
from coordinator.cluster.registry import ROLE_NAMES, NodeRegistry
from kvrelay_common.credentials import PeerAccess
from kvrelay_common.rpc import join_address, open_channel, relay_errors
from kvrelay_proto.epochs import new_epoch
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2, node_pb2_grpc

log = logging.getLogger(__name__)

# Five heartbeats of an idle node. They come from its event loop, so a long step does not hold them up.
SILENCE_SECONDS = 2.5
_CHECK_SECONDS = 0.1
_PATIENCE_IF_ALL_SILENT = 8
_DIAL_BACK_SECONDS = 10.0


class Membership:
    def __init__(
        self,
        registry: NodeRegistry,
        prefixes: PrefixCatalog,
        adapters: AdapterCatalog,
        warm_up: Callable[[NodeClient], Awaitable[None]],
        migrate_requests: Callable[[NodeClient], Awaitable[None]],
        after_tokens: Callable[[], None],
        peers: PeerAccess | None = None,
    ) -> None:
        self._warm_up = warm_up
        self._migrate_requests = migrate_requests
        self._after_tokens = after_tokens
        self._peers = peers or PeerAccess()
        self._registry = registry
        self._prefixes = prefixes
        self._adapters = adapters
        self._epoch = new_epoch()
        self._departures: dict[NodeClient, asyncio.Task[None]] = {}

    async def join(
        self, info: node_pb2.NodeInfo, send: Callable[[node_pb2.Welcome], Awaitable[None]]
    ) -> None:
        """The node stays a member while it is attached, also if this call breaks and is made again."""
        try:
            if self._peers.tls:
                info = await self._verify_by_dialling_back(info)
            client = self._admit(info)
        except RelayError as error:
            will_retry = error.reason in (Reason.STALE_EPOCH, Reason.NOT_SERVING)
            level = logging.INFO if will_retry else logging.WARNING
            log.log(level, "refused the node at %r port %d: %s", info.host, info.port, error)
            raise
        welcome = client.spawn(_welcome(client, send))
        try:
            await client.lost.wait()
        finally:
            welcome.cancel()
        if client.loss_cause is Reason.UNAUTHENTICATED:
            raise RelayError(
                Reason.UNAUTHENTICATED,
                "it has a cluster token, and the coordinator has none. Give both the same --cluster-token.",
            )
        if not client.attached.is_set():
            raise RelayError(
                Reason.LINK_FAILED,
                f"it cannot be reached at {client.address} ({client.loss_reason}). "
                "Check its --host and --advertise-host.",
            )

    async def adopt(self, addresses: Iterable[str]) -> None:
        """Attaches to another coordinator's nodes, and returns when each is ready or lost.

        Their calls to join come only when that coordinator has gone, and this one has its address.
        """

        async def adopt_one(address: str) -> None:
            try:
                client = self._admit(await self._describe(address))
            except RelayError as error:
                if error.reason not in LOST_CALL_REASONS:
                    raise RelayError(error.reason, f"it refuses the node at {address}: {error}") from None
            else:
                await asyncio.wait([client.spawn(client.prepared.wait())])

        await asyncio.gather(*map(adopt_one, addresses))

    async def watch(self) -> None:
        """Takes out nodes whose heartbeats have stopped.

        Silence is counted in checks and not by the clock. Between two checks the event loop reads what has
        arrived, however long that takes, so the coordinator's own backlog or stall never counts.
        Cancelling it ends every membership.
        """
        try:
            await self._watch()
        finally:
            for client in list(self._departures):
                client.lose("the coordinator has stopped")

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            clients = list(self._registry.clients.values())
            # When all fall silent together, the cause is more likely here, and no node could take their work.
            all_silent = len(clients) > 1 and all(
                each.silent_seconds > SILENCE_SECONDS / 3 for each in clients
            )
            for client in clients:
                client.silent_seconds += _CHECK_SECONDS / (_PATIENCE_IF_ALL_SILENT if all_silent else 1)
                if client.silent_seconds > SILENCE_SECONDS:
                    self._registry.declare_dead(client, f"it sent nothing for {SILENCE_SECONDS:g} s")
            self._registry.tick(_CHECK_SECONDS)

    def _admit(self, info: node_pb2.NodeInfo) -> NodeClient:
        known = self._registry.clients.get(info.id)
        if known and not known.lost.is_set() and _identity(known.info) == _identity(info):
            return known
        client = self._registry.add(info, self._epoch)
        client.dial(self._peers.credentials)
        self._prefixes.follow(client)
        client.on_missing_adapters = self._adapters.send_missing
        client.on_role = self._on_role_change
        client.after_tokens = self._after_tokens
        client.spawn(client.listen())
        client.spawn(self._prepare(client))
        client.spawn(self._drain_when_asked(client))
        self._departures[client] = asyncio.create_task(self._remove_when_lost(client))
        return client

    async def _remove_when_lost(self, client: NodeClient) -> None:
        await client.lost.wait()
        del self._departures[client]
        self._registry.remove(client, client.loss_reason)
        unlink_departed(client, list(self._registry.clients.values()))
        self._prefixes.forget(client)
        expected = client.drained or self._registry.closing
        log.log(
            logging.INFO if expected else logging.WARNING, "%r has left: %s", client.id, client.loss_reason
        )

    async def _describe(self, address: str) -> node_pb2.NodeInfo:
        async with open_channel(address, self._peers.credentials) as channel:
            with relay_errors():
                describe = node_pb2_grpc.NodeStub(channel).Describe
                info: node_pb2.NodeInfo = await describe(
                    node_pb2.DescribeRequest(), timeout=_DIAL_BACK_SECONDS
                )
                return info

    async def _verify_by_dialling_back(self, claim: node_pb2.NodeInfo) -> node_pb2.NodeInfo:
        """Clients share this port, so it asks for no certificate, and the node shows its own when dialled.

        Only holders of a certificate can learn an epoch, so a caller that names the right one is the node.
        """
        address = join_address(claim.host, claim.port)
        try:
            info = await self._describe(address)
            if info.epoch == claim.epoch:
                return info
            cause = "another node answers there"
        except RelayError as error:
            if error.reason is Reason.UNAUTHENTICATED:
                raise
            cause = error.message
        raise RelayError(
            Reason.LINK_FAILED,
            f"it did not show the cluster's certificate at {address} ({cause}). "
            "Check its --tls-dir, --host and --advertise-host.",
        )

    async def _prepare(self, client: NodeClient) -> None:
        await client.attached.wait()
        client.spawn(client.reconciler.run())
        await link_newcomer(client, list(self._registry.clients.values()))
        await self._prefixes.reconcile(client)
        client.prepared.set()
        self._registry.update(client)
        log.info("%r is ready at %s", client.id, client.address)
        await self._warm_up(client)

    def _on_role_change(self, client: NodeClient) -> None:
        """The node gets no work until it has the links that its new role needs."""

        async def relink() -> None:
            await link_newcomer(client, list(self._registry.clients.values()))
            await client.prepared.wait()
            self._registry.update(client)
            log.info("%r is a %s node now", client.id, ROLE_NAMES[client.role])

        self._registry.suspend(client)
        client.spawn(relink())

    async def _drain_when_asked(self, client: NodeClient) -> None:
        await client.draining.wait()
        self._registry.update(client)
        await self._migrate_requests(client)


def _identity(info: node_pb2.NodeInfo) -> tuple[object, ...]:
    return info.epoch, info.host, info.port, info.protocol_version, info.layout


async def _welcome(client: NodeClient, send: Callable[[node_pb2.Welcome], Awaitable[None]]) -> None:
    await client.attached.wait()
    await send(node_pb2.Welcome(id=client.id))
