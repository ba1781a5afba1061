"""This node's ways into other nodes' KV pools."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import grpc

from kvrelay_proto import layout
from kvrelay_proto.credentials import PeerAccess
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.rpc import open_channel, relay_errors
from kvrelay_proto.v1 import node_pb2, node_pb2_grpc
from node_runtime import transports
from node_runtime.handoff.block_reading import BlockRead, LocalPool, block_read
from node_runtime.handoff.lease_calls import LeaseCalls
from node_runtime.ownership import Owner
from node_runtime.profiling.marks import Marks

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 10.0


class Link:
    def __init__(
        self,
        calls: LeaseCalls,
        reader: transports.Reader,
        local: LocalPool,
        blocks: BlockRead,
        marks: Marks,
    ) -> None:
        self.calls = calls
        self.transport = reader.name
        self.block_bytes = layout.block_bytes(local.layout)
        self._reader = reader
        self._marks = marks
        self._blocks = blocks
        # A thread of its own, so that neither the steps nor other links wait for a slow peer.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="kvrelay-link")
        self._closed = False

    def copy(self, peer_blocks: Sequence[int], own_blocks: Sequence[int]) -> asyncio.Future[None]:
        """The future is done only when nothing writes `own_blocks` any more, so never cancel it."""
        if self._closed:
            raise RelayError(Reason.LINK_FAILED, "the link has been closed.")
        return asyncio.get_running_loop().run_in_executor(self._thread, self._copy, peer_blocks, own_blocks)

    async def close(self) -> None:
        self._closed = True
        self.calls.close()
        self._thread.shutdown(wait=False)
        await asyncio.to_thread(self._reader.close)

    def _copy(self, peer_blocks: Sequence[int], own_blocks: Sequence[int]) -> None:
        try:
            with self._marks.span("pull", transport=self.transport, bytes=len(own_blocks) * self.block_bytes):
                self._blocks.read(self._reader, peer_blocks, own_blocks)
        except transports.TransportError as error:
            raise RelayError(Reason.LINK_FAILED, f"the {self.transport} transfer failed: {error}") from None


@dataclass(slots=True)
class _Entry:
    opened: asyncio.Future[Link | RelayError]
    keeper: asyncio.Task[None]
    users: set[Owner] = field(default_factory=set)


class Links:
    """One link for each peer epoch, shared by the owners that asked for it."""

    def __init__(
        self,
        local: LocalPool,
        transport: str,
        silence_seconds: float,
        marks: Marks,
        peers: PeerAccess | None = None,
    ) -> None:
        self._local = local
        self._peers = peers or PeerAccess()
        self._marks = marks
        self._transport = transport
        self.silence_seconds = silence_seconds
        self._entries: dict[int, _Entry] = {}

    async def link(self, owner: Owner, address: str, peer_epoch: int) -> node_pb2.LinkReply:
        if peer_epoch not in self._entries:
            opened = asyncio.get_running_loop().create_future()
            keeper = asyncio.create_task(self._keep(address, peer_epoch, opened))
            self._entries[peer_epoch] = _Entry(opened, keeper)
        entry = self._entries[peer_epoch]
        already_linked = owner in entry.users
        entry.users.add(owner)
        link = await asyncio.shield(entry.opened)
        if isinstance(link, RelayError):
            raise link
        return node_pb2.LinkReply(transport=link.transport, already_linked=already_linked)

    def get(self, owner: Owner, peer_epoch: int) -> Link:
        entry = self._used_by(owner, peer_epoch)
        link = entry.opened.result() if entry.opened.done() else None
        if not isinstance(link, Link):
            raise _not_linked()
        return link

    def unlink(self, owner: Owner, peer_epoch: int) -> None:
        entry = self._used_by(owner, peer_epoch)
        entry.users.remove(owner)
        if not entry.users:
            del self._entries[peer_epoch]
            entry.keeper.cancel()
            if not entry.opened.done():
                entry.opened.set_result(_not_linked())

    def unlink_all(self, owner: Owner) -> None:
        for peer_epoch in [epoch for epoch, entry in self._entries.items() if owner in entry.users]:
            self.unlink(owner, peer_epoch)

    def _used_by(self, owner: Owner, peer_epoch: int) -> _Entry:
        entry = self._entries.get(peer_epoch)
        if not entry or owner not in entry.users:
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
            raise _unreachable(address, str(error) or "no answer") from None
        if pool.epoch != peer_epoch:
            raise RelayError(Reason.STALE_EPOCH, f"{address} has restarted. Call Describe for its new epoch.")
        if difference := layout.mismatch(self._local.layout, pool.layout):
            raise RelayError(
                Reason.INCOMPATIBLE, f"the KV at {address} cannot be used here: its {difference}."
            )
        host = address.rpartition(":")[0].strip("[]")
        try:
            blocks = await asyncio.to_thread(block_read, self._local, pool.layout, pool.array_blocks)
            reader = await asyncio.to_thread(
                transports.connect,
                dict(pool.endpoints),
                host,
                blocks.target,
                self._transport,
                self.silence_seconds,
                self._peers.tls,
            )
        except transports.TransportError as error:
            raise _unreachable(address, str(error)) from None
        log.info("linked to %s over %s", address, reader.name)
        return Link(
            LeaseCalls(stub, pool.lease_socket, reader.name), reader, self._local, blocks, self._marks
        )


def _not_linked() -> RelayError:
    return RelayError(Reason.NOT_LINKED, "there is no link to that node. Call Link first.")


def _unreachable(address: str, cause: str) -> RelayError:
    return RelayError(
        Reason.LINK_FAILED,
        f"cannot link to {address} ({cause}). Check its --advertise-host and the firewall.",
    )
