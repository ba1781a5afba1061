"""Chunked prefill: divides a step's token budget among prompts, which are given in the order of service."""

from __future__ import annotations

from typing import NamedTuple

from kvrelay_common.cost_model.token_budget import TokenBudget
from node_runtime.scheduler.sequence import Purpose, Sequence

Chunks = list[tuple[Sequence, int]]

# Without a cost model: up to about this many tokens a GPU's step is bound by memory.
_UNMEASURED_STEP_TOKENS = 512
# A step that finishes a prompt has at most this many times the tokens of that last chunk.
_MAX_STEP_TO_CHUNK = 8
_RECENT_STEPS = 128
_BACKLOG_HORIZON = 32
# Once prompts use this share of the token budget, a burst is spread over steps, if that delays it little.
_BUSY_SHARE = 0.6
_SPREAD_SECONDS = 0.5


class DecodeLoad(NamedTuple):
    """What a step holds before any prompt joins it."""

    max_tokens: int
    rows: int  # that are decoding
    context: int  # the tokens that those read
    token_budget: TokenBudget | None  # None if the node's costs are not known


class RecentTokens:
    """The prompt tokens that a step has lately carried, on average."""

    def __init__(self) -> None:
        self._mean = 0.0
        self._at_step = 0

    def mean(self, step: int) -> float:
        self._mean *= (1 - 1 / _RECENT_STEPS) ** (step - self._at_step)
        self._at_step = step
        return self._mean

    def add(self, tokens: int) -> None:
        self._mean += tokens / _RECENT_STEPS


def prompt_backlog(prefilling: list[Sequence], waiting: list[Sequence]) -> int:
    """Prompt tokens still to compute. A long queue is counted only as far as it matters."""
    queued = (each for each in waiting[:_BACKLOG_HORIZON] if each.purpose is not Purpose.STAGE)
    return sum(each.gap for each in prefilling) + sum(each.queued_tokens for each in queued)


def mixed_prefill_budget(step: DecodeLoad) -> int:
    """The most prompt tokens that a step can take without delaying its streams too much."""
    if step.token_budget:
        return step.token_budget.prompt_tokens(step.rows, step.context, step.max_tokens)
    if not step.rows:
        return step.max_tokens
    mixed = min(_UNMEASURED_STEP_TOKENS, step.max_tokens // 4)
    return min(max(mixed - step.rows, mixed // 2, 1), step.max_tokens - step.rows)


def mixed_prefill(
    step: DecodeLoad, prompts: list[Sequence], budget: int, backlog: int, usual: float
) -> Chunks:
    """Chunks that keep the step within its time limit.

    `backlog` counts the queued prompts' tokens too, and `usual` is what recent steps have carried.
    """
    if not (token_budget := step.token_budget) or budget <= 0:
        return _fill(prompts, budget)
    costs = token_budget.costs
    spare = token_budget.step_limit(step.rows, step.context) - costs.rows_seconds(step.rows)
    spare -= step.context * costs.context_seconds
    while True:
        chunks = _fill(prompts, _even_share(step, token_budget, prompts[0].gap, budget, backlog, usual))
        tokens, attention = 0, costs.rows_seconds(step.rows + len(chunks)) - costs.rows_seconds(step.rows)
        for sequence, count in chunks:
            tokens += count
            attention += costs.context(sequence.scheduled) * costs.context_seconds
            attention += costs.pairs(sequence.scheduled, count) * costs.pair_seconds
        if costs.gemm_seconds(costs.padded(step.rows + tokens)) + attention <= spare:
            return chunks
        # The budget left out attention, whose cost grows with a chunk's position in its prompt.
        smaller = token_budget.prompt_tokens(step.rows, step.context, step.max_tokens, attention / tokens)
        if smaller >= budget:
            return chunks
        budget = smaller


def fill_alone(prompts: list[Sequence], budget: int, least: int) -> Chunks:
    """Chunks for a step with no streams. It shrinks, down to `least`, so that a short prompt ends sooner."""
    return _fill(prompts, min(budget, max(1, _MAX_STEP_TO_CHUNK * prompts[0].gap // least) * least))


def _even_share(
    step: DecodeLoad, token_budget: TokenBudget, first_gap: int, budget: int, backlog: int, usual: float
) -> int:
    """Spreads the backlog evenly, since a step with no prompt tokens leaves the device's arithmetic idle."""
    if backlog > budget:
        budget = token_budget.efficient_tokens(step.rows, step.context, budget)
    steps = -(-backlog // budget)
    share = max(-(-backlog // steps), first_gap if first_gap <= budget else 0)
    if usual >= _BUSY_SHARE * budget and backlog * token_budget.target_seconds <= usual * _SPREAD_SECONDS:
        share = min(share, int(usual))
    return min(budget, token_budget.costs.good_size_from(step.rows + share) - step.rows)


def _fill(prompts: list[Sequence], budget: int) -> Chunks:
    chunks = []
    for sequence in prompts:
        if budget <= 0:
            break
        count = min(sequence.gap, budget)
        chunks.append((sequence, count))
        budget -= count
    return chunks
