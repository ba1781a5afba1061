"""What a role decides about scheduling. A policy holds no request state, so it can be swapped live."""

from __future__ import annotations

from typing import Protocol


class SchedulingPolicy(Protocol):
    def prefill_budget(self, step_tokens: int, backlog: int) -> int:
        """The size of a step that no stream waits for, with `backlog` prompt tokens to compute."""

    def headroom(self, active: int) -> int:
        """The blocks in each cache group that admission leaves for the `active` sequences to grow into."""
