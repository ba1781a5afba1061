"""Searches for the highest arrival rate at which enough requests meet their targets."""

from __future__ import annotations

import math

ENOUGH = 0.9
_PRECISION = 1.05


class GoodputSearch:
    """Moves the rate within its bounds until it has been on both sides, then closes in.

    The first move is by the factor `stride`. One that is below 2 grows with each move.
    """

    def __init__(
        self, first: float, lowest: float, highest: float, stride: float = 2.0, precision: float = _PRECISION
    ) -> None:
        self.shares: dict[float, float] = {}  # of requests on target, by rate
        self._first = min(max(first, lowest), highest)
        self._lowest, self._highest = lowest, highest
        self._stride, self._precision = stride, precision

    @property
    def goodput(self) -> float:
        return max((rate for rate, share in self.shares.items() if share >= ENOUGH), default=0.0)

    @property
    def lowest_miss(self) -> float | None:
        return min((rate for rate, share in self.shares.items() if share < ENOUGH), default=None)

    def next_rate(self) -> float | None:
        """Record its share in `shares` before asking again. None when the search is over."""
        met, missed = self.goodput, self.lowest_miss
        if not self.shares:
            return self._first
        stride = min(2.0, self._stride ** (2 ** min(len(self.shares) - 1, 8)))
        if missed is None:
            return min(stride * met, self._highest) if met < self._highest else None
        if not met:
            return max(missed / stride, self._lowest) if missed > self._lowest else None
        return math.sqrt(met * missed) if missed / met > self._precision else None
