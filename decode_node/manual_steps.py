"""StepDecoder: one token for each of a manual client's merged requests, with inputs of its choosing."""

from __future__ import annotations

import asyncio

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2
from node_runtime.engine import Engine
from node_runtime.ownership import Request
from node_runtime.scheduling.sequence import Purpose, Sequence, State
from node_runtime.step import SamplingSpec


async def step(engine: Engine, call: node_pb2.StepDecoderRequest) -> node_pb2.StepDecoderReply:
    """Every row is checked before any is changed, so a refused step can be made again."""
    owner = engine.owner(call.owner)
    if not owner.quota:
        raise RelayError(Reason.BAD_REQUEST, "only a manual client may step. Set manual in Attach.")
    if not call.rows or len({row.request_id for row in call.rows}) < len(call.rows):
        raise RelayError(Reason.BAD_REQUEST, "give at least one row, and no request twice.")
    if call.sampling.grammar or call.sampling.HasField("logprobs"):
        raise RelayError(Reason.BAD_REQUEST, "a manual step takes no grammar or logprobs. Ask for logits.")
    sampling = engine.intake.sampling(call.sampling)
    tokens = engine.intake.tokens(row.token_id for row in call.rows)
    requests = [_steppable(engine, owner.requests.get(row.request_id), row.request_id) for row in call.rows]
    lasts = [request.sequences[-1] for request in requests]
    wanted = sum(engine.pool.blocks_for(len(last.tokens) + 1) - len(last.blocks) for last in lasts)
    if wanted and wanted > (free := min(owner.quota.free_blocks, engine.pool.available)):
        raise RelayError(
            Reason.NO_FREE_BLOCKS,
            f"the step needs {wanted} more blocks, and {free} are free. Complete a request.",
        )
    results = []
    for request, token in zip(requests, tokens, strict=True):
        engine.scheduler.feed(_stepper(engine, request, sampling), token, sampling)
        request.stepped = asyncio.get_running_loop().create_future()
        results.append(request.stepped)
    engine.steps.wake()
    reply = node_pb2.StepDecoderReply()
    for result in results:
        outcome = result.result() if result.done() else await asyncio.shield(result)
        if isinstance(outcome, RelayError):
            raise outcome
        reply.token_ids.append(outcome[0])
        if sampling.return_logits:
            reply.logits.append(outcome[1])
    return reply


def _steppable(engine: Engine, request: Request | None, request_id: int) -> Request:
    last = request.sequences[-1] if request and request.sequences else None
    if not request or not last or not (last.state is State.MERGED or last.purpose is Purpose.STEP):
        raise RelayError(
            Reason.KV_NOT_FOUND, f"request {request_id} has no merged KV here. Call MergeKv first."
        )
    if request.stepped and not request.stepped.done():
        raise RelayError(Reason.DUPLICATE_REQUEST, f"request {request_id} is in a step already.")
    if len(last.tokens) >= engine.runner.max_model_len:
        raise RelayError(
            Reason.TOO_LONG, f"request {request_id} has reached the limit of {len(last.tokens)} tokens."
        )
    return request


def _stepper(engine: Engine, request: Request, sampling: SamplingSpec) -> Sequence:
    last = request.sequences[-1]
    if last.purpose is Purpose.STEP:
        return last
    stepper = Sequence(Purpose.STEP, last.tokens[:], last.prompt_length, last.root_key, sampling=sampling)
    engine.adopt(request, [stepper])
    engine.scheduler.start(last, [stepper])
    return stepper
