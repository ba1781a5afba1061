"""Steady-state arithmetic. It ranks layouts, and says where a search starts and how long its runs are."""

from __future__ import annotations

import bisect
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.tools.plan.setup import PoolSizes, Setup
from kvrelay.tools.traces import TraceRequest
from kvrelay_common.cost_model.cache_shape import CacheShape
from kvrelay_common.cost_model.profile import CostProfile
from kvrelay_common.cost_model.token_budget import prompt_node_step

_MOST_SAMPLES = 2000


def prefills_of(requests: Sequence[TraceRequest]) -> list[tuple[int, int]]:
    """Each prompt's cached and new tokens, if every prefix that has been seen is cached."""
    prefills, seen = [], set[int]()
    for each in requests:
        cached = min(each.piece_tokens * len(seen.intersection(each.piece_ids)), each.prompt_tokens - 1)
        seen.update(each.piece_ids)
        prefills.append((cached, each.prompt_tokens - cached))
    return prefills


class Streaming(NamedTuple):
    """A mean request in a full batch."""

    gpu_seconds: float
    gap_seconds: float


@dataclass(frozen=True, slots=True)
class MeanLoad:
    """A load's requests, if every prefix that has been seen is cached."""

    prefills: list[tuple[int, int]]  # cached and new tokens, evenly sampled, and the fewest new first
    output: float
    context: float  # that an output token reads

    @classmethod
    def of(cls, requests: Sequence[TraceRequest]) -> MeanLoad:
        prefills = sorted(prefills_of(requests), key=lambda prefill: prefill[1])
        stride = math.ceil(len(prefills) / _MOST_SAMPLES)
        outputs = sum(each.output_tokens for each in requests)
        reads = sum(each.output_tokens * (each.prompt_tokens + each.output_tokens / 2) for each in requests)
        return cls(prefills[stride // 2 :: stride], outputs / len(requests), reads / outputs)

    def prefill_gpu_seconds(self, profile: CostProfile) -> float:
        """Short prompts share their steps."""
        (tokens, pairs), costs = self._mean_prefill(profile), profile.costs
        return (tokens * costs.token_seconds + pairs * costs.pair_seconds) * profile.parallel.replica_ranks

    def first_token_seconds(self, profile: CostProfile, share: float) -> float:
        """That share of the prompts take no longer, alone on a prompt node."""
        cached, count = self.prefills[math.ceil(share * len(self.prefills)) - 1]
        step, costs = prompt_node_step(profile.step_tokens), profile.costs
        last_chunk = costs.prefill_seconds(cached + max(0, count - step), min(count, step), step)
        return costs.prefill_seconds(cached, count, step) + (profile.parallel.pipeline - 1) * last_chunk

    def streaming(self, profile: CostProfile, gap_seconds: float, with_prefill: bool = False) -> Streaming:
        """The largest batch within that gap, or one stream. `with_prefill` spreads prompts over its steps."""
        costs, stages = profile.costs, profile.parallel.pipeline
        tokens, pairs = (each / self.output * with_prefill for each in self._mean_prefill(profile))

        def gap(streams: int) -> float:
            rows = math.ceil(streams / stages)
            size = min(round(rows * (1 + tokens)), profile.step_tokens)
            if rows * (1 + tokens) > size + 1 and streams > 1:
                return math.inf
            return stages * costs.step_seconds(size, rows, rows * costs.context(self.context), rows * pairs)

        most = min(profile.max_num_seqs, int(profile.kv_blocks / self._blocks_held(profile)))
        streams = max(1, bisect.bisect_right(range(1, most + 1), gap_seconds, key=gap))
        return Streaming(self.output * gap(streams) / streams * profile.parallel.replica_ranks, gap(streams))

    def taking_turns(self, profile: CostProfile, gap_seconds: float) -> float | None:
        """A request's GPU seconds if prompts get steps of their own, in half of the streams' slack."""
        tighter = (gap_seconds + self.streaming(profile, 0.0).gap_seconds) / 2
        if (prefill_share := 1 - tighter / gap_seconds) <= 0:
            return None
        decoding = self.streaming(profile, tighter).gpu_seconds / (1 - prefill_share)
        return max(decoding, self.prefill_gpu_seconds(profile) / prefill_share)

    def _mean_prefill(self, profile: CostProfile) -> tuple[float, float]:
        return (
            statistics.fmean(count for _, count in self.prefills),
            statistics.fmean(profile.costs.pairs(*each) for each in self.prefills),
        )

    def _blocks_held(self, profile: CostProfile) -> float:
        """By a stream, without rounding to whole blocks."""
        cache = CacheShape(profile.groups, profile.block_size)
        kept = cache.full_groups * self.context + sum(min(window, self.context) for window in cache.windows)
        return kept / profile.block_size + cache.state_blocks


@dataclass(frozen=True, slots=True)
class LoadEstimate:
    """What a mean request takes of busy pools."""

    prefill_gpu_seconds: float
    decode_gpu_seconds: float
    stream_seconds: float  # how long its output streams, in a full batch

    @classmethod
    def of(cls, setup: Setup, requests: Sequence[TraceRequest]) -> LoadEstimate:
        load = MeanLoad.of(requests)
        decode = load.streaming(setup.decode, setup.targets.inter_token_ms / 1000)
        return cls(
            load.prefill_gpu_seconds(setup.prompt), decode.gpu_seconds, load.output * decode.gap_seconds
        )

    def rate(self, gpus: int) -> float:
        return gpus / (self.prefill_gpu_seconds + self.decode_gpu_seconds)

    def rate_of(self, setup: Setup, pools: PoolSizes) -> float:
        """That of the slower pool, if every request is split."""
        prompt_gpus, decode_gpus = setup.node_gpus
        if not pools.prompt_nodes:
            return self.rate(pools.decode_nodes * decode_gpus)
        return min(
            pools.prompt_nodes * prompt_gpus / self.prefill_gpu_seconds,
            pools.decode_nodes * decode_gpus / self.decode_gpu_seconds,
        )

    def best_place(self, setup: Setup, family: Sequence[PoolSizes]) -> int:
        """Of the fastest pools that have a prompt node, if any have."""
        rates = [(each.prompt_nodes > 0, self.rate_of(setup, each)) for each in family]
        return rates.index(max(rates))
