"""Sends a workload once, and checks that the run measured what it set out to."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvrelay.bench.figures import BenchError
from kvrelay.bench.load.server import Outcome, Server
from kvrelay.bench.load.workload import Workload
from kvrelay.bench.prompts import Prompts
from kvrelay.traces import TraceRequest

# Some servers count single tokens as cached, such as the one that opens every text.
_CHANCE_TOKENS = 16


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
    server: Server, workload: Workload, wording: Wording, on_answer: Callable[[], object]
) -> Trial:
    prompts, trial = Prompts(wording.vocab_size), Trial(workload, [])

    def body(request: TraceRequest) -> bytes:
        prompt = prompts.text(request) if wording.as_text else prompts.token_ids(request)
        return server.body(prompt, request.output_tokens, wording.sampling)

    async def send(request: TraceRequest, content: bytes) -> None:
        outcome = await server.complete(content)
        _check(request, outcome, workload)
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


def _check(request: TraceRequest, outcome: Outcome, workload: Workload) -> None:
    if outcome.error:
        return
    if outcome.output_tokens is None:
        raise BenchError(
            "the server gives no usage with stream_options.include_usage, so tokens go uncounted."
        )
    if outcome.output_tokens != request.output_tokens:
        raise BenchError(
            f"an answer had {outcome.output_tokens} tokens of {request.output_tokens}. The server must "
            "honour ignore_eos, or be started with no end-of-text token."
        )
    if (outcome.cached_tokens or 0) >= _CHANCE_TOKENS and not workload.shares_prefixes:
        raise BenchError(f"the server had {outcome.cached_tokens} tokens of a new prompt cached.")
