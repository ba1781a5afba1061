"""RMS norms, alone and fused with the additions around them. One program takes one row."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from node_runtime.models.base import AllReduce
from node_runtime.models.kernels import OutputNorms
from node_runtime.platforms.cuda.pdl import pdl_options, pdl_wait


def _row_options(rows: Tensor, size: int) -> dict[str, int]:
    tile = triton.next_power_of_2(size)
    return {"TILE": tile, "num_warps": 8 if tile > 1024 else 4, **pdl_options(rows)}


@triton.jit
def _load_row(row: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    features = tl.arange(0, TILE)
    return tl.load(row + features, features < SIZE, 0.0).to(tl.float32)


@triton.jit
def _store_row(row: tl.tensor, numbers: tl.tensor, SIZE: tl.constexpr) -> None:
    features = tl.arange(0, numbers.shape[0])
    tl.store(row + features, numbers, features < SIZE)


@triton.jit
def _normed(row: tl.tensor, EPSILON: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    return row * tl.rsqrt(tl.sum(row * row) / SIZE + EPSILON)


@triton.jit
def _add_norm_kernel(
    update: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    EPSILON: tl.constexpr,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    gains, states = _load_row(weight, SIZE, TILE), _load_row(residual + row * STRIDE, SIZE, TILE)
    if update is not None:
        added = (states + _load_row(update + row * SIZE, SIZE, TILE)).to(residual.dtype.element_ty)
        _store_row(residual + row * STRIDE, added, SIZE)
        states = added.to(tl.float32)
    _store_row(output + row * SIZE, _normed(states, EPSILON, SIZE) * gains, SIZE)


def add_norm(update: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    tokens, size = residual.shape
    output = residual.new_empty(tokens, size) if update is None else update
    _add_norm_kernel[(tokens,)](
        update, residual, weight, output, epsilon, residual.stride(0), size, **_row_options(residual, size)
    )
    return output


def norm(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return add_norm(None, states.flatten(0, -2), weight, epsilon).view(states.shape)


@triton.jit
def _norm_add_kernel(
    updates: tl.tuple,
    residual: tl.tensor,
    term_weights: tl.tuple,
    weight: tl.tensor,
    factor: tl.tensor,
    next_weights: tl.tuple,
    outputs: tl.tuple,
    EPSILON: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    start = tl.program_id(0).to(tl.int64) * SIZE
    gains, states = _load_row(weight, SIZE, TILE), _load_row(residual + start, SIZE, TILE)
    if len(term_weights) == 0:
        update = _load_row(updates[0] + start, SIZE, TILE)
    else:
        update = tl.zeros([TILE], tl.float32)
        for index in tl.static_range(len(term_weights)):
            term, term_gains = (
                _load_row(updates[index] + start, SIZE, TILE),
                _load_row(term_weights[index], SIZE, TILE),
            )
            update += _normed(term, EPSILON, SIZE) * term_gains
    states += _normed(update, EPSILON, SIZE) * gains
    if factor is not None:
        states *= tl.load(factor).to(tl.float32)
    rounded = states.to(residual.dtype.element_ty)
    _store_row(residual + start, rounded, SIZE)
    normed = _normed(rounded.to(tl.float32), EPSILON, SIZE)
    for index in tl.static_range(len(next_weights)):
        _store_row(outputs[index] + start, normed * _load_row(next_weights[index], SIZE, TILE), SIZE)


def norm_add(updates: Sequence[Tensor], residual: Tensor, norms: OutputNorms) -> Sequence[Tensor]:
    tokens, size = residual.shape
    outputs = tuple(torch.empty_like(residual) for _ in norms.next_weights)
    _norm_add_kernel[(tokens,)](
        tuple(updates), residual, norms.term_weights, norms.weight, norms.factor, norms.next_weights, outputs,
        norms.epsilon, size, **_row_options(residual, size),
    )  # fmt: skip
    return outputs


@triton.jit
def _norm_runs_kernel(
    states: tl.tensor,
    weights: tl.tuple,
    squares: tl.tensor,
    EPSILON: tl.constexpr,
    RANKS: tl.constexpr,
    STRIDE: tl.constexpr,
    SIZES: tl.constexpr,
    MEASURES: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With several ranks, a first launch only MEASURES each run's mean square, and a second one norms."""
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    start = states + token * STRIDE
    for index in tl.static_range(len(weights)):
        if tl.program_id(1) == index:
            run = _load_row(start, SIZES[index], TILE)
            square = tl.sum(run * run) / SIZES[index]
            if MEASURES:
                tl.store(squares + token * len(weights) + index, square)
            else:
                if squares is not None:
                    square = tl.load(squares + token * len(weights) + index) / RANKS
                gains = _load_row(weights[index], SIZES[index], TILE)
                _store_row(start, run * tl.rsqrt(square + EPSILON) * gains, SIZES[index])
        start += SIZES[index]


def norm_runs(
    states: Tensor, weights: Sequence[Tensor], epsilon: float, all_reduce: AllReduce | None, ranks: int
) -> None:
    sizes, grid = tuple(map(len, weights)), (len(states), len(weights))
    constants, options = (epsilon, ranks, states.stride(0), sizes), _row_options(states, max(sizes))
    squares = None
    if all_reduce:
        squares = states.new_empty(grid, dtype=torch.float32)
        _norm_runs_kernel[grid](states, tuple(weights), squares, *constants, MEASURES=True, **options)
        all_reduce(squares)
    _norm_runs_kernel[grid](states, tuple(weights), squares, *constants, MEASURES=False, **options)
