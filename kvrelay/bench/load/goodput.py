"""Searches for the highest arrival rate at which enough requests meet their targets."""

from __future__ import annotations

import math

ENOUGH = 0.9
_PRECISION = 1.05


class GoodputSearch:
    """Doubles or halves the rate within its bounds until it has been on both sides, then closes in."""

    def __init__(self, first: float, lowest: float, highest: float) -> None:
        self.shares: dict[float, float] = {}  # of requests on target, by rate
        self._first = min(max(first, lowest), highest)
        self._lowest, self._highest = lowest, highest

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
        if missed is None:
            return min(2 * met, self._highest) if met < self._highest else None
        if not met:
            return max(missed / 2, self._lowest) if missed > self._lowest else None
        return math.sqrt(met * missed) if missed / met > _PRECISION else None
