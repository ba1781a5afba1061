"""Memory that a transport can read from or write to."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from node_runtime.memory.shared_memory import allocate_shared

log = logging.getLogger(__name__)


class Extent(NamedTuple):
    """The shape of a region, which may be in another process."""

    parts: int
    part_bytes: int

    @property
    def nbytes(self) -> int:
        return self.parts * self.part_bytes


class Region:
    """A run of bytes on one device, made of one or more equal parts that need not be adjacent."""

    def __init__(self, parts: Sequence[torch.Tensor]) -> None:
        self.parts = tuple(parts)
        self.device = parts[0].device
        self.extent = Extent(len(parts), parts[0].numel())
        self.nbytes = self.extent.nbytes
        self.part_addresses = np.array([part.data_ptr() for part in parts], dtype=np.int64)

    @classmethod
    def of(cls, *tensors: torch.Tensor) -> Region:
        """Wraps the caller's own tensors, end to end, without a copy."""
        if not tensors or not tensors[0].numel():
            raise ValueError("a region needs at least one tensor that is not empty")
        first = tensors[0]
        if first.device.type not in ("cpu", "cuda"):
            raise ValueError(f"a region must be on the CPU or a CUDA device, not on {first.device}")
        for index, tensor in enumerate(tensors):
            if not tensor.is_contiguous():
                raise ValueError(f"tensor {index} is not contiguous; use the result of .contiguous()")
            if (tensor.nbytes, tensor.device) != (first.nbytes, first.device):
                raise ValueError(
                    f"a region's tensors must match, but tensor {index} has {tensor.nbytes} bytes on "
                    f"{tensor.device} and tensor 0 has {first.nbytes} on {first.device}"
                )
        return cls([t.detach().as_strided((t.numel(),), (1,)).view(torch.uint8) for t in tensors])

    @property
    def bytes(self) -> torch.Tensor:
        """The whole region as flat uint8."""
        if len(self.parts) > 1:
            raise ValueError("a region of several tensors has no single view; use .parts")
        return self.parts[0]

    def synchronize(self) -> None:
        """Waits for the work on the caller's stream, which the transports' own streams do not wait for."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        elif self.device.type == "npu":
            from torch_npu import npu

            npu.set_device(self.device)  # each thread needs CANN's context
            npu.current_stream(self.device).synchronize()

    def window(self, offset: int, length: int) -> torch.Tensor:
        """Bytes that lie within one part."""
        part, start = divmod(offset, self.extent.part_bytes)
        return self.parts[part][start : start + length]

    def addresses(self, offsets: np.ndarray) -> np.ndarray:
        return locate(offsets, self.part_addresses, self.extent.part_bytes)

    def views(self, offsets: np.ndarray, lengths: np.ndarray) -> list[memoryview]:
        """Writable windows on a CPU region."""
        memory = self._memory
        parts, starts = np.divmod(offsets, self.extent.part_bytes)
        bounds = zip(parts.tolist(), starts.tolist(), (starts + lengths).tolist(), strict=True)
        return [memory[part][start:end] for part, start, end in bounds]

    @functools.cached_property
    def _memory(self) -> list[memoryview]:
        return [part.numpy().data for part in self.parts]


def locate(offsets: np.ndarray, part_addresses: np.ndarray, part_bytes: int) -> np.ndarray:
    """The address of each offset into a region whose parts start at `part_addresses`."""
    if len(part_addresses) == 1:
        return offsets + part_addresses[0]
    parts, within = np.divmod(offsets, part_bytes)
    return part_addresses[parts] + within


def allocate_region(nbytes: int, device: torch.device) -> Region:
    """Zeroed memory, of the kind that the device's fastest transport can export."""
    if nbytes <= 0:
        raise ValueError(f"a region needs at least one byte, not {nbytes}")
    if device.type == "cpu":
        try:
            return Region([allocate_shared(nbytes)])
        except OSError as error:
            log.warning(
                "cannot reserve %.0f MiB of shared memory (%s), so readers on this host will use TCP. "
                "To avoid that, enlarge /dev/shm (docker run --shm-size).",
                nbytes / 2**20,
                error.strerror,
            )
    region = Region([torch.zeros(nbytes, dtype=torch.uint8, device=device)])
    region.synchronize()
    return region
