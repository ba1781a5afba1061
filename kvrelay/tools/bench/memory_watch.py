"""Catches memory that is taken and given back within one transfer."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

_SAMPLE_SECONDS = 0.002


@contextlib.contextmanager
def growth_samples(total: Callable[[], int], before: int) -> Iterator[list[int]]:
    """What `total` has grown by since `before`, while the block runs and once after it."""

    def keep_sampling() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            samples.append(total() - before)

    samples: list[int] = []
    done = threading.Event()
    sampler = threading.Thread(target=keep_sampling)
    sampler.start()
    try:
        yield samples
    finally:
        done.set()
        sampler.join()
    samples.append(total() - before)
