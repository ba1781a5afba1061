"""How a prompt node schedules: for throughput, because no stream waits on its steps."""

from __future__ import annotations

from node_runtime.scheduling.sequence import Sequence


class PromptPolicy:
    def prefill_budget(self, decoding: int, step_tokens: int) -> int:
        return step_tokens

    def headroom(self, active: int) -> int:
        return 0  # a prefill never outgrows the blocks that it was admitted with

    def victim(self, generating: list[Sequence]) -> Sequence:
        return max(generating, key=lambda sequence: sequence.rank)
