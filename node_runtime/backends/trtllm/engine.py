"""A node's requests from start to end, when TensorRT-LLM batches and pages them."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Iterable
from dataclasses import dataclass, field
from typing import Any

from kvrelay_proto.errors import NodeFault, Reason, RelayError
from kvrelay_proto.features import check_sampling
from kvrelay_proto.v1 import node_pb2
from kvrelay_proto.v1.common_pb2 import BlockCounts
from node_runtime.backends.trtllm import support
from node_runtime.backends.trtllm.answer import Answer
from node_runtime.backends.trtllm.arguments import Limits
from node_runtime.backends.trtllm.library import Library
from node_runtime.backends.trtllm.pool_watch import PoolWatch
from node_runtime.backends.trtllm.room import Claim, Room
from node_runtime.engine.sessions import MAX_WAITING, Request, Session, SessionManager, overloaded_error
from node_runtime.engine.validation import RequestValidator
from node_runtime.scheduler.sequence import Purpose, Sequence


@dataclass(slots=True)
class Holdings:
    """All that one request has here."""

    answers: dict[int, Answer] = field(default_factory=dict)  # by choice
    # While a hand-off is under way, the request outlives its answers.
    hand_off: Any = None
    reservation: Claim | None = None


class TrtllmEngine(SessionManager):
    """Everything here runs on the event loop."""

    def __init__(
        self, library: Library, pool: PoolWatch, limits: Limits, validator: RequestValidator, epoch: int
    ) -> None:
        super().__init__(epoch)
        self.library = library
        self.pool = pool
        self.limits = limits
        self.validator = validator
        self.room = Room(limits.max_num_seqs, pool.total)
        self.holdings: dict[Request, Holdings] = {}
        self.generated_tokens = 0
        self.prefill_tokens = 0
        self.kv_bytes_sent = 0
        self.kv_bytes_received = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self.failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        library.on_fault = self.fail

    def fail(self, error: BaseException) -> None:
        if not self.failure.done():
            self.failure.set_result(error)

    def check_progress(self, elapsed: float, limit: float) -> None:
        if self.pool.is_stalled(elapsed, limit):
            self.fail(NodeFault(f"TensorRT-LLM made no progress for over {limit:g} s (--stall-seconds)"))

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """For work that may outlive its request, but not the node."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def close(self) -> None:
        self.failure.cancel()
        for task in self._tasks:
            task.cancel()

    def attach(self, session_id: int, node_epoch: int, manual: node_pb2.ManualClient | None) -> Session:
        if manual is not None:
            raise support.unsupported(support.MANUAL_CLIENTS)
        session = self._sessions[session_id] = self._new_session(session_id, node_epoch)
        session.events.add_load(self.load())
        return session

    # Requests

    def sequences(
        self,
        purpose: Purpose,
        prompt: node_pb2.Prompt,
        sampling: node_pb2.SamplingSpec,
        continuations: Iterable[node_pb2.Continuation],
    ) -> list[Sequence]:
        """One for each answer, checked. The library forks none, but they share the prompt's cached blocks."""
        check_sampling(sampling, support.BACKEND, support.UNSUPPORTED)
        parents = self.validator.choices(purpose, prompt, sampling, continuations)
        sequences = [each for parent in parents for each in (parent, *parent.siblings)]
        for sequence in sequences:
            self.check_fit(sequence.prompt_length, sequence.sample_limit, _fed_again(sequence))
        return sequences

    def check_fit(self, prompt_tokens: int, new_tokens: int, fed_again: int = 0) -> None:
        """The library would shorten the answer, or fail the request without naming a fix."""
        limits = self.limits
        if prompt_tokens + new_tokens > limits.max_model_len:
            raise RelayError(
                Reason.TOO_LONG,
                f"This model's maximum context length is {limits.max_model_len} tokens, and {prompt_tokens} "
                f"prompt tokens and {new_tokens} new ones are over the limit. "
                "Ask for fewer, or raise --max-model-len or --kv-blocks.",
            )
        if prompt_tokens + fed_again > limits.max_prompt_len:
            more = f" and {fed_again} of the answer's to go on from" if fed_again else ""
            raise RelayError(
                Reason.TOO_LONG,
                f"This model's maximum context length is {limits.max_prompt_len} tokens for a prompt: "
                f"the prompt has {prompt_tokens} tokens{more}, and the engine takes {limits.max_prompt_len}. "
                "Shorten it, or build the engine with paged context attention.",
            )

    def check_hand_off(self, prompt_tokens: int) -> None:
        """For this reason the coordinator has the decode node compute the prompt itself."""
        if prompt_tokens > self.limits.hand_off_tokens:
            raise RelayError(
                Reason.LINK_FAILED,
                f"the prompt has {prompt_tokens} tokens, and this node's transfer buffer holds "
                f"{self.limits.hand_off_tokens}. Give all nodes the same, larger --max-model-len.",
            )

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.limits.block_size)

    def open(self, ticket: node_pb2.Ticket, is_prompt: bool = False) -> tuple[Request, Holdings]:
        if self.room.waiting >= MAX_WAITING:
            raise overloaded_error()
        request = self._new_request(ticket)
        request.trace.begin(is_prompt)
        holdings = self.holdings[request] = Holdings()
        return request, holdings

    def add_answer(self, request: Request, sequence: Sequence, salt: str) -> Answer:
        answer = self.holdings[request].answers[sequence.choice] = Answer(self, request, sequence, salt)
        return answer

    def settle(self, request: Request) -> None:
        """Ends a request that has failed, or has nothing left to run or to hand off."""
        request.changed.set()
        if holdings := self.holdings.get(request):
            answers = holdings.answers.values()
            # The call that waits for a fetch reports that fetch's failure.
            errors = [each.error for each in answers if each.error and not each.held_back]
            if errors or (not holdings.hand_off and all(each.done for each in answers)):
                self.end(request, errors[0] if errors else None)

    def end(self, request: Request, failure: RelayError | None = None) -> None:
        if request.ended:
            return
        request.ended = True
        request.trace.end(failure)
        if failure:
            request.session.events.add_failure(request.id, request.attempt, failure)
        del request.session.requests[request.id]
        request.session.remember_completed(request.id, request.attempt)
        holdings = self.holdings.pop(request)
        for answer in holdings.answers.values():
            answer.stop()
        if holdings.reservation:
            self.room.release(holdings.reservation)
        for task in request.tasks:
            task.cancel()
        request.changed.set()

    # Reporting

    def holding(self, request: Request) -> tuple[str, int]:
        """The blocks are those set aside for it, since the library counts only the whole pool's."""
        holdings = self.holdings[request]
        answers = holdings.answers.values()
        claims = (holdings.reservation, *(each.claim for each in answers))
        blocks = sum(each.held_blocks for each in claims if each)
        lent = sum(self.blocks_for(each.sequence.prompt_length) for each in answers if each.state)
        if not blocks:
            return "lent" if lent else "waiting", lent
        return "staging" if holdings.reservation and holdings.hand_off else "running", blocks + lent

    def tick(self) -> None:
        load = self.load()
        for session in self._sessions.values():
            session.events.add_load(load)

    def load(self) -> node_pb2.NodeLoad:
        """The library counts cached blocks as free, and pins none."""
        pool = self.pool
        return node_pb2.NodeLoad(
            blocks=BlockCounts(
                size=self.limits.block_size,
                total=pool.total,
                free=pool.total - pool.in_use,
                in_use=pool.in_use,
            ),
            running=self.room.running,
            waiting=self.room.waiting,
            kv_bytes_sent=self.kv_bytes_sent,
            kv_bytes_received=self.kv_bytes_received,
            prefill_tokens=self.prefill_tokens,
            generated_tokens=self.generated_tokens,
            draining=self.draining,
            stalled_seconds=pool.stalled_seconds,
        )


def _fed_again(answer: Sequence) -> int:
    """The most of its own tokens that a run will be given as prompt: after a recovery, or at min_tokens."""
    spec = answer.sampling
    assert spec is not None
    has_second_run = spec.stop_token_ids and spec.min_tokens < answer.sample_limit
    return max(answer.generated, spec.min_tokens if has_second_run else 0)
