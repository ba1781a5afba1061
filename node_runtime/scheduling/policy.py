"""What a role decides about scheduling. A policy holds no request state, so it can be swapped live."""

from __future__ import annotations

from typing import Protocol

from node_runtime.scheduling.sequence import Sequence

# Up to about this many tokens a step is bound by memory, so the prompt's arithmetic is nearly free.
# Matrix kernels also like the round size: on an H100, 520 tokens cost 9% more than 512.
_MIXED_STEP_TOKENS = 512


class Policy(Protocol):
    def prefill_budget(self, decoding: int, step_tokens: int) -> int:
        """How many prompt tokens may join a step of at most `step_tokens` with `decoding` rows."""

    def headroom(self, active: int) -> int:
        """Blocks that an admission must leave for the `active` sequences to grow into; 0 for none."""

    def victim(self, generating: list[Sequence]) -> Sequence:
        """The sequence to preempt when the pool runs out."""


def ride_along_budget(decoding: int, step_tokens: int) -> int:
    """The prompt tokens that a step can take without holding its streams up."""
    if not decoding:
        return step_tokens
    mixed = min(_MIXED_STEP_TOKENS, step_tokens // 4)
    return max(mixed - decoding, mixed // 2, 1)
