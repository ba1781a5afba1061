"""Copies spans within this process: between host addresses, or between two regions on any devices."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from node_runtime.kv_transfer.transports.cuda_copy import KernelCopier
from node_runtime.kv_transfer.transports.errors import TransportError
from node_runtime.kv_transfer.transports.spans import Spans, check_spans
from node_runtime.memory.region import Region

_MAX_PIECES = 16384  # for one kernel launch

# A host span of this length or more is copied by a call of its own.
_LONG_SPAN_BYTES = 256 << 10
_MAX_VECTORS = 1024
_BYTES_PER_THREAD = 16 << 20
_MAX_THREADS = 4


class LocalCopier:
    """It is fastest on the host and on `device`, whose kernel it compiles. Any thread may use it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kernel = KernelCopier(device, _MAX_PIECES) if device.type == "cuda" else None
        self._kernel_in_use = threading.Lock()

    def copy(self, spans: Spans, source: Region, target: Region) -> None:
        """Runs after the work queued on the caller's stream, and has finished when it returns."""
        if not len(spans):
            return
        check_spans(source.extent, "source", spans.sources, spans.lengths)
        check_spans(target.extent, "target", spans.targets, spans.lengths)
        spans = spans.coalesced(source.extent, target.extent)
        addresses = Spans(source.addresses(spans.sources), target.addresses(spans.targets), spans.lengths)
        source.synchronize()
        target.synchronize()
        if source.device.type == target.device.type == "cpu":
            copy_on_host(addresses)
        elif self._kernel and self._reaches(source) and self._reaches(target):
            with self._kernel_in_use:
                self._kernel.copy(addresses)
        else:
            for start, end, length in zip(spans.sources, spans.targets, spans.lengths, strict=True):
                target.window(int(end), int(length)).copy_(source.window(int(start), int(length)))
            target.synchronize()

    def _reaches(self, region: Region) -> bool:
        return region.device == self._device or all(part.is_pinned() for part in region.parts)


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
    """Linux's process_vm_readv, used on this process only. Returns None where it is not allowed."""
    function = getattr(ctypes.CDLL(None, use_errno=True), "process_vm_readv", None)
    if function is None:
        return None
    vectors = (ctypes.c_void_p, ctypes.c_ulong)
    function.argtypes = (ctypes.c_int, *vectors, *vectors, ctypes.c_ulong)
    function.restype = ctypes.c_ssize_t
    trial = np.zeros(2, dtype=np.uint8)
    first = np.array([trial.ctypes.data], dtype=np.int64)
    return function if _copy_batch(function, Spans(first, first + 1, np.ones_like(first))) else None
