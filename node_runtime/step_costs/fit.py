"""Fits a cost model to timed steps, one at a time.

It is a Kalman filter over the logarithms of the model's figures, so errors are relative and no figure
turns negative. Its covariance says which figures move together: a step of one size corrects its
neighbours too, and a slower machine corrects them all.
"""

from __future__ import annotations

import dataclasses
import math
from bisect import bisect_left

import numpy as np

from kvrelay_common.cost_model.model import PRICES, CostModel, StepLoad

# How far a first guess may be out, in natural logarithms.
_SPEED_STDDEV = 1.0
_ARITHMETIC_STDDEV = 1.0
_PRICE_STDDEV = 1.0
_OCTAVE_STDDEV = 0.15
_POINT_STDDEV = 0.05
# The share of that uncertainty that returns with each step, because machines and loads change.
_DRIFT = 1e-5
# A step counts as at most this many standard deviations from its prediction.
_MAX_DEVIATIONS = 2.0
_ROUNDS = 4


class StepFit:
    def __init__(self, guess: CostModel) -> None:
        self._guess = guess
        self._points = len(guess.curve_tokens)
        self._prices = PRICES if guess.expert_seconds else PRICES[:-1]
        self._logs = np.log([*guess.curve_seconds, *(getattr(guess, name) for name in self._prices)])
        self._prior_covariance = _prior_covariance(guess, self._prices)
        self._covariance = self._prior_covariance.copy()

    def model(self) -> CostModel:
        figures = np.exp(self._logs).tolist()
        prices = dict(zip(self._prices, figures[self._points :], strict=True))
        return dataclasses.replace(self._guess, curve_seconds=tuple(figures[: self._points]), **prices)

    def take_probe(self, load: StepLoad, seconds: float, noise: float) -> None:
        """Accepts the timing however far it is from the prediction."""
        amounts, before = self._amounts(load), self._logs
        for _ in range(_ROUNDS):  # the model is not linear in its logarithms
            error, shares, spread = self._compare(amounts, seconds)
            variance = shares @ spread + noise**2
            self._logs = before + spread * (error + shares @ (self._logs - before)) / variance
        self._covariance -= np.outer(spread, spread) / variance

    def take_step(self, load: StepLoad, seconds: float, noise: float) -> None:
        """Gives an outlier, such as a pause of the process, little weight."""
        error, shares, spread = self._compare(self._amounts(load), seconds)
        variance = float(shares @ spread) + noise**2
        variance *= max(1.0, abs(error) / (_MAX_DEVIATIONS * math.sqrt(variance)))
        self._logs += spread * (error / variance)
        self._covariance -= np.outer(spread, spread / variance)
        self.loosen(_DRIFT)

    def hold_context_price(self) -> None:
        """For a price that has been measured by itself."""
        place = self._points + self._prices.index("context_seconds")
        for covariance in self._covariance, self._prior_covariance:
            covariance[place, :] = covariance[:, place] = 0

    def loosen(self, share: float) -> None:
        """Moves the covariance this share of the way back to the prior, so that new timings count more."""
        self._covariance += share * (self._prior_covariance - self._covariance)

    def _compare(self, amounts: np.ndarray, seconds: float) -> tuple[float, np.ndarray, np.ndarray]:
        """The error, each figure's share of the prediction, and its covariance with the prediction."""
        parts = amounts * np.exp(self._logs)
        predicted = float(parts.sum())
        shares = parts / predicted
        return math.log(seconds / predicted), shares, self._covariance @ shares

    def _amounts(self, load: StepLoad) -> np.ndarray:
        """How many times the step takes each figure."""
        sizes, tokens = self._guess.curve_tokens, self._guess.padded(load.tokens)
        amounts = np.zeros(len(self._logs))
        priced = load.rows, load.context, load.pairs, self._guess.further_experts(load.rows)
        amounts[self._points :] = priced[: len(self._prices)]
        if tokens >= sizes[-1]:
            amounts[len(sizes) - 1] = tokens / sizes[-1]
        else:
            upper = bisect_left(sizes, tokens, 1)
            amounts[upper] = (tokens - sizes[upper - 1]) / (sizes[upper] - sizes[upper - 1])
            amounts[upper - 1] = 1 - amounts[upper]
        return amounts


def _prior_covariance(guess: CostModel, prices: tuple[str, ...]) -> np.ndarray:
    octaves, seconds = np.log2(guess.curve_tokens), np.array(guess.curve_seconds)
    points = len(octaves)
    # How much of each figure is arithmetic, and not the reading of memory.
    arithmetic = np.append(1 - (seconds[0] / seconds) ** 2, [name == "pair_seconds" for name in prices])
    covariance = _SPEED_STDDEV**2 + _ARITHMETIC_STDDEV**2 * np.outer(arithmetic, arithmetic)
    covariance[:points, :points] += _OCTAVE_STDDEV**2 * np.minimum.outer(octaves, octaves)
    return covariance + np.diag([_POINT_STDDEV**2] * points + [_PRICE_STDDEV**2] * len(prices))
