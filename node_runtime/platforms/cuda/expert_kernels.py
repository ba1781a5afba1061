"""Routing and grouped GEMMs for a mixture of experts. No grid depends on where tokens go.

A *pair* is a token with one of its experts, numbered token * TOP_K + rank. Each expert has a count
and a list of its pairs. The order in a list varies between runs, but no result does: a GEMM keeps
its rows apart, and a token's pairs are summed by rank.
"""

import triton
import triton.language as tl

from node_runtime.platforms.cuda.pdl import pdl_wait

_LOWEST_LOGIT = tl.constexpr(-1e38)


@triton.jit
def _load_inputs(
    pointers: tl.tensor, wanted: tl.tensor, inputs: tl.tensor, INPUTS: tl.constexpr, INPUT_TILE: tl.constexpr
) -> tl.tensor:
    if INPUTS % INPUT_TILE:
        wanted &= inputs < INPUTS
    return tl.load(pointers + inputs, wanted, 0.0)


@triton.jit(do_not_specialize=["tokens"])
def router_kernel(
    states: tl.tensor,
    router: tl.tensor,
    partial_logits: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_TILE: tl.constexpr,
    HIDDEN: tl.constexpr,
    PARTS: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The router's GEMM in float32. It is split along its input, so that few tokens still fill the GPU."""
    pdl_wait(PDL)
    part, experts = tl.program_id(1), tl.arange(0, EXPERT_TILE)
    rows = (tl.program_id(0).to(tl.int64) * TOKEN_TILE + tl.arange(0, TOKEN_TILE))[:, None]
    if tl.program_id(0) + part == 0:
        tl.store(counts + experts, 0)
    logits = tl.zeros([TOKEN_TILE, EXPERT_TILE], tl.float32)
    for first in range(part * INPUT_TILE, HIDDEN, PARTS * INPUT_TILE):
        inputs = first + tl.arange(0, INPUT_TILE)
        vectors = _load_inputs(states + rows * HIDDEN, rows < tokens, inputs[None, :], HIDDEN, INPUT_TILE)
        weights = _load_inputs(
            router + experts[None, :] * HIDDEN,
            experts[None, :] < EXPERTS,
            inputs[:, None],
            HIDDEN,
            INPUT_TILE,
        )
        logits = tl.dot(vectors, weights, logits, input_precision="ieee")
    tl.store(partial_logits + (rows * PARTS + part) * EXPERT_TILE + experts[None, :], logits, rows < tokens)


@triton.jit
def top_k_kernel(
    partial_logits: tl.tensor,
    blocks: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    routing_weights: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_TILE: tl.constexpr,
    PARTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Enters a token in the lists of its best experts."""
    pdl_wait(PDL)
    token, experts = tl.program_id(0), tl.arange(0, EXPERT_TILE)
    parts = token * PARTS + tl.arange(0, PARTS)
    logits = tl.sum(tl.load(partial_logits + parts[:, None] * EXPERT_TILE + experts[None, :]), 0)
    block = tl.load(blocks + token)
    # NaN counts as the lowest logit, so that any token chooses distinct experts and no list overflows.
    logits = tl.where(logits > _LOWEST_LOGIT, logits, _LOWEST_LOGIT)
    logits = tl.where(experts < EXPERTS, logits, -float("inf"))
    odds = tl.exp(logits - tl.max(logits))
    ranks = tl.full([EXPERT_TILE], -1, tl.int32)
    for rank in tl.static_range(TOP_K):
        best = tl.argmax(tl.where(ranks < 0, logits, -float("inf")), 0)
        ranks = tl.where(experts == best, rank, ranks)
    total = tl.sum(tl.where(ranks >= 0, odds, 0.0) if RENORMALIZE else odds)
    chosen, pairs = tl.minimum(ranks, block) >= 0, token * TOP_K + ranks
    places = tl.atomic_add(counts + experts, 1, chosen, sem="relaxed")
    tl.store(lists + experts * tl.num_programs(0) + places, pairs, chosen)
    tl.store(routing_weights + pairs, odds / total, chosen)


@triton.jit(do_not_specialize=["tokens"])
def grouped_gemm_kernel(
    states: tl.tensor,
    state_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    result: tl.tensor,
    tokens: tl.tensor,
    EXPERT_TILE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    GATED: tl.constexpr,
    PAIR_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A tile of one expert's pairs, times a tile of its outputs. `result` has a row for each pair."""
    pdl_wait(PDL)
    output_tiles: tl.constexpr = (OUTPUTS + OUTPUT_TILE - 1) // OUTPUT_TILE
    tile = tl.program_id(0) // output_tiles
    all_tiles = tl.cdiv(tl.load(counts + tl.arange(0, EXPERT_TILE)), PAIR_TILE)
    is_earlier = tl.cumsum(all_tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert == EXPERT_TILE:
        return
    places = (tile - tl.sum(tl.where(is_earlier, all_tiles, 0))) * PAIR_TILE + tl.arange(0, PAIR_TILE)
    listed = places < tl.load(counts + expert)
    pairs = tl.load(lists + expert * tokens + places, listed, 0).to(tl.int64)[None, :]

    outputs = (tl.program_id(0) % output_tiles * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE))[:, None]
    exists = outputs < OUTPUTS if OUTPUTS % OUTPUT_TILE else tl.full([OUTPUT_TILE, 1], True, tl.int1)
    rows = weights + expert.to(tl.int64) * ((1 + GATED) * OUTPUTS * INPUTS) + outputs * INPUTS
    columns = states + pairs // PAIRS_A_ROW * INPUTS
    # The weights are on the left, where Hopper wants 64 rows. The right may have as few as 16 pairs.
    sums = tl.zeros([OUTPUT_TILE, PAIR_TILE], tl.float32)
    ups = tl.zeros([OUTPUT_TILE, PAIR_TILE], tl.float32)
    for first in range(0, INPUTS, INPUT_TILE):
        inputs = first + tl.arange(0, INPUT_TILE)
        vectors = _load_inputs(columns, listed[None, :], inputs[:, None], INPUTS, INPUT_TILE)
        sums = tl.dot(
            _load_inputs(rows, exists, inputs[None, :], INPUTS, INPUT_TILE),
            vectors,
            sums,
            input_precision="ieee",
        )
        if GATED:
            up_rows = _load_inputs(rows + OUTPUTS * INPUTS, exists, inputs[None, :], INPUTS, INPUT_TILE)
            ups = tl.dot(up_rows, vectors, ups, input_precision="ieee")
    if weight_scales is not None:
        pair_scales = tl.load(state_scales + pairs // PAIRS_A_ROW)
        scales = weight_scales + expert * ((1 + GATED) * OUTPUTS) + outputs
        sums *= tl.load(scales, exists, 0.0) * pair_scales
        if GATED:
            ups *= tl.load(scales + OUTPUTS, exists, 0.0) * pair_scales
    if GATED:
        sums = sums * tl.sigmoid(sums) * ups
    tl.store(result + pairs * OUTPUTS + outputs, sums, listed[None, :] & exists)


@triton.jit
def combine_kernel(
    outputs: tl.tensor,
    routing_weights: tl.tensor,
    blocks: tl.tensor,
    counts: tl.tensor,
    use: tl.tensor,
    result: tl.tensor,
    EXPERT_TILE: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sums each token's pairs by their routing weights. One more program counts the experts read."""
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    if token == tl.num_programs(0) - 1:
        if tl.program_id(1) == 0:
            used = tl.sum((tl.load(counts + tl.arange(0, EXPERT_TILE)) > 0).to(tl.int64))
            tl.atomic_add(use, 1, sem="relaxed")
            tl.atomic_add(use + 1, used, sem="relaxed")
    else:
        features = tl.program_id(1) * TILE + tl.arange(0, TILE)
        sums = tl.zeros([TILE], tl.float32)
        for rank in tl.static_range(TOP_K):
            pair = token * TOP_K + rank
            output = tl.load(outputs + pair * HIDDEN + features, features < HIDDEN, 0.0)
            sums += output.to(tl.float32) * tl.load(routing_weights + pair)
        sums = tl.where(tl.load(blocks + token) >= 0, sums, 0.0)
        tl.store(result + token * HIDDEN + features, sums, features < HIDDEN)
