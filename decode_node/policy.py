"""How a decode node schedules: running streams come first, and prompts ride along."""

from __future__ import annotations

from node_runtime.scheduler.sequence import Sequence


class DecodePolicy:
    def prefill_budget(self, step_tokens: int, backlog: int) -> int:
        return step_tokens

    def headroom(self, active: int) -> int:
        return active  # one more block each, so that an admission is not undone by the next step

    def victim(self, generating: list[Sequence]) -> Sequence:
        """The least urgent, and of those the newest, which has the least to recompute."""
        return max(generating, key=lambda sequence: sequence.rank)
