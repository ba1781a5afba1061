"""Host memory for whole blocks, and copies between it and a rank's pool.

On the host a block's bytes are contiguous, whatever planes the pool spreads them over.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import weakref
from collections.abc import Sequence

import numpy as np
import torch

from kvrelay_proto.layout import plane_edges
from node_runtime.hardware import cuda_driver
from node_runtime.kv_transfer.block_reader import LocalPool
from node_runtime.kv_transfer.transports import LocalCopier, Region, Spans, TransportError
from node_runtime.kv_transfer.transports.cuda_copy import (
    MIN_COPY_ENGINE_SPAN_BYTES,
    EngineCopier,
    KernelCopier,
    cuda_errors,
    engine_copier,
)

# The driver prepares one batch of so many spans while the device copies the one before.
_BATCH_SPANS = 2048


def allocate_host(nbytes: int, device: torch.device) -> torch.Tensor:
    """Bytes that the device can copy to and from directly. Raises TransportError if there are none."""
    try:
        if device.type == "npu":
            from torch_npu import npu

            npu.set_device(device)  # each thread needs CANN's context
            return torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)
        mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        memory = torch.frombuffer(mapping, dtype=torch.uint8)
        if device.type == "cuda":
            _pin(mapping, memory.data_ptr(), device.index)
        return memory
    except (OSError, RuntimeError, cuda_driver.CudaDriverError) as error:
        raise TransportError(f"cannot take {nbytes >> 20} MiB of host memory: {error}") from None


def _pin(mapping: mmap.mmap, address: int, index: int) -> None:
    """The pages are touched first, because kernel launches wait while the driver pins memory."""
    for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK, mmap.MADV_DONTDUMP):
        with contextlib.suppress(OSError):
            mapping.madvise(advice)
    ctypes.memset(address, 0, len(mapping))
    cuda_driver.pin_host_memory(index, address, len(mapping))
    weakref.finalize(mapping, cuda_driver.unpin_host_memory, index, address).atexit = False


@functools.cache
def _stream(device: torch.device, to_pool: bool) -> torch.cuda.Stream:
    """Each direction has a stream, since the bus carries both at once."""
    with cuda_errors():
        return torch.cuda.Stream(device, priority=-1)


class BlockCopier:
    """Copies in one direction, beside the model's steps. One thread may use it at a time."""

    def __init__(self, local: LocalPool, to_pool: bool) -> None:
        self._local = local
        self._to_pool = to_pool
        edges = np.array(plane_edges(local.layout), np.int64)
        self._starts, self._lengths, self._block_bytes = edges[:-1], np.diff(edges), int(edges[-1])
        self._turns: Sequence[EngineCopier | KernelCopier] = ()
        if (device := local.region.device).type != "cuda":
            self._copier = LocalCopier(device)
            return
        stream, has_long_spans = _stream(device, to_pool), self._lengths.mean() >= MIN_COPY_ENGINE_SPAN_BYTES
        self._turns = [
            (has_long_spans and engine_copier(stream)) or KernelCopier(device, 8 * _BATCH_SPANS, stream)
            for _ in range(2)
        ]

    def copy(self, blocks: Sequence[int], host: Region, host_blocks: Sequence[int]) -> None:
        """Returns when the bytes have arrived."""
        pool, to_pool = self._local.region, self._to_pool
        in_pool = self._starts * self._local.array_blocks + np.outer(blocks, self._lengths)
        on_host = self._starts + np.array(host_blocks, np.int64)[:, None] * self._block_bytes
        sources, targets = (on_host, in_pool) if to_pool else (in_pool, on_host)
        spans = Spans(sources.ravel(), targets.ravel(), np.tile(self._lengths, len(blocks)))
        source, target = (host, pool) if to_pool else (pool, host)
        if not self._turns:
            self._copier.copy(spans, source, target)
            return
        spans = Spans(source.addresses(spans.sources), target.addresses(spans.targets), spans.lengths)
        with contextlib.ExitStack() as stack:
            for copier in self._turns:
                stack.callback(copier.wait)
            for number, batch in enumerate(spans.batches(_BATCH_SPANS)):
                self._turns[number % 2].start(batch)
