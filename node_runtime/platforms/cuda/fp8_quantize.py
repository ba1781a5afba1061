"""Kernels that quantise a GEMM's input to FP8, alone or fused with a norm or SiLU.

The result's scales are [token], or [token, group] if the scheme has groups.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from node_runtime.models.quantization import fp8
from node_runtime.models.quantization.fp8 import FP8, Fp8Tensor
from node_runtime.platforms.cuda.pdl import pdl_options, pdl_wait

_FP8_MAX = tl.constexpr(fp8.FP8_MAX)
_INVERSE_FP8_MAX = tl.constexpr(1 / fp8.FP8_MAX)
_MIN_AMAX = tl.constexpr(fp8.MIN_AMAX)
_FEATURES_A_WARP = 512
_MOST_WARPS = 16
# A program takes so many features of a token, where no scale or norm needs the whole row.
_PART_FEATURES = 1024


class InputScheme(NamedTuple):
    """How a format scales its activations. By default, each token's largest magnitude becomes FP8_MAX."""

    group: int = 0  # if it is set, each run of so many features has a scale; a power of two
    power_of_two: bool = False  # whether scales are rounded up to one
    static_scale: Tensor | None = None  # float32 [1], the scale of every token
    group_major: bool = False  # whether the scales lie in memory as [group, token], which cuBLAS needs


PER_TOKEN = InputScheme()


@triton.jit
def quantize_groups(
    tile: tl.tensor, GROUP: tl.constexpr, POWER_OF_TWO: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Takes float32 [token, feature]. Returns it in FP8, and the scales as [token, group]."""
    groups = tl.reshape(tile, [tile.shape[0], tile.shape[1] // GROUP, GROUP])
    scales = tl.maximum(tl.max(tl.abs(groups), 2), _MIN_AMAX) * _INVERSE_FP8_MAX
    if POWER_OF_TWO:
        # Any bit of the mantissa carries into the exponent.
        scales = ((scales.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    quantized = (groups * tl.div_rn(1.0, scales)[:, :, None]).to(tl.float8e4nv)
    return tl.reshape(quantized, tile.shape), scales


@triton.jit
def _own_features(TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's token, and its features as [1, feature]."""
    return tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]


@triton.jit
def _store_quantized(row: tl.tensor, target: tl.tuple, SIZE: tl.constexpr, TILE: tl.constexpr) -> None:
    token, features = _own_features(TILE)
    if target.static_scale is not None:
        scale = tl.load(target.static_scale)
        quantized = tl.clamp(row * tl.div_rn(1.0, scale), -_FP8_MAX, _FP8_MAX).to(tl.float8e4nv)
        tl.store(target.scales + token, scale, tl.program_id(1) == 0)
    else:
        quantized, scales = quantize_groups(row, target.group, target.power_of_two)
        count: tl.constexpr = (SIZE + target.group - 1) // target.group
        _, groups = _own_features(TILE // target.group)
        places = groups * tl.num_programs(0) + token if target.group_major else token * count + groups
        tl.store(target.scales + places, scales, groups < count)
    tl.store(target.data + token * SIZE + features, quantized, features < SIZE)


@triton.jit
def _quantize_kernel(
    states: tl.tensor, target: tl.tuple, SIZE: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr
) -> None:
    pdl_wait(PDL)
    token, features = _own_features(TILE)
    row = tl.load(states + token * SIZE + features, features < SIZE, 0.0)
    _store_quantized(row.to(tl.float32), target, SIZE, TILE)


@triton.jit
def _add_norm_kernel(
    update: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    unquantized: tl.tensor,
    EPSILON: tl.constexpr,
    target: tl.tuple,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, features = _own_features(TILE)
    places, inside = token * SIZE + features, features < SIZE
    gains = tl.load(weight + features, inside, 0.0)
    pdl_wait(PDL)
    states = tl.load(residual + places, inside, 0.0)
    if update is not None:
        added = tl.load(update + places, inside, 0.0).to(tl.float32)
        states = (states.to(tl.float32) + added).to(states.dtype)
        tl.store(residual + places, states, inside)
    exact = states.to(tl.float32)
    normed = exact * tl.rsqrt(tl.sum(exact * exact) / SIZE + EPSILON) * gains.to(tl.float32)
    if unquantized is not None:
        tl.store(unquantized + places, normed, inside)
    _store_quantized(normed, target, SIZE, TILE)


@triton.jit
def _gated_silu_kernel(
    gate_and_up: tl.tensor, target: tl.tuple, SIZE: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr
) -> None:
    pdl_wait(PDL)
    token, features = _own_features(TILE)
    gates = gate_and_up + token * 2 * SIZE + features
    gate = tl.load(gates, features < SIZE, 0.0).to(tl.float32)
    up = tl.load(gates + SIZE, features < SIZE, 0.0).to(tl.float32)
    _store_quantized(gate / (1 + tl.exp(-gate)) * up, target, SIZE, TILE)


class _Target(NamedTuple):
    """The result and its scheme, as one argument of a kernel."""

    data: Tensor
    scales: Tensor
    static_scale: Tensor | None
    group: tl.constexpr
    power_of_two: tl.constexpr
    group_major: tl.constexpr


def quantize(states: Tensor, scheme: InputScheme = PER_TOKEN) -> Fp8Tensor:
    return _launch(_quantize_kernel, scheme, *states.shape, states.contiguous())


def add_norm(
    update: Tensor | None,
    residual: Tensor,
    weight: Tensor,
    epsilon: float,
    scheme: InputScheme = PER_TOKEN,
    unquantized: Tensor | None = None,
) -> Fp8Tensor:
    return _launch(_add_norm_kernel, scheme, *residual.shape, update, residual, weight, unquantized, epsilon)


def gated_silu(gate_and_up: Tensor, scheme: InputScheme = PER_TOKEN) -> Fp8Tensor:
    return _launch(_gated_silu_kernel, scheme, len(gate_and_up), gate_and_up.shape[1] // 2, gate_and_up)


def _launch(kernel: Any, scheme: InputScheme, tokens: int, size: int, *inputs: Any) -> Fp8Tensor:
    like = next(each for each in inputs if each is not None)
    tile = max(1 << (size - 1).bit_length(), scheme.group)
    if kernel is not _add_norm_kernel and (scheme.group or scheme.static_scale is not None):
        tile = min(tile, max(_PART_FEATURES, scheme.group))
    if not scheme.group:
        scales = like.new_empty(tokens, dtype=torch.float32)
    elif scheme.group_major:
        scales = like.new_empty(-(-size // scheme.group), tokens, dtype=torch.float32).t()
    else:
        scales = like.new_empty(tokens, -(-size // scheme.group), dtype=torch.float32)
    result = Fp8Tensor(like.new_empty(tokens, size, dtype=FP8), scales)
    constants = map(tl.constexpr, (scheme.group or tile, scheme.power_of_two, scheme.group_major))
    kernel[(tokens, -(-size // tile))](
        *inputs,
        _Target(*result, scheme.static_scale, *constants),
        size,
        tile,
        num_warps=max(1, min(tile // _FEATURES_A_WARP, _MOST_WARPS)),
        **pdl_options(like),
    )
    return result
