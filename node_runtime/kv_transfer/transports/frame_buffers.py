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
from node_runtime.kv_transfer.transports.device_copy import PIECE_BYTES, DeviceCopier, cuda_errors
from node_runtime.kv_transfer.transports.engine_copy import engine_copier
from node_runtime.kv_transfer.transports.errors import TransportError
from node_runtime.kv_transfer.transports.frames import MAX_DATA_BYTES, MAX_DATA_SPANS
from node_runtime.kv_transfer.transports.region import Region
from node_runtime.kv_transfer.transports.spans import Spans, pack, starts_of

# Each frame passes the GIL among the connections' threads several times, which bounds the rate of all of
# them together. So a GPU's frames are large.
_CUDA_FRAME_BYTES = 16 << 20
# A copy engine takes spans one by one, so a frame whose spans are shorter on average goes to the kernel.
_LEAST_ENGINE_SPAN_BYTES = 8 << 10

# The offsets and lengths of the spans in one data frame.
Frame = tuple[np.ndarray, np.ndarray]


def most_frame_bytes(device: torch.device) -> int:
    return _CUDA_FRAME_BYTES if device.type == "cuda" else MAX_DATA_BYTES


def cut_frames(offsets: np.ndarray, lengths: np.ndarray, frame_bytes: int) -> Iterator[Frame]:
    for frame in pack(lengths, frame_bytes, MAX_DATA_SPANS):
        yield offsets[frame], lengths[frame]


class InPlace:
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

    def when_idle(self, lengths: np.ndarray) -> list[memoryview]: ...


@functools.cache
def frame_stream(device: torch.device) -> torch.cuda.Stream:
    """One fills the bus. Among many, some would share a hardware queue with the model's."""
    with cuda_errors():
        return torch.cuda.Stream(device, priority=-1)


class _PinnedBuffer:
    """Room for one frame, which a CUDA device reads and writes directly."""

    def __init__(self, device: torch.device) -> None:
        stream = frame_stream(device)
        self._kernel = DeviceCopier(device, MAX_DATA_SPANS + _CUDA_FRAME_BYTES // PIECE_BYTES, stream)
        self._engine = self._copier = engine_copier(stream) or self._kernel
        try:
            with torch.cuda.device(device):
                self._memory = Region([torch.empty(_CUDA_FRAME_BYTES, dtype=torch.uint8, pin_memory=True)])
        except RuntimeError as error:
            raise TransportError(f"cannot pin host memory: {error}") from None

    def start(self, region: Region, offsets: np.ndarray, lengths: np.ndarray, *, outgoing: bool) -> None:
        there, here = region.addresses(offsets), self._memory.addresses(starts_of(lengths))
        self._copier = (
            self._engine if lengths.sum() >= len(lengths) * _LEAST_ENGINE_SPAN_BYTES else self._kernel
        )
        self._copier.start(Spans(there, here, lengths) if outgoing else Spans(here, there, lengths))

    def wait(self) -> None:
        self._copier.wait()

    def when_idle(self, lengths: np.ndarray) -> list[memoryview]:
        self._copier.wait()
        return self._memory.views(np.zeros(1, dtype=np.int64), lengths.sum(keepdims=True))


def _frame_buffer(device: torch.device) -> _FrameBuffer:
    if device.type == "npu":
        from node_runtime.kv_transfer.transports.npu_frames import NpuFrameBuffer

        return NpuFrameBuffer(device)
    return _PinnedBuffer(device)


class ThroughPinned:
    """Two buffers take turns, so that the device copies one frame while the socket moves another."""

    def __init__(self, device: torch.device) -> None:
        self._buffers = (_frame_buffer(device), _frame_buffer(device))

    def send(self, connection: Connection, region: Region, frames: Iterator[Frame]) -> None:
        gathering: tuple[_FrameBuffer, np.ndarray] | None = None
        try:
            for index, (starts, sizes) in enumerate(frames):
                buffer = self._buffers[index % 2]
                buffer.start(region, starts, sizes, outgoing=True)
                if gathering:
                    connection.send_data(gathering[0].when_idle(gathering[1]))
                gathering = buffer, sizes
            if gathering:
                connection.send_data(gathering[0].when_idle(gathering[1]))
        finally:
            self._wait()

    def receive(self, connection: Connection, region: Region, frames: Iterator[Frame]) -> None:
        try:
            for index, (starts, sizes) in enumerate(frames):
                buffer = self._buffers[index % 2]
                connection.receive_data(buffer.when_idle(sizes))
                buffer.start(region, starts, sizes, outgoing=False)
        finally:
            self._wait()

    def _wait(self) -> None:
        try:
            self._buffers[0].wait()
        finally:
            self._buffers[1].wait()


_spares: dict[torch.device, queue.SimpleQueue[InPlace | ThroughPinned]] = {}


@contextlib.contextmanager
def borrowed_buffers(device: torch.device) -> Iterator[InPlace | ThroughPinned]:
    """All of a process's connections share them, so only as many are pinned as have been busy at once."""
    spares = _spares.setdefault(device, queue.SimpleQueue())
    try:
        buffers = spares.get_nowait()
    except queue.Empty:
        buffers = InPlace() if device.type == "cpu" else ThroughPinned(device)
    try:
        yield buffers
    finally:
        spares.put(buffers)


def prepare_buffers(device: torch.device) -> None:
    """Makes the first of them, which also compiles the kernel."""
    with borrowed_buffers(device):
        pass
