"""How a prompt node schedules: for throughput, because no stream waits on its steps."""

from __future__ import annotations

from node_runtime.scheduling.policy import ride_along_budget
from node_runtime.scheduling.sequence import Sequence


class PromptPolicy:
    def prefill_budget(self, decoding: int, step_tokens: int) -> int:
        return ride_along_budget(decoding, step_tokens)  # it has streams only after a change of role

    def headroom(self, active: int) -> int:
        return 0  # a prefill never outgrows the blocks that it was admitted with

    def victim(self, generating: list[Sequence]) -> Sequence:
        return max(generating, key=lambda sequence: sequence.rank)
