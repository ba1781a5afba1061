"""Kernels that quantise a GEMM's input to FP8, alone or fused with a norm or SiLU. One program a token."""

import torch
import triton
import triton.language as tl

from node_runtime.models.quantization import fp8
from node_runtime.models.quantization.fp8 import FP8, Fp8Tensor
from node_runtime.platforms.cuda.pdl import pdl_options, pdl_wait

_INVERSE_FP8_MAX = tl.constexpr(1 / fp8.FP8_MAX)
_MIN_AMAX = tl.constexpr(fp8.MIN_AMAX)
_FEATURES_A_WARP = 512
_MOST_WARPS = 16


@triton.jit
def _store_quantized(
    row: tl.tensor, values: tl.tensor, scales: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr
) -> None:
    token, features = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    scale = tl.maximum(tl.max(tl.abs(row)), _MIN_AMAX) * _INVERSE_FP8_MAX
    tl.store(scales + token, scale)
    quantized = (row * tl.div_rn(1.0, scale)).to(tl.float8e4nv)
    tl.store(values + token * SIZE + features, quantized, features < SIZE)


@triton.jit
def _quantize_kernel(
    states: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    features = tl.arange(0, TILE)
    row = tl.load(states + tl.program_id(0).to(tl.int64) * SIZE + features, features < SIZE, 0.0)
    _store_quantized(row.to(tl.float32), values, scales, SIZE, TILE)


@triton.jit
def _add_norm_kernel(
    update: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    EPSILON: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    features = tl.arange(0, TILE)
    inside = features < SIZE
    places = tl.program_id(0).to(tl.int64) * SIZE + features
    gains = tl.load(weight + features, inside, 0.0).to(tl.float32)
    states = tl.load(residual + places, inside, 0.0)
    if update is not None:
        added = tl.load(update + places, inside, 0.0).to(tl.float32)
        states = (states.to(tl.float32) + added).to(states.dtype)
        tl.store(residual + places, states, inside)
    exact = states.to(tl.float32)
    normed = exact * tl.rsqrt(tl.sum(exact * exact) / SIZE + EPSILON) * gains
    _store_quantized(normed, values, scales, SIZE, TILE)


@triton.jit
def _gated_silu_kernel(
    gate_and_up: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    features = tl.arange(0, TILE)
    gates = gate_and_up + tl.program_id(0).to(tl.int64) * 2 * SIZE + features
    gate = tl.load(gates, features < SIZE, 0.0).to(tl.float32)
    up = tl.load(gates + SIZE, features < SIZE, 0.0).to(tl.float32)
    _store_quantized(gate / (1 + tl.exp(-gate)) * up, values, scales, SIZE, TILE)


def quantize(states: torch.Tensor) -> Fp8Tensor:
    result = _empty(*states.shape, device=states.device)
    _quantize_kernel[(len(states),)](states.contiguous(), *result, **_row_options(result))
    return result


def add_norm(
    update: torch.Tensor | None, residual: torch.Tensor, weight: torch.Tensor, epsilon: float
) -> Fp8Tensor:
    result = _empty(*residual.shape, device=residual.device)
    _add_norm_kernel[(len(residual),)](update, residual, weight, *result, epsilon, **_row_options(result))
    return result


def gated_silu(gate_and_up: torch.Tensor) -> Fp8Tensor:
    result = _empty(len(gate_and_up), gate_and_up.shape[1] // 2, device=gate_and_up.device)
    _gated_silu_kernel[(len(gate_and_up),)](gate_and_up, *result, **_row_options(result))
    return result


def _empty(*shape: int, device: torch.device) -> Fp8Tensor:
    values = torch.empty(shape, dtype=FP8, device=device)
    return Fp8Tensor(values, torch.empty(shape[0], dtype=torch.float32, device=device))


def _row_options(result: Fp8Tensor) -> dict[str, int]:
    size = result.values.shape[1]
    tile = 1 << (size - 1).bit_length()
    warps = max(1, min(tile // _FEATURES_A_WARP, _MOST_WARPS))
    return {"SIZE": size, "TILE": tile, "num_warps": warps, **pdl_options(result.values)}
