"""The decoder role: the staging area, the table of batch slots, and the steps."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kvrelay.adapters.ascend_status import LLMException, LLMStatusCode
from kvrelay.adapters.llm_engine.errors import (
    NumericOverflow,
    already_completed,
    integer,
    invalid,
    repeated,
    time_limit,
)
from kvrelay.adapters.llm_engine.inputs import token_id
from kvrelay.adapters.llm_engine.links import ModelLinks
from kvrelay.adapters.llm_engine.model import CompletedIds, Model
from kvrelay.adapters.llm_engine.node_client import seconds_until
from kvrelay.adapters.llm_engine.options import BATCH_SIZE, BATCHES, EXECUTE_WAIT, MAX_SEQ_LEN, PULL_WAIT
from kvrelay.adapters.llm_engine.sampling import Sampling, random_seed
from kvrelay.adapters.llm_engine.types import INVALID_ID, Sample
from kvrelay_proto.v1 import node_pb2

# A step that fails with one of these has changed nothing.
REFUSALS = (
    LLMStatusCode.LLM_PARAM_INVALID,
    LLMStatusCode.LLM_SEQ_LEN_OVER_LIMIT,
    LLMStatusCode.LLM_NO_FREE_BLOCK,
)

Slot = tuple[int, int]  # batch_id and batch_index
_StepInputs = tuple[int, Sampling, bool]  # the token, the sampling parameters and return_logits


@dataclass(eq=False, slots=True)
class _Request:
    """A request's KV on the node, from its pull to its completion."""

    req_id: int
    ticket: node_pb2.Ticket
    length: int = 0
    slot: Slot | None = None
    stepping: bool = False
    # The inputs and the result of a step that raised because of another request. Repeating it returns this.
    unreturned: tuple[_StepInputs, Sample] | None = None
    default_seed: int = field(default_factory=random_seed)  # for sampling parameters without a seed


class Decoder:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.peers = ModelLinks(model.node)
        # Guards all that follows. It is notified when a step ends or a slot is freed.
        self.changed = threading.Condition()
        self.completed = CompletedIds()
        self._node = model.node
        self._options = model.options
        self._pull_lock = threading.Lock()
        self._pulling: _Request | None = None
        self._staged: _Request | None = None
        self._merged: dict[int, _Request] = {}
        self._slots: dict[Slot, _Request] = {}

    def is_merged(self, req_id: int) -> bool:
        return req_id in self._merged

    def free_index(self) -> int | None:
        """The first idle slot of batch 0."""
        return next(
            (index for index in range(self._options.batch_size) if (0, index) not in self._slots), None
        )

    def pull(self, req_id: int, cluster_id: int) -> None:
        with self._pull_lock:
            kv = _Request(req_id, self._node.ticket())
            with self.changed:
                if req_id in self._merged:
                    raise repeated(req_id, "is in the batch already. Complete it first, or use a new id.")
                self._pulling = kv
            try:
                self._fetch(kv, cluster_id)
                with self.changed:
                    if self._pulling is not kv:
                        raise already_completed(req_id)
                    if req_id in self._merged:
                        raise repeated(req_id, "was merged during its second pull. Use a new id.")
                    replaced, self._staged, self._pulling = self._staged, kv, None
                    self.completed.forget(req_id)
            except BaseException:
                self._pulling = None
                if kv.length:
                    self._node.discard(kv.ticket)
                raise
            if replaced:
                self._node.discard(replaced.ticket)

    def merge(self, req_id: int, batch_index: int, batch_id: int) -> None:
        options = self._options
        slot = (
            integer(f"batch_id, which {BATCHES} limits,", batch_id, 0, options.batches - 1),
            integer(f"batch_index, which {BATCH_SIZE} limits,", batch_index, 0, options.batch_size - 1),
        )
        with self.changed:
            kv = self._staged
            if not kv or kv.req_id != req_id:
                holds = f"holds request {kv.req_id}" if kv else "is empty"
                raise LLMException(
                    f"request {req_id} is not in the staging area, which {holds}. Merge after each PullKv.",
                    LLMStatusCode.LLM_KV_CACHE_NOT_EXIST,
                )
            if occupant := self._slots.get(slot):
                raise invalid(
                    f"slot {batch_index} of batch {batch_id} holds request {occupant.req_id}. "
                    "Complete that first, or choose an idle slot."
                )
            self._node.call(self._node.stub.MergeKv, node_pb2.MergeKvRequest(ticket=kv.ticket))
            self._staged, kv.slot = None, slot
            self._merged[req_id] = self._slots[slot] = kv

    def step_batch(
        self, req_ids: list[int], inputs: list[Any], sampling: Sampling, return_logits: bool
    ) -> list[Sample | None]:
        """Both lists have a place for each slot of one batch."""
        places = [index for index, req_id in enumerate(req_ids) if req_id != INVALID_ID]
        rows = [(req_ids[index], token_id(inputs[index])) for index in places]
        samples: list[Sample | None] = [None] * len(req_ids)
        if rows:
            for index, sample in zip(places, self.step(rows, sampling, return_logits, places), strict=True):
                samples[index] = sample
        return samples

    def step(
        self,
        rows: list[tuple[int, int]],
        sampling: Sampling,
        return_logits: bool,
        places: list[int] | None = None,
    ) -> list[Sample]:
        """Feeds each request its token. `places` are the slots where the caller believes them to be."""
        self._node.check()
        with self.changed:
            requests = [self._steppable(req_id) for req_id, _ in rows]
            if places:
                _check_places(requests, places)
            tokens = {kv: token for kv, (_, token) in zip(requests, rows, strict=True)}
            for kv, token in tokens.items():
                if kv.unreturned and kv.unreturned[0] != (token, sampling, bool(return_logits)):
                    raise invalid(
                        f"request {kv.req_id} took token {kv.unreturned[0][0]} in a step in which another "
                        "request failed. Repeat that call, with INVALID_ID in the failed request's place."
                    )
            for kv in requests:
                kv.stepping = True
        samples = {kv: kv.unreturned[1] for kv in requests if kv.unreturned}
        fresh = {kv: token for kv, token in tokens.items() if kv not in samples}
        try:
            samples |= self._call_step(fresh, sampling, return_logits) if fresh else {}
        except NumericOverflow as error:
            raise self._keep_other_results(error, requests, fresh, sampling, return_logits) from None
        except BaseException as error:
            # Whether an unanswered step ran is unknown, and going on might feed a token twice.
            self._end_step(
                requests, aborted=() if getattr(error, "status_code", None) in REFUSALS else requests
            )
            raise
        for kv in requests:
            kv.length, kv.unreturned = kv.length + 1, None
        self._end_step(requests)
        return [samples[kv] for kv in requests]

    def complete(self, req_id: int) -> None:
        with self.changed:
            self.completed.add(req_id)
            # Ending a request in mid-step would lose the tokens of the others in that step.
            self.changed.wait_for(lambda: not ((kv := self._merged.get(req_id)) and kv.stepping))
            if (kv := self._pulling) and kv.req_id == req_id:
                self._pulling = None
                self._node.complete(kv.ticket)
            if (kv := self._staged) and kv.req_id == req_id:
                self._staged = None
                self._node.complete(kv.ticket)
            if kv := self._merged.get(req_id):
                self._vacate(kv)
                self._node.complete(kv.ticket)

    def close(self) -> None:
        self.model.close()
        self.peers.close()

    def _fetch(self, kv: _Request, cluster_id: int) -> None:
        node, wait, began = self._node, self._options.pull_wait, time.monotonic()
        with time_limit(f"the pull of request {kv.req_id}", PULL_WAIT):
            lent = self.peers.find(cluster_id, kv.req_id, wait)
            self.model.check_prompt_length(len(lent.prompt.token_ids))
            kv.length = len(lent.prompt.token_ids)
            reserve = node_pb2.ReserveKvRequest(ticket=kv.ticket, prompt=lent.prompt)
            node.call(node.stub.ReserveKv, reserve, wait and seconds_until(began + wait))
            pull = node_pb2.PullKvRequest(ticket=kv.ticket, source=lent.ticket)
            node.call(node.stub.PullKv, pull, wait and seconds_until(began + wait))

    def _steppable(self, req_id: int) -> _Request:
        self.completed.refuse(req_id)
        if not (kv := self._merged.get(req_id)):
            raise invalid(f"request {req_id} is in no slot. Call PullKv and MergeKv first.")
        if kv.stepping:
            raise repeated(req_id, "is in a step already. Wait for its token.")
        if kv.length >= self.model.max_seq_len:
            raise LLMException(
                f"request {req_id} has reached the limit of {kv.length} tokens. "
                f"Complete it, or raise {MAX_SEQ_LEN}.",
                LLMStatusCode.LLM_SEQ_LEN_OVER_LIMIT,
            )
        return kv

    def _call_step(
        self, tokens: dict[_Request, int], sampling: Sampling, return_logits: bool
    ) -> dict[_Request, Sample]:
        node = self._node
        call = node_pb2.StepDecoderRequest(owner=node.owner, sampling=sampling.spec(return_logits, 0))
        for kv, token in tokens.items():
            seed = kv.default_seed if sampling.needs_seed else None
            call.rows.add(request_id=kv.ticket.request_id, token_id=token, seed=seed)
        with time_limit("the step, whose requests have been completed,", EXECUTE_WAIT):
            reply = node.call(node.stub.StepDecoder, call, self._options.execute_wait)
        samples = map(Sample, reply.token_ids, reply.logits or [b""] * len(tokens))
        return dict(zip(tokens, samples, strict=True))

    def _keep_other_results(
        self,
        error: NumericOverflow,
        requests: list[_Request],
        tokens: dict[_Request, int],
        sampling: Sampling,
        return_logits: bool,
    ) -> NumericOverflow:
        """Several rows may have overflowed. Asking for each row again shows which, and fetches the rest."""
        try:
            for kv, token in tokens.items():
                with contextlib.suppress(LLMException):
                    sample = self._call_step({kv: token}, sampling, return_logits)[kv]
                    kv.unreturned = (token, sampling, bool(return_logits)), sample
        finally:
            failed = [kv for kv in requests if not kv.unreturned]
            self._end_step(requests, aborted=failed)
        req_ids = [kv.req_id for kv in failed]
        cause = error.message.partition("has ended: ")[2] or error.message  # without the node's own id
        overflow = NumericOverflow(
            f"requests {req_ids} have been completed, and the others can go on: {cause}"
        )
        overflow.req_ids = req_ids
        return overflow

    def _end_step(self, requests: list[_Request], aborted: Sequence[_Request] = ()) -> None:
        with self.changed:
            for kv in requests:
                kv.stepping = False
            for kv in aborted:
                self.completed.add(kv.req_id)
                self._vacate(kv)
            if aborted:
                self._node.discard(*(kv.ticket for kv in aborted))
            self.changed.notify_all()

    def _vacate(self, kv: _Request) -> None:
        assert kv.slot
        del self._merged[kv.req_id], self._slots[kv.slot]
        self.changed.notify_all()


def _check_places(kvs: list[_Request], places: list[int]) -> None:
    assert kvs[0].slot
    batch_id = kvs[0].slot[0]
    for kv, place in zip(kvs, places, strict=True):
        if kv.slot and kv.slot != (batch_id, place):
            raise invalid(
                f"request {kv.req_id} is listed in slot {place} of batch {batch_id}, and was merged into "
                f"slot {kv.slot[1]} of batch {kv.slot[0]}. List one batch, each request at its batch_index."
            )
