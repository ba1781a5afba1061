"""Pinned host memory through which a step's copies pass without waiting for the device."""

from __future__ import annotations

import math

import numpy as np
import torch

_ARENA_BYTES = 16 << 20
_ALIGNMENT = 64
_TORCH_TYPES = {np.dtype(name): getattr(torch, name) for name in ("int32", "int64", "float32")}
_NUMPY_TYPES = {torch_type: numpy_type for numpy_type, torch_type in _TORCH_TYPES.items()}


class _Arena:
    def __init__(self) -> None:
        self.memory = torch.empty(_ARENA_BYTES, dtype=torch.uint8, pin_memory=True).numpy()
        self.used = 0
        self.last_copy = torch.cuda.Event()


class PinnedBuffers:
    """Steps take turns among the arenas, so none overwrites what an unfinished one still needs."""

    def __init__(self, arenas: int) -> None:
        self._arenas = [_Arena() for _ in range(arenas)]
        self._arena = self._arenas[0]

    def begin_step(self) -> None:
        self._arena = self._arenas.pop(0)
        self._arenas.append(self._arena)
        # This returns at once, unless the caller has more steps in flight than the pipeline's depth.
        self._arena.last_copy.synchronize()
        self._arena.used = 0

    def end_step(self, stream: torch.cuda.Stream) -> None:
        self._arena.last_copy.record(stream)

    def outgoing(self, array: np.ndarray) -> torch.Tensor:
        staged, tensor = self._take(array.shape, array.dtype)
        staged[...] = array
        return tensor

    def incoming(self, tensor: torch.Tensor) -> np.ndarray:
        staged, target = self._take(tuple(tensor.shape), _NUMPY_TYPES[tensor.dtype])
        target.copy_(tensor, non_blocking=True)
        return staged

    def _take(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[np.ndarray, torch.Tensor]:
        arena = self._arena
        size = math.prod(shape) * dtype.itemsize
        if arena.used + size > _ARENA_BYTES:
            # Rare, such as the logits of a large batch. torch keeps this memory until its copy is done.
            tensor = torch.empty(shape, dtype=_TORCH_TYPES[dtype], pin_memory=True)
            return tensor.numpy(), tensor
        array = arena.memory[arena.used : arena.used + size].view(dtype).reshape(shape)
        arena.used += -(-size // _ALIGNMENT) * _ALIGNMENT
        return array, torch.from_numpy(array)
