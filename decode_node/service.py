"""The decode role's part of the Node service."""

from __future__ import annotations

import asyncio
import time

from decode_node import manual_steps
from decode_node.policy import DecodePolicy
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import common_pb2, node_pb2
from node_runtime.engine.sessions import Request, completed_error, over_quota_error
from node_runtime.kv_transfer.receiver import KVReceiver
from node_runtime.scheduler.sequence import Purpose, Sequence, State
from node_runtime.server.node import Node, Role, inventoried


class DecodeService:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._engine = node.engine

    @inventoried
    async def reserve_kv(self, call: node_pb2.ReserveKvRequest) -> node_pb2.ReserveKvReply:
        self._node.require_role(common_pb2.ROLE_DECODE)
        staging = self._engine.validator.sequence(Purpose.STAGE, call.prompt, call.choices or 1)
        request = self._engine.open(call.ticket, [staging])
        try:
            await _until_past(State.WAITING, request, staging)
        except asyncio.CancelledError:
            self._engine.end(request)  # the caller has hung up, and will never learn of the blocks
            raise
        request.unrenewed_seconds = 0.0
        return node_pb2.ReserveKvReply(cached_tokens=staging.computed)

    @inventoried
    async def pull_kv(self, call: node_pb2.PullKvRequest) -> node_pb2.PullKvReply:
        link = self._node.links.get(self._engine.session(call.ticket.owner), call.source.node_epoch)
        request, staging = self._staging(call.ticket, State.RESERVED, "Call ReserveKv first.")
        if request.tasks or staging.writers:
            raise RelayError(Reason.DUPLICATE_REQUEST, f"request {request.id} is being pulled already.")
        pull = KVReceiver(self._engine, link, staging, self._node.links.silence_seconds)
        return await request.run(pull.run(call.source))

    @inventoried
    async def merge_kv(self, call: node_pb2.MergeKvRequest) -> node_pb2.MergeKvReply:
        if call.after_pull and (request := self._engine.find(call.ticket)) and request.sequences:
            await _until_past(State.RESERVED, request, request.sequences[0])
        _, staging = self._staging(call.ticket, State.STAGED, "Call PullKv first.")
        with self._engine.steps.marks.span("merge", tokens=len(staging.tokens)):
            self._engine.scheduler.merge(staging)
        return node_pb2.MergeKvReply(merged_at=time.monotonic())

    @inventoried
    async def run_decoder(self, call: node_pb2.RunDecoderRequest) -> node_pb2.RunDecoderReply:
        engine = self._engine
        continuations = call.continuations or engine.validator.first_choices(1)
        answers = engine.validator.choices(Purpose.GENERATE, call.prompt, call.sampling, continuations)
        request = engine.find(call.ticket)
        if request and len(request.sequences) == 1 and request.sequences[0].purpose is Purpose.STAGE:
            _, merged = self._staging(call.ticket, State.MERGED, "Call MergeKv first.")
            engine.check_fit(answers, request.session.quota)
            _check_continues(merged, answers)
            request.unrenewed_seconds = None
            engine.adopt(request, answers)
            engine.scheduler.start(merged, answers)
        else:
            if not call.any_role:
                self._node.require_role(common_pb2.ROLE_DECODE)
            self._open(call, answers)
        return node_pb2.RunDecoderReply()

    def _open(self, call: node_pb2.RunDecoderRequest, answers: list[Sequence]) -> None:
        """Answers that have brought their KV from another node start on it. The others are queued."""
        engine, moved = self._engine, {}
        staged_ids = {
            each.choice: each.staged_request_id
            for each in call.continuations
            if each.HasField("staged_request_id")
        }
        if len(set(staged_ids.values())) < len(staged_ids):
            raise RelayError(Reason.BAD_REQUEST, "two answers name the same staged_request_id.")
        for answer in answers:
            if answer.choice in staged_ids:
                ticket = node_pb2.Ticket()
                ticket.CopyFrom(call.ticket)
                ticket.request_id = staged_ids[answer.choice]
                _, moved[answer] = self._staging(ticket, State.MERGED, "Call MergeKv first.")
                _check_continues(moved[answer], [answer])
        engine.check_fit(answers, engine.session(call.ticket.owner).quota)
        request = engine.open(call.ticket, [answer for answer in answers if answer not in moved])
        engine.adopt(request, list(moved))
        for answer, merged in moved.items():
            engine.scheduler.start(merged, [answer])

    async def step_decoder(self, call: node_pb2.StepDecoderRequest) -> node_pb2.StepDecoderReply:
        return await manual_steps.step(self._engine, call)

    def _staging(self, ticket: node_pb2.Ticket, state: State, fix: str) -> tuple[Request, Sequence]:
        request = self._engine.find(ticket)
        if not request or not request.sequences or request.sequences[0].state is not state:
            raise RelayError(
                Reason.KV_NOT_FOUND, f"request {ticket.request_id} has no {state.name.lower()} KV here. {fix}"
            )
        return request, request.sequences[0]


async def _until_past(state: State, request: Request, staging: Sequence) -> None:
    while staging.state is state:
        request.changed.clear()
        await request.changed.wait()
    if staging.ended:
        raise over_quota_error() if staging.over_quota else completed_error(request.id)


def _check_continues(merged: Sequence, answers: list[Sequence]) -> None:
    first = answers[0]
    if first.root_key != merged.root_key or any(
        answer.tokens[: len(merged.tokens)] != merged.tokens for answer in answers
    ):
        fault = "the prompt does not start with the merged one. Give the same tokens and cache_salt."
    elif sum(answer.slots_wanted for answer in answers) > len(merged.slots):
        fault = f"ReserveKv set aside only {len(merged.slots)} slots. Give it the number of choices."
    elif any(answer.scores_prompt for answer in answers):
        fault = "merged KV cannot give prompt_logprobs. Ask RunPrompt for them."
    else:
        return
    raise RelayError(Reason.BAD_REQUEST, fault)


DECODE_ROLE = Role(common_pb2.ROLE_DECODE, DecodePolicy(), DecodeService)
