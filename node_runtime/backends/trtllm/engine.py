"""Runs a node's requests in TensorRT-LLM, with one or more runs of the library for each choice."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, field
from typing import Any

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.features import check_sampling
from kvrelay_proto.v1 import node_pb2
from kvrelay_proto.v1.common_pb2 import BlockCounts
from node_runtime.backends.trtllm import support
from node_runtime.backends.trtllm.admission import URGENT, AdmissionQueue, Allocation
from node_runtime.backends.trtllm.arguments import Limits, sampling_arguments
from node_runtime.backends.trtllm.library import Library, Run
from node_runtime.backends.trtllm.pool_monitor import PoolMonitor
from node_runtime.engine.sessions import MAX_WAITING, Request, Session, SessionManager, overloaded_error
from node_runtime.engine.validation import RequestValidator
from node_runtime.scheduler.batch import NewToken
from node_runtime.scheduler.output import ModelRunnerOutput
from node_runtime.scheduler.sequence import Prefill, Purpose, Sequence

_NO_LOGPROBS = ModelRunnerOutput([])


@dataclass(slots=True)
class Resources:
    """All that one request has here."""

    choices: dict[int, Choice] = field(default_factory=dict)  # by choice
    # While a hand-off is under way, the request outlives its choices.
    hand_off: Any = None
    reservation: Allocation | None = None


class TrtllmEngine(SessionManager):
    """Everything here runs on the event loop."""

    def __init__(
        self, library: Library, pool: PoolMonitor, limits: Limits, validator: RequestValidator, epoch: int
    ) -> None:
        super().__init__(epoch)
        self.library = library
        self.pool = pool
        self.limits = limits
        self.validator = validator
        self.admission = AdmissionQueue(limits.max_num_seqs, pool.total)
        self.resources: dict[Request, Resources] = {}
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

    def attach(self, session_id: int, node_epoch: int) -> Session:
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
        """One checked sequence a choice. The library does not fork them, but they share cached blocks."""
        check_sampling(sampling, support.BACKEND, support.UNSUPPORTED)
        parents = self.validator.choices(purpose, prompt, sampling, continuations)
        sequences = [each for parent in parents for each in (parent, *parent.siblings)]
        for sequence in sequences:
            self.check_fit(sequence.prompt_length, sequence.sample_limit, _fed_again(sequence))
        return sequences

    def check_fit(self, prompt_tokens: int, new_tokens: int, fed_again: int = 0) -> None:
        """The library would cut the output short, or fail the request without naming a fix."""
        limits = self.limits
        if prompt_tokens + new_tokens > limits.max_model_len:
            raise RelayError(
                Reason.TOO_LONG,
                f"This model's maximum context length is {limits.max_model_len} tokens, and {prompt_tokens} "
                f"prompt tokens and {new_tokens} new ones are over the limit. "
                "Ask for fewer, or raise --max-model-len or --kv-blocks.",
            )
        if prompt_tokens + fed_again > limits.max_prompt_len:
            more = f" and {fed_again} generated ones to go on from" if fed_again else ""
            raise RelayError(
                Reason.TOO_LONG,
                f"This model's maximum context length is {limits.max_prompt_len} tokens for a prompt: "
                f"the prompt has {prompt_tokens} tokens{more}, and the engine takes {limits.max_prompt_len}. "
                "Shorten it, or build the engine with paged context attention.",
            )

    def check_hand_off(self, prompt_tokens: int) -> None:
        """LINK_FAILED makes the coordinator have the decode node compute the prompt itself."""
        if prompt_tokens > self.limits.hand_off_tokens:
            raise RelayError(
                Reason.LINK_FAILED,
                f"the prompt has {prompt_tokens} tokens, and this node's transfer buffer holds "
                f"{self.limits.hand_off_tokens}. Give all nodes the same, larger --max-model-len.",
            )

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.limits.block_size)

    def open(self, ticket: node_pb2.Ticket, is_prompt: bool = False) -> tuple[Request, Resources]:
        if self.admission.waiting >= MAX_WAITING:
            raise overloaded_error()
        request = self._new_request(ticket)
        request.trace.begin(is_prompt)
        resources = self.resources[request] = Resources()
        return request, resources

    def add_choice(self, request: Request, sequence: Sequence, salt: str) -> Choice:
        choice = self.resources[request].choices[sequence.choice] = Choice(self, request, sequence, salt)
        return choice

    def settle(self, request: Request) -> None:
        """Ends a request that has failed, or has nothing left to run or to hand off."""
        request.changed.set()
        if resources := self.resources.get(request):
            choices = resources.choices.values()
            # The call that waits for a fetch reports that fetch's failure.
            errors = [each.error for each in choices if each.error and not each.held_back]
            if errors or (not resources.hand_off and all(each.done for each in choices)):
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
        resources = self.resources.pop(request)
        for choice in resources.choices.values():
            choice.stop()
        if resources.reservation:
            self.admission.release(resources.reservation)
        for task in request.tasks:
            task.cancel()
        request.changed.set()

    # Reporting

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
            running=self.admission.running,
            waiting=self.admission.waiting,
            kv_bytes_sent=self.kv_bytes_sent,
            kv_bytes_received=self.kv_bytes_received,
            prefill_tokens=self.prefill_tokens,
            generated_tokens=self.generated_tokens,
            draining=self.draining,
            stalled_seconds=pool.stalled_seconds,
        )


def _fed_again(sequence: Sequence) -> int:
    """The most generated tokens that a run will get as its prompt, after a recovery or at min_tokens."""
    spec = sequence.sampling
    assert spec is not None
    has_second_run = spec.stop_token_ids and spec.min_tokens < sequence.sample_limit
    return max(sequence.generated, spec.min_tokens if has_second_run else 0)


class Choice:
    """One choice of a request. Start it with `prefill`, `generate` or `fetch`, and end it with `stop`."""

    def __init__(self, engine: TrtllmEngine, request: Request, sequence: Sequence, salt: str) -> None:
        self.sequence = sequence
        self.done = False
        self.error: RelayError | None = None
        # After a prefill that has kept its KV: what the decode node needs, and since when it has been kept.
        self.state: bytes | None = None
        self.kept_since = 0.0
        self.fetched_bytes: int | None = None
        # A fetched choice starts generating at once, and holds its tokens back until RunDecoder.
        self.held_back = False
        self._engine = engine
        self._request = request
        self._salt = salt
        self._unsent: list[NewToken] = []
        self._finished = False
        self._fetching = False
        self._stopped = False

    def prefill(self, lend: bool) -> None:
        self._start(lambda: self._prefill(lend), self.sequence.prompt_length + 1, self.sequence.priority)

    def generate(self) -> None:
        self._start(self._generate, self._longest, self.sequence.priority)

    def fetch(self, state: bytes, seconds_left: float) -> None:
        self.held_back = True
        self._start(lambda: self._fetch(state), self._longest, URGENT, time.monotonic() + seconds_left)

    def release_tokens(self) -> None:
        self.held_back = False
        self._send()

    def stop(self) -> None:
        """A transfer is left to finish, because nothing else frees the prompt node's blocks early."""
        self._stopped = True
        if not self._fetching:
            self._task.cancel()

    @property
    def _longest(self) -> int:
        return self.sequence.prompt_length + self.sequence.max_tokens

    def _start(
        self,
        work: Callable[[], Coroutine[Any, Any, None]],
        tokens: int,
        priority: int,
        deadline: float | None = None,
    ) -> None:
        engine = self._engine
        allocation = self.allocation = engine.admission.allocate(
            1, engine.blocks_for(tokens), priority, self.sequence.team, self.sequence.team_weight
        )

        async def admitted() -> None:
            if deadline is None:
                await allocation.granted.wait()
            else:
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(allocation.granted.wait(), deadline - time.monotonic())
                if not allocation.granted.is_set() or time.monotonic() > deadline:
                    raise RelayError(Reason.LEASE_ENDED, "the lease ended before the decode node had room.")
            if not self._stopped:  # before Python 3.12, wait_for can swallow a cancellation
                await work()

        def ended(task: asyncio.Task[None]) -> None:
            engine.admission.release(allocation)
            engine.pool.note_run_ended()
            self.done = True
            error = None if task.cancelled() else task.exception()
            if isinstance(error, RelayError):
                self.error = None if self._stopped else error
            elif error:
                engine.fail(error)
            engine.settle(self._request)

        self._task = engine.spawn(admitted())
        self._task.add_done_callback(ended)

    async def _prefill(self, lend: bool) -> None:
        library, sequence = self._engine.library, self.sequence
        submit = library.submit_context if lend and sequence.max_tokens > 1 else library.submit
        with contextlib.closing(submit(sequence.tokens, self._salt, sampling_arguments(sequence, 1))) as run:
            await self._follow(run, computes_prompt=True)
            self.state, self.kept_since = run.state, time.monotonic()

    async def _generate(self) -> None:
        """More than one run only if the first ends at min_tokens. The second finds its KV in the cache."""
        sequence, is_first = self.sequence, self.fetched_bytes is None
        while not self._finished:
            sampling = sampling_arguments(sequence, sequence.max_tokens)
            with contextlib.closing(
                self._engine.library.submit(sequence.tokens, self._salt, sampling)
            ) as run:
                await self._follow(run, computes_prompt=is_first)
            is_first = False

    async def _fetch(self, state: bytes) -> None:
        engine, sequence = self._engine, self.sequence
        sampling = sampling_arguments(sequence, sequence.max_tokens, repeated=1)
        prompt = sequence.tokens[: sequence.prompt_length]
        with contextlib.closing(engine.library.submit_generation(prompt, self._salt, sampling, state)) as run:
            self._fetching = True
            try:
                # The library's own time-out should come first.
                tokens = await asyncio.wait_for(_first_tokens(run), 2 * engine.limits.transfer_seconds)
            except (RelayError, asyncio.TimeoutError) as error:
                cause = str(error) or "no answer"
                raise RelayError(Reason.LINK_FAILED, f"the KV transfer failed: {cause}") from None
            finally:
                self._fetching = False
            self.fetched_bytes = run.kv_bytes
            engine.kv_bytes_received += run.kv_bytes
            if self._stopped:
                return
            if tokens[:1] != [sequence.tokens[-1]]:
                raise RelayError(Reason.LINK_FAILED, "the choice did not begin with the prompt node's token.")
            self._request.changed.set()
            self._take(tokens[1:])
            await self._follow(run, computes_prompt=False)
        await self._generate()

    async def _follow(self, run: Run, computes_prompt: bool) -> None:
        started_at, known = time.monotonic(), len(self.sequence.tokens)
        if computes_prompt:
            tokens = await _first_tokens(run)
            cached = min(run.cached_tokens, known)
            prefill = Prefill(
                cached, known - cached, started_at=started_at, seconds=time.monotonic() - started_at
            )
            self._engine.prefill_tokens += prefill.computed_tokens
            self._request.session.events.add_prefill(self._request.id, self._request.attempt, prefill)
            self._request.trace.note_prefill(prefill)
            self._take(tokens)
        elif not run.finished and not self._finished:
            self._take(await _first_tokens(run))
        while not run.finished and not self._finished:
            self._take(await run.next_tokens())

    def _take(self, token_ids: list[int]) -> None:
        sequence = self.sequence
        assert sequence.sampling is not None
        for token_id in token_ids:
            if self._finished:
                break
            sequence.tokens.append(token_id)
            finish = node_pb2.FINISH_NONE
            if token_id in sequence.sampling.stop_token_ids:
                finish = node_pb2.FINISH_STOP
            elif sequence.generated >= sequence.max_tokens:
                finish = node_pb2.FINISH_LENGTH
            self._finished = bool(finish)
            self._unsent.append(NewToken(sequence, sequence.generated - 1, token_id, finish, 0))
            self._engine.generated_tokens += 1
        self._send()

    def _send(self) -> None:
        request = self._request
        if not (self.held_back or self._stopped):
            for token in self._unsent:
                request.session.events.add_token(request.id, request.attempt, token, _NO_LOGPROBS)
            self._unsent.clear()


async def _first_tokens(run: Run) -> list[int]:
    while not run.finished:
        if tokens := await run.next_tokens():
            return tokens
    raise RelayError(Reason.INTERNAL_ERROR, "TensorRT-LLM ended the request without a token.")
