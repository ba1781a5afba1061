"""Safetensors files in which some matrices are FP8 numbers, each beside its scales."""

from __future__ import annotations

import torch

from kvrelay_proto.errors import StartupError
from node_runtime.models.checkpoint import Index, SafetensorsCheckpoint
from node_runtime.models.fp8 import FP8, Fp8Tensor, row_pieces
from node_runtime.models.fp8_schemes import unsupported_scheme

# Both multiply the numbers, whatever the second's name suggests.
_SCALE_SUFFIXES = ("_scale", "_scale_inv")


class Fp8Checkpoint(SafetensorsCheckpoint):
    def holds_fp8(self, name: str) -> bool:
        return name in self and self.stored(name).dtype == FP8

    def read_into(self, target: torch.Tensor, name: str, shape: tuple[int, ...], part: Index) -> None:
        """Widens an FP8 matrix, for a product that is not done in FP8."""
        if not self.holds_fp8(name):
            super().read_into(target, name, shape, part)
            return
        whole = self.scaled(name, shape)
        numbers, scales = whole.numbers[part], whole.scales[part[0], None]
        for rows in row_pieces(range(len(numbers)), numbers.shape[1]):
            target[rows].copy_(numbers[rows].float().mul_(scales[rows]))

    def scaled(self, name: str, shape: tuple[int, ...]) -> Fp8Tensor:
        """A whole matrix as it lies in its file. A scale for the tensor is repeated for each channel."""
        numbers = self.stored(name)
        if numbers.shape != shape or len(shape) != 2:
            raise StartupError(
                f"{name} in {self._folder} is FP8 of the shape {list(numbers.shape)}, "
                f"but config.json calls for {list(shape)}, and only matrices may be FP8."
            )
        scale_name = next((name + suffix for suffix in _SCALE_SUFFIXES if name + suffix in self), None)
        if scale_name is None:
            raise StartupError(f"the weights in {self._folder} lack {name}_scale. Download them again.")
        return Fp8Tensor(numbers, saved_scales(self, scale_name, len(numbers)))


def saved_scales(checkpoint: SafetensorsCheckpoint, name: str, count: int) -> torch.Tensor:
    """`count` float32 scales, from as many or from one."""
    stored = checkpoint.stored(name)
    if stored.numel() != 1 and not stored.numel() == len(stored) == count:
        raise unsupported_scheme(f"block-scaled FP8 ({name} has the shape {list(stored.shape)})")
    scales = stored.float().flatten()
    if not stored.is_floating_point() or not (scales.isfinite() & (scales >= 0)).all():
        raise StartupError(f"{name} holds no valid scales. Download the model again.")
    return scales.expand(count)
