"""Accounts for a CUDA device's memory, so that the pool takes what is left and nothing grows later."""

from __future__ import annotations

from collections.abc import Callable

import torch

from node_runtime.settings import EngineSettings

_MIB = 1 << 20
# The driver reports only what all processes use together. A context with cuBLAS loaded is smaller
# than this, so whatever goes beyond it belongs to others.
_LARGEST_CONTEXT = 800 * _MIB
# Smaller steps fragment the working memory differently from the largest.
_WORKING_MARGIN = 1.25
# torch keeps tensors of up to 1 MiB apart from the larger ones.
_SMALL_TENSORS_MIB = 32


class CudaMemory:
    def __init__(self, device: torch.device, settings: EngineSettings) -> None:
        self._device = device
        torch.cuda.empty_cache()
        free, self.total = torch.cuda.mem_get_info(device)
        self._context = self._measure_context()
        self._budget = settings.memory_budget_bytes or min(
            int(settings.gpu_memory_utilization * self.total), free + self.held()
        )
        self.working_bytes = 0

    def held(self) -> int:
        return self._reserved() + self._context

    def room(self) -> int:
        free, _ = torch.cuda.mem_get_info(self._device)
        return min(self._budget - self.held(), free)

    def measure(self, run_largest_step: Callable[[], None]) -> None:
        """Finds the working memory of the most demanding step, and leaves it free."""
        torch.cuda.reset_peak_memory_stats(self._device)
        run_largest_step()
        peak = torch.cuda.max_memory_allocated(self._device) - torch.cuda.memory_allocated(self._device)
        self.working_bytes = int(peak * _WORKING_MARGIN) + _SMALL_TENSORS_MIB * _MIB
        torch.cuda.empty_cache()
        self._context = self._measure_context()

    def watch(self) -> Callable[[], int]:
        """Counts what torch took from the driver, and so the gaps between tensors too."""
        torch.cuda.reset_peak_memory_stats(self._device)
        before = self._reserved()
        return lambda: torch.cuda.max_memory_reserved(self._device) - before

    def reserve_working_memory(self) -> None:
        """Leaves one piece in torch's cache for the current stream, from which every step is served."""
        torch.cuda.empty_cache()
        sizes = [self.working_bytes - _SMALL_TENSORS_MIB * _MIB] + [_MIB] * _SMALL_TENSORS_MIB
        pieces = [torch.empty(size, dtype=torch.uint8, device=self._device) for size in sizes]
        pieces.clear()

    def count_graphs(self, most: int) -> None:
        """Adds what the driver has taken for graphs and kernels, which is at most `most` bytes."""
        self._context = min(self._outside_torch(), self._context + most)

    def _measure_context(self) -> int:
        return min(self._outside_torch(), _LARGEST_CONTEXT)

    def _outside_torch(self) -> int:
        free, total = torch.cuda.mem_get_info(self._device)
        return total - free - self._reserved()

    def _reserved(self) -> int:
        return torch.cuda.memory_reserved(self._device)
