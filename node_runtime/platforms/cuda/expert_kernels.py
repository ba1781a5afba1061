"""Grouped GEMMs for a mixture of experts. No grid depends on where tokens go.

A *pair* is a token with one of its experts, numbered token * TOP_K + rank. `chosen` has each pair's expert,
and a pair whose expert is not in the stack of weights is skipped. A GEMM's program takes some pairs of one
expert. It finds them in `chosen` if the step's tokens fit one tile, and otherwise in the expert's list.
"""

import triton
import triton.language as tl

from node_runtime.platforms.cuda.pdl import pdl_wait

# A tile of weights has runs of so many gate rows and up rows in turn. A thread of the tensor cores holds
# sums that are 8 rows apart, so it has both operands of the activation.
_RUN = tl.constexpr(8)


@triton.jit
def _ranks_of(
    expert: tl.tensor, chosen: tl.tensor, rows: tl.tensor, tokens: tl.tensor, TOP_K: tl.constexpr
) -> tl.tensor:
    """The rank that each of these tokens gave the expert, or -1."""
    ranks = tl.arange(0, triton.next_power_of_2(TOP_K))[None, :]
    experts = tl.load(chosen + rows[:, None] * TOP_K + ranks, (rows[:, None] < tokens) & (ranks < TOP_K), -1)
    return tl.max(tl.where(experts == expert, ranks, -1), 1)


@triton.jit(do_not_specialize=["tokens"])
def list_pairs_kernel(
    chosen: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program an expert, which counts and lists its pairs."""
    pdl_wait(PDL)
    expert, count = tl.program_id(0), 0
    for first in range(0, tokens, TILE):
        rows = first + tl.arange(0, TILE)
        ranks = _ranks_of(expert, chosen, rows, tokens, TOP_K)
        found = (ranks >= 0).to(tl.int32)
        tl.store(lists + expert * tokens + count + tl.cumsum(found, 0) - 1, rows * TOP_K + ranks, ranks >= 0)
        count += tl.sum(found)
    tl.store(counts + expert, count)


@triton.jit
def _pairs_of_few_tokens(
    pair: tl.tensor,
    chosen: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PAIR_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """There is a tile for each pair. That of an expert's first pair takes them all, and the others none."""
    expert, rows = tl.load(chosen + pair), tl.arange(0, PAIR_TILE)
    ranks = _ranks_of(expert, chosen, rows, tokens, TOP_K)
    is_first = tl.min(tl.where(ranks >= 0, rows, PAIR_TILE)) == pair // TOP_K
    pairs = tl.where(ranks >= 0, rows * TOP_K + ranks, -1)
    return tl.where(is_first & (expert >= 0), expert, EXPERTS), 0, pairs


@triton.jit
def _listed_pairs(
    tile: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    PAIR_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each expert has as many tiles as its list needs, and the tiles after the last expert's are idle."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    all_tiles = tl.cdiv(tl.load(counts + experts, experts < EXPERTS, 0), PAIR_TILE)
    is_earlier = tl.cumsum(all_tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    first = (tile - tl.sum(tl.where(is_earlier, all_tiles, 0))) * PAIR_TILE
    places, within = first + tl.arange(0, PAIR_TILE), tl.minimum(expert, EXPERTS - 1)
    pairs = tl.load(lists + within * tokens + places, places < tokens, -1)
    return expert, first, tl.where(places < tl.load(counts + within), pairs, -1)


@triton.jit
def _activate(sums: tl.tensor, KIND: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr) -> tl.tensor:
    """KIND, LIMIT and SLOPE are an Activation's fields. With a gate, half as many rows come back."""
    if KIND == "relu2":
        positive = tl.maximum(sums, 0.0)
        result = positive * positive
    else:
        runs = tl.reshape(sums, [sums.shape[0] // (2 * _RUN), 2, _RUN, sums.shape[1]])
        gate, up = tl.split(tl.reshape(tl.permute(runs, 0, 2, 3, 1), [sums.shape[0] // 2, sums.shape[1], 2]))
        if KIND == "clamped_silu":
            gate, up = tl.minimum(gate, LIMIT), tl.clamp(up, -LIMIT, LIMIT) + 1
            inner = SLOPE * gate
        elif KIND == "gelu_tanh":
            inner = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)  # 1 + tanh(x) = 2 sigmoid(2x)
        else:
            inner = gate
        result = gate * tl.sigmoid(inner) * up
    return result


@triton.jit
def _load_inputs(
    pointers: tl.tensor, wanted: tl.tensor, inputs: tl.tensor, INPUTS: tl.constexpr, INPUT_TILE: tl.constexpr
) -> tl.tensor:
    if INPUTS % INPUT_TILE:
        wanted &= inputs < INPUTS
    return tl.load(pointers + inputs, wanted, 0.0)


@triton.jit(do_not_specialize=["tokens"])
def grouped_gemm_kernel(
    states: tl.tensor,
    state_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    use: tl.tensor,
    result: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    PAIR_TILE: tl.constexpr,
    ROW_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A tile of one expert's pairs, times a tile of its ROWS rows. `result` has a row for each pair.

    The first GEMM has an activation and a row of `states` for each token. The second has one for each pair.
    """
    pdl_wait(PDL)
    row_tiles: tl.constexpr = (ROWS + ROW_TILE - 1) // ROW_TILE
    tile, row_tile = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles
    if lists is None:
        expert, earlier_pairs, pairs = _pairs_of_few_tokens(tile, chosen, tokens, EXPERTS, TOP_K, PAIR_TILE)
    else:
        expert, earlier_pairs, pairs = _listed_pairs(tile, counts, lists, tokens, EXPERTS, PAIR_TILE)
    if expert >= EXPERTS:
        return
    live, pairs = pairs >= 0, tl.maximum(pairs, 0).to(tl.int64)
    columns = pairs if ACTIVATION is None else pairs // TOP_K

    output_tile: tl.constexpr = ROW_TILE * OUTPUTS // ROWS
    lanes = tl.arange(0, ROW_TILE)
    if ROWS == OUTPUTS:
        rows = tl.minimum(row_tile * ROW_TILE + lanes, ROWS - 1)
    else:
        features = row_tile * output_tile + lanes // (2 * _RUN) * _RUN + lanes % _RUN
        rows = tl.minimum(features, OUTPUTS - 1) + lanes // _RUN % 2 * OUTPUTS
    rows = expert.to(tl.int64) * ROWS + rows

    # The weights are on the left, where Hopper wants 64 rows. The right may have as few as 16 pairs.
    sums = tl.zeros([ROW_TILE, PAIR_TILE], tl.float32)
    everywhere = tl.full([ROW_TILE, 1], True, tl.int1)
    for first in range(0, INPUTS, INPUT_TILE):
        inputs = first + tl.arange(0, INPUT_TILE)
        left = _load_inputs(weights + rows[:, None] * INPUTS, everywhere, inputs[None, :], INPUTS, INPUT_TILE)
        right = _load_inputs(
            states + columns[None, :] * INPUTS, live[None, :], inputs[:, None], INPUTS, INPUT_TILE
        )
        sums = tl.dot(left, right, sums, input_precision="ieee")
    if weight_scales is not None:
        sums *= tl.load(weight_scales + rows)[:, None] * tl.load(state_scales + columns)[None, :]

    if bias is not None:
        sums += tl.load(bias + rows).to(tl.float32)[:, None]
    if ACTIVATION is not None:
        sums = _activate(sums, ACTIVATION, LIMIT, SLOPE)
    outputs = (row_tile * output_tile + tl.arange(0, output_tile))[:, None]
    tl.store(result + pairs[None, :] * OUTPUTS + outputs, sums, live[None, :] & (outputs < OUTPUTS))
    if use is not None and row_tile + earlier_pairs == 0:
        tl.atomic_add(use + 1, 1, sem="relaxed")


@triton.jit
def combine_kernel(
    outputs: tl.tensor,
    routing_weights: tl.tensor,
    chosen: tl.tensor,
    use: tl.tensor,
    result: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sums each token's pairs by their routing weights, in the order of their ranks."""
    pdl_wait(PDL)
    token, features = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    sums = tl.zeros([TILE], tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        expert = tl.load(chosen + pair)
        ran = (expert >= 0) & (expert < EXPERTS)
        output = tl.load(outputs + pair * HIDDEN + features, features < tl.where(ran, HIDDEN, 0), 0.0)
        sums += output.to(tl.float32) * tl.load(routing_weights + pair, ran, 0.0)
    tl.store(result + token * HIDDEN + features, sums, features < HIDDEN)
    if token + tl.program_id(1) == 0:
        tl.atomic_add(use, 1, sem="relaxed")
