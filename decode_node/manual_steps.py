"""StepDecoder: one token for each of a manual client's merged requests, with inputs of its choosing.

A client nearly always feeds back the token that it was given. On a device that overlaps steps, that token is
computed as a draft while the reply travels. If the client feeds another token, the draft is rolled back.
"""

from __future__ import annotations

import asyncio
import copy
import dataclasses
from typing import TYPE_CHECKING, NamedTuple

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2
from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.engine.sessions import Request, Session
from node_runtime.scheduler.sequence import Purpose, Sequence, State

if TYPE_CHECKING:
    from node_runtime.engine.core import Engine


@dataclasses.dataclass(eq=False, slots=True)
class _SteppedSequence(Sequence):
    """The client has fed it the tokens before `draft_start`, and only the client ends it."""

    result_owed: bool = False  # another row failed, so the client did not get its last step's result

    def finish_reason(self, token: int, position: int) -> node_pb2.Finish:
        return node_pb2.FINISH_NONE

    def expects(self, token: int, sampling: SamplingSpec) -> bool:
        """Whether this is the step that the model runner is set up for."""
        draft = self.tokens[self.draft_start : self.draft_start + 1]
        return sampling == self.sampling and draft.tolist() == [token]

    def feed(self, token: int, sampling: SamplingSpec, ahead: bool) -> None:
        """With `ahead`, the token sampled from this one is computed too.

        No step may be in flight if the token is unexpected.
        """
        if not self.expects(token, sampling):
            del self.tokens[self.draft_start :]
            self.tokens.append(token)
            self.computed = self.scheduled = self.draft_start
            self.sampling, self.slot_loaded, self.kv.changed_from = sampling, False, 0
        self.draft_start += 1
        self.compute_up_to(self.draft_start + ahead)


class _Row(NamedTuple):
    request: Request
    token: int
    sampling: SamplingSpec

    @property
    def sequence(self) -> Sequence:
        """The merged staging, until the request's first step."""
        return self.request.sequences[-1]

    @property
    def stepped(self) -> _SteppedSequence | None:
        return self.sequence if isinstance(self.sequence, _SteppedSequence) else None

    @property
    def is_repeat(self) -> bool:
        return self.stepped is not None and self.stepped.result_owed

    @property
    def length(self) -> int:
        """With this row's token."""
        return (self.stepped.draft_start if self.stepped else len(self.sequence.tokens)) + 1

    @property
    def is_expected(self) -> bool:
        return self.stepped is not None and self.stepped.expects(self.token, self.sampling)


async def step(engine: Engine, call: node_pb2.StepDecoderRequest) -> node_pb2.StepDecoderReply:
    """Every row is checked before any is changed, so a refused step can be made again.

    If a row fails in the step, the others keep their results until the step is made again without it.
    """
    session = engine.session(call.owner)
    rows = _read_rows(engine, session, call)
    while drafting := [
        row.sequence for row in rows if row.sequence.writers and not (row.is_expected or row.is_repeat)
    ]:
        await engine.wait_for_writes(drafting)  # a step in flight is computing another token
        rows = _read_rows(engine, session, call)
    fresh = [row for row in rows if not row.is_repeat]
    ahead = _check_blocks(engine, session, fresh)
    for row in fresh:
        sequence = row.stepped or _start(engine, row)
        sequence.feed(row.token, row.sampling, ahead)
        engine.kv_cache.grow(sequence.kv, sequence.final_length)
        result = row.request.stepped = asyncio.get_running_loop().create_future()
        if len(sequence.tokens) > sequence.draft_start:
            result.set_result((sequence.tokens[sequence.draft_start], b""))
    engine.steps.wake()
    sequences = [row.stepped for row in rows if row.stepped]
    results = [row.request.stepped for row in rows if row.request.stepped]
    outcomes = [each.result() if each.done() else await asyncio.shield(each) for each in results]
    reply, failure = node_pb2.StepDecoderReply(), None
    for row, outcome in zip(rows, outcomes, strict=True):
        if isinstance(outcome, RelayError):
            failure = failure or RelayError(outcome.reason, f"request {row.request.id} has ended: {outcome}")
            continue
        reply.token_ids.append(outcome[0])
        if call.sampling.return_logits:
            reply.logits.append(outcome[1])
    for sequence in sequences:
        sequence.result_owed = failure is not None
    if failure:
        raise failure
    return reply


def _read_rows(engine: Engine, session: Session, call: node_pb2.StepDecoderRequest) -> list[_Row]:
    if not session.quota:
        raise RelayError(Reason.BAD_REQUEST, "only a manual client may step. Set manual in Attach.")
    if not call.rows or len({row.request_id for row in call.rows}) < len(call.rows):
        raise RelayError(Reason.BAD_REQUEST, "give at least one row, and no request twice.")
    if call.sampling.grammar or call.sampling.HasField("logprobs"):
        raise RelayError(Reason.BAD_REQUEST, "a manual step takes no grammar or logprobs. Ask for logits.")
    sampling = engine.validator.sampling(call.sampling)
    rows = [
        _Row(
            _steppable(session, row.request_id),
            token,
            _with_seed(sampling, row.seed) if row.HasField("seed") else sampling,
        )
        for row, token in zip(
            call.rows, engine.validator.tokens(row.token_id for row in call.rows), strict=True
        )
    ]
    for row in rows:
        sequence = row.sequence
        if row.is_repeat:
            token = sequence.tokens[sequence.draft_start - 1]
            if (row.token, row.sampling) != (token, sequence.sampling):
                raise RelayError(
                    Reason.BAD_REQUEST,
                    f"request {row.request.id} took token {token} in a step in which another request failed. "
                    "Repeat its row unchanged to get the result.",
                )
        elif row.length > (limit := engine.runner.max_model_len):
            raise RelayError(
                Reason.TOO_LONG, f"request {row.request.id} has reached the limit of {limit} tokens."
            )
    return rows


def _steppable(session: Session, request_id: int) -> Request:
    request = session.requests.get(request_id)
    last = request.sequences[-1] if request and request.sequences else None
    if not request or not last or not (last.state is State.MERGED or last.purpose is Purpose.STEP):
        raise RelayError(
            Reason.KV_NOT_FOUND, f"request {request_id} has no merged KV here. Call MergeKv first."
        )
    if request.stepped and not request.stepped.done():
        raise RelayError(Reason.DUPLICATE_REQUEST, f"request {request_id} is in a step already.")
    return request


def _check_blocks(engine: Engine, session: Session, rows: list[_Row]) -> bool:
    """Returns whether to compute a step ahead: for all rows or none, so that they stay in one batch."""

    def missing(extra: int) -> int:
        return sum(engine.kv_cache.blocks_to_grow(row.sequence.kv, row.length + extra) for row in rows)

    # A recurrent state cannot be rolled back.
    may_draft = engine.runner.pipeline_depth > 1 and not engine.kv_cache.states
    ahead = may_draft and all(
        row.is_expected and not row.sampling.return_logits and row.length < engine.runner.max_model_len
        for row in rows
    )
    if not missing(ahead):
        return ahead
    assert session.quota
    free = min(session.quota.free_blocks, engine.kv_cache.available)
    if missing(0) > free:
        raise RelayError(
            Reason.NO_FREE_BLOCKS,
            f"the step needs {missing(0)} more blocks, and {free} are free. Complete a request.",
        )
    # A draft never takes the last block that each slot could need.
    return ahead and missing(1) + session.quota.slots * engine.kv_cache.sizes.paged_groups <= free


def _start(engine: Engine, row: _Row) -> _SteppedSequence:
    merged, length = row.sequence, row.sequence.prompt_length
    sequence = _SteppedSequence(
        Purpose.STEP, merged.tokens[:], length, merged.root_key, draft_start=length, computed=length
    )
    engine.adopt(row.request, [sequence])
    engine.scheduler.fork(merged, sequence, length)
    engine.scheduler.end(merged)
    return sequence


def _with_seed(sampling: SamplingSpec, seed: int) -> SamplingSpec:
    seeded = copy.copy(sampling)
    seeded.seed = seed
    return seeded
