"""Durations counted in buckets. prometheus-client's own take a lock, which is too slow for every token."""

from __future__ import annotations

import itertools
import operator
from bisect import bisect_left
from collections.abc import Iterable, Sequence

_FINE_STEPS = (1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
_EXPORTED_STEPS = (1, 2.5, 5)


class Scale:
    """Bucket edges in seconds: fine ones for the dashboard, and a few of those for Prometheus.

    A target is an edge in both, so the share that misses it is exact.
    """

    def __init__(self, target: float | None = None) -> None:
        targets = {target} if target else set()
        self.target = target
        self.edges = sorted(_edges(_FINE_STEPS, range(-4, 3)) | targets)
        self.exported = sorted(_edges(_EXPORTED_STEPS, range(-3, 2)) | targets)

    def quantile(self, counts: Sequence[int], share: float) -> float | None:
        """Interpolated within its bucket. None if nothing was counted."""
        totals = list(itertools.accumulate(counts))
        if not totals or not totals[-1]:
            return None
        rank = share * totals[-1]
        bucket = bisect_left(totals, rank)
        if bucket == len(self.edges):
            return self.edges[-1]
        low, high = self.edges[bucket - 1] if bucket else 0.0, self.edges[bucket]
        return high - (high - low) * (totals[bucket] - rank) / counts[bucket]


class Histogram:
    __slots__ = ("_counts", "_edges", "_taken", "scale", "total")

    def __init__(self, scale: Scale) -> None:
        self.scale = scale
        self.total = 0.0
        self._edges = scale.edges
        self._counts = [0] * (len(scale.edges) + 1)
        self._taken = self._counts[:]

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(self._edges, seconds)] += 1
        self.total += seconds

    def take_news(self) -> list[int]:
        """The counts since the last call, or nothing if there are none."""
        if self._counts == self._taken:
            return []
        before, self._taken = self._taken, self._counts[:]
        return list(map(operator.sub, self._taken, before))

    def buckets(self) -> list[tuple[str, float]]:
        """Cumulative, as Prometheus wants them."""
        totals = list(itertools.accumulate(self._counts))
        exported = [(repr(edge), totals[bisect_left(self._edges, edge)]) for edge in self.scale.exported]
        return [*exported, ("+Inf", totals[-1])]


def added(counts: Iterable[Sequence[int]]) -> list[int]:
    return list(map(sum, zip(*filter(None, counts), strict=True)))


def _edges(steps: Iterable[float], powers: Iterable[int]) -> set[float]:
    return {float(f"{step}e{power}") for step, power in itertools.product(steps, powers)}
