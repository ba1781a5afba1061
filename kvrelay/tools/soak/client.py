"""Sends the soak's requests, and compares each output with that of the undisturbed run."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from kvrelay.tools.loadgen.driver import closed_loop
from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.soak import workload
from kvrelay.tools.soak.counters import HUNG_SECONDS, SoakCounters
from kvrelay.tools.soak.workload import Received
from kvrelay_proto.errors import Reason
from kvrelay_proto.v1 import inference_pb2

_REFERENCE_CONCURRENCY = 12
_RETRY_SECONDS = 0.25


@dataclass(slots=True)
class Case:
    """A request, and its undisturbed output."""

    name: str
    request: inference_pb2.GenerateRequest
    expected: Received = field(default_factory=Received)


class CheckingClient:
    def __init__(self, client: GrpcClient, counters: SoakCounters) -> None:
        self._client = client
        self._counters = counters
        self._mismatches: list[tuple[Case, Received]] = []
        self._floods = 0  # starts and ends so far, so it is odd while the queue may be full

    def begin_or_end_flood(self) -> None:
        self._floods += 1

    async def record_expected(self, cases: Iterable[Case]) -> None:
        async def record(case: Case) -> None:
            case.expected = await self.send(case.request)
            if case.expected.error:
                raise case.expected.error

        await closed_loop(cases, record, _REFERENCE_CONCURRENCY)

    async def send(
        self,
        request: inference_pb2.GenerateRequest,
        tokens: int | None = None,
        seconds: float | None = None,
    ) -> Received:
        """Hangs up after `tokens` or `seconds`. A request that met a flood's full queue is sent again."""
        for attempt in itertools.count():
            received, floods = Received(), self._floods
            timeout = HUNG_SECONDS if seconds is None else seconds
            try:
                await asyncio.wait_for(workload.stream(self._client, request, received, tokens), timeout)
            except asyncio.TimeoutError:
                if seconds is None:
                    raise self._counters.halt(
                        "hung", f"a request had not ended after {timeout:g} s"
                    ) from None
                received.cancelled = True
            is_refused = received.error and received.error.reason is Reason.OVERLOADED
            if not (is_refused and not received.choices and (floods % 2 or floods != self._floods)):
                break
            self._counters.effects["refused_and_sent_again"] += not attempt
            await asyncio.sleep(_RETRY_SECONDS)
        return received

    def check(self, case: Case, received: Received) -> bool:
        """Returns False if the request was lost. An output that differs waits for `judge_mismatches`."""
        if received.error:
            self._counters.fail("lost", f"{case.name}: {received.error.reason.name}: {received.error}")
        elif not workload.agrees(received, case.expected):
            self._mismatches.append((case, received))
        return not received.error

    async def judge_mismatches(self) -> None:
        while self._mismatches:
            case, received = self._mismatches.pop()
            if await workload.diverged_at_near_tie(self._client, case.request, received, case.expected):
                self._counters.near_ties += 1
            else:
                actual, reference = (
                    [each.text for _, each in sorted(side.choices.items())]
                    for side in (received, case.expected)
                )
                self._counters.fail("wrong", f"{case.name} gave {actual}, not {reference}")
