"""Host memory for whole blocks, and copies between it and a rank's pool.

On the host a block's bytes are contiguous, whatever planes the pool spreads them over.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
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
    PIECE_BYTES,
    KernelCopier,
    cuda_errors,
    engine_copier,
)

_STAGING_BYTES = 32 << 20
# So many batches are queued at once, because the thread may wait a while for the GIL between two.
_BATCHES_AHEAD = 4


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
        else:  # a page counts against the host's memory only once it is touched
            ctypes.memset(memory.data_ptr(), 0, nbytes)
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
        self._prepare(local.region.device)

    def copy(self, blocks: Sequence[int], host: Region, host_blocks: Sequence[int]) -> None:
        """Returns when the bytes have arrived."""
        in_pool = self._starts * self._local.array_blocks + np.outer(blocks, self._lengths)
        self._copy(in_pool, host, np.array(host_blocks, np.int64) * self._block_bytes)

    def _prepare(self, device: torch.device) -> None:
        self._copier = LocalCopier(device)

    def _copy(self, in_pool: np.ndarray, host: Region, on_host: np.ndarray) -> None:
        """Takes the offset of each block's pieces in the pool, and of each block on the host."""
        pool = self._local.region
        self._copier.copy(self._pieces(in_pool, on_host), *((host, pool) if self._to_pool else (pool, host)))

    def _pieces(self, in_pool: np.ndarray, whole_blocks: np.ndarray) -> Spans:
        outside = (whole_blocks[:, None] + self._starts).ravel()
        return self._spans(in_pool.ravel(), outside, np.tile(self._lengths, len(whole_blocks)))

    def _spans(self, on_device: np.ndarray, outside: np.ndarray, lengths: np.ndarray) -> Spans:
        return Spans(outside, on_device, lengths) if self._to_pool else Spans(on_device, outside, lengths)


class _CudaBlockCopier(BlockCopier):
    """Whole blocks cross the bus on a copy engine, and a short kernel moves their pieces within the device.

    A copy engine takes over a microsecond for each span, so single pages would not fill the bus. A kernel
    that crossed the bus would keep the multiprocessors from the model, so only old drivers get one.
    """

    def _prepare(self, device: torch.device) -> None:
        stream, size = _stream(device, self._to_pool), self._block_bytes
        self._batch = count = max(1, _STAGING_BYTES // size)
        pieces = count * (len(self._lengths) + size // PIECE_BYTES)
        self._turns = [
            (KernelCopier(device, pieces, stream), engine_copier(stream)) for _ in range(_BATCHES_AHEAD)
        ]
        with cuda_errors(), torch.cuda.stream(stream):
            self._staging = torch.empty(count * size, dtype=torch.uint8, device=device)
        self._staged = self._staging.data_ptr() + size * np.arange(count)

    def _copy(self, in_pool: np.ndarray, host: Region, on_host: np.ndarray) -> None:
        """The stream runs the batches in order, so they can share one staging buffer."""
        in_pool, on_host = self._local.region.addresses(in_pool), host.addresses(on_host)
        with contextlib.ExitStack() as stack:
            for copier in filter(None, itertools.chain(*self._turns)):
                stack.callback(copier.wait)
            starts = range(0, len(on_host), self._batch)
            for start, (kernel, engine) in zip(starts, itertools.cycle(self._turns)):
                pages, blocks = in_pool[start : start + self._batch], on_host[start : start + self._batch]
                if not engine:
                    kernel.start(self._pieces(pages, blocks))
                    continue
                staged = self._staged[: len(blocks)]
                crossing = self._spans(staged, blocks, np.full_like(blocks, self._block_bytes))
                if self._to_pool:
                    engine.start(crossing)
                kernel.start(self._pieces(pages, staged))
                if not self._to_pool:
                    engine.start(crossing)


def block_copier(local: LocalPool, to_pool: bool) -> BlockCopier:
    return (_CudaBlockCopier if local.region.device.type == "cuda" else BlockCopier)(local, to_pool)
