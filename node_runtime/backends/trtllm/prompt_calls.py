"""The prompt role on TensorRT-LLM: context_only runs, and the export of their state."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass

from kvrelay_proto.block_hash import prompt_digest
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import backend_pb2, common_pb2, node_pb2
from node_runtime.backends.trtllm import support
from node_runtime.backends.trtllm.engine import Holdings, TrtllmEngine
from node_runtime.backends.trtllm.peers import Peers
from node_runtime.engine.sessions import Request
from node_runtime.scheduler.sequence import Purpose
from node_runtime.server.node import BaseNode, inventoried


@dataclass(slots=True)
class _Loan:
    sampling: node_pb2.SamplingSpec
    claimed: bool = False


class PromptCalls:
    def __init__(self, node: BaseNode[TrtllmEngine, Peers]) -> None:
        self._node = node
        self._engine = node.engine

    @inventoried
    async def run_prompt(self, call: node_pb2.RunPromptRequest) -> node_pb2.RunPromptReply:
        self._node.require_role(common_pb2.ROLE_PROMPT)
        engine = self._engine
        if not call.HasField("sampling"):
            raise support.unsupported(support.PARTIAL_SPLITS)
        choices = engine.validator.first_choices(call.choices)
        sequences = engine.sequences(Purpose.PREFILL, call.prompt, call.sampling, choices)
        if call.lend:
            engine.check_hand_off(sequences[0].prompt_length)
        request, holdings = engine.open(call.ticket, is_prompt=True)
        if call.lend:
            request.prompt_digest = prompt_digest(sequences[0].root_key, sequences[0].tokens)
            holdings.hand_off = _Loan(call.sampling)
            request.tasks.add(asyncio.create_task(self._expire(request, holdings)))
        for sequence in sequences:
            engine.add_answer(request, sequence, call.prompt.cache_salt).prefill(call.lend)
        return node_pb2.RunPromptReply()

    async def claim_state(self, call: backend_pb2.ClaimStateRequest) -> backend_pb2.HandOffState:
        request = self._engine.find(call.ticket)
        holdings = self._engine.holdings[request] if request else Holdings()
        loan = holdings.hand_off
        if not request or not isinstance(loan, _Loan) or loan.claimed:
            raise RelayError(
                Reason.KV_NOT_FOUND,
                f"no KV is lent for request {call.ticket.request_id}: it has ended, or has a reader.",
            )
        if call.prompt_digest != request.prompt_digest:
            raise RelayError(
                Reason.BAD_REQUEST, "the source computed another prompt. Give the same tokens and cache_salt."
            )
        loan.claimed = True
        await _until_prefilled(request, holdings)
        if request.ended:
            raise RelayError(Reason.LEASE_ENDED, f"request {request.id} ended on the prompt node.")
        state = backend_pb2.HandOffState(sampling=loan.sampling)
        for choice, answer in holdings.answers.items():
            if answer.state:
                state.answers.add(
                    choice=choice,
                    first_token_id=answer.sequence.tokens[-1],
                    state=answer.state,
                    seconds_left=answer.kept_since + self._node.lease_seconds - time.monotonic(),
                )
        return state

    async def confirm_state(self, call: backend_pb2.ConfirmStateRequest) -> backend_pb2.ConfirmStateReply:
        request = self._engine.find(call.ticket)
        self._engine.kv_bytes_sent += call.kv_bytes
        if request:
            self._engine.end(request)
        return backend_pb2.ConfirmStateReply()

    async def _expire(self, request: Request, holdings: Holdings) -> None:
        """No call frees a finished prefill. The library's time-out does, and the request ends with it."""
        await _until_prefilled(request, holdings)
        await asyncio.sleep(self._engine.limits.transfer_seconds)
        self._engine.end(request)


async def _until_prefilled(request: Request, holdings: Holdings) -> None:
    while not request.ended and not all(answer.done for answer in holdings.answers.values()):
        request.changed.clear()
        await request.changed.wait()
