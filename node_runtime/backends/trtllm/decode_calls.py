"""The decode role on TensorRT-LLM.

One generation_only run both fetches KV and generates. So PullKv submits it and returns when the KV has
arrived, MergeKv only checks that, and RunDecoder lets its tokens through.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from dataclasses import dataclass, field

from kvrelay_common.rpc import relay_errors
from kvrelay_proto.block_hash import prompt_digest
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import backend_pb2, backend_pb2_grpc, common_pb2, node_pb2
from node_runtime.backends.trtllm import support
from node_runtime.backends.trtllm.engine import TrtllmEngine
from node_runtime.backends.trtllm.peers import TRANSPORT, Peers
from node_runtime.backends.trtllm.room import Claim
from node_runtime.engine.sessions import Request, completed_error
from node_runtime.scheduler.sequence import Purpose, Sequence, State
from node_runtime.server.node import BaseNode, inventoried

_CONFIRM_SECONDS = 2.0


@dataclass(slots=True)
class _Staging:
    prompt: node_pb2.Prompt
    digest: bytes
    claim: Claim
    state: State = State.WAITING
    pulling: bool = False
    sampling: node_pb2.SamplingSpec | None = None
    first_tokens: dict[int, int] = field(default_factory=dict)  # by choice


class DecodeCalls:
    def __init__(self, node: BaseNode[TrtllmEngine, Peers]) -> None:
        self._node = node
        self._engine = node.engine

    @inventoried
    async def reserve_kv(self, call: node_pb2.ReserveKvRequest) -> node_pb2.ReserveKvReply:
        self._node.require_role(common_pb2.ROLE_DECODE)
        engine, slots = self._engine, call.choices or 1
        sequence = engine.validator.sequence(Purpose.STAGE, call.prompt, slots)
        engine.check_fit(sequence.prompt_length, call.max_tokens or 1)
        engine.check_hand_off(sequence.prompt_length)
        request, holdings = engine.open(call.ticket)
        # For whole answers, or the prefill's lease could run out while they wait for the rest.
        blocks = slots * engine.blocks_for(sequence.prompt_length + call.max_tokens)
        claim = engine.room.claim(slots, min(blocks, engine.pool.total), sequence.priority)
        holdings.reservation = claim
        staging = _Staging(call.prompt, prompt_digest(sequence.root_key, sequence.tokens), claim)
        holdings.hand_off = staging
        try:
            await request.run(claim.granted.wait())
        except asyncio.CancelledError:
            engine.end(request)  # the caller has hung up, and will never learn of the room
            raise
        staging.state, request.unrenewed_seconds = State.RESERVED, 0.0
        return node_pb2.ReserveKvReply()

    @inventoried
    async def pull_kv(self, call: node_pb2.PullKvRequest) -> node_pb2.PullKvReply:
        source = self._node.links.get(self._engine.session(call.ticket.owner), call.source.node_epoch)
        request, staging = self._staging(call.ticket, State.RESERVED, "Call ReserveKv first.")
        if staging.pulling:
            raise RelayError(Reason.DUPLICATE_REQUEST, f"request {request.id} is being pulled already.")
        staging.pulling, began = True, time.monotonic()
        try:
            pulled = await request.run(self._pull(request, staging, source, call.source))
        except RelayError as error:
            request.trace.note_failed_pull(began, error)
            raise
        else:
            request.trace.note_pull(began, pulled)
            return pulled
        finally:
            staging.pulling = False
            if staging.state is State.RESERVED and not request.ended:
                answers = self._engine.holdings[request].answers
                while answers:
                    answers.popitem()[1].stop()

    @inventoried
    async def merge_kv(self, call: node_pb2.MergeKvRequest) -> node_pb2.MergeKvReply:
        if call.after_pull and (request := self._engine.find(call.ticket)):
            staging = self._engine.holdings[request].hand_off
            while isinstance(staging, _Staging) and staging.state is State.RESERVED:
                request.changed.clear()
                await request.changed.wait()
                if request.ended:
                    raise completed_error(request.id)
        _, staging = self._staging(call.ticket, State.STAGED, "Call PullKv first.")
        staging.state = State.MERGED
        return node_pb2.MergeKvReply()

    @inventoried
    async def run_decoder(self, call: node_pb2.RunDecoderRequest) -> node_pb2.RunDecoderReply:
        engine = self._engine
        if any(each.HasField("staged_request_id") for each in call.continuations):
            raise support.unsupported(support.MOVING_KV)
        continuations = call.continuations or engine.validator.first_choices(1)
        sequences = engine.sequences(Purpose.GENERATE, call.prompt, call.sampling, continuations)
        request = engine.find(call.ticket)
        if request and isinstance(engine.holdings[request].hand_off, _Staging):
            sequences = self._let_through(call, sequences)
            request.unrenewed_seconds = None
        else:
            if not call.any_role:
                self._node.require_role(common_pb2.ROLE_DECODE)
            request, _ = engine.open(call.ticket)
        for sequence in sequences:
            engine.add_answer(request, sequence, call.prompt.cache_salt).generate()
        engine.settle(request)
        return node_pb2.RunDecoderReply()

    @inventoried
    async def lend_kv(self, call: node_pb2.LendKvRequest) -> node_pb2.LendKvReply:
        """For this reason the coordinator has another node compute the KV again."""
        raise support.unsupported(support.MOVING_KV, Reason.LINK_FAILED)

    async def _pull(
        self,
        request: Request,
        staging: _Staging,
        source: backend_pb2_grpc.StateExportStub,
        lent: node_pb2.Ticket,
    ) -> node_pb2.PullKvReply:
        state = await _claim(source, lent, staging.digest)
        started_at, engine = time.monotonic(), self._engine
        staging.sampling = state.sampling
        staging.first_tokens = {each.choice: each.first_token_id for each in state.answers}
        continuations = [
            node_pb2.Continuation(choice=each.choice, token_ids=[each.first_token_id])
            for each in state.answers
        ]
        sequences = engine.sequences(Purpose.GENERATE, staging.prompt, state.sampling, continuations)
        answers = [engine.add_answer(request, each, staging.prompt.cache_salt) for each in sequences]
        for answer, given in zip(answers, state.answers, strict=True):
            answer.fetch(given.state, given.seconds_left)
        engine.room.release(staging.claim)  # only now, so that the answers are first in line for it
        while any(answer.fetched_bytes is None for answer in answers) or any(each.error for each in answers):
            if error := next((answer.error for answer in answers if answer.error), None):
                raise error
            request.changed.clear()
            await request.changed.wait()
        kv_bytes = sum(answer.fetched_bytes or 0 for answer in answers)
        transfer_ms = (time.monotonic() - started_at) * 1000
        # The library has checked the transfer itself, so the KV is good even if this is lost.
        with contextlib.suppress(RelayError), relay_errors():
            confirmation = backend_pb2.ConfirmStateRequest(ticket=lent, kv_bytes=kv_bytes)
            await source.ConfirmState(confirmation, timeout=_CONFIRM_SECONDS)
        staging.state = State.STAGED
        request.changed.set()
        return node_pb2.PullKvReply(kv_bytes=kv_bytes, transport=TRANSPORT, transfer_ms=transfer_ms)

    def _let_through(self, call: node_pb2.RunDecoderRequest, sequences: list[Sequence]) -> list[Sequence]:
        """Keeps the fetched answers that the call asks for, and returns the sequences that have none."""
        request, staging = self._staging(call.ticket, State.MERGED, "Call MergeKv first.")
        staged, prompt = staging.prompt, call.prompt
        if (
            prompt.cache_salt != staged.cache_salt
            or prompt.token_ids[: len(staged.token_ids)] != staged.token_ids
        ):
            raise RelayError(
                Reason.BAD_REQUEST,
                "the prompt does not start with the merged one. Give the same tokens and cache_salt.",
            )
        holdings, others = self._engine.holdings[request], []
        fetched, holdings.answers, holdings.hand_off = holdings.answers, {}, None
        is_same = len(prompt.token_ids) == len(staged.token_ids) and call.sampling == staging.sampling
        for sequence in sequences:
            choice, generated = sequence.choice, sequence.tokens[sequence.prompt_length :].tolist()
            if is_same and generated == [staging.first_tokens.get(choice)]:
                holdings.answers[choice] = fetched.pop(choice)
                holdings.answers[choice].let_through()
            else:
                others.append(sequence)
        for answer in fetched.values():
            answer.stop()
        return others

    def _staging(self, ticket: node_pb2.Ticket, state: State, fix: str) -> tuple[Request, _Staging]:
        request = self._engine.find(ticket)
        staging = request and self._engine.holdings[request].hand_off
        if not request or not isinstance(staging, _Staging) or staging.state is not state:
            raise RelayError(
                Reason.KV_NOT_FOUND, f"request {ticket.request_id} has no {state.name.lower()} KV here. {fix}"
            )
        return request, staging


async def _claim(
    source: backend_pb2_grpc.StateExportStub, lent: node_pb2.Ticket, digest: bytes
) -> backend_pb2.HandOffState:
    try:
        with relay_errors():
            return await source.ClaimState(backend_pb2.ClaimStateRequest(ticket=lent, prompt_digest=digest))
    except RelayError as error:
        if error.reason is Reason.NOT_SERVING:
            raise RelayError(Reason.LINK_FAILED, f"the prompt node cannot be reached: {error}") from None
        raise
