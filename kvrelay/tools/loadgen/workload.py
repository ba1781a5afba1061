"""Which requests a load sends, and when."""

from __future__ import annotations

import dataclasses
import itertools
import random
from dataclasses import dataclass

from kvrelay.tools.traces import TraceRequest


@dataclass(frozen=True, slots=True)
class Workload:
    requests: list[TraceRequest]
    # If set, this many are kept going and their arrivals do not count.
    concurrency: int | None = None

    @classmethod
    def of_fixed_lengths(cls, count: int, prompt: int, output: int, prefix: int, prefixes: int) -> Workload:
        """Arrivals are Poisson, and the same in every run. `prefix` tokens of each prompt are shared."""
        draw = random.Random(0)
        arrivals = itertools.accumulate((draw.expovariate(1) for _ in range(count - 1)), initial=0.0)
        return cls(
            [
                TraceRequest(arrival, prompt, output, (draw.randrange(prefixes),) if prefix else (), prefix)
                for arrival in arrivals
            ]
        )

    @property
    def seconds(self) -> float:
        return self.requests[-1].arrival - self.requests[0].arrival

    @property
    def rate(self) -> float | None:
        """Requests a second. None if they all come at once."""
        return (len(self.requests) - 1) / self.seconds if self.seconds else None

    @property
    def shares_prefixes(self) -> bool:
        return any(request.piece_ids for request in self.requests)

    def sped_up(self, factor: float) -> Workload:
        start = self.requests[0].arrival
        return dataclasses.replace(
            self,
            requests=[
                dataclasses.replace(each, arrival=(each.arrival - start) / factor) for each in self.requests
            ],
        )

    def at_rate(self, rate: float) -> Workload:
        """Keeps the bursts and lulls."""
        return self.sped_up(rate / self.rate) if self.rate else self

    def within(self, max_tokens: int | None) -> Workload:
        fitting = [
            each
            for each in self.requests
            if max_tokens is None or each.prompt_tokens + each.output_tokens <= max_tokens
        ]
        return dataclasses.replace(self, requests=fitting)
