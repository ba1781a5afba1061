"""Timings."""

from collections.abc import Sequence

import numpy as np


class BenchError(Exception):
    """A run did not measure what it set out to, so it gives no figure."""


def percentiles_ms(seconds: Sequence[float] | np.ndarray) -> dict[str, float]:
    ranks = {"p50": 50, "p90": 90, "p99": 99, "max": 100} if len(seconds) else {}
    return {name: float(np.percentile(seconds, rank)) * 1000 for name, rank in ranks.items()}
