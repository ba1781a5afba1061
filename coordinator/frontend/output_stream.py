"""A live request's output, which an HTTP response or a gRPC call reads."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, Protocol, TypeVar

from coordinator import limits
from coordinator.frontend.admission import Reservation
from coordinator.frontend.chat.reply_format import PLAIN
from coordinator.frontend.output_processor import Delta, OutputProcessor, PromptOutput
from coordinator.job import Job, Origin, outcome_of
from kvrelay_common.rpc import call_deadline
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import inference_pb2, lora_pb2, node_pb2

T = TypeVar("T")

# Bounds the time that a reader spends encoding before the loop gets a turn.
_MAX_TOKENS_IN_READ = 512
# A gRPC client hangs up at its deadline, which comes a little before the server's copy of it.
_DEADLINE_SLACK_SECONDS = 0.1


class WritePacer(Protocol):
    def admit(self, turn: asyncio.Future[None]) -> None:
        """The stream has new deltas. Resolving `turn` lets its reader take them."""


class OutputStream:
    """Collects the deltas of all of a request's choices for one reader, who must close it."""

    def __init__(
        self,
        origin: Origin,
        output_processor: OutputProcessor,
        reservation: Reservation,
        on_close: Callable[[str], object],
    ) -> None:
        """`on_close` is given the outcome."""
        self.origin = origin
        self.outcome = ""  # set by whatever ends the request first
        self.reservation = reservation
        self.adapter: lora_pb2.AdapterRef | None = None
        self.reply_format = PLAIN
        self.prompts: list[PromptOutput] = []
        self.error: RelayError | None = None
        # The last prompt's, with its seed and max_tokens settled.
        self.spec: node_pb2.SamplingSpec | None = None
        self._loop = asyncio.get_running_loop()
        self._deadline: asyncio.TimerHandle | None = None
        self._call_deadline = call_deadline.get()
        self._on_close: Callable[[str], object] | None = on_close
        self._stage: asyncio.Task[Any] | None = None
        self._check: Callable[[list[int]], Awaitable[None]] | None = None
        self._unchecked: dict[int, list[int]] = {}
        self._output_processor = output_processor
        self._job_ids: list[int] = []
        # How many jobs have been accepted, have finished all their choices, and have had their JobEnd.
        self._jobs_accepted = self._jobs_finished = self._jobs_ended = 0
        self._unread: deque[Delta] = deque()
        self._unread_tokens = 0
        self._pacer: WritePacer | None = None
        self._reader: asyncio.Future[None] | None = None

    @property
    def request_id(self) -> str:
        return self.origin.request_id

    @property
    def finished(self) -> bool:
        """Whether every choice has ended and been read."""
        return not self._unread and self._jobs_ended == len(self.prompts)

    def usage(self) -> inference_pb2.Usage:
        return inference_pb2.Usage(
            prompt_tokens=sum(len(prompt.token_ids) for prompt in self.prompts),
            completion_tokens=sum(prompt.completion_tokens for prompt in self.prompts),
            cached_tokens=sum(prompt.cached_tokens for prompt in self.prompts),
            reasoning_tokens=sum(prompt.reasoning_tokens for prompt in self.prompts),
        )

    async def run_stage(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs a slow stage of starting the request. A cancellation or a timeout interrupts it."""
        self._stage = asyncio.create_task(work)
        try:
            result = await self._stage
        except asyncio.CancelledError:
            if self.error is None:
                raise
        finally:
            self._stage = None
        if self.error is not None:
            raise self.error
        return result

    def submit(self, job: Job) -> None:
        """Its PromptOutput must be in `prompts`. Raises if the request has failed."""
        if self.error is not None:
            raise self.error
        self._job_ids.append(job.id)
        self._output_processor.submit(job, self.prompts[job.prompt_index])

    async def until_accepted(self) -> None:
        """Raises if a job is refused, so that the client gets an error status and not a broken stream."""
        while self._jobs_accepted < len(self.prompts):
            if self.error is not None:
                raise self.error
            await self._next_wake()

    async def read(self, pacer: WritePacer | None = None) -> list[Delta]:
        """Waits for deltas. A failure is raised after those that came before it."""
        if self.error is not None or self._jobs_ended == len(self.prompts):
            await asyncio.sleep(0)  # a reader that is catching up must not keep the loop to itself
        else:
            self._pacer = pacer
            self._reader = self._loop.create_future()
            if self._unread:
                self._call_reader(self._unread[0])
            await self._reader
        # The last delta is sent with the route, which comes later if a stop string has ended the job.
        while self._jobs_ended < self._jobs_finished == len(self.prompts) and self.error is None:
            await self._next_wake()
        if self.error is not None and not self._unread:
            raise self.error
        deltas, tokens = [], 0
        while self._unread and tokens < _MAX_TOKENS_IN_READ:
            delta = self._unread.popleft()
            delta.is_open = False
            deltas.append(delta)
            tokens += len(delta.token_ids)
            for logprob in delta.logprobs:
                tokens += len(logprob.top_token_ids)
        self._unread_tokens -= tokens
        if self._check is not None:
            await self._check_finished(self._check, deltas)
        return deltas

    def take_ordinary_deltas(self) -> list[Delta]:
        """All unread deltas, if each is in the middle of its choice and they are quick to encode."""
        if self._check is not None or self._unread_tokens > _MAX_TOKENS_IN_READ:
            return []
        deltas = [*self._unread]
        for delta in deltas:
            if delta.is_first or delta.finish_reason:
                return []
            delta.is_open = False
        self._unread.clear()
        self._unread_tokens = 0
        return deltas

    def check_outputs(
        self, check: Callable[[list[int]], Awaitable[None]], resumed: Sequence[inference_pb2.ReceivedAnswer]
    ) -> None:
        """A choice's end is read only once `check` has passed its tokens."""
        self._check = check
        self._unchecked = {choice.index: list(choice.token_ids) for choice in resumed}

    async def _check_finished(
        self, check: Callable[[list[int]], Awaitable[None]], deltas: list[Delta]
    ) -> None:
        for delta in deltas:
            self._unchecked.setdefault(delta.index, []).extend(delta.token_ids)
            if delta.finish_reason == "stop":
                try:
                    await check(self._unchecked.pop(delta.index))
                except RelayError as error:
                    self.outcome = outcome_of(error)  # the nodes may have finished already
                    self.fail(error)
                    raise

    async def read_whole(self) -> list[Delta]:
        """Each choice as one delta, by index."""
        choices: dict[int, Delta] = {}
        texts: dict[int, list[str]] = {}
        while not self.finished:
            for delta in await self.read():
                texts.setdefault(delta.index, []).append(delta.text)
                choice = choices.setdefault(delta.index, delta)
                if logprobs := delta.logprobs:
                    count = len(logprobs) * (1 + len(logprobs[0].top_token_ids))
                    self._reserve(count * limits.REPLY_BYTES_PER_LOGPROB)
                    if choice is delta or not choice.logprobs:
                        # In one message they take a fraction of the memory of separate ones.
                        choice.logprobs = inference_pb2.GenerateReply().logprobs
                    choice.logprobs.extend(logprobs)
                if choice is not delta:
                    choice.token_ids += delta.token_ids
                    choice.finish_reason, choice.stop_reason = delta.finish_reason, delta.stop_reason
        for index, choice in choices.items():
            choice.text = "".join(texts[index])
        return [choices[index] for index in sorted(choices)]

    def wake(self) -> None:
        """Makes a `read` that is waiting return, with no deltas if there are none."""
        self._wake()

    def cancel(self) -> None:
        self.fail(RelayError(Reason.REQUEST_CANCELLED, "the request was cancelled."))

    def fail_after(self, seconds: float, error: RelayError) -> None:
        self._deadline = self._loop.call_later(seconds, self.fail, error)

    def close(self) -> None:
        """Stops whatever still runs, and frees the request's id."""
        if self._deadline is not None:
            self._deadline.cancel()
        is_late = time.monotonic() + _DEADLINE_SLACK_SECONDS >= self._call_deadline
        self.note_outcome("timed_out" if is_late else "cancelled")
        self._output_processor.abort(self._job_ids, self.outcome)
        self.reservation.release()
        # These all point back here or at each other, and would wait for the cycle collector.
        for prompt in self.prompts:
            prompt.forget_choices()
        self.prompts, self.error, self._pacer = [], None, None
        self._unread.clear()
        if self._on_close is not None:
            self._on_close(self.outcome)
            self._on_close = None

    def note_outcome(self, outcome: str) -> None:
        self.outcome = self.outcome or outcome

    # The DeltaSink of its jobs

    def on_accepted(self) -> None:
        self._jobs_accepted += 1
        self._wake()

    def post(self, delta: Delta) -> None:
        if not self._unread or delta.is_first:
            self._call_reader(delta)
        self._unread.append(delta)

    def count_unread(self, tokens: int) -> None:
        self._unread_tokens += tokens
        if self._unread_tokens > limits.MAX_UNREAD_TOKENS:
            message = (
                f"the client fell {limits.MAX_UNREAD_TOKENS} tokens behind. Read the stream as it comes."
            )
            self.fail(RelayError(Reason.OVERLOADED, message))

    def on_choices_finished(self) -> None:
        self._jobs_finished += 1

    def on_job_end(self) -> None:
        self._jobs_ended += 1
        if self._jobs_ended == len(self.prompts):
            self.note_outcome("finished")
        self._wake()

    def fail(self, error: RelayError) -> None:
        if self.error is None:
            self.error = error
            self.note_outcome(outcome_of(error))
            self._output_processor.abort(self._job_ids, self.outcome)
            if self._stage is not None:
                self._stage.cancel()
            self._wake()

    def _reserve(self, reply_bytes: int) -> None:
        try:
            self.reservation.take_reply_bytes(reply_bytes)
        except RelayError as error:
            self.fail(error)
            raise

    def _next_wake(self) -> asyncio.Future[None]:
        self._reader = self._loop.create_future()
        return self._reader

    def _call_reader(self, delta: Delta) -> None:
        """A choice's first token never waits for the pacer."""
        if self._pacer is None or delta.is_first:
            self._wake()
        elif self._reader is not None and not self._reader.done():
            self._pacer.admit(self._reader)

    def _wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)
