"""A node's links to the peers whose KV pools it reads."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
from dataclasses import dataclass, field
from typing import Any

import grpc

from kvrelay_common.credentials import PeerAccess
from kvrelay_common.rpc import open_channel, relay_errors
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2, node_pb2_grpc
from node_runtime.distributed.workers import Workers, gather_all
from node_runtime.engine.backend import check_peer, not_linked_error, unreachable_error
from node_runtime.engine.sessions import Session
from node_runtime.kv_transfer.block_reader import (
    BlockReader,
    GroupBlocks,
    LocalPool,
    open_block_reader,
    transport_name,
)
from node_runtime.kv_transfer.lease_socket import open_call

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 10.0
_MAX_IDLE_CALLS = 32
# With any other transport the peer is on another host, or the user has asked for the network.
_SAME_HOST_TRANSPORTS = ("cuda-ipc", "shm")

_link_ids = itertools.count()


class Link:
    """A connection to one peer. Every rank copies its own heads, and rank 0 alone makes the lease calls."""

    def __init__(
        self, reader: BlockReader, workers: Workers | None, stub: node_pb2_grpc.KvExportStub
    ) -> None:
        self.reader = reader  # rank 0's
        self.transport = transport_name(reader.transports)
        self.group_bytes = reader.group_bytes  # of all ranks together
        self.peer_state_blocks = 0
        self._workers = workers
        self._id = next(_link_ids)
        self._stub = stub
        self._lease_socket = node_pb2.LeaseSocket()
        # Opening a call costs as much as a transfer, so calls are reused.
        self._idle_calls: list[Any] = []
        self._closed = False

    async def connect(self, peer: node_pb2.ExportedPool, address: str) -> None:
        """Connects the other ranks, and chooses between the peer's lease socket and gRPC."""
        self.peer_state_blocks = sum(group.state_blocks for group in peer.layout.groups)
        if workers := self._workers:
            others = await gather_all(workers.call_all("link", self._id, peer.SerializeToString(), address))
            self.transport = transport_name(sum((names for names, _ in others), self.reader.transports))
            ranks = [self.group_bytes, *(sizes for _, sizes in others)]
            self.group_bytes = [sum(sizes) for sizes in zip(*ranks, strict=True)]
        if self.transport in _SAME_HOST_TRANSPORTS:
            self._lease_socket = peer.lease_socket
        if trial := open_call(self._lease_socket):
            trial.cancel()  # it cannot be kept, because the peer soon closes a socket that says nothing
        else:
            self._idle_calls.append(self._stub.Read())

    def take_call(self) -> Any:
        """An unused KvExport.Read call. Give it back after a confirmed read, or else cancel it."""
        while self._idle_calls:
            if not (call := self._idle_calls.pop()).done():
                return call
            call.cancel()
        return open_call(self._lease_socket) or self._stub.Read()

    def give_back(self, call: Any) -> None:
        if len(self._idle_calls) < _MAX_IDLE_CALLS and not self._closed:
            self._idle_calls.append(call)
        else:
            call.cancel()

    def bytes_in(self, own_blocks: GroupBlocks) -> int:
        return self.reader.bytes_in(own_blocks, self.group_bytes)

    def copy(
        self, peer_blocks: GroupBlocks, own_blocks: GroupBlocks, is_idle: bool = False
    ) -> asyncio.Future[Any]:
        """The future is done only when no rank writes `own_blocks` any more, so never cancel it."""
        if self._closed:
            raise RelayError(Reason.LINK_FAILED, "the link has been closed.")
        own = self.reader.copy(peer_blocks, own_blocks, is_idle and not self._workers)
        if not self._workers:
            return own
        others = self._workers.call_all("copy", self._id, peer_blocks, own_blocks)
        return asyncio.ensure_future(gather_all([own, *others]))

    async def close(self) -> None:
        self._closed = True
        while self._idle_calls:
            self._idle_calls.pop().cancel()
        others = self._workers.call_all("unlink", self._id) if self._workers else []
        with contextlib.suppress(RelayError):  # a rank that has died has nothing to close
            await gather_all([self.reader.close(), *others])


@dataclass(slots=True)
class _Entry:
    opened: asyncio.Future[Link | RelayError]
    task: asyncio.Task[None]
    users: set[Session] = field(default_factory=set)


class Links:
    """One link for each peer epoch, shared by the sessions that asked for it."""

    def __init__(self, local: LocalPool, peers: PeerAccess, workers: Workers | None) -> None:
        self.silence_seconds = local.silence_seconds
        self._local = local
        self._peers = peers
        self._workers = workers
        self._entries: dict[int, _Entry] = {}

    async def link(self, session: Session, address: str, peer_epoch: int) -> node_pb2.LinkReply:
        if peer_epoch not in self._entries:
            opened = asyncio.get_running_loop().create_future()
            task = asyncio.create_task(self._hold(address, peer_epoch, opened))
            self._entries[peer_epoch] = _Entry(opened, task)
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
            raise not_linked_error()
        return link

    def unlink(self, session: Session, peer_epoch: int) -> None:
        entry = self._used_by(session, peer_epoch)
        entry.users.remove(session)
        if not entry.users:
            del self._entries[peer_epoch]
            entry.task.cancel()
            if not entry.opened.done():
                entry.opened.set_result(not_linked_error())

    def unlink_all(self, session: Session) -> None:
        for peer_epoch in [epoch for epoch, entry in self._entries.items() if session in entry.users]:
            self.unlink(session, peer_epoch)

    def _used_by(self, session: Session, peer_epoch: int) -> _Entry:
        entry = self._entries.get(peer_epoch)
        if not entry or session not in entry.users:
            raise not_linked_error()
        return entry

    async def _hold(self, address: str, peer_epoch: int, opened: asyncio.Future[Link | RelayError]) -> None:
        """Keeps the link open while the peer lives. A dead peer's memory is freed only once unmapped."""
        link = None
        async with open_channel(address, self._peers.credentials) as channel:
            stub = node_pb2_grpc.KvExportStub(channel)
            call = stub.Open(node_pb2.OpenExportRequest())
            try:
                pool = await _read_pool(call, address)
                check_peer(address, pool.epoch, peer_epoch, self._local.layout, pool.layout)
                link = Link(await open_block_reader(self._local, pool, address), self._workers, stub)
                await link.connect(pool, address)
                if opened.done():  # an Unlink came first, and before Python 3.12 wait_for can hide that
                    return
                log.info("linked to %s over %s", address, link.transport)
                opened.set_result(link)
                with contextlib.suppress(grpc.RpcError):
                    await call.read()
            except RelayError as error:
                if not opened.done():  # an Unlink may have come first
                    opened.set_result(error)
            finally:
                if (entry := self._entries.get(peer_epoch)) and entry.opened is opened:
                    del self._entries[peer_epoch]
                if not opened.done():
                    opened.set_result(RelayError(Reason.LINK_FAILED, f"cannot link to {address}."))
                if link:
                    await link.close()


async def _read_pool(call: Any, address: str) -> node_pb2.ExportedPool:
    try:
        with relay_errors():
            return await asyncio.wait_for(call.read(), _CONNECT_SECONDS)
    except (RelayError, asyncio.TimeoutError) as error:
        raise unreachable_error(address, str(error) or "no answer") from None
