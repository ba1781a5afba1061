"""Copies many spans of host memory while seldom touching the GIL."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from node_runtime.kv_transfer.transports.errors import TransportError
from node_runtime.kv_transfer.transports.spans import Spans

# From this length, a span is worth a call of its own.
_LONG_SPAN_BYTES = 256 << 10
_MAX_VECTORS = 1024
_BYTES_PER_THREAD = 16 << 20
_MAX_THREADS = 4


def copy_on_host(spans: Spans) -> None:
    """Copies between addresses in this process. A large copy uses as many threads as torch may."""
    total = int(spans.lengths.sum())
    threads = min(total // _BYTES_PER_THREAD, torch.get_num_threads(), _MAX_THREADS)
    if threads < 2:
        _copy(spans)
        return
    own, *shares = spans.split(total // threads).shares(threads)
    with ThreadPoolExecutor(threads - 1, thread_name_prefix="kv-copy") as pool:
        others = [pool.submit(_copy, share) for share in shares]
        _copy(own)
    for other in others:
        other.result()


def _copy(spans: Spans) -> None:
    # Each foreign call gives up the GIL, and beside a busy thread takes 5 ms to get it back. So short
    # spans go to the kernel in batches where it can take them.
    if copy_vectors := _vector_copier():
        short = spans.lengths < _LONG_SPAN_BYTES
        for batch in spans[short].batches(_MAX_VECTORS):
            if not _copy_batch(copy_vectors, batch):
                raise TransportError(f"a copy stopped short: {os.strerror(ctypes.get_errno())}")
        spans = spans[~short]
    for span in zip(spans.targets.tolist(), spans.sources.tolist(), spans.lengths.tolist(), strict=True):
        ctypes.memmove(*span)


def _copy_batch(copy_vectors: Callable[..., int], spans: Spans) -> bool:
    targets = np.column_stack((spans.targets, spans.lengths))
    sources = np.column_stack((spans.sources, spans.lengths))
    copied = copy_vectors(os.getpid(), targets.ctypes.data, len(spans), sources.ctypes.data, len(spans), 0)
    return copied == spans.lengths.sum()


@functools.cache
def _vector_copier() -> Callable[..., int] | None:
    """Linux's process_vm_readv, which is only ever aimed at this process. None where it is not allowed."""
    function = getattr(ctypes.CDLL(None, use_errno=True), "process_vm_readv", None)
    if function is None:
        return None
    vectors = (ctypes.c_void_p, ctypes.c_ulong)
    function.argtypes = (ctypes.c_int, *vectors, *vectors, ctypes.c_ulong)
    function.restype = ctypes.c_ssize_t
    trial = np.zeros(2, dtype=np.uint8)
    first = np.array([trial.ctypes.data], dtype=np.int64)
    return function if _copy_batch(function, Spans(first, first + 1, np.ones_like(first))) else None
