"""The calls that are the same in either role: sessions, links, completion, status and block usage."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Awaitable, Callable

from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import node_pb2, requests_pb2
from kvrelay_proto.v1.common_pb2 import BlockCounts
from node_runtime.engine.sessions import Request
from node_runtime.server.node import Node


class CommonService:
    """Serves part of the Node service, and all of NodeHolders."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._backend = node.backend
        self._engine = node.engine

    async def describe(self, call: node_pb2.DescribeRequest) -> node_pb2.NodeInfo:
        self._node.info.manual_cluster_ids[:] = self._engine.manual_sessions
        return self._node.info

    async def attach(
        self, call: node_pb2.AttachRequest, send: Callable[[node_pb2.NodeEvent], Awaitable[None]]
    ) -> None:
        session = self._backend.attach(call)
        try:
            while event := await session.events.take():
                await send(event)
        finally:
            self._engine.detach(session)
            self._node.links.unlink_all(session)

    async def link(self, call: node_pb2.LinkRequest) -> node_pb2.LinkReply:
        session = self._engine.session(call.owner)
        return await self._node.links.link(session, call.peer_address, call.peer_epoch)

    async def unlink(self, call: node_pb2.UnlinkRequest) -> node_pb2.UnlinkReply:
        self._node.links.unlink(self._engine.session(call.owner), call.peer_epoch)
        return node_pb2.UnlinkReply()

    async def drain(self, call: node_pb2.DrainRequest) -> node_pb2.DrainReply:
        self._node.drain()
        return node_pb2.DrainReply()

    async def complete_request(self, call: node_pb2.CompleteRequestRequest) -> node_pb2.CompleteRequestReply:
        found = self._complete(call.ticket, call.choice if call.HasField("choice") else None)
        return node_pb2.CompleteRequestReply(found=found)

    async def reconcile(self, call: node_pb2.ReconcileRequest) -> node_pb2.ReconcileReply:
        ticket = node_pb2.Ticket(owner=call.owner, node_epoch=call.node_epoch)
        self._engine.find(ticket)  # refuses a stale epoch
        for each in call.completions:
            ticket.request_id, ticket.attempt = each.request_id, each.attempt
            # A choice that has not forked yet cannot be ended alone. The coordinator drops its tokens.
            with contextlib.suppress(RelayError):
                self._complete(ticket, each.choice if each.HasField("choice") else None)
        session = self._engine.session(call.owner)
        session.renew_reservations()
        if call.inventory:
            session.events.add_inventory(session.inventory())
        return node_pb2.ReconcileReply()

    async def set_role(self, call: node_pb2.SetRoleRequest) -> node_pb2.SetRoleReply:
        self._node.set_role(call.role)
        return node_pb2.SetRoleReply()

    async def get_block_status(self, call: node_pb2.GetBlockStatusRequest) -> node_pb2.NodeLoad:
        load = self._backend.detailed_load()
        if quota := call.owner and self._engine.session(call.owner).quota:
            free = quota.free_blocks
            load.quota.CopyFrom(
                BlockCounts(size=load.blocks.size, total=quota.blocks, free=free, in_use=quota.blocks - free)
            )
        return load

    async def get_step_costs(self, call: node_pb2.GetStepCostsRequest) -> node_pb2.GetStepCostsReply:
        return self._backend.step_costs()

    async def get_holders(self, call: requests_pb2.GetHoldersRequest) -> requests_pb2.NodeHoldings:
        sessions = self._engine.sessions
        holders = [self._holder(request) for session in sessions for request in session.requests.values()]
        holders.sort(key=lambda holder: -holder.blocks)
        return requests_pb2.NodeHoldings(blocks=self._engine.load().blocks, holders=holders)

    def _complete(self, ticket: node_pb2.Ticket, choice: int | None) -> bool:
        request = self._engine.find(ticket)
        if choice is None:
            self._engine.session(ticket.owner).remember_completed(ticket.request_id, ticket.attempt)
        if request:
            self._backend.abort(request, choice)
        return request is not None

    def _holder(self, request: Request) -> requests_pb2.Holder:
        state, blocks = self._backend.block_usage(request)
        return requests_pb2.Holder(
            request_id=request.trace.label,
            cluster_id=request.session.cluster_id,
            state=state,
            blocks=blocks,
            age_ms=(time.monotonic() - request.trace.opened_at) * 1000,
        )
