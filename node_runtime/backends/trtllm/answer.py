"""One answer's way through the library, from its wait for room to its last token."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2
from node_runtime.backends.trtllm.arguments import sampling_arguments
from node_runtime.backends.trtllm.library import Run
from node_runtime.backends.trtllm.room import URGENT
from node_runtime.engine.sessions import Request
from node_runtime.scheduler.batch import NewToken
from node_runtime.scheduler.output import ModelRunnerOutput
from node_runtime.scheduler.sequence import Prefill, Sequence

if TYPE_CHECKING:
    from node_runtime.backends.trtllm.engine import TrtllmEngine

_NO_SCORES = ModelRunnerOutput([])


class Answer:
    """Call one of `prefill`, `generate` and `fetch`. `stop` ends it at any stage."""

    def __init__(self, engine: TrtllmEngine, request: Request, sequence: Sequence, salt: str) -> None:
        self.sequence = sequence
        self.done = False
        self.error: RelayError | None = None
        # After a prefill that has kept its KV: what the decode node needs, and since when it has been kept.
        self.state: bytes | None = None
        self.kept_since = 0.0
        self.fetched_bytes: int | None = None
        # Fetched answers run ahead, and keep their tokens until the coordinator has had the first one.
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

    def let_through(self) -> None:
        self.held_back = False
        self._send()

    def stop(self) -> None:
        """A transfer is left to finish: only that frees the prompt node's blocks before the time-out."""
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
        claim = self.claim = engine.room.claim(1, engine.blocks_for(tokens), priority)

        async def admitted() -> None:
            if deadline is None:
                await claim.granted.wait()
            else:
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(claim.granted.wait(), deadline - time.monotonic())
                if not claim.granted.is_set() or time.monotonic() > deadline:
                    raise RelayError(Reason.LEASE_ENDED, "the lease ended before the decode node had room.")
            if not self._stopped:  # before Python 3.12, wait_for can swallow a cancellation
                await work()

        def ended(task: asyncio.Task[None]) -> None:
            engine.room.release(claim)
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
                raise RelayError(Reason.LINK_FAILED, "the answer did not begin with the prompt node's token.")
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
                request.session.events.add_token(request.id, request.attempt, token, _NO_SCORES)
            self._unsent.clear()


async def _first_tokens(run: Run) -> list[int]:
    while not run.finished:
        if tokens := await run.next_tokens():
            return tokens
    raise RelayError(Reason.INTERNAL_ERROR, "TensorRT-LLM ended the request without a token.")
