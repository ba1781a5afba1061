"""The prompt role: computes prompts and prefixes, and keeps their KV until it is pulled or completed."""

from __future__ import annotations

import threading
from concurrent.futures import Future

from kvrelay.adapters.ascend_status import LLMException, LLMStatusCode
from kvrelay.adapters.llm_engine.errors import already_completed, invalid, repeated, time_limit, timed_out
from kvrelay.adapters.llm_engine.model import CompletedIds, Model
from kvrelay.adapters.llm_engine.node_client import CACHE_SALT, resolve
from kvrelay.adapters.llm_engine.options import EXECUTE_WAIT, REQUEST_WAIT
from kvrelay.adapters.llm_engine.sampling import Sampling, random_seed
from kvrelay.adapters.llm_engine.types import INVALID_ID, LLMReq, Sample
from kvrelay_proto.v1 import node_pb2

_WAIT_OPTIONS = f"{EXECUTE_WAIT} and {REQUEST_WAIT}"

_Run = tuple[node_pb2.Ticket, "Future[Sample]"]


class PrefillWorker:
    def __init__(self, model: Model) -> None:
        self.model = model
        self._node = model.node
        self._wait = min(filter(None, (model.options.execute_wait, model.options.request_wait)), default=None)
        self._lock = threading.Lock()  # a request is started or completed by one thread at a time
        self._running: dict[int, _Run] = {}
        self._completed = CompletedIds()
        self._prefix_lock = threading.Lock()
        self._prefixes: dict[int, list[int]] = {}

    @property
    def queued(self) -> int:
        with self._lock:
            return sum(not future.done() for _, future in self._running.values())

    def run(
        self, reqs: list[LLMReq], rows: list[list[int]], sampling: Sampling, return_logits: bool
    ) -> list[Sample]:
        """All of the prompts keep their KV, or none does."""
        prompts = [self._prompt(req, row) for req, row in zip(reqs, rows, strict=True)]
        runs: list[_Run] = []
        try:
            for req, prompt in zip(reqs, prompts, strict=True):
                runs.append(self._start(req.req_id, prompt, sampling, return_logits))
            return [future.result() for _, future in runs]
        except BaseException:
            for ticket, future in runs:
                resolve(future, already_completed(ticket.request_id))
            self._node.discard(*(ticket for ticket, _ in runs))
            raise

    def submit(self, req: LLMReq, row: list[int], sampling: Sampling, return_logits: bool) -> Future[Sample]:
        return self._start(req.req_id, self._prompt(req, row), sampling, return_logits)[1]

    def complete(self, req_id: int) -> None:
        with self._lock:
            self._completed.add(req_id)
            if run := self._running.get(req_id):
                resolve(run[1], already_completed(req_id))
            if ticket := (run[0] if run else self._leased_ticket(req_id)):
                self._node.complete(ticket)

    def preload(self, prefix_id: int, tokens: list[int]) -> None:
        self.model.check_prompt_length(len(tokens))
        node = self._node
        prefix = node_pb2.Prefix(
            prefix_id=prefix_id, token_ids=tokens, cache_salt=CACHE_SALT, owner=node.owner
        )
        with self._prefix_lock, time_limit(f"prefix {prefix_id}", _WAIT_OPTIONS):
            if prefix_id in self._prefixes:
                raise LLMException(
                    f"prefix {prefix_id} is loaded already. Release it first.",
                    LLMStatusCode.LLM_PREFIX_ALREADY_EXIST,
                )
            try:
                node.call(node.stub.PreloadPrefix, prefix, self._wait)
            except BaseException:
                node.clean_up(node.stub.ReleasePrefix, self._release_request(prefix_id))
                raise
            self._prefixes[prefix_id] = tokens

    def release(self, prefix_id: int) -> None:
        with self._prefix_lock:
            self._prefix(prefix_id)
            del self._prefixes[prefix_id]
            self._node.call(self._node.stub.ReleasePrefix, self._release_request(prefix_id))

    def close(self) -> None:
        self.model.close()

    def _release_request(self, prefix_id: int) -> node_pb2.ReleasePrefixRequest:
        return node_pb2.ReleasePrefixRequest(prefix_id=prefix_id, owner=self._node.owner)

    def _prefix(self, prefix_id: int) -> list[int]:
        if (tokens := self._prefixes.get(prefix_id)) is None:
            raise LLMException(
                f"prefix {prefix_id} is not loaded. Call PreloadPromptPrefix first.",
                LLMStatusCode.LLM_PREFIX_NOT_EXIST,
            )
        return tokens

    def _prompt(self, req: LLMReq, row: list[int]) -> node_pb2.Prompt:
        tokens = row if req.prefix_id == INVALID_ID else self._prefix(req.prefix_id) + row
        if not tokens:
            raise invalid(f"request {req.req_id} has no tokens. Give at least one.")
        self.model.check_prompt_length(len(tokens))
        return node_pb2.Prompt(token_ids=tokens, cache_salt=CACHE_SALT)

    def _start(self, req_id: int, prompt: node_pb2.Prompt, sampling: Sampling, return_logits: bool) -> _Run:
        node, spec = self._node, sampling.spec(return_logits, random_seed())
        with self._lock, time_limit(f"request {req_id}", _WAIT_OPTIONS):
            self._completed.refuse(req_id)
            running = self._running.get(req_id)
            if (running and not running[1].done()) or self._leased_ticket(req_id, self._wait):
                raise repeated(req_id, "is running, or its KV is waiting to be pulled. Use a new id.")
            ticket = node.ticket(req_id)
            future = node.expect_sample(ticket)
            self._running = {each: run for each, run in self._running.items() if not run[1].done()}
            self._running[req_id] = run = ticket, future
            call = node_pb2.RunPromptRequest(ticket=ticket, prompt=prompt, sampling=spec, lend=True)
            try:
                node.call(node.stub.RunPrompt, call, self._wait)
            except BaseException:
                future.cancel()
                node.discard(ticket)
                raise
        if self._wait:
            timer = threading.Timer(self._wait, self._expire, run)
            timer.daemon = True
            timer.start()
            future.add_done_callback(lambda _: timer.cancel())
        return run

    def _expire(self, ticket: node_pb2.Ticket, future: Future[Sample]) -> None:
        with self._lock:  # otherwise a retry could find the KV of this attempt
            if resolve(future, timed_out(f"request {ticket.request_id}", _WAIT_OPTIONS)):
                self._node.discard(ticket)

    def _leased_ticket(self, req_id: int, timeout: float | None = None) -> node_pb2.Ticket | None:
        """Only the node knows whether a decoder has pulled the KV."""
        find = node_pb2.FindPromptRequest(cluster_id=self.model.options.cluster_id, request_id=req_id)
        try:
            return self._node.call(self._node.stub.FindPrompt, find, timeout).ticket
        except LLMException as error:
            if error.status_code is LLMStatusCode.LLM_KV_CACHE_NOT_EXIST:
                return None
            raise
