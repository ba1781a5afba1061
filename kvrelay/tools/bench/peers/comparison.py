"""Takes each server through its tests, and keeps what was found."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.bench.peers.measures import TESTS, Measurer, PeerSizes, Reading, medians
from kvrelay.tools.bench.peers.servers import RunningServer, ServerSpec, installed_version, run_server
from kvrelay.tools.loadgen.http_client import HttpClient, WrongLength, connect_http
from kvrelay.tools.loadgen.timing import BenchError, Output, Timing
from kvrelay_common.client_access import ClientAccess
from kvrelay_proto.errors import RelayError

Result = TypeVar("Result")

_POLL_SECONDS = 0.2
_CHECK_PROMPT = "The three largest cities of France are"
_CHECK_TOKENS = 16
# A server that has no ignore_eos now and then ends an output early.
_SPARE_RUNS = 2


@dataclass(slots=True)
class PeerResults:
    """One server's part of the results."""

    name: str
    description: str
    arguments: tuple[str, ...]
    environment: dict[str, str]
    version: str | None = None
    start_seconds: float | None = None  # from its launch to its first token
    greedy_text: str | None = None  # for one prompt, the same for all
    reports_cached_tokens: bool = False
    failures: dict[str, str] = field(default_factory=dict)  # by test, or "start"


@dataclass(slots=True)
class PeerComparison:
    sizes: PeerSizes
    repeats: int
    patience_seconds: float  # for a start, and for each run of a test
    logs: Path
    announce: Callable[[str], object]
    records: list[PeerResults] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)

    async def add(self, spec: ServerSpec) -> None:
        """A server's failure is recorded, never raised."""
        record = PeerResults(spec.name, spec.description, spec.arguments, spec.environment)
        self.records.append(record)
        self.announce(f"{spec.name}: starting")
        try:
            async with self._serving(spec, record) as (running, measurer):
                for test in spec.tests:
                    self.announce(f"{spec.name}: {test}")
                    try:
                        self._note(record, test, await self._readings(running, measurer, test))
                    except BenchError as error:
                        record.failures[test] = str(error)
                record.reports_cached_tokens = measurer.reports_cached_tokens
        except BenchError as error:
            record.failures["start"] = str(error)

    @contextlib.asynccontextmanager
    async def _serving(
        self, spec: ServerSpec, record: PeerResults
    ) -> AsyncIterator[tuple[RunningServer, Measurer]]:
        record.version = installed_version(spec)
        async with contextlib.AsyncExitStack() as stack:
            launched = time.perf_counter()
            running = stack.enter_context(run_server(spec, self.logs / f"{spec.name}.log"))
            client, timing = await self._in_time(_first_completion(running, spec, stack))
            assert timing.output
            record.start_seconds, record.greedy_text = timing.arrivals[0] - launched, timing.output.text
            yield running, Measurer(client, spec.members, self.sizes)

    async def _readings(self, running: RunningServer, measurer: Measurer, test: str) -> list[Reading]:
        readings: list[Reading] = []
        spare = _SPARE_RUNS
        while len(readings) < self.repeats:
            try:
                readings.append(await self._in_time(TESTS[test].take(measurer)))
            except BenchError as error:
                running.check_alive()
                if not (spare and isinstance(error, WrongLength)):
                    raise
                spare -= 1
        return readings

    def _note(self, record: PeerResults, test: str, readings: list[Reading]) -> None:
        measure, middle = TESTS[test], medians(readings)
        details = {"server": record.name, "test": test, **middle, "runs": readings}
        title, value = measure.title.format(self.sizes), next(iter(middle.values()))
        self.figures.append(Figure(f"{record.name}/{test}", title, value, measure.unit, None, details))

    async def _in_time(self, work: Awaitable[Result]) -> Result:
        try:
            return await asyncio.wait_for(work, self.patience_seconds)
        except asyncio.TimeoutError:
            raise BenchError(f"it took over {self.patience_seconds:g} s. Raise --patience.") from None


async def _first_completion(
    running: RunningServer, spec: ServerSpec, stack: contextlib.AsyncExitStack
) -> tuple[HttpClient, Timing]:
    client: HttpClient | None = None
    while True:
        running.check_alive()
        if client is None:
            with contextlib.suppress(RelayError):
                client = await stack.enter_async_context(connect_http(running.url, None, ClientAccess()))
        if client:
            body = client.body(_CHECK_PROMPT, _CHECK_TOKENS, spec.members)
            timing = await client.send(body, Timing(output=Output()))
            if not timing.error:
                return client, timing
            if not timing.error.startswith("HTTP 503"):
                raise BenchError(timing.error)
        await asyncio.sleep(_POLL_SECONDS)
