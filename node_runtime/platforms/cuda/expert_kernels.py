"""Grouped GEMMs for a mixture of experts. No grid depends on where tokens go.

A *pair* is a token with one of its experts, numbered token * TOP_K + rank. `chosen` has each pair's expert,
and a pair whose expert is not in the stack of weights is skipped. A GEMM's program takes some pairs of one
expert. It finds them in `chosen` if the step's tokens fit one tile, and otherwise in the expert's list.
"""

import triton
import triton.language as tl

from node_runtime.platforms.cuda.gemm_tile import clamped, gemm_tile
from node_runtime.platforms.cuda.layer_kernels import activated
from node_runtime.platforms.cuda.pdl import pdl_wait

# A tile of weights has runs of so many gate rows and up rows in turn. A thread of the tensor cores holds
# sums that are 8 rows apart, so it has both operands of the activation.
_RUN = tl.constexpr(8)
_WIDE_TILE = tl.constexpr(64)  # pairs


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
def _product(
    weight: tl.tuple,
    bias: tl.tensor,
    rows: tl.tensor,
    states: tl.tensor,
    state_scales: tl.tensor,
    columns: tl.tensor,
    live: tl.tensor,
    INPUT_TILE: tl.constexpr,
    STAGES: tl.constexpr,
    ONE_BLOCK: tl.constexpr,
) -> tl.tensor:
    # Skipping the idle columns saves bandwidth in a narrow tile, but only costs instructions in a wide one.
    wanted = live if columns.shape[0] < _WIDE_TILE else None
    sums = gemm_tile(
        weight, rows, states, state_scales, columns, wanted, INPUT_TILE, STAGES, ONE_BLOCK=ONE_BLOCK
    )
    if bias is not None:
        sums += tl.load(bias + rows).to(tl.float32)[:, None]
    return sums


@triton.jit
def _gate_and_up(sums: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    runs = tl.reshape(sums, [sums.shape[0] // (2 * _RUN), 2, _RUN, sums.shape[1]])
    return tl.split(tl.reshape(tl.permute(runs, 0, 2, 3, 1), [sums.shape[0] // 2, sums.shape[1], 2]))


@triton.jit(do_not_specialize=["tokens"])
def grouped_gemm_kernel(
    states: tl.tensor,
    state_scales: tl.tensor,
    weight: tl.tuple,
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
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    PAIR_TILE: tl.constexpr,
    ROW_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    STAGES: tl.constexpr,
    APART: tl.constexpr,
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
    outputs, first_row = row_tile * output_tile + tl.arange(0, output_tile), expert.to(tl.int64) * ROWS
    if ROWS == OUTPUTS or APART:
        one_block: tl.constexpr = weight.block_rows % output_tile == 0 and OUTPUTS % output_tile == 0
        rows = first_row + clamped(outputs, OUTPUTS, output_tile)
        gate = _product(
            weight, bias, rows, states, state_scales, columns, live, INPUT_TILE, STAGES, one_block
        )
        up = gate
        if ROWS != OUTPUTS:
            rows += OUTPUTS
            up = _product(
                weight, bias, rows, states, state_scales, columns, live, INPUT_TILE, STAGES, one_block
            )
    else:
        lanes = tl.arange(0, ROW_TILE)
        features = row_tile * output_tile + lanes // (2 * _RUN) * _RUN + lanes % _RUN
        rows = first_row + clamped(features, OUTPUTS, output_tile) + lanes // _RUN % 2 * OUTPUTS
        both = _product(weight, bias, rows, states, state_scales, columns, live, INPUT_TILE, STAGES, False)
        gate, up = _gate_and_up(both)
    sums = up if ACTIVATION is None else activated(gate, up, ACTIVATION, LIMIT, SLOPE)
    inside = live[None, :] & (outputs[:, None] < OUTPUTS)
    tl.store(result + pairs[None, :] * OUTPUTS + outputs[:, None], sums, inside)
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
