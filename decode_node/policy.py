"""How a decode node schedules: running streams come first, and prompts ride along."""

from __future__ import annotations

from node_runtime.scheduling.sequence import Sequence

# Up to about this many tokens a step is bound by memory, so the prompt's arithmetic is nearly free.
# Matrix kernels also like the round size: on an H100, 520 tokens cost 9% more than 512.
_MIXED_STEP_TOKENS = 512


class DecodePolicy:
    def prefill_budget(self, decoding: int, step_tokens: int) -> int:
        if not decoding:
            return step_tokens
        mixed = min(_MIXED_STEP_TOKENS, step_tokens // 4)
        return max(mixed - decoding, mixed // 2, 1)

    def headroom(self, active: int) -> int:
        return active  # one more block each, so that an admission is not undone by the next step

    def victim(self, generating: list[Sequence]) -> Sequence:
        """The least urgent, and of those the newest, which has the least to recompute."""
        return max(generating, key=lambda sequence: sequence.rank)
