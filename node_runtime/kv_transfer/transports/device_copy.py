"""Copies many spans with one kernel launch, on a stream that does not wait for the model's."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch

from node_runtime.kv_transfer.transports.errors import TransportError
from node_runtime.kv_transfer.transports.spans import Spans

# The work of one program: short enough to spread a small read over the device.
PIECE_BYTES = 64 << 10

_compiling = threading.Lock()


class DeviceCopier:
    """Copies between any addresses that `device` can reach: its own, a peer's, or pinned host memory.

    Everything is allocated and compiled here, so a copy does neither. One thread at a time, but any thread.
    """

    def __init__(
        self, device: torch.device, max_pieces: int, stream: torch.cuda.Stream | None = None
    ) -> None:
        try:
            from node_runtime.kv_transfer.transports.copy_kernel import launch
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
