"""Copies many spans of CUDA memory at once, on a stream that does not wait for the model's.

A kernel can copy between any addresses. Between the device and pinned memory, the device's copy engines
can do it instead, which takes no multiprocessor from the model and no time slice on a shared GPU.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections.abc import Iterator

import numpy as np
import torch

from node_runtime.hardware.cuda_driver import BatchCopies, CudaDriverError
from node_runtime.kv_transfer.transports.errors import TransportError
from node_runtime.kv_transfer.transports.spans import Spans

log = logging.getLogger(__name__)

# What one Triton program copies. It is small so that a short read still uses the whole device.
PIECE_BYTES = 64 << 10

_compiling = threading.Lock()


class KernelCopier:
    """Copies between any addresses that `device` can reach: its own, a peer's, or pinned host memory.

    Everything is allocated and compiled here, so a copy does neither. One thread may use it at a time.
    """

    def __init__(
        self, device: torch.device, max_pieces: int, stream: torch.cuda.Stream | None = None
    ) -> None:
        try:
            from node_runtime.kv_transfer.transports.cuda_copy_kernel import launch
        except ImportError as error:
            raise TransportError(f"moving CUDA memory needs Triton (pip install triton): {error}") from None
        self._launch = launch
        self._device = device
        self._running = False
        with cuda_errors(), torch.inference_mode(False):
            self._stream = torch.cuda.Stream(device, priority=-1) if stream is None else stream
            self._done = torch.cuda.Event()
            with self._own_stream():
                self._host_table = torch.zeros((max_pieces, 3), dtype=torch.int64, pin_memory=True)
                # Allocated on this stream, or it could be memory that a queued model step still uses.
                self._table = torch.zeros((max_pieces, 3), dtype=torch.int64, device=device)
                with _compiling:
                    launch(self._table, 1)
                self._stream.synchronize()
        self._rows = self._host_table.numpy()

    def start(self, spans: Spans) -> None:
        """Call `wait` afterwards, even if this raises."""
        for pieces in spans.split(PIECE_BYTES).batches(len(self._rows)):
            self.wait()  # the table is in use until then
            count = len(pieces)
            rows = self._rows[:count]
            rows[:, 0], rows[:, 1], rows[:, 2] = pieces.sources, pieces.targets, pieces.lengths
            with cuda_errors(), self._own_stream():
                self._running = True
                try:
                    self._table[:count].copy_(self._host_table[:count], non_blocking=True)
                    self._launch(self._table, count)
                finally:
                    self._done.record(self._stream)

    def wait(self) -> None:
        if self._running:
            with cuda_errors(), torch.cuda.device(self._device):
                self._done.synchronize()
            self._running = False

    def copy(self, spans: Spans) -> None:
        try:
            self.start(spans)
        finally:
            self.wait()

    @contextlib.contextmanager
    def _own_stream(self) -> Iterator[None]:
        # A new thread starts on device 0, and Triton launches on the thread's device and stream.
        with torch.cuda.device(self._device):
            previous = torch.cuda.current_stream(self._device)
            torch.cuda.set_stream(self._stream)  # torch.cuda.stream would look for the device twice more
            try:
                yield
            finally:
                torch.cuda.set_stream(previous)


@contextlib.contextmanager
def cuda_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TransportError(f"a copy on the device failed: {error}") from error


class EngineCopier:
    """Copies on the copy engines, with KernelCopier's `start` and `wait`. `engine_copier` makes one."""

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
                if not self._done.query():  # a query keeps the GIL
                    self._done.synchronize()
            self._running = None


def engine_copier(stream: torch.cuda.Stream) -> EngineCopier | None:
    """Returns None with a driver older than CUDA 12.8."""
    copies = _batch_copies_on(stream)
    return EngineCopier(stream, copies) if copies else None


@functools.cache
def _batch_copies_on(stream: torch.cuda.Stream) -> BatchCopies | None:
    with cuda_errors(), torch.cuda.device(stream.device):
        try:
            copies = BatchCopies(stream.device.index, stream.cuda_stream)
            _self_test(EngineCopier(stream, copies), stream)
        except (CudaDriverError, TransportError) as error:
            log.info("copies to and from the host will use a kernel: %s", error)
            return None
    return copies


def _self_test(copier: EngineCopier, stream: torch.cuda.Stream) -> None:
    with torch.cuda.stream(stream):
        on_device = torch.tensor([1, 2], dtype=torch.uint8).to(stream.device)
    on_host, places = torch.zeros(2, dtype=torch.uint8, pin_memory=True), np.arange(2)
    try:
        copier.start(
            Spans(on_device.data_ptr() + places, on_host.data_ptr() + places[::-1], np.ones_like(places))
        )
    finally:
        copier.wait()
    if on_host.tolist() != [2, 1]:
        raise TransportError("the driver's batched copy gave wrong bytes")
