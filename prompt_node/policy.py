"""How a prompt node schedules: in steps small enough that transfers overlap them and short prompts pass."""

from __future__ import annotations

from kvrelay_common.cost_model.token_budget import prompt_node_step

# With this many steps queued, the few percent that larger ones gain are worth more than their delay.
_DEEP_QUEUE_STEPS = 4
_FULL_QUEUE_STEPS = 6


class PromptPolicy:
    def prefill_budget(self, step_tokens: int, backlog: int) -> int:
        usual = prompt_node_step(step_tokens)
        if backlog > _DEEP_QUEUE_STEPS * usual:
            return min(step_tokens, 2 * usual) if backlog <= _FULL_QUEUE_STEPS * usual else step_tokens
        # A few leftover tokens would cost a whole pass over the weights, so this step takes them too.
        return min(step_tokens, backlog if usual < backlog <= usual + usual // 8 else usual)

    def headroom(self, active: int) -> int:
        return 0  # a prefill never outgrows the blocks that it was admitted with
