"""Arithmetic that says where a search starts and how long its runs are. No result comes from here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay.tools.plan.setup import Setup
from kvrelay.tools.traces import TraceRequest


@dataclass(frozen=True, slots=True)
class LoadEstimate:
    """The time that a mean request takes of a busy node, if every prefix that has been seen is cached."""

    prefill_seconds: float
    decode_seconds: float
    stream_seconds: float  # how long its output streams, in a full batch

    @classmethod
    def of(cls, setup: Setup, requests: Sequence[TraceRequest]) -> LoadEstimate:
        profile, costs = setup.profile, setup.profile.costs
        prefill, seen = 0.0, set[int]()
        for each in requests:
            cached = min(each.piece_tokens * len(seen.intersection(each.piece_ids)), each.prompt_tokens - 1)
            seen.update(each.piece_ids)
            # Short prompts share their steps.
            count = each.prompt_tokens - cached
            prefill += count * costs.token_seconds + costs.pairs(cached, count) * costs.pair_seconds
        outputs = sum(each.output_tokens for each in requests)
        reads = sum(each.output_tokens * (each.prompt_tokens + each.output_tokens / 2) for each in requests)
        context = reads / outputs
        batch = max(1, min(profile.max_num_seqs, int(setup.kv_blocks / _blocks_held(setup, context))))
        read, allowed = costs.context(context), setup.targets.inter_token_ms / 1000
        while batch > 1 and costs.step_seconds(batch, batch, batch * read) > allowed:
            batch -= 1
        stream = outputs / len(requests) * costs.step_seconds(batch, batch, batch * read)
        return cls(prefill / len(requests), stream / batch, stream)

    def rate(self, nodes: int) -> float:
        return nodes / (self.prefill_seconds + self.decode_seconds)

    def prompt_nodes(self, nodes: int) -> int:
        """Of two nodes or more, if every request is split."""
        return min(max(1, round(self.rate(nodes) * self.prefill_seconds)), nodes - 1)


def _blocks_held(setup: Setup, tokens: float) -> float:
    """By a stream of this length, without rounding to whole blocks."""
    cache = setup.cache
    kept = cache.full_groups * tokens + sum(min(window, tokens) for window in cache.windows)
    return kept / setup.block_size + cache.state_blocks
