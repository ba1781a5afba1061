"""Learns a link's rate and latency from the pulls that its reader has timed."""

from __future__ import annotations

import math

from kvrelay_common.cost_model.model import LinkCost

# What is assumed until the first pull.
_GUESSES = {"cuda-ipc": LinkCost(100e9, 0.001), "shm": LinkCost(4e9, 0.001), "nixl": LinkCost(10e9, 0.001)}
_NETWORK_GUESS = LinkCost(2e9, 0.002)
_SETTLED_GAIN = 0.15
# A pull counts as at most this many times slower or faster than predicted, so that a stall moves little.
_MAX_ERROR_FACTOR = 4.0
_PASSES_TO_DRIFT = 200


class LinkMeter:
    __slots__ = ("_guess", "_passes", "_weight", "cost", "pulls")

    def __init__(self, guess: LinkCost) -> None:
        self.cost = self._guess = guess
        self.pulls = self._weight = self._passes = 0

    @classmethod
    def for_transport(cls, transport: str) -> LinkMeter:
        return cls(_GUESSES.get(transport, _NETWORK_GUESS))

    def observe(self, size: int, seconds: float) -> None:
        """Divides the error between the latency and the rate, by their shares of the prediction."""
        if not 0 < seconds < math.inf:
            return
        cost, predicted = self.cost, self.cost.seconds(size)
        error = math.log(min(max(seconds / predicted, 1 / _MAX_ERROR_FACTOR), _MAX_ERROR_FACTOR))
        fixed = cost.latency_seconds / predicted
        step = error * max(_SETTLED_GAIN, 3 / (3 + self._weight)) / (fixed**2 + (1 - fixed) ** 2)
        self.cost = LinkCost(
            cost.bytes_per_second * math.exp(-step * (1 - fixed)),
            cost.latency_seconds * math.exp(step * fixed),
        )
        self.pulls += 1
        self._weight += 1
        self._passes = 0

    def pass_over(self) -> None:
        """Call when another link is chosen. A slow estimate drifts to the guess, so it is tried again."""
        self._passes += 1
        if self._passes >= _PASSES_TO_DRIFT:
            cost, guess = self.cost, self._guess
            self.cost = LinkCost(
                max(cost.bytes_per_second, math.sqrt(cost.bytes_per_second * guess.bytes_per_second)),
                min(cost.latency_seconds, math.sqrt(cost.latency_seconds * guess.latency_seconds)),
            )
            self._passes = self._weight = 0
