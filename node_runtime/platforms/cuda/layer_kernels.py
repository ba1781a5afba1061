"""A layer's fused element-wise kernels.

Here and in the other kernels, all that varies between steps is in the grid or in device memory. An
integer argument would make Triton compile again for a value of 1 or a multiple of 16.
"""

import math

import torch
import triton
import triton.language as tl

from node_runtime.models.base import AttentionLayer
from node_runtime.models.config import SILU, Activation
from node_runtime.platforms.cuda.pdl import pdl_options, pdl_wait
from node_runtime.platforms.cuda.step_inputs import StepInputs

_TILE = 1024
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))
_LARGEST_FP8 = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)


@triton.jit
def activated(
    gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr
) -> tl.tensor:
    """Takes float32, and the fields of an Activation. NaN stays, so that sampling still reports it."""
    if KIND == "relu2":
        up = tl.maximum(up, 0.0, propagate_nan=tl.PropagateNan.ALL)
        result = up * up
    elif KIND == "silu":
        result = gate / (1 + tl.exp(-gate)) * up
    elif KIND == "gelu_tanh":  # (1 + tanh(x)) / 2 is the sigmoid of 2x
        result = gate / (1 + tl.exp(-(gate + 0.044715 * gate * gate * gate) * _GELU_SLOPE)) * up
    else:
        gate = tl.minimum(gate, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        result = gate / (1 + tl.exp(-SLOPE * gate)) * (up + 1)
    return result


@triton.jit
def _activate_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    output: tl.tensor,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    UP_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    tiles: tl.constexpr = (SIZE + TILE - 1) // TILE
    token = (tl.program_id(0) // tiles).to(tl.int64)
    features = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    inside = features < SIZE
    gates = tl.load(gate + token * GATE_STRIDE + features, inside, 0.0).to(tl.float32)
    ups = tl.load(up + token * UP_STRIDE + features, inside, 0.0).to(tl.float32)
    tl.store(output + token * SIZE + features, activated(gates, ups, KIND, LIMIT, SLOPE), inside)


def apply_gate(activation: Activation, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    tokens, size = up.shape
    output = up.new_empty(tokens, size)
    _activate_kernel[(tokens * triton.cdiv(size, _TILE),)](
        gate, up, output, activation.kind, activation.limit, activation.slope,
        gate.stride(0), up.stride(0), size, _TILE, **pdl_options(output),
    )  # fmt: skip
    return output


def activate(activation: Activation, inner: torch.Tensor) -> torch.Tensor:
    gate, up = inner.chunk(2, 1) if activation.gated else (inner, inner)
    return apply_gate(activation, gate, up)


def gated_silu(gate_and_up: torch.Tensor) -> torch.Tensor:
    return activate(SILU, gate_and_up)


@triton.jit
def _soft_cap_kernel(
    logits: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    tokens = tl.program_id(0) * TILE + tl.arange(0, TILE)
    places = logits + tl.program_id(1).to(tl.int64) * SIZE + tokens
    scaled = tl.load(places, tokens < SIZE, 0.0).to(tl.float32) * (2 * SCALE / CAP)
    tl.store(places, CAP - 2 * CAP / (tl.exp(scaled) + 1), tokens < SIZE)  # tanh


def soft_cap(logits: torch.Tensor, scale: float, cap: float) -> None:
    rows, size = logits.shape
    _soft_cap_kernel[(triton.cdiv(size, _TILE), rows)](logits, scale, cap, size, _TILE, **pdl_options(logits))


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
    _sigmoid_gate_kernel[(tokens, -(-size // _TILE))](
        states, gate, gate.stride(0), gate.shape[1] == 1, size, _TILE, **pdl_options(states)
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
    block_table: tl.tensor,
    token_places: tl.tensor,
    positions: tl.tensor,
    first_blocks: tl.tensor,
    rope_table: tl.tensor,
    qk_norm: tl.tensor,
    kv_scales: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    EPSILON: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    MEMBERS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    SLOT_TOKENS: tl.constexpr,
    LOOKS_UP: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    HALF_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes the MEMBERS of one token's KV head: its query heads, and then its key and its value.

    A layer that shares KV has only the queries. Rope turns each of a head's first PAIRS features with the one
    that is PAIRS further on.
    """
    pdl_wait(PDL)
    token, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    half: tl.constexpr = HEAD_DIM // 2
    members, dims = tl.arange(0, HEAD_TILE)[:, None], tl.arange(0, HALF_TILE)[None, :]
    is_query, is_value = members < GROUP, members == GROUP + 1
    inside = (members < MEMBERS) & (dims < half)
    heads = tl.where(is_query, kv_head * GROUP + members, members * KV_HEADS + kv_head)
    if half == PAIRS:
        firsts, gap = dims, half
    else:  # the other features are paired as well, and turn by no angle
        firsts, gap = tl.where(dims < PAIRS, dims, dims + PAIRS), tl.where(dims < PAIRS, PAIRS, half - PAIRS)
    source = qkv + token.to(tl.int64) * TOKEN_STRIDE + (heads * HEAD_DIM + firsts)

    position, first_block = tl.load(positions + token), tl.load(first_blocks + token)
    first = tl.load(source, inside, 0.0).to(tl.float32)
    second = tl.load(source + gap, inside, 0.0).to(tl.float32)
    block = first_block
    if LOOKS_UP:
        slot = tl.load(token_places + token) // SLOT_TOKENS
        block = tl.load(block_table + slot.to(tl.int64) * TABLE_WIDTH + position // BLOCK_SIZE)
    scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / HEAD_DIM + EPSILON)[:, None]
    if qk_norm is not None:
        gains = qk_norm + tl.where(is_query, 0, HEAD_DIM) + firsts
        first *= tl.where(is_value, 1.0, scale * tl.load(gains, inside, 0.0))
        second *= tl.where(is_value, 1.0, scale * tl.load(gains + gap, inside, 0.0))
    if VALUE_NORM:
        first *= tl.where(is_value, scale, 1.0)
        second *= tl.where(is_value, scale, 1.0)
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
    vectors = ((members - GROUP) * KV_HEADS + kv_head) * BLOCK_SIZE + position % BLOCK_SIZE
    target = pages + block.to(tl.int64) * BLOCK_STRIDE + vectors * HEAD_DIM + firsts
    stored = inside & (tl.where(is_query, -1, first_block) >= 0)  # a padding token has no block
    tl.store(target, first, stored)
    tl.store(target + gap, second, stored)


def rotate_and_store(
    qkv: torch.Tensor,
    pages: torch.Tensor,
    block_table: torch.Tensor,
    cache_group: int,
    slot_tokens: int,
    inputs: StepInputs,
    layer: AttentionLayer,
    rope_table: torch.Tensor | None,
    epsilon: float,
) -> None:
    """Norms and rotates the queries in place, and writes the keys and values to one layer's pages.

    `slot_tokens` is the width of the table that `inputs.token_places` indexes. The inputs have the first
    cache group's blocks, and any other's are looked up, which takes a little longer.
    """
    tokens, features = qkv.shape
    _, _, kv_heads, block_size, head_dim = pages.shape
    rope_table = rope_table if layer.rotates else None
    members = features // (kv_heads * head_dim)
    head_tile, half_tile = triton.next_power_of_2(members), triton.next_power_of_2(head_dim // 2)
    _rotate_and_store_kernel[(tokens * kv_heads,)](
        qkv,
        pages,
        block_table,
        inputs.token_places,
        inputs.positions,
        inputs.blocks,
        rope_table,
        layer.qk_norm,
        layer.kv_scales,
        TOKEN_STRIDE=qkv.stride(0),
        EPSILON=epsilon,
        VALUE_NORM=layer.value_norm,
        KV_HEADS=kv_heads,
        GROUP=members if layer.shares_kv else members - 2,
        MEMBERS=members,
        HEAD_DIM=head_dim,
        PAIRS=head_dim // 2 if rope_table is None else rope_table.shape[-1],
        BLOCK_SIZE=block_size,
        BLOCK_STRIDE=pages.stride(0),
        TABLE_WIDTH=block_table.shape[1],
        SLOT_TOKENS=slot_tokens,
        LOOKS_UP=cache_group > 0,
        HEAD_TILE=head_tile,
        HALF_TILE=half_tile,
        num_warps=min(8, max(2, head_tile * half_tile // 512)),
        **pdl_options(qkv),
    )
