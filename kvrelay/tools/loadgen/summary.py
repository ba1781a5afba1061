"""Reduces the timings of one run of a workload to rates and latencies."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from kvrelay.tools.loadgen.timing import Timing, errors_of, percentiles_ms
from kvrelay.tools.loadgen.workload import Workload

# The percentiles that are saved for plots, finer in the tail.
_PERCENTILES = [*range(100), 99.5, 99.9, 100]


@dataclass(frozen=True, slots=True)
class Targets:
    first_token_ms: float
    # Of a request's mean time between tokens.
    inter_token_ms: float

    def met_by(self, timing: Timing) -> bool:
        if timing.error:
            return False
        first, last, gaps = timing.arrivals[0], timing.arrivals[-1], (timing.output_tokens or 1) - 1
        return (first - timing.sent_at) * 1000 <= self.first_token_ms and (
            not gaps or (last - first) * 1000 / gaps <= self.inter_token_ms
        )


@dataclass(slots=True)
class Trial:
    """One run of a workload."""

    workload: Workload
    timings: list[Timing]
    lag_seconds: float = 0.0  # the most that the client sent a request late


class Summary:
    def __init__(self, trial: Trial, targets: Targets) -> None:
        self._trial = trial
        self._served = served = [each for each in trial.timings if not each.error]
        self.errors = errors_of(trial.timings)
        self.share_on_target = sum(map(targets.met_by, trial.timings)) / len(trial.timings)
        self._first_tokens = np.array([each.first_token_seconds for each in served])
        self._gaps = np.concatenate([[], *(np.diff(each.arrivals) for each in served)])
        began = min(each.sent_at for each in trial.timings)
        self._seconds = max((each.arrivals[-1] for each in served), default=np.inf) - began
        self.output_rate = sum(each.output_tokens or 0 for each in served) / self._seconds

    def details(self) -> dict[str, Any]:
        served, cached = self._served, [each.cached_tokens for each in self._served]
        details = {
            "requests": len(self._trial.timings),
            "failures": len(self.errors),
            "share_on_target": self.share_on_target,
            "requests_per_s": len(served) / self._seconds,
            "prompt_tokens_per_s": sum(each.prompt_tokens or 0 for each in served) / self._seconds or None,
            "steady_tokens_per_s": self._steady_rate(),
            "first_token_ms": percentiles_ms(self._first_tokens),
            "inter_token_ms": percentiles_ms(self._gaps),
            "cached_tokens": "not reported" if set(cached) <= {None} else sum(filter(None, cached)),
            "client_lag_ms": None if self._trial.workload.concurrency else self._trial.lag_seconds * 1000,
            "first_errors": self.errors[:3] or None,
        }
        return {name: value for name, value in details.items() if value is not None}

    def curves(self) -> dict[str, list[float]]:
        measured = {"first_token_ms": self._first_tokens, "inter_token_ms": self._gaps}
        return {"percentile": list(_PERCENTILES)} | {
            name: (np.percentile(seconds, _PERCENTILES) * 1000).round(3).tolist()
            for name, seconds in measured.items()
            if len(seconds)
        }

    def _steady_rate(self) -> float | None:
        """From the end of the first round of requests until the last is sent, every client is busy."""
        clients, served = self._trial.workload.concurrency, self._served
        if not clients or len(served) < 3 * clients:
            return None
        began = sorted(each.arrivals[-1] for each in served)[clients - 1]
        ended = max(each.sent_at for each in served)
        if ended <= began:
            return None
        shares = (np.mean([began < moment <= ended for moment in each.arrivals]) for each in served)
        tokens = sum(share * (each.output_tokens or 0) for share, each in zip(shares, served, strict=True))
        return float(tokens / (ended - began))
