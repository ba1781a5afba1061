"""Durations counted in buckets. prometheus-client's own take a lock, which is too slow for every token."""

from __future__ import annotations

import itertools
import math
import operator
from bisect import bisect_left
from collections.abc import Iterable, Mapping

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


# By bucket: how many durations fell into it, the shortest of them and the longest.
Observed = Mapping[int, tuple[int, float, float]]


class Histogram:
    __slots__ = ("_counts", "_edges", "_longest", "_shortest", "_taken", "scale", "total")

    def __init__(self, scale: Scale) -> None:
        self.scale = scale
        self.total = 0.0
        self._edges = scale.edges
        self._counts = [0] * (len(scale.edges) + 1)
        self._start_period()

    def observe(self, seconds: float, times: int = 1) -> None:
        bucket = bisect_left(self._edges, seconds)
        self._counts[bucket] += times
        self.total += seconds * times
        if seconds < self._shortest[bucket]:
            self._shortest[bucket] = seconds
        if seconds > self._longest[bucket]:
            self._longest[bucket] = seconds

    def take_news(self) -> Observed:
        """What was observed since the last call."""
        if self._counts == self._taken:
            return {}
        news = {
            bucket: (count, self._shortest[bucket], self._longest[bucket])
            for bucket, count in enumerate(map(operator.sub, self._counts, self._taken))
            if count
        }
        self._start_period()
        return news

    def buckets(self) -> list[tuple[str, float]]:
        """Cumulative, as Prometheus wants them."""
        totals = list(itertools.accumulate(self._counts))
        exported = [(repr(edge), totals[bisect_left(self._edges, edge)]) for edge in self.scale.exported]
        return [*exported, ("+Inf", totals[-1])]

    def _start_period(self) -> None:
        self._taken = self._counts[:]
        self._shortest = [math.inf] * len(self._counts)
        self._longest = [0.0] * len(self._counts)


def added(parts: Iterable[Observed]) -> Observed:
    total: dict[int, tuple[int, float, float]] = {}
    for part in parts:
        for bucket, (count, shortest, longest) in part.items():
            before = total.get(bucket, (0, shortest, longest))
            total[bucket] = before[0] + count, min(before[1], shortest), max(before[2], longest)
    return total


def count_over(observed: Observed, seconds: float = -math.inf) -> int:
    """Exact if `seconds` is a bucket's edge, as a target is."""
    return sum(count for count, shortest, _ in observed.values() if shortest > seconds)


def quantile(observed: Observed, share: float) -> float | None:
    """By nearest rank, interpolated between its bucket's shortest and longest. None if there is nothing."""
    rank = math.ceil(share * count_over(observed))
    for _, (count, shortest, longest) in sorted(observed.items()):
        if rank <= count:
            return min(longest, shortest + (longest - shortest) * (rank - 1) / max(1, count - 1))
        rank -= count
    return None


def _edges(steps: Iterable[float], powers: Iterable[int]) -> set[float]:
    return {float(f"{step}e{power}") for step, power in itertools.product(steps, powers)}
