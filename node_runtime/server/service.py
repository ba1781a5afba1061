"""The part of the Node service that is the same in either role."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Awaitable, Callable
from typing import Protocol, runtime_checkable

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2
from kvrelay_proto.v1.common_pb2 import BlockCounts
from node_runtime.engine.core import Engine
from node_runtime.engine.sessions import Request
from node_runtime.kv_transfer.migration import lend_running
from node_runtime.scheduler.sequence import Purpose
from node_runtime.server.node import AnyNode, Node, inventoried


class CommonCalls(abc.ABC):
    """On any back end."""

    def __init__(self, node: AnyNode) -> None:
        self._node = node
        self._engine = node.engine

    async def describe(self, request: node_pb2.DescribeRequest) -> node_pb2.NodeInfo:
        self._node.info.manual_cluster_ids[:] = self._engine.manual_sessions
        return self._node.info

    async def attach(
        self, request: node_pb2.AttachRequest, send: Callable[[node_pb2.NodeEvent], Awaitable[None]]
    ) -> None:
        manual = request.manual if request.HasField("manual") else None
        session = self._engine.attach(request.owner, request.node_epoch, manual)
        try:
            while event := await session.events.take():
                await send(event)
        finally:
            self._engine.detach(session)
            self._node.links.unlink_all(session)

    async def link(self, request: node_pb2.LinkRequest) -> node_pb2.LinkReply:
        session = self._engine.session(request.owner)
        return await self._node.links.link(session, request.peer_address, request.peer_epoch)

    async def unlink(self, request: node_pb2.UnlinkRequest) -> node_pb2.UnlinkReply:
        self._node.links.unlink(self._engine.session(request.owner), request.peer_epoch)
        return node_pb2.UnlinkReply()

    async def drain(self, request: node_pb2.DrainRequest) -> node_pb2.DrainReply:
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
            # A choice that cannot be ended alone yet runs on, and its tokens are dropped.
            with contextlib.suppress(RelayError):
                self._complete(ticket, each.choice if each.HasField("choice") else None)
        session = self._engine.session(call.owner)
        session.renew_reservations()
        if call.inventory:
            session.events.add_inventory(session.inventory())
        return node_pb2.ReconcileReply()

    def _complete(self, ticket: node_pb2.Ticket, choice: int | None) -> bool:
        engine = self._engine
        request = engine.find(ticket)
        if choice is None:
            engine.session(ticket.owner).remember_completed(ticket.request_id, ticket.attempt)
            if request:
                engine.end(request)
        elif request:
            self._end_choice(request, choice)
        return request is not None

    async def get_block_status(self, request: node_pb2.GetBlockStatusRequest) -> node_pb2.NodeLoad:
        load = self._engine.load()
        if quota := request.owner and self._engine.session(request.owner).quota:
            free = quota.free_blocks
            load.quota.CopyFrom(
                BlockCounts(size=load.blocks.size, total=quota.blocks, free=free, in_use=quota.blocks - free)
            )
        return load

    @abc.abstractmethod
    def _end_choice(self, request: Request, choice: int) -> None: ...


@runtime_checkable
class _CountsExperts(Protocol):
    def expert_use(self) -> node_pb2.ExpertUse | None: ...


class NativeCommonCalls(CommonCalls):
    _node: Node
    _engine: Engine

    async def get_block_status(self, request: node_pb2.GetBlockStatusRequest) -> node_pb2.NodeLoad:
        load, runner = await super().get_block_status(request), self._engine.runner
        # Not in every heartbeat, because it is read from the device.
        if isinstance(runner, _CountsExperts) and (use := runner.expert_use()) is not None:
            load.expert_use.CopyFrom(use)
        return load

    @inventoried
    async def lend_kv(self, call: node_pb2.LendKvRequest) -> node_pb2.LendKvReply:
        return await lend_running(self._engine, call, self._node.lease_seconds)

    async def attach(
        self, request: node_pb2.AttachRequest, send: Callable[[node_pb2.NodeEvent], Awaitable[None]]
    ) -> None:
        self._engine.heed_target(request.itl_slo_ms)
        await super().attach(request, send)

    async def get_step_costs(self, request: node_pb2.GetStepCostsRequest) -> node_pb2.GetStepCostsReply:
        if not self._engine.costs:
            raise RelayError(Reason.BAD_REQUEST, "this node runs no model, so it does not time its steps.")
        return self._engine.costs.report()

    async def set_role(self, request: node_pb2.SetRoleRequest) -> node_pb2.SetRoleReply:
        self._node.set_role(request.role)
        return node_pb2.SetRoleReply()

    def _end_choice(self, request: Request, choice: int) -> None:
        engine = self._engine
        answers = [each for each in request.sequences if each.purpose is Purpose.GENERATE]
        if not answers or any(each.siblings for each in answers):
            raise RelayError(
                Reason.BAD_REQUEST, "the answers have not parted yet. Leave choice out to end them all."
            )
        for answer in answers:
            if answer.choice == choice:
                engine.scheduler.end(answer)
        engine.steps.wake()
