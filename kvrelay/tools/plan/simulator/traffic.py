"""When a simulation's requests arrive, and which of them are judged."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.traces import TraceRequest
from kvrelay_proto.block_hash import TOKEN_TYPECODE


class Arrival(NamedTuple):
    moment: float
    request: TraceRequest
    lap: int  # prompts of different laps share no prefix
    judged: bool


@dataclass(frozen=True, slots=True)
class Replay:
    """A workload once, on a cluster that starts empty."""

    workload: Workload

    @property
    def judged(self) -> int:
        return len(self.workload.requests)

    @property
    def concurrency(self) -> int | None:
        return self.workload.concurrency

    def arrivals(self) -> Iterator[Arrival]:
        start = self.workload.requests[0].arrival
        return (Arrival(each.arrival - start, each, 0, True) for each in self.workload.requests)


@dataclass(frozen=True, slots=True)
class Loop:
    """A workload repeated at `rate`, so that the judged requests have traffic before and after them.

    Without that, a short run passes at a rate that the cluster could not keep up: it starts with room for
    many requests, and its last streams have the nodes to themselves.
    """

    workload: Workload
    rate: float
    lead_in: int
    judged: int
    concurrency: None = None

    def arrivals(self) -> Iterator[Arrival]:
        requests, count = self.workload.requests, len(self.workload.requests)
        scale = (self.workload.rate or 0.0) / self.rate

        def moment(number: int) -> float:
            lap, place = divmod(number, count)
            return lap * count / self.rate + (requests[place].arrival - requests[0].arrival) * scale

        start = moment(-self.lead_in)
        for number in itertools.count(-self.lead_in):
            lap, place = divmod(number, count)
            yield Arrival(moment(number) - start, requests[place], lap, 0 <= number < self.judged)


Traffic = Replay | Loop


class PromptMaker:
    """Token ids that have nothing in common but the pieces that their requests share."""

    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._pieces: dict[int, int] = {}

    def tokens(self, request: TraceRequest) -> array[int]:
        tokens = array(TOKEN_TYPECODE)
        for token in self._piece_tokens(request.piece_ids):
            tokens += array(TOKEN_TYPECODE, (token,)) * request.piece_tokens
        tokens += array(TOKEN_TYPECODE, (next(self._ids),)) * (request.prompt_tokens - len(tokens))
        del tokens[request.prompt_tokens :]
        return tokens

    def _piece_tokens(self, pieces: Sequence[int]) -> list[int]:
        known = self._pieces  # a trace's own ids may be too large for a token
        return [known.get(piece) or known.setdefault(piece, next(self._ids)) for piece in pieces]
