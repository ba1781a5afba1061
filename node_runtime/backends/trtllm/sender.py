"""The StateExport service: gives a decode node what the library needs to fetch a prefill's KV."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import backend_pb2, node_pb2
from node_runtime.backends.trtllm.engine import Resources, TrtllmEngine
from node_runtime.engine.sessions import Request


@dataclass(slots=True)
class _Loan:
    sampling: node_pb2.SamplingSpec
    claimed: bool = False


class StateSender:
    def __init__(self, engine: TrtllmEngine, lease_seconds: float) -> None:
        self._engine = engine
        self._lease_seconds = lease_seconds

    def lend(self, request: Request, sampling: node_pb2.SamplingSpec) -> None:
        resources = self._engine.resources[request]
        resources.hand_off = _Loan(sampling)
        request.tasks.add(asyncio.create_task(self._expire(request, resources)))

    async def claim_state(self, call: backend_pb2.ClaimStateRequest) -> backend_pb2.HandOffState:
        request = self._engine.find(call.ticket)
        resources = self._engine.resources[request] if request else Resources()
        loan = resources.hand_off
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
        await _until_prefilled(request, resources)
        if request.ended:
            raise RelayError(Reason.LEASE_ENDED, f"request {request.id} ended on the prompt node.")
        state = backend_pb2.HandOffState(sampling=loan.sampling)
        for number, choice in resources.choices.items():
            if choice.state:
                state.answers.add(
                    choice=number,
                    first_token_id=choice.sequence.tokens[-1],
                    state=choice.state,
                    seconds_left=choice.kept_since + self._lease_seconds - time.monotonic(),
                )
        return state

    async def confirm_state(self, call: backend_pb2.ConfirmStateRequest) -> backend_pb2.ConfirmStateReply:
        request = self._engine.find(call.ticket)
        self._engine.kv_bytes_sent += call.kv_bytes
        if request:
            self._engine.end(request)
        return backend_pb2.ConfirmStateReply()

    async def _expire(self, request: Request, resources: Resources) -> None:
        """No call frees a finished prefill. The library's time-out does, and the request ends with it."""
        await _until_prefilled(request, resources)
        await asyncio.sleep(self._engine.limits.transfer_seconds)
        self._engine.end(request)


async def _until_prefilled(request: Request, resources: Resources) -> None:
    await request.wait_until(lambda: request.ended or all(each.done for each in resources.choices.values()))
