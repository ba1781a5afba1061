"""What a role decides about scheduling. A policy holds no request state, so it can be swapped live."""

from __future__ import annotations

from typing import Protocol

from node_runtime.scheduling.sequence import Sequence


class Policy(Protocol):
    def prefill_budget(self, decoding: int, step_tokens: int) -> int:
        """How many prompt tokens may join a step of at most `step_tokens` with `decoding` rows."""

    def headroom(self, active: int) -> int:
        """Blocks that an admission must leave for the `active` sequences to grow into; 0 for none."""

    def victim(self, generating: list[Sequence]) -> Sequence:
        """The sequence to preempt when the pool runs out."""
