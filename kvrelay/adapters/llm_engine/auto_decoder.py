"""Auto batch mode: pulls and merges for the caller, and lets calls that wait together share a step."""

from __future__ import annotations

import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field

from kvrelay.adapters.ascend_status import LLMException, LLMStatusCode
from kvrelay.adapters.llm_engine.decoder import REFUSALS, Decoder
from kvrelay.adapters.llm_engine.errors import NumericOverflow, already_completed, finalized, repeated
from kvrelay.adapters.llm_engine.model import Model
from kvrelay.adapters.llm_engine.node_client import resolve
from kvrelay.adapters.llm_engine.options import BATCH_SIZE, REQUEST_WAIT
from kvrelay.adapters.llm_engine.sampling import Sampling
from kvrelay.adapters.llm_engine.types import Sample

# A blocked caller may be the only thread that could free a slot.
_BLOCKED_WAIT_SECONDS = 30.0
_WATCH_SECONDS = 0.05
# These concern one request, so the others in its step are retried alone.
_PER_REQUEST_ERRORS = (*REFUSALS, LLMStatusCode.LLM_REQUEST_ALREADY_COMPLETED)


@dataclass(eq=False, slots=True)
class Call:
    req_id: int
    cluster_id: int
    token: int
    sampling: Sampling
    return_logits: bool
    deadline: float | None = None  # for getting a slot
    future: Future[Sample] = field(default_factory=Future)


class AutoDecoder(Decoder):
    """One thread admits requests and another runs steps, so that a slow pull holds up no running request."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._calls: dict[int, Call] = {}  # all that are unfinished, by request
        self._waiting: list[Call] = []
        self._ready: list[Call] = []
        self._closed = False
        for work in (self._admit_calls, self._step_calls):
            threading.Thread(target=work, name="kvrelay-engine-decode", daemon=True).start()

    @property
    def queued(self) -> int:
        return len(self._calls)

    def submit(self, call: Call, blocks: bool) -> Future[Sample]:
        if wait := self._options.request_wait or (blocks and _BLOCKED_WAIT_SECONDS):
            call.deadline = time.monotonic() + wait
        with self.changed:
            self._node.check()
            self.completed.refuse(call.req_id)
            if call.req_id in self._calls:
                raise repeated(call.req_id, "has a call under way. Wait for its token.")
            self._calls[call.req_id] = call
            (self._ready if self.is_merged(call.req_id) else self._waiting).append(call)
            self.changed.notify_all()
        return call.future

    def complete(self, req_id: int) -> None:
        with self.changed:
            if call := self._calls.get(req_id):
                self._finish(call, already_completed(req_id))
            super().complete(req_id)

    def close(self) -> None:
        super().close()
        with self.changed:
            self._closed = True
            for call in list(self._calls.values()):
                self._finish(call, finalized())
            self.changed.notify_all()

    def _finish(self, call: Call, outcome: Sample | LLMException) -> None:
        with self.changed:
            if self._calls.get(call.req_id) is call:
                del self._calls[call.req_id]
                resolve(call.future, outcome)

    def _admit_calls(self) -> None:
        while placed := self._next_to_admit():
            call, index = placed
            try:
                self.pull(call.req_id, call.cluster_id)
                with self.changed:
                    if call.future.done():  # completed just before the pull began
                        super().complete(call.req_id)
                        continue
                    self.merge(call.req_id, index, 0)
                    self._ready.append(call)
                    self.changed.notify_all()
            except LLMException as error:
                self._finish(call, error)

    def _next_to_admit(self) -> tuple[Call, int] | None:
        with self.changed:
            while not self._closed:
                self._waiting = [call for call in self._waiting if not call.future.done()]
                if self._waiting and (index := self.free_index()) is not None:
                    return self._waiting.pop(0), index
                for call in self._waiting:
                    self._fail_if_expired(call)
                self.changed.wait(_WATCH_SECONDS if self._waiting else None)
        return None

    def _fail_if_expired(self, call: Call) -> None:
        try:
            self._node.check()
        except LLMException as error:
            self._finish(call, error)
        if call.deadline and time.monotonic() > call.deadline:
            message = (
                f"no slot came free for request {call.req_id}. "
                f"Complete a request, or raise {BATCH_SIZE} or {REQUEST_WAIT}."
            )
            self._finish(call, LLMException(message, LLMStatusCode.LLM_WAIT_PROC_TIMEOUT))

    def _step_calls(self) -> None:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self._ready or self._closed)
                if self._closed:
                    return
                calls, self._ready = self._ready, []
            while calls:
                kind = calls[0].sampling, calls[0].return_logits
                self._step([call for call in calls if (call.sampling, call.return_logits) == kind])
                calls = [call for call in calls if (call.sampling, call.return_logits) != kind]

    def _step(self, calls: list[Call]) -> None:
        rows = [(call.req_id, call.token) for call in calls]
        try:
            samples = self.step(rows, calls[0].sampling, calls[0].return_logits)
        except NumericOverflow as error:
            for call in calls:
                self._finish(call, error) if call.req_id in error.req_ids else self._step([call])
        except LLMException as error:
            for call in calls:
                if len(calls) > 1 and error.status_code in _PER_REQUEST_ERRORS:
                    self._step([call])
                else:
                    self._finish(call, error)
        else:
            with self.changed:  # finished under one lock, so that their next calls may share a step again
                for call, sample in zip(calls, samples, strict=True):
                    self._finish(call, sample)
