"""The decode role's part of the Node service, for every backend.

A request that receives its KV goes from WAITING to RESERVED (ReserveKv), STAGED (PullKv) and MERGED
(MergeKv), and then starts generating (RunDecoder). This module holds callers to that order.
"""

from __future__ import annotations

import asyncio
import time

from decode_node import manual_steps
from decode_node.policy import DecodePolicy
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import common_pb2, node_pb2
from node_runtime.engine.backend import being_pulled_error
from node_runtime.engine.sessions import Request, completed_error
from node_runtime.scheduler.sequence import State
from node_runtime.server.node import Node, Role

_CALL_THAT_REACHES = {State.RESERVED: "ReserveKv", State.STAGED: "PullKv", State.MERGED: "MergeKv"}


class DecodeService:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._backend = node.backend
        self._engine = node.engine

    async def reserve_kv(self, call: node_pb2.ReserveKvRequest) -> node_pb2.ReserveKvReply:
        ticket = call.ticket
        session = self._engine.session(ticket.owner)
        self._node.require_role(common_pb2.ROLE_DECODE)
        with self._engine.track_call(ticket):
            try:
                cached_tokens = await self._backend.reserve(call)
            except asyncio.CancelledError:
                # The caller has hung up, so nobody would ever use or free the reservation.
                if request := session.find(ticket.request_id, ticket.attempt):
                    self._backend.abort(request)
                raise
        if request := session.find(ticket.request_id, ticket.attempt):
            request.unrenewed_seconds = 0.0
        return node_pb2.ReserveKvReply(cached_tokens=cached_tokens)

    async def pull_kv(self, call: node_pb2.PullKvRequest) -> node_pb2.PullKvReply:
        request, began = self._request_in(State.RESERVED, call.ticket), time.monotonic()
        if request.tasks:
            raise being_pulled_error(request.id)
        with self._engine.track_call(call.ticket):
            try:
                pulled = await request.run(self._backend.receive(request, call.source))
            except RelayError as error:
                if not request.ended:
                    request.trace.note_failed_pull(began, error)
                raise
        request.trace.note_pull(began, pulled)
        return pulled

    async def merge_kv(self, call: node_pb2.MergeKvRequest) -> node_pb2.MergeKvReply:
        state_of = self._backend.staging_state
        if call.after_pull and (pulling := self._engine.find(call.ticket)):
            with self._engine.track_call(call.ticket):
                await pulling.wait_until(lambda: state_of(pulling) is not State.RESERVED)
            if pulling.ended:
                raise completed_error(pulling.id)
        self._backend.merge(self._request_in(State.STAGED, call.ticket))
        return node_pb2.MergeKvReply(merged_at=time.monotonic())

    async def run_decoder(self, call: node_pb2.RunDecoderRequest) -> node_pb2.RunDecoderReply:
        request = self._engine.find(call.ticket)
        if request and self._backend.staging_state(request):
            self._backend.decode_merged(self._request_in(State.MERGED, call.ticket), call)
            request.unrenewed_seconds = None
        else:
            if not call.any_role:
                self._node.require_role(common_pb2.ROLE_DECODE)
            self._backend.decode(call, self._migrated(call))
        return node_pb2.RunDecoderReply()

    async def lend_kv(self, call: node_pb2.LendKvRequest) -> node_pb2.LendKvReply:
        with self._engine.track_call(call.ticket):
            return await self._backend.lend(call)

    async def step_decoder(self, call: node_pb2.StepDecoderRequest) -> node_pb2.StepDecoderReply:
        return await manual_steps.step(self._backend.manual_engine(), call)

    def _migrated(self, call: node_pb2.RunDecoderRequest) -> dict[int, Request]:
        """The requests that hold the KV of choices which have come from another node, by choice."""
        migrated = {}
        for each in call.continuations:
            if each.HasField("staged_request_id"):
                ticket = node_pb2.Ticket()
                ticket.CopyFrom(call.ticket)
                ticket.request_id = each.staged_request_id
                migrated[each.choice] = self._request_in(State.MERGED, ticket)
        if len(set(migrated.values())) < len(migrated):
            raise RelayError(Reason.BAD_REQUEST, "two choices name the same staged_request_id.")
        return migrated

    def _request_in(self, state: State, ticket: node_pb2.Ticket) -> Request:
        request = self._engine.find(ticket)
        if not request or self._backend.staging_state(request) is not state:
            raise RelayError(
                Reason.KV_NOT_FOUND,
                f"request {ticket.request_id} has no {state.name.lower()} KV here. "
                f"Call {_CALL_THAT_REACHES[state]} first.",
            )
        return request


DECODE_ROLE = Role(common_pb2.ROLE_DECODE, DecodePolicy(), DecodeService)
