"""Checks a load's answers, and sets each token's arrival against its drawing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from kvrelay.tools.bench.coordinator.clients import Chunk
from kvrelay.tools.loadgen.timing import BenchError

# Of the rate that was asked for. A node that falls further behind has made the coordinator's job easier.
_LEAST_SHARE_OFFERED = 0.97


def arrival_times(chunks: Iterable[Chunk], expected: tuple[list[int], str]) -> list[float]:
    """One for each token, so that a merged chunk counts for all that waited in it."""
    times, token_ids, text = [], [], ""
    for chunk in chunks:
        times += [chunk.arrived_at] * len(chunk.token_ids)
        token_ids += chunk.token_ids
        text += chunk.text
    if token_ids != expected[0]:
        raise BenchError(f"a stream got {len(token_ids)} tokens that are not the {len(expected[0])} drawn.")
    # Tokenizers differ on whether a text keeps its first space.
    if text.lstrip(" ") != expected[1].lstrip(" "):
        raise BenchError(f"a stream's text is not that of its tokens: {text[:80]!r}")
    return times


def describe_delays(
    arrived_at: Mapping[int, Sequence[float]], drawn_at: Mapping[int, Sequence[float]], rate: float
) -> dict[str, Any]:
    """Both are by stream. Every token counts, those of the start and the end of the load too."""
    if any(len(drawn_at[stream]) != len(times) for stream, times in arrived_at.items()):
        raise BenchError("the node drew some tokens twice, so their delays are unknown.")
    arrived = np.array(list(arrived_at.values()))
    drawn = np.array([drawn_at[stream] for stream in arrived_at])
    all_live_from, all_live_until = drawn[:, 0].max(), drawn[:, -1].min()
    seconds = all_live_until - all_live_from
    if seconds <= 0:
        raise BenchError("the first stream ended before the last one began. Raise --seconds.")
    offered = ((drawn > all_live_from) & (drawn <= all_live_until)).sum() / seconds
    if offered < _LEAST_SHARE_OFFERED * rate * len(drawn):
        raise BenchError(
            f"the node offered {offered:,.0f} tokens/s of {rate * len(drawn):,.0f}. "
            "Free the machine, or lower --streams or --stream-rate."
        )
    delays = (arrived - drawn) * 1000
    return {
        "p99_ms": float(np.percentile(delays, 99)),
        "median_ms": float(np.median(delays)),
        "max_ms": float(delays.max()),
        "streams": len(drawn),
        "tokens": int(delays.size),
        "offered_tokens_per_s": float(offered),
        "seconds_with_all_streams": float(seconds),
    }
