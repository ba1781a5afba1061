"""Carries TCP's data frames to and from an NPU. It has not run on the hardware."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch_npu import npu

from node_runtime.kv_transfer.transports.errors import TransportError
from node_runtime.kv_transfer.transports.frames import MAX_DATA_BYTES
from node_runtime.kv_transfer.transports.region import Region


class NpuFrameBuffer:
    """Pinned room for one frame, with a stream that does not wait for the model's.

    An NPU's pages are few and large, so each span is a copy of its own.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        with self._on_device():
            self._stream = npu.Stream(device)
            self._memory = torch.empty(MAX_DATA_BYTES, dtype=torch.uint8, pin_memory=True)

    def start(self, region: Region, offsets: np.ndarray, lengths: np.ndarray, *, outgoing: bool) -> None:
        pieces = self._memory[: int(lengths.sum())].split(lengths.tolist())
        with self._on_device(), npu.stream(self._stream):
            for offset, piece in zip(offsets.tolist(), pieces, strict=True):
                window = region.window(offset, len(piece))
                target, source = (piece, window) if outgoing else (window, piece)
                target.copy_(source, non_blocking=True)

    def wait(self) -> None:
        with self._on_device():
            self._stream.synchronize()

    def when_idle(self, lengths: np.ndarray) -> list[memoryview]:
        self.wait()
        return [self._memory.numpy().data[: lengths.sum()]]

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        try:
            npu.set_device(self._device)  # each thread needs CANN's context
            yield
        except RuntimeError as error:
            raise TransportError(f"a copy on the device failed: {error}") from error
