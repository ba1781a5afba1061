"""The monitor's figures in the shape that the page draws. Only the page relies on that shape."""

from __future__ import annotations

import asyncio
import dataclasses
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from coordinator.monitoring.bottleneck import QUANTILE
from coordinator.monitoring.histogram import Scale
from coordinator.monitoring.history import Sample, merged
from coordinator.monitoring.monitor import WINDOW_SAMPLES, Monitor
from coordinator.monitoring.tallies import POOLS, Scales
from kvrelay_proto import RELEASE

_BUSIEST_LINKS = 64
# A second alone has too few requests for a quantile.
_SAMPLES_IN_POINT = 5


async def describe_activity(monitor: Monitor, since: float) -> dict[str, Any]:
    """The charts' points are given only if they are later than `since`."""
    points = await asyncio.to_thread(_points, list(monitor.history.samples), since, monitor.scales)
    scales, recent = monitor.scales, monitor.history.last(WINDOW_SAMPLES)
    tokens: Counter[str] = Counter()
    link_bytes: Counter[tuple[str, str]] = Counter()
    for traffic in monitor.traffic:
        tokens.update(traffic.tokens)
        link_bytes.update(traffic.link_bytes)
    return {
        "time": time.time(),
        "version": RELEASE,
        "targets": {"ttft": scales.first_token.target, "itl": scales.token_gap.target},
        "verdict": dataclasses.asdict(monitor.verdict()),
        "recent": _figures(recent, scales),
        "points": points,
        "tokens_by_node": [[node, count / recent.seconds] for node, count in tokens.items()],
        "links": [
            {"source": source, "reader": reader, "bytes_per_second": count / recent.seconds}
            for (source, reader), count in link_bytes.most_common(_BUSIEST_LINKS)
        ],
        "events": [dataclasses.asdict(each) for each in monitor.events.newest_first],
    }


def _points(samples: list[Sample], since: float, scales: Scales) -> list[dict[str, Any]]:
    return [
        _figures(merged(samples[max(0, end - _SAMPLES_IN_POINT) : end]), scales)
        for end, sample in enumerate(samples, start=1)
        if sample.time > since
    ]


def _figures(sample: Sample, scales: Scales) -> dict[str, Any]:
    def both(name: str) -> float:
        return sum(sample.rate(pool, name) for pool in POOLS)

    queried = both("prefix_queried_tokens")
    return {
        "time": sample.time,
        **_quantiles("ttft", scales.first_token, sample.first_tokens),
        **_quantiles("itl", scales.token_gap, sample.token_gaps),
        "requests": sample.rate("coordinator", "ended"),
        "failures": sample.rate("coordinator", "failed"),
        "prefill_tokens": both("prefill_tokens"),
        "generated_tokens": both("generated_tokens"),
        "kv_bytes": both("transfer_bytes"),
        "prefix_hits": both("prefix_hit_tokens") / queried if queried else None,
        **{f"{pool}_waiting": sample.rate(pool, "waiting") for pool in POOLS},
    }


def _quantiles(name: str, scale: Scale, counts: Sequence[int]) -> dict[str, float | None]:
    return {f"{name}_p50": scale.quantile(counts, 0.5), f"{name}_p95": scale.quantile(counts, QUANTILE)}
