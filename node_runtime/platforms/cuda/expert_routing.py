"""The router of a mixture of experts, in two kernels: its GEMM, and each token's choice of experts."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from node_runtime.models.config import MoEConfig
from node_runtime.models.kernels import ExpertVectors
from node_runtime.platforms.cuda.pdl import pdl_options, pdl_wait


class RouterTiling(NamedTuple):
    tokens: int
    experts: int
    inputs: int
    most_parts: int  # into which the input is split, so that few tokens still fill the GPU


# By the most tokens in a step.
ROUTER_TILINGS = (
    (16, RouterTiling(16, 16, 256, 8)),
    (128, RouterTiling(16, 32, 256, 8)),
    (1024, RouterTiling(32, 64, 64, 4)),
    (float("inf"), RouterTiling(64, 64, 64, 1)),
)
_ROUTER_STAGE_BYTES = 16 << 10

_LOWEST_MERIT = tl.constexpr(-1e38)
_TAKEN = tl.constexpr(-(2**31) + 1)


@triton.jit(do_not_specialize=["tokens"])
def _router_kernel(
    states: tl.tensor,
    router: tl.tensor,
    partial_logits: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    PARTS: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
    EXPERT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The logits stay in float32, because rounded ones would tie far more often."""
    pdl_wait(PDL)
    part = tl.program_id(2)
    experts = (tl.program_id(1) * EXPERT_TILE + tl.arange(0, EXPERT_TILE))[:, None]
    rows = (tl.program_id(0).to(tl.int64) * TOKEN_TILE + tl.arange(0, TOKEN_TILE))[None, :]
    logits = tl.zeros([EXPERT_TILE, TOKEN_TILE], tl.float32)
    for first in range(0, HIDDEN, PARTS * INPUT_TILE):
        inputs = first + part * INPUT_TILE + tl.arange(0, INPUT_TILE)
        down, across = inputs[:, None], inputs[None, :]
        vectors = tl.load(states + rows * HIDDEN + down, (rows < tokens) & (down < HIDDEN), 0.0)
        weights = tl.load(router + experts * HIDDEN + across, (experts < EXPERTS) & (across < HIDDEN), 0.0)
        if weights.dtype == vectors.dtype:
            logits = tl.dot(weights, vectors, logits, input_precision="ieee")
        else:
            # The tensor cores take a float32 weight as the sum of two 16-bit ones. Adding the product apart
            # makes Triton wait for it. Triton 3.6 would otherwise overwrite its operands' registers too soon.
            high = weights.to(vectors.dtype)
            low = (weights - high.to(tl.float32)).to(vectors.dtype)
            logits += tl.dot(high, vectors, tl.dot(low, vectors))
    places = (rows * PARTS + part) * EXPERTS + experts
    tl.store(partial_logits + places, logits, (rows < tokens) & (experts < EXPERTS))


@triton.jit
def _within_best_groups(
    merits: tl.tensor, GROUP_TILE: tl.constexpr, TOP_GROUPS: tl.constexpr, BY_BEST_TWO: tl.constexpr
) -> tl.tensor:
    """Gives the lowest merit to the experts of all other groups."""
    grouped = tl.reshape(merits, [GROUP_TILE, merits.shape[0] // GROUP_TILE])
    group_merits = tl.max(grouped, 1)
    if BY_BEST_TWO:
        is_best = tl.arange(0, grouped.shape[1])[None, :] == tl.argmax(grouped, 1)[:, None]
        group_merits += tl.max(tl.where(is_best, -float("inf"), grouped), 1)
    groups = tl.arange(0, GROUP_TILE)
    ours, theirs = group_merits[:, None], group_merits[None, :]
    beaten = (theirs > ours) | ((theirs == ours) & (groups[None, :] < groups[:, None]))
    kept = tl.sum(beaten.to(tl.int32), 1) < TOP_GROUPS
    return tl.reshape(tl.where(kept[:, None], grouped, _LOWEST_MERIT), merits.shape)


@triton.jit
def _rank_best(merits: tl.tensor, exists: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    """The rank of each of the best merits, and -1 for the others. The first of equals wins."""
    # These integers are in the merits' order. A warp finds the largest integer in one instruction.
    bits = merits.to(tl.int32, bitcast=True)
    keys = tl.where(exists, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), _TAKEN)
    slots = tl.arange(0, merits.shape[0])
    ranks = tl.full(merits.shape, -1, tl.int32)
    for rank in tl.static_range(TOP_K):
        is_best = slots == tl.min(tl.where(keys == tl.max(keys), slots, merits.shape[0]))
        ranks, keys = tl.where(is_best, rank, ranks), tl.where(is_best, _TAKEN, keys)
    return ranks


@triton.jit
def _top_k_kernel(
    partial_logits: tl.tensor,
    blocks: tl.tensor,
    router_bias: tl.tensor,
    choice_bias: tl.tensor,
    expert_scales: tl.tensor,
    routing_weights: tl.tensor,
    chosen: tl.tensor,
    EXPERTS: tl.constexpr,
    PARTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    MEMBER_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program a token. Each group of experts is padded to MEMBER_TILE slots."""
    pdl_wait(PDL)
    token, slots = tl.program_id(0).to(tl.int64), tl.arange(0, GROUP_TILE * MEMBER_TILE)
    members: tl.constexpr = EXPERTS // GROUPS
    if GROUPS == 1 or members == MEMBER_TILE:
        experts, exists = slots, slots < EXPERTS
    else:
        experts = slots // MEMBER_TILE * members + slots % MEMBER_TILE
        exists = (slots % MEMBER_TILE < members) & (experts < EXPERTS)
    logits = tl.zeros(slots.shape, tl.float32)
    for part in tl.static_range(PARTS):
        logits += tl.load(partial_logits + (token * PARTS + part) * EXPERTS + experts, exists, 0.0)
    numbers = experts if blocks is None else tl.where(tl.load(blocks + token) >= 0, experts, -1)
    if router_bias is not None:
        logits += tl.load(router_bias + experts, exists, 0.0)
    logits = tl.where(exists, logits, -float("inf"))
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        odds = tl.exp(logits - tl.max(logits))
        scores = odds / tl.sum(odds)

    if choice_bias is not None:
        merits = scores + tl.load(choice_bias + experts, exists, 0.0)
    else:
        merits = scores if SIGMOID else logits
    # NaN counts as the lowest merit, so that any token chooses distinct experts that exist.
    merits = tl.where(exists & (merits > _LOWEST_MERIT), merits, _LOWEST_MERIT)
    if GROUPS > 1:
        merits = _within_best_groups(merits, GROUP_TILE, TOP_GROUPS, SIGMOID)
    factors = SCALE if expert_scales is None else tl.load(expert_scales + experts, exists, 0.0) * SCALE
    ranks = _rank_best(merits, exists, TOP_K)

    if RENORMALIZE:
        scores /= tl.sum(tl.where(ranks >= 0, scores, 0.0)) + 1e-20  # sigmoids can all round to zero
    tl.store(routing_weights + token * TOP_K + ranks, scores * factors, ranks >= 0)
    tl.store(chosen + token * TOP_K + ranks, numbers, ranks >= 0)


def route(
    moe: MoEConfig, router: Tensor, vectors: ExpertVectors, states: Tensor, blocks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The weights and the numbers of each token's experts. A padding token's numbers are -1."""
    (tokens, hidden), experts = states.shape, moe.num_experts
    tiling = next(tiling for most, tiling in ROUTER_TILINGS if tokens <= most)
    input_tile = min(tiling.inputs, _ROUTER_STAGE_BYTES // (tiling.experts * router.itemsize))
    parts = min(tiling.most_parts, triton.cdiv(hidden, input_tile))
    logits = states.new_empty(tokens, parts, experts, dtype=torch.float32)
    _router_kernel[(triton.cdiv(tokens, tiling.tokens), triton.cdiv(experts, tiling.experts), parts)](
        states, router, logits, tokens, experts, hidden, parts, tiling.tokens, tiling.experts, input_tile,
        **pdl_options(states),
    )  # fmt: skip

    weights = states.new_empty(tokens, moe.top_k, dtype=torch.float32)
    chosen = states.new_empty(tokens, moe.top_k, dtype=torch.int32)
    groups = moe.groups if moe.top_groups < moe.groups else 1
    group_tile, member_tile = map(triton.next_power_of_2, (groups, experts // groups))
    _top_k_kernel[(tokens,)](
        logits, blocks, vectors.router_bias, vectors.choice_bias, vectors.expert_scales, weights, chosen,
        experts, parts, moe.top_k, moe.scoring == "sigmoid", moe.renormalize, float(moe.scale),
        groups, moe.top_groups, group_tile, member_tile,
        num_warps=1, **pdl_options(states),
    )  # fmt: skip
    return weights, chosen
