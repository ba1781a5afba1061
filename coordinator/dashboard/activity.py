"""The monitor's figures in the shape that the page draws. Only the page relies on that shape."""

from __future__ import annotations

import asyncio
import dataclasses
import time
from collections import Counter
from typing import Any

from coordinator.observability.counters import POOLS
from coordinator.observability.diagnosis import QUANTILE
from coordinator.observability.histogram import Observed, quantile
from coordinator.observability.history import STALL_SECONDS, Interval, merged
from coordinator.observability.monitor import WINDOW_SAMPLES, Monitor
from coordinator.observability.outcomes import errors_among, list_outcomes
from kvrelay_proto import RELEASE

_BUSIEST_LINKS = 64
# A second alone has too few requests for a quantile.
_SAMPLES_IN_POINT = 5


async def describe_activity(monitor: Monitor, since: float) -> dict[str, Any]:
    """The charts' points are given only if they are later than `since`."""
    points = await asyncio.to_thread(_points, list(monitor.history.samples), since)
    scales, recent = monitor.scales, monitor.history.last(WINDOW_SAMPLES)
    prefill_tokens: Counter[str] = Counter()
    generated_tokens: Counter[str] = Counter()
    link_bytes: Counter[tuple[str, str]] = Counter()
    for sample in monitor.node_samples:
        prefill_tokens.update(sample.prefill_tokens)
        generated_tokens.update(sample.generated_tokens)
        link_bytes.update(sample.link_bytes)
    return {
        "time": time.time(),
        "version": RELEASE,
        "targets": {"ttft": scales.first_token.target, "itl": scales.token_gap.target},
        "verdict": dataclasses.asdict(monitor.verdict()),
        "errors": list_outcomes(errors_among(recent.outcomes)),
        "longest_gap": STALL_SECONDS,
        "recent": _figures(recent),
        "points": points,
        "tokens_by_node": [
            [node, {"prefill": count / recent.seconds, "generated": generated_tokens[node] / recent.seconds}]
            for node, count in prefill_tokens.items()
        ],
        "links": [
            {"source": source, "reader": reader, "bytes_per_second": count / recent.seconds}
            for (source, reader), count in link_bytes.most_common(_BUSIEST_LINKS)
        ],
        "events": [dataclasses.asdict(each) for each in monitor.events.newest_first],
    }


def _points(samples: list[Interval], since: float) -> list[dict[str, Any]]:
    return [
        _figures(merged(samples[max(0, end - _SAMPLES_IN_POINT) : end]))
        for end, sample in enumerate(samples, start=1)
        if sample.time > since
    ]


def _figures(sample: Interval) -> dict[str, Any]:
    def both(name: str) -> float:
        return sum(sample.rate(pool, name) for pool in POOLS)

    queried, seconds = both("prefix_queried_tokens"), sample.seconds or 1.0
    return {
        "time": sample.time,
        "serving": sample.serving,
        **_quantiles("ttft", sample.first_tokens),
        **_quantiles("itl", sample.token_gaps),
        "requests": sample.outcomes.total() / seconds,
        "failures": errors_among(sample.outcomes).total() / seconds,
        "prefill_tokens": both("prefill_tokens"),
        "generated_tokens": both("generated_tokens"),
        "kv_bytes": both("transfer_bytes"),
        "prefix_hits": both("prefix_hit_tokens") / queried if queried else None,
        "accepted_drafts": both("accepted_tokens") / drafted if (drafted := both("drafted_tokens")) else None,
        "coordinator_waiting": sample.rate("coordinator", "queue"),
        **{f"{pool}_waiting": sample.rate(pool, "waiting") for pool in POOLS},
    }


def _quantiles(name: str, observed: Observed) -> dict[str, float | None]:
    return {f"{name}_p50": quantile(observed, 0.5), f"{name}_p95": quantile(observed, QUANTILE)}
