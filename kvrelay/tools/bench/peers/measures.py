"""The tests that a running server takes."""

from __future__ import annotations

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvrelay.tools.bench.prompts import Prompts
from kvrelay.tools.loadgen.http_client import HttpClient, Outcome
from kvrelay.tools.loadgen.timing import BenchError
from kvrelay.tools.loadgen.trial import check_outcome
from kvrelay.tools.traces import TraceRequest

# What one run found. Its first entry is the test's figure.
Reading = dict[str, float]

_POLL_SECONDS = 0.02
_SETTLING_CHUNKS = 4
# The long prompt must get as far as decoding, or a split server would never hand it over.
_LONG_PROMPTS_ANSWER = 3


@dataclass(frozen=True, slots=True)
class Sizes:
    short_prompt: int = 32
    answer: int = 64
    prefill_prompt: int = 1024
    clients: int = 16
    client_prompt: int = 128
    streams: int = 4
    long_prompt: int = 2048
    context: int = 4096


QUICK_SIZES = Sizes(16, 8, 64, 3, 16, 2, 96, 1024)


class Measurer:
    """Sends words, which every server takes, and never the same prompt twice."""

    def __init__(self, server: HttpClient, members: dict[str, Any], sizes: Sizes) -> None:
        self._server, self._members, self._sizes = server, members, sizes
        self._prompts = Prompts(vocab_size=2)
        self.reports_cached_tokens = False

    async def decode(self) -> Reading:
        outcome = await self._ask(self._sizes.short_prompt, self._sizes.answer)
        if not (seconds := outcome.arrivals[-1] - outcome.arrivals[0]):
            raise BenchError("the whole answer came in one chunk.")
        return {"tokens_per_s": (self._sizes.answer - 1) / seconds}

    async def prefill(self) -> Reading:
        outcome = await self._ask(self._sizes.prefill_prompt, 1)
        return {"tokens_per_s": self._sizes.prefill_prompt / (outcome.arrivals[0] - outcome.sent_at)}

    async def clients(self) -> Reading:
        sizes, began = self._sizes, time.perf_counter()
        asking = [self._ask(sizes.client_prompt, sizes.answer) for _ in range(sizes.clients)]
        tasks = list(map(asyncio.create_task, asking))
        try:
            outcomes = await asyncio.gather(*tasks)
        finally:
            await _cancel(tasks)
        seconds = max(each.arrivals[-1] for each in outcomes) - began
        return {"tokens_per_s": sizes.clients * sizes.answer / seconds}

    async def gap(self) -> Reading:
        sizes = self._sizes
        streams = [Outcome(time.perf_counter()) for _ in range(sizes.streams)]
        tasks = [
            asyncio.create_task(self._ask(sizes.short_prompt, sizes.context // 2, each)) for each in streams
        ]

        async def until_each(holds: Callable[[list[float]], bool]) -> None:
            while not all(holds(stream.arrivals) for stream in streams):
                ended, _ = await asyncio.wait(tasks, timeout=_POLL_SECONDS)
                for task in ended:
                    task.result()
                    raise BenchError("a stream ended before the long prompt was answered.")

        try:
            await until_each(lambda arrivals: len(arrivals) >= _SETTLING_CHUNKS)
            long = await self._ask(sizes.long_prompt, _LONG_PROMPTS_ANSWER)
            await until_each(lambda arrivals: arrivals[-1] > long.arrivals[-1])
        finally:
            await _cancel(tasks)
        gaps = np.concatenate([gaps_since(each.arrivals, long.sent_at) for each in streams]) * 1000
        return {
            "worst_gap_ms": float(gaps.max()),
            "median_gap_ms": float(np.median(gaps)),
            "first_token_ms": (long.arrivals[0] - long.sent_at) * 1000,
        }

    async def _ask(self, prompt_tokens: int, output_tokens: int, outcome: Outcome | None = None) -> Outcome:
        request = TraceRequest(0.0, prompt_tokens, output_tokens)
        body = self._server.body(self._prompts.text(request), output_tokens, self._members)
        outcome = await self._server.complete(body, outcome)
        if outcome.error:
            raise BenchError(outcome.error)
        check_outcome(request, outcome)
        self.reports_cached_tokens |= outcome.cached_tokens is not None
        return outcome


def gaps_since(arrivals: list[float], moment: float) -> np.ndarray:
    """The gaps that ended after `moment`, with the one that was open then."""
    return np.diff(arrivals)[np.array(arrivals[1:]) > moment]


def medians(readings: list[Reading]) -> Reading:
    return {name: statistics.median(each[name] for each in readings) for name in readings[0]}


async def _cancel(tasks: list[asyncio.Task[Outcome]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@dataclass(frozen=True, slots=True)
class Measure:
    take: Callable[[Measurer], Awaitable[Reading]]
    unit: str
    title: str  # a template for `Sizes`


TESTS = {
    "decode": Measure(Measurer.decode, "tokens/s", "Decode, one client, {0.short_prompt} in, {0.answer} out"),
    "prefill": Measure(Measurer.prefill, "tokens/s", "Prefill of {0.prefill_prompt:,} tokens"),
    "clients": Measure(
        Measurer.clients, "tokens/s", "Output to {0.clients} clients, {0.client_prompt} in, {0.answer} out"
    ),
    "gap": Measure(
        Measurer.gap, "ms", "Worst gap in {0.streams} streams while a {0.long_prompt:,}-token prompt runs"
    ),
}
