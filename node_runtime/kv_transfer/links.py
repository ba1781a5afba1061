"""This node's ways into other nodes' KV pools."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc

from kvrelay_common.credentials import PeerAccess
from kvrelay_common.rpc import open_channel, relay_errors
from kvrelay_proto import layout
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2, node_pb2_grpc
from node_runtime.distributed.workers import Workers
from node_runtime.engine.sessions import Session
from node_runtime.kv_transfer.block_reading import LocalPool
from node_runtime.kv_transfer.lease_calls import LeaseCalls
from node_runtime.kv_transfer.node_link import NodeLink
from node_runtime.kv_transfer.rank_link import LinkEnd, unreachable
from node_runtime.profiling.marks import Marks

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 10.0


class Link:
    """Each of this node's ranks reads its own heads, and rank 0 alone follows the lease."""

    def __init__(self, calls: LeaseCalls, ranks: NodeLink) -> None:
        self.calls = calls
        self.transport = ranks.transport
        self.block_bytes = ranks.block_bytes
        self._ranks = ranks
        self._closed = False

    def copy(
        self, peer_blocks: Sequence[int], own_blocks: Sequence[int], is_idle: bool = False
    ) -> asyncio.Future[None]:
        """The future is done only when no rank writes `own_blocks` any more, so never cancel it."""
        if self._closed:
            raise RelayError(Reason.LINK_FAILED, "the link has been closed.")
        return self._ranks.copy(peer_blocks, own_blocks, is_idle)

    async def close(self) -> None:
        self._closed = True
        self.calls.close()
        await self._ranks.close()


@dataclass(slots=True)
class _Entry:
    opened: asyncio.Future[Link | RelayError]
    keeper: asyncio.Task[None]
    users: set[Session] = field(default_factory=set)


class Links:
    """One link for each peer epoch, shared by the sessions that asked for it."""

    def __init__(
        self,
        local: LocalPool,
        transport: str,
        silence_seconds: float,
        marks: Marks,
        peers: PeerAccess | None = None,
        workers: Workers | None = None,
    ) -> None:
        self._peers = peers or PeerAccess()
        self._end = LinkEnd(local, transport, silence_seconds, self._peers.tls, marks)
        self._followers = workers
        self.silence_seconds = silence_seconds
        self._entries: dict[int, _Entry] = {}

    async def link(self, session: Session, address: str, peer_epoch: int) -> node_pb2.LinkReply:
        if peer_epoch not in self._entries:
            opened = asyncio.get_running_loop().create_future()
            keeper = asyncio.create_task(self._keep(address, peer_epoch, opened))
            self._entries[peer_epoch] = _Entry(opened, keeper)
        entry = self._entries[peer_epoch]
        already_linked = session in entry.users
        entry.users.add(session)
        link = await asyncio.shield(entry.opened)
        if isinstance(link, RelayError):
            raise link
        return node_pb2.LinkReply(transport=link.transport, already_linked=already_linked)

    def get(self, session: Session, peer_epoch: int) -> Link:
        entry = self._used_by(session, peer_epoch)
        link = entry.opened.result() if entry.opened.done() else None
        if not isinstance(link, Link):
            raise _not_linked()
        return link

    def unlink(self, session: Session, peer_epoch: int) -> None:
        entry = self._used_by(session, peer_epoch)
        entry.users.remove(session)
        if not entry.users:
            del self._entries[peer_epoch]
            entry.keeper.cancel()
            if not entry.opened.done():
                entry.opened.set_result(_not_linked())

    def unlink_all(self, session: Session) -> None:
        for peer_epoch in [epoch for epoch, entry in self._entries.items() if session in entry.users]:
            self.unlink(session, peer_epoch)

    def _used_by(self, session: Session, peer_epoch: int) -> _Entry:
        entry = self._entries.get(peer_epoch)
        if not entry or session not in entry.users:
            raise _not_linked()
        return entry

    async def _keep(self, address: str, peer_epoch: int, opened: asyncio.Future[Link | RelayError]) -> None:
        """Holds the link for as long as the peer lives. A dead peer's memory is freed only when unmapped."""
        link = None
        async with open_channel(address, self._peers.credentials) as channel:
            stub = node_pb2_grpc.KvExportStub(channel)
            call = stub.Open(node_pb2.OpenExportRequest())
            try:
                link = await self._connect(stub, call, address, peer_epoch)
                opened.set_result(link)
                with contextlib.suppress(grpc.RpcError):
                    await call.read()
            except RelayError as error:
                opened.set_result(error)
            finally:
                if (entry := self._entries.get(peer_epoch)) and entry.opened is opened:
                    del self._entries[peer_epoch]
                if not opened.done():
                    opened.set_result(RelayError(Reason.LINK_FAILED, f"cannot link to {address}."))
                if link:
                    await link.close()

    async def _connect(
        self, stub: node_pb2_grpc.KvExportStub, call: Any, address: str, peer_epoch: int
    ) -> Link:
        try:
            with relay_errors():
                pool: node_pb2.ExportedPool = await asyncio.wait_for(call.read(), _CONNECT_SECONDS)
        except (RelayError, asyncio.TimeoutError) as error:
            raise unreachable(address, str(error) or "no answer") from None
        if pool.epoch != peer_epoch:
            raise RelayError(Reason.STALE_EPOCH, f"{address} has restarted. Call Describe for its new epoch.")
        if difference := layout.mismatch(self._end.local.layout, pool.layout):
            raise RelayError(
                Reason.INCOMPATIBLE, f"the KV at {address} cannot be used here: its {difference}."
            )
        ranks = await NodeLink.open(self._end, self._followers, pool, address)
        log.info("linked to %s over %s", address, ranks.transport)
        return Link(LeaseCalls(stub, pool.lease_socket, ranks.transport), ranks)


def _not_linked() -> RelayError:
    return RelayError(Reason.NOT_LINKED, "there is no link to that node. Call Link first.")
