"""Gives TCP the host memory to send a region from, or to receive it into, one data frame at a time."""

from __future__ import annotations

import contextlib
import functools
import queue
from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch

from node_runtime.kv_transfer.transports.connection import Connection
from node_runtime.kv_transfer.transports.cuda_copy import (
    PIECE_BYTES,
    KernelCopier,
    cuda_errors,
    engine_copier,
)
from node_runtime.kv_transfer.transports.errors import TransportError
from node_runtime.kv_transfer.transports.frames import MAX_DATA_BYTES, MAX_DATA_SPANS
from node_runtime.kv_transfer.transports.spans import Spans, pack, starts_of
from node_runtime.memory.region import Region

# Each frame makes the connections' threads exchange the GIL several times, which limits their total rate.
# Large frames keep that from limiting a GPU.
_CUDA_FRAME_BYTES = 16 << 20
# A copy engine takes spans one by one, so a frame whose spans are shorter on average goes to the kernel.
_MIN_COPY_ENGINE_SPAN_BYTES = 8 << 10

# The offsets and lengths of the spans in one data frame.
Frame = tuple[np.ndarray, np.ndarray]


def max_frame_bytes(device: torch.device) -> int:
    return _CUDA_FRAME_BYTES if device.type == "cuda" else MAX_DATA_BYTES


def cut_frames(offsets: np.ndarray, lengths: np.ndarray, frame_bytes: int) -> Iterator[Frame]:
    for frame in pack(lengths, frame_bytes, MAX_DATA_SPANS):
        yield offsets[frame], lengths[frame]


class InPlaceIo:
    """Host memory needs no buffer: the socket reads and writes the region itself."""

    def send(self, connection: Connection, region: Region, frames: Iterator[Frame]) -> None:
        for frame in frames:
            connection.send_data(region.views(*frame))

    def receive(self, connection: Connection, region: Region, frames: Iterator[Frame]) -> None:
        for frame in frames:
            connection.receive_data(region.views(*frame))


class _FrameBuffer(Protocol):
    """Host memory for one frame, which a device fills or empties in the background."""

    def start(self, region: Region, offsets: np.ndarray, lengths: np.ndarray, *, outgoing: bool) -> None: ...

    def wait(self) -> None: ...

    def ready_views(self, lengths: np.ndarray) -> list[memoryview]: ...


@functools.cache
def frame_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream saturates the bus. With more, some would share a hardware queue with the model's."""
    with cuda_errors():
        return torch.cuda.Stream(device, priority=-1)


class _CudaFrameBuffer:
    """Pinned memory for one frame, which a CUDA device reads and writes directly."""

    def __init__(self, device: torch.device) -> None:
        stream = frame_stream(device)
        self._kernel = KernelCopier(device, MAX_DATA_SPANS + _CUDA_FRAME_BYTES // PIECE_BYTES, stream)
        self._engine = self._copier = engine_copier(stream) or self._kernel
        try:
            with torch.cuda.device(device):
                self._memory = Region([torch.empty(_CUDA_FRAME_BYTES, dtype=torch.uint8, pin_memory=True)])
        except RuntimeError as error:
            raise TransportError(f"cannot pin host memory: {error}") from None

    def start(self, region: Region, offsets: np.ndarray, lengths: np.ndarray, *, outgoing: bool) -> None:
        on_device, on_host = region.addresses(offsets), self._memory.addresses(starts_of(lengths))
        self._copier = (
            self._engine if lengths.sum() >= len(lengths) * _MIN_COPY_ENGINE_SPAN_BYTES else self._kernel
        )
        self._copier.start(
            Spans(on_device, on_host, lengths) if outgoing else Spans(on_host, on_device, lengths)
        )

    def wait(self) -> None:
        self._copier.wait()

    def ready_views(self, lengths: np.ndarray) -> list[memoryview]:
        self._copier.wait()
        return self._memory.views(np.zeros(1, dtype=np.int64), lengths.sum(keepdims=True))


class _NpuFrameBuffer:
    """Pinned memory for one frame, with a stream that does not wait for the model's.

    An NPU's pages are few and large, so each span is a copy of its own. It has not run on the hardware.
    """

    def __init__(self, device: torch.device) -> None:
        from torch_npu import npu

        self._npu = npu
        self._device = device
        with self._on_device():
            self._stream = npu.Stream(device)
            self._memory = torch.empty(MAX_DATA_BYTES, dtype=torch.uint8, pin_memory=True)

    def start(self, region: Region, offsets: np.ndarray, lengths: np.ndarray, *, outgoing: bool) -> None:
        pieces = self._memory[: int(lengths.sum())].split(lengths.tolist())
        with self._on_device(), self._npu.stream(self._stream):
            for offset, piece in zip(offsets.tolist(), pieces, strict=True):
                window = region.window(offset, len(piece))
                target, source = (piece, window) if outgoing else (window, piece)
                target.copy_(source, non_blocking=True)

    def wait(self) -> None:
        with self._on_device():
            self._stream.synchronize()

    def ready_views(self, lengths: np.ndarray) -> list[memoryview]:
        self.wait()
        return [self._memory.numpy().data[: lengths.sum()]]

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        try:
            self._npu.set_device(self._device)  # each thread needs CANN's context
            yield
        except RuntimeError as error:
            raise TransportError(f"a copy on the device failed: {error}") from error


def _frame_buffer(device: torch.device) -> _FrameBuffer:
    if device.type == "npu":
        return _NpuFrameBuffer(device)
    return _CudaFrameBuffer(device)


class BounceBuffers:
    """Two buffers alternate, so that the device copies one frame while the socket moves another."""

    def __init__(self, device: torch.device) -> None:
        self._buffers = (_frame_buffer(device), _frame_buffer(device))

    def send(self, connection: Connection, region: Region, frames: Iterator[Frame]) -> None:
        gathering: tuple[_FrameBuffer, np.ndarray] | None = None
        try:
            for index, (starts, sizes) in enumerate(frames):
                buffer = self._buffers[index % 2]
                buffer.start(region, starts, sizes, outgoing=True)
                if gathering:
                    connection.send_data(gathering[0].ready_views(gathering[1]))
                gathering = buffer, sizes
            if gathering:
                connection.send_data(gathering[0].ready_views(gathering[1]))
        finally:
            self._wait()

    def receive(self, connection: Connection, region: Region, frames: Iterator[Frame]) -> None:
        try:
            for index, (starts, sizes) in enumerate(frames):
                buffer = self._buffers[index % 2]
                connection.receive_data(buffer.ready_views(sizes))
                buffer.start(region, starts, sizes, outgoing=False)
        finally:
            self._wait()

    def _wait(self) -> None:
        try:
            self._buffers[0].wait()
        finally:
            self._buffers[1].wait()


_free_buffers: dict[torch.device, queue.SimpleQueue[InPlaceIo | BounceBuffers]] = {}


@contextlib.contextmanager
def pooled_buffers(device: torch.device) -> Iterator[InPlaceIo | BounceBuffers]:
    """A process's connections share the buffers, so it pins only as many as have been in use at once."""
    free = _free_buffers.setdefault(device, queue.SimpleQueue())
    try:
        buffers = free.get_nowait()
    except queue.Empty:
        buffers = InPlaceIo() if device.type == "cpu" else BounceBuffers(device)
    try:
        yield buffers
    finally:
        free.put(buffers)


def prepare_buffers(device: torch.device) -> None:
    """Allocates the first buffers, which also compiles the kernel."""
    with pooled_buffers(device):
        pass
