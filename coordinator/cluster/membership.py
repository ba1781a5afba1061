"""The Membership service: takes a node from its first call to being ready, and notices when it goes."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable

from coordinator.cluster.links import link_newcomer, unlink_departed
from coordinator.cluster.node_client import NodeClient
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
_VOUCH_SECONDS = 10.0


class Membership:
    def __init__(
        self,
        registry: NodeRegistry,
        prefixes: PrefixCatalog,
        vacate: Callable[[NodeClient], Awaitable[None]],
        peers: PeerAccess | None = None,
    ) -> None:
        self._vacate = vacate
        self._peers = peers or PeerAccess()
        self._roster = registry
        self._prefixes = prefixes
        self._epoch = new_epoch()

    async def join(
        self, info: node_pb2.NodeInfo, send: Callable[[node_pb2.Welcome], Awaitable[None]]
    ) -> None:
        try:
            if self._peers.tls:
                info = await self._vouched_for(info)
            member = self._roster.add(info, self._epoch)
        except RelayError as error:
            will_retry = error.reason in (Reason.STALE_EPOCH, Reason.NOT_SERVING)
            level = logging.INFO if will_retry else logging.WARNING
            log.log(level, "refused the node at %r port %d: %s", info.host, info.port, error)
            raise
        member.dial(self._peers.credentials)
        self._prefixes.follow(member)
        member.on_role = self._turn_round
        try:
            member.spawn(member.listen())
            member.spawn(self._bring_in(member, send))
            member.spawn(self._see_out(member))
            await member.lost.wait()
        finally:
            self._roster.remove(member, "it closed the connection")
            unlink_departed(member, list(self._roster.members.values()))
            self._prefixes.forget(member)
            expected = member.drained or self._roster.closing
            log.log(
                logging.INFO if expected else logging.WARNING,
                "%r has left: %s",
                member.id,
                member.loss_reason,
            )
        if member.loss_cause is Reason.UNAUTHENTICATED:
            raise RelayError(
                Reason.UNAUTHENTICATED,
                "it has a cluster token, and the coordinator has none. Give both the same --cluster-token.",
            )
        if not member.attached.is_set():
            raise RelayError(
                Reason.LINK_FAILED,
                f"it cannot be reached at {member.address} ({member.loss_reason}). "
                "Check its --host and --advertise-host.",
            )

    async def watch(self) -> None:
        """Takes out nodes whose heartbeats have stopped.

        Silence is counted in checks and not by the clock. Between two checks the event loop reads what has
        arrived, however long that takes, so the coordinator's own backlog or stall never counts.
        """
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            for member in list(self._roster.members.values()):
                member.silent_seconds += _CHECK_SECONDS
                if member.silent_seconds > SILENCE_SECONDS:
                    self._roster.condemn(member, f"it sent nothing for {SILENCE_SECONDS:g} s")
            self._roster.tick(_CHECK_SECONDS)

    async def _vouched_for(self, claim: node_pb2.NodeInfo) -> node_pb2.NodeInfo:
        """Clients share this port, so it asks for no certificate, and the node shows its own when dialled.

        Only holders of a certificate can learn an epoch, so a caller that names the right one is the node.
        """
        address = join_address(claim.host, claim.port)
        try:
            async with open_channel(address, self._peers.credentials) as channel:
                with relay_errors():
                    describe = node_pb2_grpc.NodeStub(channel).Describe
                    info = await describe(node_pb2.DescribeRequest(), timeout=_VOUCH_SECONDS)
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

    async def _bring_in(
        self, member: NodeClient, send: Callable[[node_pb2.Welcome], Awaitable[None]]
    ) -> None:
        await member.attached.wait()
        member.spawn(member.reconciler.run())
        await send(node_pb2.Welcome(id=member.id))
        await link_newcomer(member, list(self._roster.members.values()))
        await self._prefixes.reconcile(member)
        member.brought_in.set()
        self._roster.update(member)
        log.info("%r is ready at %s", member.id, member.address)

    def _turn_round(self, member: NodeClient) -> None:
        """The member gets no work until it has the links that its new role needs."""

        async def relink() -> None:
            await link_newcomer(member, list(self._roster.members.values()))
            await member.brought_in.wait()
            self._roster.update(member)
            log.info("%r is a %s node now", member.id, ROLE_NAMES[member.role])

        self._roster.suspend(member)
        member.spawn(relink())

    async def _see_out(self, member: NodeClient) -> None:
        await member.draining.wait()
        self._roster.update(member)
        await self._vacate(member)
