"""The pace that simulated nodes keep: the product's, or steps of a fixed size to compare it with."""

from __future__ import annotations

import math
from dataclasses import dataclass

from kvrelay.tools.plan.setup import Layout, Setup
from kvrelay_common.cost_model.token_budget import TokenBudget


@dataclass(frozen=True, slots=True)
class _FixedChunks(TokenBudget):
    chunk_tokens: int = 0  # in a step, its decoding rows included

    def step_limit(self, rows: int, context: float) -> float:
        return math.inf

    def prompt_tokens(self, rows: int, context: float, step_tokens: int, token_seconds: float = 0.0) -> int:
        return max(0, min(self.chunk_tokens, step_tokens) - rows)

    def thrifty_tokens(self, rows: int, context: float, budget: int) -> int:
        return budget


def pace_of(setup: Setup, layout: Layout) -> TokenBudget:
    costs, target = setup.profile.costs, setup.targets.inter_token_ms / 1000
    if layout.chunk_tokens:
        return _FixedChunks(costs, target, chunk_tokens=layout.chunk_tokens)
    return TokenBudget(costs, target)
