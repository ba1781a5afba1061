"""Every weight format in the one form that the GEMM kernels take.

4-bit values stay in their row, but each run of 64 is reordered for the tensor cores. Their thread t holds the
inputs 2t and 2t + 1 of every eight, so it gets two words side by side: input 32j + 8p + 2t + e goes to nibble
p + 4e of word 2t + j. One shift and one mask then yield a pair.

Both FP4 formats get the same kind of scale: a byte with five bits of exponent and three of mantissa, relative
to the row's largest. That is exact for all but scales under 2**-30 of it, and it unpacks in one instruction.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from node_runtime.models.quantization.fp4 import Mxfp4Weight, Nvfp4Weight
from node_runtime.models.quantization.fp8 import FP8, BlockFp8Weight, Fp8Tensor, StaticFp8Weight
from node_runtime.models.quantization.int4 import Int4Weight
from node_runtime.platforms.cuda.fp8_quantize import PER_TOKEN, InputScheme
from node_runtime.platforms.cuda.gemm_tile import RUN, SMALLEST_FP8_DOT
from node_runtime.platforms.cuda.pdl import is_hopper

_RUN_BYTES = RUN.value // 2
# A weight is repacked so many bytes at a time, which bounds the memory that loading takes.
_PIECE_BYTES = 4 << 20


class GemmWeight(NamedTuple):
    """One argument of a kernel. A stack of matrices has the rows of them all."""

    data: Tensor  # [row, input], or int32 [row, word] in 4 bits
    scales: Tensor | None  # [row // block_rows, input // group]; in 4 bits its rows are whole words
    zeros: Tensor | None  # int16, like `scales`; None stands for 8
    row_scales: Tensor | None  # float32 [row]
    kind: tl.constexpr  # "plain", "fp8", "fp4" or "int4"
    inputs: tl.constexpr
    group: tl.constexpr  # 0 without `scales`; a power of two in 4 bits
    block_rows: tl.constexpr
    on_hopper: tl.constexpr


def _gemm_weight(
    kind: str,
    values: Tensor,
    inputs: int,
    *,
    scales: Tensor | None = None,
    zeros: Tensor | None = None,
    row_scales: Tensor | None = None,
    group: int = 0,
    block_rows: int = 1,
) -> GemmWeight:
    constants = map(tl.constexpr, (kind, inputs, group, block_rows, is_hopper(values.device)))
    return GemmWeight(values, scales, zeros, row_scales, *constants)


@functools.singledispatch
def repack(weight: Any) -> GemmWeight:
    """Takes over a matrix, or a stack of them, and may reorder its bytes."""
    return _gemm_weight("plain", weight.flatten(0, -2), weight.shape[-1])


@repack.register
def _repack_fp8(weight: Fp8Tensor) -> GemmWeight:
    values, scales = weight
    return _gemm_weight("fp8", values.flatten(0, -2), values.shape[-1], row_scales=scales.flatten())


@repack.register
def _repack_static_fp8(weight: StaticFp8Weight) -> GemmWeight:
    return _repack_fp8(weight.weight)


@repack.register
def _repack_block_fp8(weight: BlockFp8Weight) -> GemmWeight:
    (outputs, inputs), block_rows, scales = weight.shape, weight.block[0], weight.scales
    group = _kernel_group(weight.block[1], inputs)
    if block_rows == 1 and group >= inputs:
        return _repack_fp8(Fp8Tensor(weight.values, scales))
    if weight.values.ndim > 2 and outputs % block_rows:  # a block must not reach into the next matrix
        rows = math.gcd(outputs, block_rows)
        scales, block_rows = scales.repeat_interleave(block_rows // rows, -2)[:, : outputs // rows], rows
    scales = scales.flatten(0, -2).contiguous()
    return _gemm_weight(
        "fp8", weight.values.flatten(0, -2), inputs, scales=scales, group=group, block_rows=block_rows
    )


@repack.register
def _repack_int4(weight: Int4Weight) -> GemmWeight:
    inputs = 2 * weight.values.shape[-1]
    group = _kernel_group(weight.group, inputs)
    group &= -group  # the largest power of two that divides it

    def regrouped(table: Tensor) -> Tensor:
        if group < weight.group < inputs:
            table = table.repeat_interleave(weight.group // group, -1)[..., : -(-inputs // group)]
        return _padded(table.flatten(0, -2), 4)

    zeros = None if weight.zeros is None else regrouped(weight.zeros.short())
    words = _reordered(weight.values)
    return _gemm_weight("int4", words, inputs, scales=regrouped(weight.scales), zeros=zeros, group=group)


@repack.register
def _repack_mxfp4(weight: Mxfp4Weight) -> GemmWeight:
    return _repack_fp4(
        weight.values, weight.scales, 32, lambda codes: (codes.int() << 23).view(torch.float32)
    )


@repack.register
def _repack_nvfp4(weight: Nvfp4Weight) -> GemmWeight:
    whole = _repack_fp4(weight.values, weight.scales, 16, lambda codes: codes.view(FP8).float())
    assert whole.row_scales is not None
    return whole._replace(row_scales=whole.row_scales * weight.row_scales.flatten())


def _repack_fp4(values: Tensor, scales: Tensor, group: int, decode: Callable[[Tensor], Tensor]) -> GemmWeight:
    scales = scales.flatten(0, -2)
    row_scales = scales.new_empty(len(scales), dtype=torch.float32)
    step = max(1, _PIECE_BYTES // scales.shape[1])
    for piece, piece_scales in zip(scales.split(step), row_scales.split(step), strict=True):
        bits = decode(piece).view(torch.int32)
        largest = bits.amax(1, keepdim=True) & 0x7F800000
        piece.copy_((((bits - largest) >> 20) + (30 << 3)).clamp_(min=0))
        # The kernel's product of a value and its scale is twice too large.
        piece_scales.copy_(largest.view(torch.float32).flatten() / 2)
    inputs, words = 2 * values.shape[-1], _reordered(values)
    return _gemm_weight("fp4", words, inputs, scales=_padded(scales, 4), row_scales=row_scales, group=group)


def _kernel_group(group: int, inputs: int) -> int:
    """A group that spans the row is rounded up to a power of two that tensor cores take."""
    return group if group < inputs else max(1 << (inputs - 1).bit_length(), SMALLEST_FP8_DOT.value)


def _reordered(values: Tensor) -> Tensor:
    values = _padded(values.flatten(0, -2), _RUN_BYTES)
    for piece in values.view(-1, _RUN_BYTES).split(_PIECE_BYTES // _RUN_BYTES):
        # [run, j, p // 2, p % 2, t, e] becomes [p % 2, run, t, j, e, p // 2].
        nibbles = torch.stack([piece & 15, piece >> 4], -1).view(-1, 2, 2, 2, 4, 2).permute(3, 0, 4, 1, 5, 2)
        piece.view(nibbles.shape[1:]).copy_(nibbles[0] | nibbles[1] << 4)
    return values.view(torch.int32)


def _padded(table: Tensor, unit_bytes: int) -> Tensor:
    missing = -table.shape[1] % (unit_bytes // table.itemsize)
    return functional.pad(table, (0, missing)) if missing else table.contiguous()


def input_scheme(weight: object) -> InputScheme | None:
    """How the GEMM's input is quantised: not at all for 4 bits, or for blocks too narrow for a product."""
    if isinstance(weight, Fp8Tensor):
        return PER_TOKEN
    if isinstance(weight, StaticFp8Weight):
        return InputScheme(static_scale=weight.input_scale)
    if isinstance(weight, BlockFp8Weight):
        group = _kernel_group(weight.block[1], weight.shape[1])
        if weight.block[0] == 1 and group >= weight.shape[1]:
            return InputScheme(power_of_two=weight.power_of_two)
        if not _is_odd(group):
            return InputScheme(group, weight.power_of_two)
    return None


def has_odd_blocks(weight: GemmWeight) -> bool:
    """Such FP8 blocks need a scale for each weight of a tile, which few tiles have the shared memory for."""
    return weight.kind == "fp8" and weight.scales is not None and _is_odd(weight.group.value)


def _is_odd(group: int) -> bool:
    return group < SMALLEST_FP8_DOT.value or group.bit_count() > 1
