"""The tests that a running server takes."""

from __future__ import annotations

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvrelay.tools.loadgen.driver import background_tasks, gather_or_cancel
from kvrelay.tools.loadgen.http_client import HttpClient, check_usage
from kvrelay.tools.loadgen.timing import BenchError, Timing
from kvrelay.tools.loadgen.workload import Prompts
from kvrelay.tools.traces import TraceRequest

# What one run found. Its first entry is the test's figure.
Reading = dict[str, float]

_POLL_SECONDS = 0.02
_SETTLING_CHUNKS = 4
# The long prompt must get as far as decoding, or a split server would never hand it over.
_LONG_PROMPT_OUTPUT = 3


@dataclass(frozen=True, slots=True)
class PeerSizes:
    short_prompt: int = 32
    answer: int = 64
    prefill_prompt: int = 1024
    clients: int = 16
    client_prompt: int = 128
    streams: int = 4
    long_prompt: int = 2048
    context: int = 4096


QUICK_SIZES = PeerSizes(16, 8, 64, 3, 16, 2, 96, 1024)


class Measurer:
    """Runs the tests on one server. It sends text, which all servers take, never the same prompt twice."""

    def __init__(self, client: HttpClient, members: dict[str, Any], sizes: PeerSizes) -> None:
        self._client, self._members, self._sizes = client, members, sizes
        self._prompts = Prompts(vocab_size=2)
        self.reports_cached_tokens = False

    async def decode(self) -> Reading:
        timing = await self._send(self._sizes.short_prompt, self._sizes.answer)
        if not (seconds := timing.arrivals[-1] - timing.arrivals[0]):
            raise BenchError("the whole output came in one chunk.")
        return {"tokens_per_s": (self._sizes.answer - 1) / seconds}

    async def prefill(self) -> Reading:
        timing = await self._send(self._sizes.prefill_prompt, 1)
        return {"tokens_per_s": self._sizes.prefill_prompt / timing.first_token_seconds}

    async def clients(self) -> Reading:
        sizes, began = self._sizes, time.perf_counter()
        timings = await gather_or_cancel(
            self._send(sizes.client_prompt, sizes.answer) for _ in range(sizes.clients)
        )
        seconds = max(each.arrivals[-1] for each in timings) - began
        return {"tokens_per_s": sizes.clients * sizes.answer / seconds}

    async def gap(self) -> Reading:
        sizes = self._sizes
        streams = [Timing() for _ in range(sizes.streams)]

        async def until_each(holds: Callable[[list[float]], bool]) -> None:
            while not all(holds(stream.arrivals) for stream in streams):
                ended, _ = await asyncio.wait(tasks, timeout=_POLL_SECONDS)
                for task in ended:
                    task.result()
                    raise BenchError("a stream ended before the long prompt was answered.")

        async with background_tasks(
            self._send(sizes.short_prompt, sizes.context // 2, each) for each in streams
        ) as tasks:
            await until_each(lambda arrivals: len(arrivals) >= _SETTLING_CHUNKS)
            long = await self._send(sizes.long_prompt, _LONG_PROMPT_OUTPUT)
            await until_each(lambda arrivals: arrivals[-1] > long.arrivals[-1])
        gaps = np.concatenate([gaps_since(each.arrivals, long.sent_at) for each in streams]) * 1000
        return {
            "worst_gap_ms": float(gaps.max()),
            "median_gap_ms": float(np.median(gaps)),
            "first_token_ms": long.first_token_seconds * 1000,
        }

    async def _send(self, prompt_tokens: int, output_tokens: int, timing: Timing | None = None) -> Timing:
        request = TraceRequest(0.0, prompt_tokens, output_tokens)
        body = self._client.body(self._prompts.text(request), output_tokens, self._members)
        timing = await self._client.send(body, timing)
        if timing.error:
            raise BenchError(timing.error)
        check_usage(request, timing)
        self.reports_cached_tokens |= timing.cached_tokens is not None
        return timing


def gaps_since(arrivals: list[float], moment: float) -> np.ndarray:
    """The gaps that ended after `moment`, with the one that was open then."""
    return np.diff(arrivals)[np.array(arrivals[1:]) > moment]


def medians(readings: list[Reading]) -> Reading:
    return {name: statistics.median(each[name] for each in readings) for name in readings[0]}


@dataclass(frozen=True, slots=True)
class Measure:
    take: Callable[[Measurer], Awaitable[Reading]]
    unit: str
    title: str  # a template for `PeerSizes`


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
