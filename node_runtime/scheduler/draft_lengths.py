"""Chooses how many of each stream's drafts a step verifies: those that give the most tokens a second."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from kvrelay_common.cost_model.token_budget import TokenBudget
from node_runtime.scheduler.output import Speculation

# Beyond about so many tokens a step is bound by arithmetic, and a draft costs as much as a stream.
MOST_VERIFIED = 256
# The cost model is not exact, so drafts must promise this much.
_LEAST_GAIN = 1.05
_LEAST_SURVIVAL = 0.03


class Offer(NamedTuple):
    """The drafts that one stream could have."""

    chances: list[float]  # for each, that it is accepted if those before it are
    tokens: list[int]  # empty if the drafter has yet to make them


class StepPrices(NamedTuple):
    """What a step costs with and without drafts."""

    budget: TokenBudget
    speculation: Speculation
    rows: int  # that are decoding
    context: int
    prompt_tokens: int

    def seconds(self, drafts: int = 0, depth: int = 0, prompt_tokens: int = 0) -> float:
        """`depth` is the most that the drafter makes for one row."""
        costs, rows, context = self.budget.costs, self.rows, self.context
        seconds = costs.step_seconds(rows + drafts + prompt_tokens, rows, context, drafts * context / rows)
        if depth:
            seconds += self.speculation.drafting_share(depth) * costs.step_seconds(rows, rows, context)
        return seconds


def choose_lengths(offers: Sequence[Offer], room: int, prices: StepPrices | None) -> list[int]:
    """Ranks all drafts by their chance of being reached and accepted, and takes up to `room` of the best.

    Without `prices` it takes all that fit.
    """
    ranked = [
        (survival, number, 0 if offer.tokens else place)
        for number, offer in enumerate(offers)
        for place, survival in enumerate(itertools.accumulate(offer.chances, operator.mul), 1)
        if survival >= _LEAST_SURVIVAL or not prices
    ]
    ranked.sort(key=operator.itemgetter(0), reverse=True)
    del ranked[room:]
    lengths = [0] * len(offers)
    for _, number, _ in ranked[: _best_count(ranked, prices)] if prices else ranked:
        lengths[number] += 1
    return lengths


def _best_count(ranked: list[tuple[float, int, int]], prices: StepPrices) -> int:
    """Time is the streams' alone, since a prompt's chunk would make any draft look cheap."""
    rows, budget, plain = prices.rows, prices.budget, prices.seconds()
    # Streams that miss the target anyway only gain from more tokens a step.
    misses_target = plain >= budget.target_seconds and not prices.prompt_tokens
    limit = math.inf if misses_target else budget.step_limit(rows, prices.context)
    best, best_rate, tokens, depth, padded = 0, _LEAST_GAIN * rows / plain, float(rows), 0, 0
    for count, (survival, _, place) in enumerate(ranked, 1):
        tokens, depth = tokens + survival, max(depth, place)
        if rows + count > padded:
            padded = budget.costs.padded(rows + count)
        if rows + count < padded and count < len(ranked) and ranked[count][2] <= depth:
            continue  # the next one costs next to nothing
        seconds = prices.seconds(count, depth)
        if (prices.seconds(count, depth, prices.prompt_tokens) if prices.prompt_tokens else seconds) > limit:
            break
        if tokens / seconds > best_rate:
            best, best_rate = count, tokens / seconds
    return best
