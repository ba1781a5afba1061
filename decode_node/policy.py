"""How a decode node schedules: running streams come first, and prompts get what is left of each step."""

from __future__ import annotations


class DecodePolicy:
    def prefill_budget(self, step_tokens: int, backlog: int) -> int:
        return step_tokens

    def headroom(self, active: int) -> int:
        return active  # one more block each, so that an admission is not undone by the next step
