"""Sends a workload once, and checks that the run measured what it set out to."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvrelay.tools.bench.prompts import Prompts
from kvrelay.tools.loadgen.http_client import HttpClient, Outcome
from kvrelay.tools.loadgen.timing import BenchError
from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.traces import TraceRequest

# Some servers count single tokens as cached, such as the one that opens every text.
_CHANCE_TOKENS = 16


class WrongLength(BenchError):
    """An answer did not have the number of tokens that was asked for."""


@dataclass(frozen=True, slots=True)
class Wording:
    """How a request's lengths become its body."""

    vocab_size: int
    as_text: bool = False
    sampling: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Trial:
    workload: Workload
    outcomes: list[Outcome]
    # The most that the client sent a request behind its time.
    lag_seconds: float = 0.0


async def run_trial(
    server: HttpClient, workload: Workload, wording: Wording, on_answer: Callable[[], object]
) -> Trial:
    prompts, trial = Prompts(wording.vocab_size), Trial(workload, [])
    shares_prefixes = workload.shares_prefixes

    def body(request: TraceRequest) -> bytes:
        prompt = prompts.text(request) if wording.as_text else prompts.token_ids(request)
        return server.body(prompt, request.output_tokens, wording.sampling)

    async def send(request: TraceRequest, content: bytes) -> None:
        outcome = await server.complete(content)
        check_outcome(request, outcome, shares_prefixes)
        trial.outcomes.append(outcome)
        on_answer()

    async def keep_going() -> None:
        for request in waiting:
            await send(request, body(request))

    def note_end(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception():
            spoiled.set()

    waiting, spoiled = iter(workload.requests), asyncio.Event()
    tasks = [asyncio.create_task(keep_going()) for _ in range(workload.concurrency or 0)]
    began = time.perf_counter()
    try:
        for request in () if workload.concurrency else waiting:
            content, due = body(request), began + request.arrival
            await asyncio.sleep(due - time.perf_counter())
            if spoiled.is_set():
                break
            trial.lag_seconds = max(trial.lag_seconds, time.perf_counter() - due)
            tasks.append(asyncio.create_task(send(request, content)))
            tasks[-1].add_done_callback(note_end)
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return trial


def check_outcome(request: TraceRequest, outcome: Outcome, shares_prefixes: bool = False) -> None:
    """Raises BenchError if the server did other work than was asked of it."""
    if outcome.error:
        return
    if outcome.output_tokens is None and outcome.finish_reason == "length":
        outcome.output_tokens = request.output_tokens
    if outcome.output_tokens != request.output_tokens:
        had = "fewer" if outcome.output_tokens is None else outcome.output_tokens
        raise WrongLength(
            f"an answer of {request.output_tokens} tokens had {had}. The server must "
            "honour ignore_eos, or be started with no end-of-text token."
        )
    if shares_prefixes:
        return
    if (outcome.cached_tokens or 0) >= _CHANCE_TOKENS:
        raise BenchError(f"the server had {outcome.cached_tokens} tokens of a new prompt cached.")
    if outcome.prompt_tokens is not None and outcome.prompt_tokens < request.prompt_tokens:
        raise BenchError(
            f"the server read {outcome.prompt_tokens} tokens of a prompt of {request.prompt_tokens}. "
            "Raise its context length, or shorten the prompts."
        )
