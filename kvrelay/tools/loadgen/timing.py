"""What a client records of each request, whichever protocol it uses."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from kvrelay_proto.v1.inference_pb2 import Route


class BenchError(Exception):
    """A run did not measure what it set out to, so it gives no figure."""


@dataclass(slots=True)
class Output:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)


@dataclass(slots=True)
class Timing:
    """Times are from `time.perf_counter`, which all of a machine's processes share."""

    sent_at: float = field(default_factory=time.perf_counter)
    # One for each token, or one for each chunk if the stream has no token ids.
    arrivals: list[float] = field(default_factory=list)
    # As the server counts them. None if it does not say.
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    error: str | None = None
    finish_reason: str | None = None
    route: Route = field(default_factory=Route)  # over gRPC only
    output: Output | None = None  # filled only if the caller gives one
    chunks: int = 0  # that had token ids, over HTTP

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent_at


def errors_of(timings: Iterable[Timing]) -> list[str]:
    return [timing.error for timing in timings if timing.error]


def require_success(timings: Iterable[Timing]) -> None:
    if errors := errors_of(timings):
        raise BenchError(f"a request failed: {errors[0]}")


def percentiles_ms(seconds: Sequence[float] | np.ndarray) -> dict[str, float]:
    ranks = {"p50": 50, "p90": 90, "p99": 99, "max": 100} if len(seconds) else {}
    return {name: float(np.percentile(seconds, rank)) * 1000 for name, rank in ranks.items()}
