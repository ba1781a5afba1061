"""Copies spans between a CUDA device and pinned memory on the device's copy engines.

Unlike a kernel, they take no multiprocessor from the model, and need no turn on a card that is shared.
"""

from __future__ import annotations

import functools
import logging

import numpy as np
import torch

from node_runtime.hardware.cuda_driver import BatchCopies, CudaDriverError
from node_runtime.kv_transfer.transports.device_copy import cuda_errors
from node_runtime.kv_transfer.transports.errors import TransportError
from node_runtime.kv_transfer.transports.spans import Spans

log = logging.getLogger(__name__)


class EngineCopier:
    """Used like DeviceCopier. `engine_copier` makes one."""

    def __init__(self, stream: torch.cuda.Stream, copies: BatchCopies) -> None:
        self._stream = stream
        self._copies = copies
        self._done = torch.cuda.Event(blocking=True)
        self._running: np.ndarray | None = None

    def start(self, spans: Spans) -> None:
        """Call `wait` afterwards, even if this raises."""
        self.wait()
        self._running = table = np.array((spans.targets, spans.sources, spans.lengths), dtype=np.int64)
        try:
            self._copies.enqueue(table.ctypes.data, len(spans))
        except CudaDriverError as error:
            raise TransportError(f"a copy on the device failed: {error}") from None
        finally:
            with cuda_errors(), torch.cuda.device(self._stream.device):
                self._done.record(self._stream)

    def wait(self) -> None:
        if self._running is not None:
            with cuda_errors(), torch.cuda.device(self._stream.device):
                if not self._done.query():  # which spares giving up the GIL
                    self._done.synchronize()
            self._running = None


def engine_copier(stream: torch.cuda.Stream) -> EngineCopier | None:
    """None with a driver older than CUDA 12.8."""
    copies = _copies_on(stream)
    return EngineCopier(stream, copies) if copies else None


@functools.cache
def _copies_on(stream: torch.cuda.Stream) -> BatchCopies | None:
    with cuda_errors(), torch.cuda.device(stream.device):
        try:
            copies = BatchCopies(stream.device.index, stream.cuda_stream)
            _try_out(EngineCopier(stream, copies), stream)
        except (CudaDriverError, TransportError) as error:
            log.info("TCP frames will be copied by a kernel: %s", error)
            return None
    return copies


def _try_out(copier: EngineCopier, stream: torch.cuda.Stream) -> None:
    with torch.cuda.stream(stream):
        there = torch.tensor([1, 2], dtype=torch.uint8).to(stream.device)
    here, places = torch.zeros(2, dtype=torch.uint8, pin_memory=True), np.arange(2)
    try:
        copier.start(Spans(there.data_ptr() + places, here.data_ptr() + places[::-1], np.ones_like(places)))
    finally:
        copier.wait()
    if here.tolist() != [2, 1]:
        raise TransportError("the driver's batched copy gave wrong bytes")
