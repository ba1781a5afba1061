"""Drives one node directly, through the operations that the coordinator uses."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from kvrelay_common.credentials import PeerAccess
from kvrelay_common.rpc import open_channel, relay_errors
from kvrelay_proto.epochs import new_epoch
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2, node_pb2_grpc

_ATTACH_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class SampledToken:
    choice: int
    index: int
    token_id: int
    finish: node_pb2.Finish
    logits: bytes | None


class NodeDriver:
    """A session on one node. `attach_to` makes one."""

    def __init__(self, address: str, stub: node_pb2_grpc.NodeStub, info: node_pb2.NodeInfo) -> None:
        self.address = address
        self.stub = stub
        self.info = info
        self.owner = new_epoch()
        self._tokens: defaultdict[int, asyncio.Queue[SampledToken | RelayError]] = defaultdict(asyncio.Queue)
        self._loss: RelayError | None = None
        self.last_prefill = node_pb2.PrefillReport()

    def ticket(self, request_id: int, attempt: int = 0) -> node_pb2.Ticket:
        return node_pb2.Ticket(
            owner=self.owner, node_epoch=self.info.epoch, request_id=request_id, attempt=attempt
        )

    async def call(self, method: str, **fields: Any) -> Any:
        """Calls a unary method of the Node service with its request's fields, and raises RelayError."""
        request_type = node_pb2.DESCRIPTOR.services_by_name["Node"].methods_by_name[method].input_type
        with relay_errors():
            return await getattr(self.stub, method)(getattr(node_pb2, request_type.name)(**fields))

    async def link(self, source: NodeDriver) -> node_pb2.LinkReply:
        return await self.call(
            "Link", owner=self.owner, peer_address=source.address, peer_epoch=source.info.epoch
        )

    async def next_token(self, request_id: int) -> SampledToken:
        tokens = self._tokens[request_id]
        if self._loss and tokens.empty():
            raise self._loss
        token = await tokens.get()
        if tokens.empty():
            self._tokens.pop(request_id, None)
        if isinstance(token, RelayError):
            raise token
        return token

    async def listen(self, events: Any) -> None:
        with contextlib.suppress(RelayError), relay_errors():
            while event := await events.read():
                self._take(event)
        self._loss = RelayError(Reason.NOT_SERVING, f"the node at {self.address} has gone.")
        for tokens in self._tokens.values():
            tokens.put_nowait(self._loss)

    def _take(self, event: node_pb2.NodeEvent) -> None:
        if event.prefills:
            self.last_prefill = event.prefills[-1]
        batch = event.tokens
        columns = batch.request_ids, batch.choices, batch.indices, batch.token_ids, batch.finishes
        for row, (request_id, choice, index, token_id, finish) in enumerate(zip(*columns, strict=True)):
            self._tokens[request_id].put_nowait(
                SampledToken(choice, index, token_id, finish, batch.logits.get(row))
            )
        for failure in event.failures:
            error = RelayError(Reason.numbered(failure.reason), failure.message)
            self._tokens[failure.request_id].put_nowait(error)


@contextlib.asynccontextmanager
async def attach_to(
    address: str, manual: node_pb2.ManualClient | None = None, peers: PeerAccess | None = None
) -> AsyncIterator[NodeDriver]:
    """On leaving, the node drops all of the driver's requests and links.

    Without `peers`, it presents KVRELAY_CLUSTER_TOKEN and the certificate in KVRELAY_TLS_DIR.
    """
    async with open_channel(address, (peers or PeerAccess.from_environment()).credentials) as channel:
        stub = node_pb2_grpc.NodeStub(channel)
        with relay_errors():
            info = await stub.Describe(node_pb2.DescribeRequest(), timeout=_ATTACH_SECONDS)
            driver = NodeDriver(address, stub, info)
            events = stub.Attach(
                node_pb2.AttachRequest(owner=driver.owner, node_epoch=info.epoch, manual=manual)
            )
            await events.read()
        listener = asyncio.create_task(driver.listen(events))
        try:
            yield driver
        finally:
            listener.cancel()
            events.cancel()
