"""One load on one number of GPUs, with one pair of targets: each policy at its best."""

from __future__ import annotations

import math
from dataclasses import dataclass

from kvrelay.tools.plan.contest import Best, Contest, Prober
from kvrelay.tools.plan.estimate import LoadEstimate
from kvrelay.tools.plan.goodput import Scenario
from kvrelay.tools.plan.run_length import judged_seconds, lead_in_seconds
from kvrelay.tools.plan.shortlist import Shortlist

_LEAD_IN_SECONDS, _JUDGED_SECONDS = 10.0, 20.0  # at least
# The searches start at these shares of the rate that the arithmetic gives a split.
_UNSPLIT_GUESS, _SPLIT_GUESS = 0.5, 0.75


@dataclass(frozen=True, slots=True)
class Cell:
    never: Best  # with its best step size and routing
    always: Best | None  # None if the GPUs hold only one node
    auto: Best  # it may choose to have no prompt node
    least_loaded: Best | None  # auto, blind to the caches, if it was asked for and some prompts begin alike

    @property
    def lead(self) -> float | None:
        rival = max(self.never.rate, self.always.rate if self.always else 0.0)
        return self.auto.rate / rival if rival else None


def contest_of(shortlist: Shortlist, gpus: int, probe: Prober, precision: float, length: float) -> Contest:
    """Its runs are judged on whole laps of the load."""
    setup, workload = (shortlist.split or shortlist.unsplit)[0], shortlist.workload
    estimate = LoadEstimate.of(setup, workload.requests)
    rate, lap = estimate.rate(gpus), len(workload.requests)
    judged = length * rate * max(_JUDGED_SECONDS, judged_seconds(estimate, setup.targets))
    lead_in = length * max(_LEAD_IN_SECONDS, lead_in_seconds(estimate))
    scenario = Scenario(setup, workload, round(rate * lead_in), lap * math.ceil(judged / lap), lead_in)
    return Contest(scenario, gpus, probe, precision, rate)


def compare(contest: Contest, shortlist: Shortlist, with_least_loaded: bool) -> Cell:
    never = contest.best_unsplit(shortlist.unsplit, _UNSPLIT_GUESS * contest.origin)
    always = contest.best_pools(shortlist.split, "always", _SPLIT_GUESS * contest.origin)
    guess = (always and always.rate) or _SPLIT_GUESS * contest.origin
    auto = split = contest.best_pools(shortlist.split, "auto", guess, hint=always)
    if not auto or auto.rate < never.rate:  # or else the token budget is already known to lose
        auto = contest.best_pools(shortlist.unsplit, "never", never.rate or guess, auto, hint=never)
    assert auto
    if not (with_least_loaded and shortlist.workload.shares_prefixes):
        return Cell(never, always, auto, None)
    guess = 0.8 * auto.rate or guess
    blind = contest.best_pools(shortlist.split, "auto", guess, cache_aware=False, hint=split)
    return Cell(never, always, auto, contest.best_pools(shortlist.unsplit, "never", guess, blind, False))
