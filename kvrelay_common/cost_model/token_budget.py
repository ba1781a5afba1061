"""How many prompt tokens a step may take while streams wait. Nodes obey it, and the router predicts it."""

from __future__ import annotations

from dataclasses import dataclass

from kvrelay_common.cost_model.model import CostModel

DEFAULT_ITL_SLO_MS = 100.0
LEAST_MARGIN = 0.1
# Shorter prompts pass a longer one until this many times its own tokens have arrived after it.
PATIENCE = 8
# A prompt waits for another one's prefill if that will spare it at least this many tokens.
SHARED_PREFILL_TOKENS = 1024
# Whatever the target, prompts advance by this many tokens a step.
_LEAST_PROMPT_TOKENS = 16
# If the streams alone nearly miss the target, a step still takes prompt tokens that cost almost nothing.
_NEAR_TARGET_STRETCH = 1.1
# Once they do miss it, holding prompts back saves nothing.
_PAST_TARGET_STRETCH = 1.5
# A smaller step is taken if its tokens cost at most this share, and prompts keep this much of their speed.
_CHEAPER = 0.99
_NEARLY_AS_FAST = 0.85


@dataclass(frozen=True, slots=True)
class TokenBudget:
    costs: CostModel
    target_seconds: float = DEFAULT_ITL_SLO_MS / 1000  # between a stream's tokens
    margin: float = LEAST_MARGIN  # the share of the target that is kept for steps that run late

    def step_limit(self, rows: int, context: float) -> float:
        """The seconds that a step with these decoding rows may take."""
        alone, target = self.costs.step_seconds(rows, rows, context), self.target_seconds
        if alone >= target:
            return alone * _PAST_TARGET_STRETCH
        return max(target * (1 - self.margin), min(alone * _NEAR_TARGET_STRETCH, target))

    def prompt_tokens(self, rows: int, context: float, step_tokens: int, token_seconds: float = 0.0) -> int:
        """Those that fit beside the rows, if each costs `token_seconds` on top of its GEMMs."""
        costs = self.costs
        left = self.step_limit(rows, context) - costs.rows_seconds(rows) - context * costs.context_seconds
        fitting = int(costs.tokens_within(left + rows * token_seconds, token_seconds))
        least = costs.padded(rows + _LEAST_PROMPT_TOKENS)
        return min(max(costs.good_size(min(fitting, step_tokens)), least), step_tokens) - rows

    def efficient_tokens(self, rows: int, context: float, budget: int) -> int:
        """Of up to `budget` prompt tokens, those that the device computes most cheaply, step after step.

        Past the size at which the GEMMs are efficient, a larger step only keeps the streams waiting.
        """
        costs, most = self.costs, rows + budget

        def speed(size: int) -> float:
            return (size - rows) / costs.step_seconds(size, rows, context)

        best, price = most, _CHEAPER * costs.gemm_seconds(costs.padded(most)) / most
        for size in costs.curve_tokens:
            if rows < size < most:
                its_price = costs.gemm_seconds(costs.padded(size)) / size
                if its_price < price and speed(size) >= _NEARLY_AS_FAST * speed(most):
                    best, price = size, its_price
        return best - rows


def prompt_node_step(step_tokens: int) -> int:
    """A prompt node's usual step: large enough to be efficient, and small enough that little waits for it."""
    return max(step_tokens // 4, min(step_tokens, 512))
