"""Sends the soak's requests, and holds each answer against that of the undisturbed run."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from kvrelay.tools.soak import workload
from kvrelay.tools.soak.counters import HUNG_SECONDS, Counters
from kvrelay.tools.soak.workload import Received
from kvrelay_proto.errors import Reason
from kvrelay_proto.v1 import inference_pb2, inference_pb2_grpc

_LEARNT_AT_ONCE = 12
_RETRY_SECONDS = 0.25


@dataclass(slots=True)
class Case:
    """A request, and its undisturbed answer."""

    name: str
    request: inference_pb2.GenerateRequest
    expected: Received = field(default_factory=Received)


class Client:
    def __init__(self, inference: inference_pb2_grpc.InferenceStub, tally: Counters) -> None:
        self.inference = inference
        self._tally = tally
        self._doubtful: list[tuple[Case, Received]] = []
        self._floods = 0  # odd while the queue may be full

    def begin_or_end_flood(self) -> None:
        self._floods += 1

    async def learn(self, cases: Iterable[Case]) -> None:
        waiting = iter(cases)

        async def work() -> None:
            for case in waiting:
                case.expected = await self.send(case.request)
                if case.expected.error:
                    raise case.expected.error

        await asyncio.gather(*(work() for _ in range(_LEARNT_AT_ONCE)))

    async def send(
        self,
        request: inference_pb2.GenerateRequest,
        tokens: int | None = None,
        seconds: float | None = None,
    ) -> Received:
        """Hangs up after `tokens` or `seconds`. A request that met a flood's full queue is sent again."""
        for attempt in itertools.count():
            received, floods = Received(), self._floods
            patience = HUNG_SECONDS if seconds is None else seconds
            try:
                await asyncio.wait_for(workload.stream(self.inference, request, received, tokens), patience)
            except asyncio.TimeoutError:
                if seconds is None:
                    raise self._tally.halt("hung", f"a request had not ended after {patience:g} s") from None
                received.cancelled = True
            is_refused = received.error and received.error.reason is Reason.OVERLOADED
            if not (is_refused and not received.choices and (floods % 2 or floods != self._floods)):
                break
            self._tally.effects["refused_and_sent_again"] += not attempt
            await asyncio.sleep(_RETRY_SECONDS)
        return received

    def check(self, case: Case, received: Received) -> bool:
        """Returns False if the request was lost. An answer that differs waits for `judge_the_doubtful`."""
        if received.error:
            self._tally.fail("lost", f"{case.name}: {received.error.reason.name}: {received.error}")
        elif not workload.agrees(received, case.expected):
            self._doubtful.append((case, received))
        return not received.error

    async def judge_the_doubtful(self) -> None:
        while self._doubtful:
            case, received = self._doubtful.pop()
            if await workload.parted_at_a_near_tie(self.inference, case.request, received, case.expected):
                self._tally.near_ties += 1
            else:
                ours, theirs = (
                    [each.text for _, each in sorted(side.choices.items())]
                    for side in (received, case.expected)
                )
                self._tally.fail("wrong", f"{case.name} gave {ours}, not {theirs}")
