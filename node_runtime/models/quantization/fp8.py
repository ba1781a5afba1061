"""FP8 (e4m3) weights, with a scale for each output channel or block. Most forms quantise activations too."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay_proto.errors import StartupError
from node_runtime.models.base import Linear
from node_runtime.models.checkpoint import SafetensorsCheckpoint
from node_runtime.models.quantization import schemes
from node_runtime.models.quantization.packed import (
    MIN_AMAX,
    PackedMethod,
    PackedWeight,
    in_groups,
    regroup,
    row_pieces,
    scale_groups,
    widening_linear,
)
from node_runtime.models.shard import MatrixPart, as_slice

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0

# float16 has an exponent bias of 15, and e4m3 of 7.
_WIDENING_LOSS = 2.0**8
# Dummy weights keep activations near 1.
_DUMMY_INPUT_SCALE = 1 / 8


class Fp8Tensor(NamedTuple):
    """A matrix whose rows are `values` times `scales`. A row is a token, or a weight's output channel."""

    values: Tensor
    scales: Tensor  # float32


class StaticFp8Weight(NamedTuple):
    weight: Fp8Tensor
    # float32 [1]: the scale of every token. It is the largest of all fused matrices and stacked experts.
    input_scale: Tensor


@dataclasses.dataclass(frozen=True)
class BlockFp8Weight(PackedWeight):
    """`scales` has a float32 for each block of `block` rows and columns. The last blocks may be partial."""

    block: tuple[int, int]
    power_of_two: bool = False  # whether the activations' scales are rounded up to one

    per_byte: ClassVar[int] = 1

    @classmethod
    def quantize(
        cls, matrix: Tensor, block: tuple[int, int] = schemes.FP8_BLOCK.block, power_of_two: bool = False
    ) -> BlockFp8Weight:
        (height, width), (outputs, inputs) = block, matrix.shape[-2:]
        groups = in_groups(matrix.float(), width)
        scales = _scales_for(
            in_groups(groups.abs().amax(-1).mT, height).amax(-1).mT, power_of_two
        ).contiguous()
        inverses = scales.reciprocal().repeat_interleave(height, -2)[..., :outputs, :, None]
        return cls((groups * inverses).flatten(-2)[..., :inputs].to(FP8), scales, block, power_of_two)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        (height, width), scales = self.block, self.scales * _WIDENING_LOSS
        if height > 1:
            scales = scales.repeat_interleave(height, -2)[..., : self.shape[0], :]
        return scale_groups(_widened(self.values), scales, width).to(dtype)

    def rows(self, some: slice) -> BlockFp8Weight:
        blocks = torch.arange(*some.indices(self.shape[0]), device=self.scales.device) // self.block[0]
        return BlockFp8Weight(self.values[some], self.scales[blocks], (1, self.block[1]), self.power_of_two)

    def columns(self, own: range) -> BlockFp8Weight:
        """If a rank's share of a block begins or ends inside it, narrower blocks repeat its scale."""
        height, width = self.block
        if self.scales.shape[-1] == 1:
            finer, scales = (width if len(own) == self.shape[1] else len(own)), self.scales
        else:
            finer = math.gcd(width, own.start)
            scales = regroup(self.scales, width, own, finer)
        return BlockFp8Weight(self.values[:, as_slice(own)], scales, (height, finer), self.power_of_two)


def exponent_above(numbers: Tensor) -> Tensor:
    """The biased exponent, as int32, of the least power of two that is at least each float32."""
    return (numbers.view(torch.int32) + 0x7FFFFF) >> 23


def _scales_for(largest: Tensor, power_of_two: bool = False) -> Tensor:
    scales = largest.clamp(min=MIN_AMAX).mul_(1 / FP8_MAX)
    return (exponent_above(scales) << 23).view(torch.float32) if power_of_two else scales


def quantize(rows: Tensor) -> Fp8Tensor:
    """Each row's largest magnitude becomes FP8_MAX."""
    exact = rows.float()
    scales = _scales_for(exact.abs().amax(-1))
    return Fp8Tensor((exact * scales.reciprocal()[:, None]).to(FP8), scales)


def fp8_linear(weight: Fp8Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
    """The GEMM for a device without FP8 instructions: it widens both sides to float32."""
    return _multiply(quantize(states), weight, bias).to(states.dtype)


def static_fp8_linear(weight: StaticFp8Weight, bias: Tensor | None, states: Tensor) -> Tensor:
    values = (states.float() / weight.input_scale).clamp_(-FP8_MAX, FP8_MAX).to(FP8)
    return _multiply(Fp8Tensor(values, weight.input_scale), weight.weight, bias).to(states.dtype)


def block_fp8_linear(weight: BlockFp8Weight, bias: Tensor | None, states: Tensor) -> Tensor:
    """Each token has a scale for each run of features that a block of the weight spans."""
    groups = in_groups(states.float(), weight.block[1])
    scales = _scales_for(groups.abs().amax(-1, keepdim=True), weight.power_of_two)
    rounded = (groups / scales).to(FP8).float().mul_(scales).flatten(1)[:, : states.shape[1]]
    return widening_linear(weight, bias, rounded).to(states.dtype)


def _multiply(states: Fp8Tensor, weight: Fp8Tensor, bias: Tensor | None) -> Tensor:
    tokens, (outputs, inputs) = states.values.float(), weight.values.shape
    pieces = (weight.values[as_slice(rows)] for rows in row_pieces(range(outputs), inputs, tokens.device))
    result = torch.cat([functional.linear(tokens, _widened(piece)) for piece in pieces], 1)
    result.mul_(states.scales[:, None] * _WIDENING_LOSS).mul_(weight.scales)
    return result if bias is None else result.add_(bias)


def _widened(values: Tensor) -> Tensor:
    """Finite values divided by _WIDENING_LOSS. Moving the bits is much faster than torch's conversion."""
    bits = values.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float()


def saved_scales(checkpoint: SafetensorsCheckpoint, name: str, count: int) -> Tensor:
    """Reads `count` float32 scales from a tensor that has either as many or one."""
    stored = checkpoint.stored(name)
    if stored.numel() != 1 and not stored.numel() == len(stored) == count:
        raise StartupError(f"{name} has the shape {list(stored.shape)}, but must hold 1 or {count} scales.")
    scales = stored.float().flatten()
    if not stored.is_floating_point() or not (scales.isfinite() & (scales >= 0)).all():
        raise StartupError(f"{name} holds no valid scales. Download the model again.")
    return scales.expand(count)


class Fp8WeightsMethod(PackedMethod[BlockFp8Weight]):
    """Activations stay in the model's dtype."""

    name = schemes.FP8_WEIGHTS.format

    def weight_bytes(self, parts: Sequence[MatrixPart]) -> int:
        return sum(len(part.rows) * len(part.columns) for part in parts)

    def quantize(self, matrix: Tensor) -> BlockFp8Weight:
        height, width = self.scheme.block
        return BlockFp8Weight.quantize(matrix, (height, width or matrix.shape[1]), self.scheme.power_of_two)

    def finish(self, weight: BlockFp8Weight, parts: Sequence[MatrixPart], experts: int = 0) -> object:
        """Blocks get the greatest height at which each lies within one of the checkpoint's."""
        own = [part.rows for part in parts[: len(parts) // (experts or 1)]]
        edges = [*(rows.start for rows in own), *map(len, own[:-1])]
        height = math.gcd(self.scheme.block[0], *edges) if own[0].step == 1 else 1
        scales = weight.scales[..., ::height, :].contiguous()
        return dataclasses.replace(weight, scales=scales, block=(height, weight.block[1]))


class BlockFp8Method(Fp8WeightsMethod):
    name = schemes.FP8_BLOCK.format

    def torch_linear(self, weight: BlockFp8Weight, bias: Tensor | None) -> Linear:
        return functools.partial(block_fp8_linear, weight, bias)


class Fp8Method(Fp8WeightsMethod):
    """A scale for each output channel, which repeats a tensor's, and one for each token."""

    name = schemes.FP8_DYNAMIC.format

    def finish(self, weight: BlockFp8Weight, parts: Sequence[MatrixPart], experts: int = 0) -> Fp8Tensor:
        return Fp8Tensor(weight.values, weight.scales[..., 0])

    def unbind(self, stacked: Fp8Tensor) -> Iterable[Fp8Tensor]:
        return (Fp8Tensor(*each) for each in zip(*stacked, strict=True))

    def torch_linear(self, weight: Fp8Tensor, bias: Tensor | None) -> Linear:
        return functools.partial(fp8_linear, weight, bias)


class StaticFp8Method(Fp8WeightsMethod):
    """As Fp8Method, but all tokens have the scale that the checkpoint's calibration found."""

    name = schemes.FP8_STATIC.format

    def finish(
        self, weight: BlockFp8Weight, parts: Sequence[MatrixPart], experts: int = 0
    ) -> StaticFp8Weight:
        scale = max(map(self.saved.input_scale, parts)) if self.saved else _DUMMY_INPUT_SCALE
        input_scale = torch.full((1,), max(scale, MIN_AMAX), dtype=torch.float32, device=self.device)
        return StaticFp8Weight(Fp8Tensor(weight.values, weight.scales[..., 0]), input_scale)

    def unbind(self, stacked: StaticFp8Weight) -> Iterable[StaticFp8Weight]:
        return (stacked._replace(weight=Fp8Tensor(*each)) for each in zip(*stacked.weight, strict=True))

    def torch_linear(self, weight: StaticFp8Weight, bias: Tensor | None) -> Linear:
        return functools.partial(static_fp8_linear, weight, bias)
