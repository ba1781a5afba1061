"""What a role decides about scheduling. A policy holds no request state, so it can be swapped live."""

from __future__ import annotations

from typing import Protocol

from node_runtime.scheduler.sequence import Sequence


class Policy(Protocol):
    def prefill_budget(self, step_tokens: int, backlog: int) -> int:
        """The size of a step that no stream waits for, with `backlog` prompt tokens to compute."""

    def headroom(self, active: int) -> int:
        """Blocks that an admission must leave for the `active` sequences to grow into; 0 for none."""

    def victim(self, generating: list[Sequence]) -> Sequence:
        """The sequence to preempt when the pool runs out."""
