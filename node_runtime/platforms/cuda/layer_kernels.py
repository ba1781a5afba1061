"""A layer's fused element-wise kernels.

Here and in the other kernels, all that varies between steps is in the grid or in device memory. An
integer argument would make Triton compile again for a value of 1 or a multiple of 16.
"""

import torch
import triton
import triton.language as tl

from node_runtime.models.base import AttentionLayer
from node_runtime.platforms.cuda.pdl import pdl_options, pdl_wait
from node_runtime.platforms.cuda.step_inputs import StepInputs

_SILU_TILE = 1024
_LARGEST_FP8 = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)


@triton.jit
def _add_norm_kernel(
    update: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    EPSILON: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    ADDS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    features = tl.arange(0, TILE)
    inside = features < SIZE
    places = tl.program_id(0).to(tl.int64) * SIZE + features
    gains = tl.load(weight + features, inside).to(tl.float32)
    states = tl.load(residual + places, inside, 0.0)
    if ADDS:
        states = (states.to(tl.float32) + tl.load(update + places, inside, 0.0).to(tl.float32)).to(
            states.dtype
        )
        tl.store(residual + places, states, inside)
    exact = states.to(tl.float32)
    scale = tl.rsqrt(tl.sum(exact * exact) / SIZE + EPSILON)
    tl.store(output + places, exact * scale * gains, inside)


def add_norm(
    update: torch.Tensor | None, residual: torch.Tensor, weight: torch.Tensor, epsilon: float
) -> torch.Tensor:
    tokens, size = residual.shape
    output = torch.empty_like(residual) if update is None else update
    tile = triton.next_power_of_2(size)
    _add_norm_kernel[(tokens,)](
        output,
        residual,
        weight,
        output,
        epsilon,
        size,
        tile,
        update is not None,
        num_warps=8 if tile > 1024 else 4,
        **pdl_options(residual),
    )
    return output


@triton.jit
def _gated_silu_kernel(
    gate_and_up: tl.tensor,
    output: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    tiles: tl.constexpr = (SIZE + TILE - 1) // TILE
    token = (tl.program_id(0) // tiles).to(tl.int64)
    features = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    inside = features < SIZE
    gate = tl.load(gate_and_up + token * 2 * SIZE + features, inside, 0.0).to(tl.float32)
    up = tl.load(gate_and_up + (token * 2 + 1) * SIZE + features, inside, 0.0).to(tl.float32)
    tl.store(output + token * SIZE + features, gate / (1 + tl.exp(-gate)) * up, inside)


def gated_silu(gate_and_up: torch.Tensor) -> torch.Tensor:
    tokens, size = gate_and_up.shape[0], gate_and_up.shape[1] // 2
    output = gate_and_up.new_empty(tokens, size)
    _gated_silu_kernel[(tokens * -(-size // _SILU_TILE),)](
        gate_and_up, output, size, _SILU_TILE, **pdl_options(output)
    )
    return output


@triton.jit
def _sigmoid_gate_kernel(
    states: tl.tensor,
    gate: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    ONE_GATE: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    token, features = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    places, inside = states + token * SIZE + features, features < SIZE
    if ONE_GATE:
        gates = tl.load(gate + token * GATE_STRIDE).to(tl.float32)
    else:
        gates = tl.load(gate + token * GATE_STRIDE + features, inside, 0.0).to(tl.float32)
    tl.store(places, tl.load(places, inside, 0.0).to(tl.float32) / (1 + tl.exp(-gates)), inside)


def sigmoid_gate(states: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    """`gate` may be a view, and may have one feature for all."""
    tokens, size = states.shape
    _sigmoid_gate_kernel[(tokens, -(-size // _SILU_TILE))](
        states, gate, gate.stride(0), gate.shape[1] == 1, size, _SILU_TILE, **pdl_options(states)
    )
    return states


@triton.jit
def _within_fp8(numbers: tl.tensor) -> tl.tensor:
    """NaN stays, so that sampling still reports it."""
    return tl.clamp(numbers, -_LARGEST_FP8, _LARGEST_FP8, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _rotate_and_store_kernel(
    qkv: tl.tensor,
    pages: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    rope_table: tl.tensor,
    qk_norm: tl.tensor,
    kv_scales: tl.tensor,
    EPSILON: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    HALF_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes one token's KV head: a tile of its query heads, then its key, then its value.

    Rope turns each of a head's first PAIRS features with the one that is PAIRS further on.
    """
    pdl_wait(PDL)
    token, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    half: tl.constexpr = HEAD_DIM // 2
    members, dims = tl.arange(0, HEAD_TILE)[:, None], tl.arange(0, HALF_TILE)[None, :]
    is_query, is_value = members < GROUP, members == GROUP + 1
    inside = (members < GROUP + 2) & (dims < half)
    heads = tl.where(is_query, kv_head * GROUP + members, members * KV_HEADS + kv_head)
    if half == PAIRS:
        firsts, gap = dims, half
    else:  # the other features are paired as well, and turn by no angle
        firsts, gap = tl.where(dims < PAIRS, dims, dims + PAIRS), tl.where(dims < PAIRS, PAIRS, half - PAIRS)
    source = qkv + (token.to(tl.int64) * (GROUP + 2) * KV_HEADS + heads) * HEAD_DIM + firsts

    position, block = tl.load(positions + token), tl.load(blocks + token)
    first = tl.load(source, inside, 0.0).to(tl.float32)
    second = tl.load(source + gap, inside, 0.0).to(tl.float32)
    if qk_norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / HEAD_DIM + EPSILON)[:, None]
        gains = qk_norm + tl.where(is_query, 0, HEAD_DIM) + firsts
        first *= tl.where(is_value, 1.0, scale * tl.load(gains, inside, 0.0))
        second *= tl.where(is_value, 1.0, scale * tl.load(gains + gap, inside, 0.0))
    if rope_table is not None:
        angles = rope_table + position.to(tl.int64) * (2 * PAIRS) + dims
        cosine = tl.where(is_value, 1.0, tl.load(angles, dims < PAIRS, 0.0 if half == PAIRS else 1.0))
        sine = tl.where(is_value, 0.0, tl.load(angles + PAIRS, dims < PAIRS, 0.0))
        first, second = first * cosine - second * sine, second * cosine + first * sine

    tl.store(source, first, inside & is_query)
    tl.store(source + gap, second, inside & is_query)
    if kv_scales is not None:
        kv_scale = tl.load(kv_scales + tl.where(is_value, KV_HEADS, 0) + kv_head)
        first, second = _within_fp8(first / kv_scale), _within_fp8(second / kv_scale)
    page_head = (block.to(tl.int64) * 2 + members - GROUP) * KV_HEADS + kv_head
    target = pages + (page_head * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_DIM + firsts
    stored = inside & (tl.where(is_query, -1, block) >= 0)
    tl.store(target, first, stored)
    tl.store(target + gap, second, stored)


def rotate_and_store(
    qkv: torch.Tensor,
    pages: torch.Tensor,
    inputs: StepInputs,
    layer: AttentionLayer,
    rope_table: torch.Tensor | None,
    epsilon: float,
) -> None:
    """Norms and rotates the queries in place, and writes the keys and values to one layer's pages."""
    tokens, features = qkv.shape
    _, _, kv_heads, block_size, head_dim = pages.shape
    rope_table = rope_table if layer.rotates else None
    members = features // (kv_heads * head_dim)
    _rotate_and_store_kernel[(tokens * kv_heads,)](
        qkv,
        pages,
        inputs.positions,
        inputs.blocks,
        rope_table,
        layer.qk_norm,
        layer.kv_scales,
        EPSILON=epsilon,
        KV_HEADS=kv_heads,
        GROUP=members - 2,
        HEAD_DIM=head_dim,
        PAIRS=head_dim // 2 if rope_table is None else rope_table.shape[-1],
        BLOCK_SIZE=block_size,
        HEAD_TILE=triton.next_power_of_2(members),
        HALF_TILE=triton.next_power_of_2(head_dim // 2),
        num_warps=2,
        **pdl_options(qkv),
    )
