"""This node's links. The library connects to a peer by itself, so a link carries only hand-off state."""

from __future__ import annotations

import asyncio

import grpc

from kvrelay_common.credentials import PeerAccess
from kvrelay_common.rpc import open_channel, relay_errors
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import backend_pb2_grpc, node_pb2, node_pb2_grpc
from node_runtime.engine.backend import check_peer, incompatible_error, not_linked_error, unreachable_error
from node_runtime.engine.sessions import Session

TRANSPORT = "trtllm-nixl"
_CONNECT_SECONDS = 10.0


class TrtllmLinks:
    def __init__(self, info: node_pb2.NodeInfo, access: PeerAccess) -> None:
        self._info = info
        self._access = access
        self._channels: dict[tuple[Session, int], grpc.aio.Channel] = {}  # by session and peer epoch
        self._closing: set[asyncio.Task[None]] = set()

    async def link(self, session: Session, address: str, peer_epoch: int) -> node_pb2.LinkReply:
        channel = open_channel(address, self._access.credentials)
        try:
            await self._check(channel, address, peer_epoch)
        except BaseException:
            self._close(channel)
            raise
        if already_linked := self._channels.setdefault((session, peer_epoch), channel) is not channel:
            self._close(channel)
        return node_pb2.LinkReply(transport=TRANSPORT, already_linked=already_linked)

    def get(self, session: Session, peer_epoch: int) -> backend_pb2_grpc.StateExportStub:
        return backend_pb2_grpc.StateExportStub(self._channel(session, peer_epoch))

    def unlink(self, session: Session, peer_epoch: int) -> None:
        self._close(self._channel(session, peer_epoch))
        del self._channels[session, peer_epoch]

    def unlink_all(self, session: Session) -> None:
        for key in [key for key in self._channels if key[0] is session]:
            self.unlink(*key)

    def _channel(self, session: Session, peer_epoch: int) -> grpc.aio.Channel:
        if (session, peer_epoch) not in self._channels:
            raise not_linked_error()
        return self._channels[session, peer_epoch]

    def _close(self, channel: grpc.aio.Channel) -> None:
        task = asyncio.create_task(channel.close())
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    async def _check(self, channel: grpc.aio.Channel, address: str, peer_epoch: int) -> None:
        try:
            with relay_errors():
                describe = node_pb2_grpc.NodeStub(channel).Describe
                peer = await describe(node_pb2.DescribeRequest(), timeout=_CONNECT_SECONDS)
        except RelayError as error:
            raise unreachable_error(address, str(error)) from None
        if peer.backend != self._info.backend:
            raise incompatible_error(address, f"back end is {peer.backend}, not {self._info.backend}")
        check_peer(address, peer.epoch, peer_epoch, self._info.layout, peer.layout)
