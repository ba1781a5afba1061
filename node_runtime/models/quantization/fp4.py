"""4-bit floats (e2m1) with a one-byte scale for each short run of inputs. Activations are not quantised.

They need no 8-bit float dtype, which an NPU lacks: the scales are kept as bytes, and decoded by a table.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from node_runtime.models.quantization import schemes
from node_runtime.models.quantization.fp8 import FP8, FP8_MAX, exponent_above
from node_runtime.models.quantization.packed import (
    MIN_AMAX,
    PackedMethod,
    PackedWeight,
    in_groups,
    pack_nibbles,
    scale_groups,
)
from node_runtime.models.shard import MatrixPart

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FP4_MAX = _MAGNITUDES[-1]

_Fp4 = TypeVar("_Fp4", bound="_Fp4Weight")


@dataclasses.dataclass(frozen=True)
class _Fp4Weight(PackedWeight):
    """`values` and `scales` are uint8."""

    group: ClassVar[int]

    def columns(self: _Fp4, own: range) -> _Fp4:
        values = self.values[:, own.start // 2 : own.stop // 2]
        scales = self.scales[:, own.start // self.group : own.stop // self.group]
        return dataclasses.replace(self, values=values, scales=scales)

    def _scaled(self, scales: Tensor) -> Tensor:
        numbers = functional.embedding(self.values.int(), _pairs(self.values.device)).flatten(-2)
        return scale_groups(numbers, scales, self.group)


@dataclasses.dataclass(frozen=True)
class Mxfp4Weight(_Fp4Weight):
    """A scale is an exponent of two, biased by 127."""

    group: ClassVar[int] = schemes.MXFP4.block[1]

    @classmethod
    def quantize(cls, matrix: Tensor) -> Mxfp4Weight:
        groups = in_groups(matrix.float(), cls.group)
        scales = exponent_above(groups.abs().amax(-1).clamp_(min=MIN_AMAX) / FP4_MAX).to(torch.uint8)
        return cls(_nearest(groups / _decoded(scales, torch.float8_e8m0fnu)[..., None]), scales)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._scaled(_decoded(self.scales, torch.float8_e8m0fnu)).to(dtype)


@dataclasses.dataclass(frozen=True)
class Nvfp4Weight(_Fp4Weight):
    """A scale has the bits of an e4m3, and is multiplied by its row's."""

    row_scales: Tensor  # float32. A checkpoint has one for each matrix, and fused matrices keep their own.

    group: ClassVar[int] = schemes.NVFP4.block[1]

    @classmethod
    def quantize(cls, matrix: Tensor) -> Nvfp4Weight:
        groups = in_groups(matrix.float(), cls.group)
        wanted = groups.abs().amax(-1).clamp_(min=MIN_AMAX) / FP4_MAX
        row_scales = wanted.amax(-1) / FP8_MAX
        # Rounds float32's bits to a normal e4m3's, whose exponent's bias is less by 120.
        bits = (wanted / row_scales[..., None]).view(torch.int32)
        scales = (((bits + (1 << 19)) >> 20) - (120 << 3)).clamp_(1 << 3, 126).to(torch.uint8)
        steps = _decoded(scales, FP8) * row_scales[..., None]
        return cls(_nearest(groups / steps[..., None]), scales, row_scales)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._scaled(_decoded(self.scales, FP8) * self.row_scales[..., None]).to(dtype)


def _nearest(groups: Tensor) -> Tensor:
    """Packs the nearest e2m1 numbers. Their codes are linear in them up to 2, up to 4, and up to 6."""
    size = groups.abs()
    codes = torch.minimum(torch.minimum(size * 2, size + 2), size / 2 + 4).round_().clamp_(max=7)
    return pack_nibbles((codes.to(torch.uint8) | ((groups < 0).to(torch.uint8) << 3)).flatten(-2))


def _decoded(scales: Tensor, dtype: torch.dtype) -> Tensor:
    return functional.embedding(scales.int(), _floats(dtype, scales.device))[..., 0]


@functools.cache
def _floats(dtype: torch.dtype, device: torch.device) -> Tensor:
    """[byte, 1]: what each byte means in an 8-bit float dtype."""
    return torch.arange(256, dtype=torch.uint8).view(dtype).float()[:, None].to(device)


@functools.cache
def _pairs(device: torch.device) -> Tensor:
    """[byte, 2]: the two numbers in each byte."""
    numbers = [*_MAGNITUDES, *(-each for each in _MAGNITUDES)]
    return torch.tensor([(low, high) for high in numbers for low in numbers], dtype=torch.float32).to(device)


class _Fp4Method(PackedMethod[_Fp4]):
    @property
    def column_multiple(self) -> int:
        return self.scheme.block[1]

    def weight_bytes(self, parts: Sequence[MatrixPart]) -> int:
        numbers = sum(len(part.rows) * len(part.columns) for part in parts)
        return numbers // 2 + numbers // self.scheme.block[1]


class Mxfp4Method(_Fp4Method[Mxfp4Weight]):
    name = schemes.MXFP4.format

    def quantize(self, matrix: Tensor) -> Mxfp4Weight:
        return Mxfp4Weight.quantize(matrix)


class Nvfp4Method(_Fp4Method[Nvfp4Weight]):
    name = schemes.NVFP4.format

    def quantize(self, matrix: Tensor) -> Nvfp4Weight:
        return Nvfp4Weight.quantize(matrix)
