"""The kernels of linears: two for a single token, one on tensor cores, and one that dequantises.

No kernel writes weights, so those for a single token load their first quantised ones before `pdl_wait`, while
the norm or activation before them still runs. For 16-bit weights the plain order is faster.
"""

import triton
import triton.language as tl

from node_runtime.platforms.cuda.gemm_tile import RUN, block_scales, clamped, gemm_tile, weight_tile
from node_runtime.platforms.cuda.pdl import pdl_wait

# The inputs that a thread takes in each turn of a single token's loop.
THREAD_INPUTS, INT4_THREAD_INPUTS = tl.constexpr(16), tl.constexpr(32)


@triton.jit
def _finish_token(
    sums: tl.tensor,
    weight: tl.tuple,
    bias: tl.tensor,
    result: tl.tensor,
    outputs: tl.tensor,
    OUTPUTS: tl.constexpr,
) -> None:
    if weight.row_scales is not None:
        sums *= tl.load(weight.row_scales + outputs, outputs < OUTPUTS)
    if bias is not None:
        sums += tl.load(bias + outputs, outputs < OUTPUTS).to(tl.float32)
    tl.store(result + outputs, sums, outputs < OUTPUTS)


@triton.jit
def single_token_kernel(
    weight: tl.tuple,
    states: tl.tensor,
    state_scales: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    OUTPUTS: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Streams a few rows through plain multiplications. They lie in one block, if the weight has blocks."""
    pdl_wait(PDL and weight.kind == "plain")
    first_output = tl.program_id(0).to(tl.int64) * OUTPUT_TILE
    outputs = first_output + tl.arange(0, OUTPUT_TILE)
    rows = weight.data + tl.minimum(outputs, OUTPUTS - 1)[:, None] * weight.inputs
    loaded: tl.constexpr = 128 // states.dtype.element_ty.primitive_bitwidth  # by a thread at once
    # In FP8 a thread adds up what it has loaded. Fewer sums leave registers for more programs.
    run: tl.constexpr = loaded if weight.kind == "fp8" else 1
    runs: tl.constexpr = INPUT_TILE // run
    sums = tl.zeros([OUTPUT_TILE, runs], tl.float32)
    for first in range(0, weight.inputs, INPUT_TILE):
        inputs = first + tl.arange(0, INPUT_TILE)[None, :]
        starts = first + tl.arange(0, runs) * run
        inside = (
            inputs < weight.inputs if weight.inputs % INPUT_TILE else tl.full([1, INPUT_TILE], True, tl.int1)
        )
        # A step reads each weight once, so the cache is better spent on anything else.
        weights = tl.load(
            tl.max_contiguous(rows + inputs, [1, loaded]), inside, 0.0, eviction_policy="evict_first"
        )
        if weight.scales is not None:
            scales = block_scales(weight, first_output, starts)
        pdl_wait(PDL and weight.kind != "plain")
        products = weights.to(tl.float32) * tl.load(states + inputs, inside, 0.0).to(tl.float32)
        products = tl.sum(tl.reshape(products, [OUTPUT_TILE, runs, run]), 2)
        if weight.scales is not None:
            if state_scales is not None:
                scales *= tl.load(state_scales + tl.minimum(starts, weight.inputs - 1) // weight.group)
            products *= scales[None, :]
        sums += products
    totals = tl.sum(sums, 1)
    if state_scales is not None and weight.scales is None:
        totals *= tl.load(state_scales)
    _finish_token(totals, weight, bias, result, outputs, OUTPUTS)


@triton.jit
def _times_nibble(words: tl.tensor, NIBBLE: tl.constexpr, numbers: tl.tensor) -> tl.tensor:
    """2**-59 times the product, in two instructions a weight where converting it would take four.

    Any of the lower six nibbles, masked in place, is a float32: its value times 2**-149 and 16 a place.
    """
    place: tl.constexpr = NIBBLE if NIBBLE < 6 else NIBBLE - 2
    masked = words >> 4 * (NIBBLE - place) & 15 << 4 * place
    return masked.to(tl.float32, bitcast=True) * (numbers * 2.0 ** (90 - 4 * place))


@triton.jit
def int4_token_kernel(
    weight: tl.tuple,
    states: tl.tensor,
    state_scales: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    OUTPUTS: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The inputs and the groups are whole runs. The zero points are taken off after the products."""
    outputs = tl.program_id(0).to(tl.int64) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    rows = tl.minimum(outputs, OUTPUTS - 1)[:, None]
    threads: tl.constexpr = INPUT_TILE // INT4_THREAD_INPUTS
    groups: tl.constexpr = (weight.inputs + weight.group - 1) // weight.group
    even_groups: tl.constexpr = groups + groups % 2  # rows of 16-bit numbers are padded to whole words
    row_scales = weight.scales + rows * (
        groups if weight.scales.dtype.element_ty == tl.float32 else even_groups
    )
    sums = tl.zeros([OUTPUT_TILE, threads], tl.float32)
    for first in range(0, weight.inputs, INPUT_TILE):
        places, members = first // 8 + tl.arange(0, threads * 4)[None, :], tl.arange(0, threads * 4)[None, :]
        starts = first + members // 8 * RUN
        if weight.inputs % INPUT_TILE:
            inside = starts < weight.inputs
        else:
            inside = tl.full([1, threads * 4], True, tl.int1)
        words = tl.load(
            weight.data + rows * (weight.inputs // 8) + places, inside, 0, eviction_policy="evict_first"
        )
        own_groups = tl.minimum(
            (first + tl.arange(0, threads)[None, :] * INT4_THREAD_INPUTS) // weight.group, groups - 1
        )
        scales = tl.load(row_scales + own_groups)
        zeros = 8 if weight.zeros is None else tl.load(weight.zeros + rows * even_groups + own_groups)
        pdl_wait(PDL)
        halves = tl.split(tl.reshape(words, [OUTPUT_TILE, threads * 2, 2]))
        products, totals = (
            tl.zeros([OUTPUT_TILE, threads * 2], tl.float32),
            tl.zeros([1, threads * 2], tl.float32),
        )
        for half in tl.static_range(2):
            for place in tl.static_range(4):
                numbers = tl.load(states + starts + members % 8 + (32 * half + 8 * place), inside, 0.0)
                even, odd = tl.split(tl.reshape(numbers.to(tl.float32), [1, threads * 2, 2]))
                totals += even + odd
                products += _times_nibble(halves[half], place, even)
                products += _times_nibble(halves[half], place + 4, odd)
        own_products = tl.sum(tl.reshape(products, [OUTPUT_TILE, threads, 2]), 2) * 2.0**59
        sums += (own_products - zeros * tl.sum(tl.reshape(totals, [1, threads, 2]), 2)) * scales.to(
            tl.float32
        )
    _finish_token(tl.sum(sums, 1), weight, bias, result, outputs, OUTPUTS)


@triton.jit(do_not_specialize=["tokens"])
def tiled_kernel(
    weight: tl.tuple,
    states: tl.tensor,
    state_scales: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    partial_sums: tl.tensor,
    arrivals: tl.tensor,
    tokens: tl.tensor,
    OUTPUTS: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    STAGES: tl.constexpr,
    PARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """PARTS programs share a tile's inputs (split-K), and the last to arrive adds up their sums.

    It adds them in a fixed order, so that the result never varies, and it sets `arrivals` back to zero.
    """
    pdl_wait(PDL)
    part = tl.program_id(2) if PARTS > 1 else 0
    outputs = tl.program_id(1).to(tl.int64) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    rows = tl.program_id(0).to(tl.int64) * TOKEN_TILE + tl.arange(0, TOKEN_TILE)
    read_outputs = clamped(outputs, OUTPUTS, OUTPUT_TILE)
    one_block: tl.constexpr = weight.block_rows % OUTPUT_TILE == 0
    sums = gemm_tile(
        weight,
        read_outputs,
        states,
        state_scales,
        rows,
        rows < tokens,
        INPUT_TILE,
        STAGES,
        part,
        PARTS,
        one_block,
    )
    places, stored = rows[None, :] * OUTPUTS + outputs[:, None], rows[None, :] < tokens
    if OUTPUTS % OUTPUT_TILE:
        stored &= outputs[:, None] < OUTPUTS
    if bias is not None:
        sums += tl.where(part == 0, tl.load(bias + read_outputs).to(tl.float32), 0.0)[:, None]
    if PARTS == 1:
        tl.store(result + places, sums, stored)
    else:
        tl.store(partial_sums + part * tokens * OUTPUTS + places, sums, stored)
        tl.debug_barrier()  # all threads have stored before one of them says so
        arrived = arrivals + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        if tl.atomic_add(arrived, 1) == PARTS - 1:
            total = tl.load(partial_sums + places, stored, cache_modifier=".cg")
            for other in tl.static_range(1, PARTS):
                total += tl.load(
                    partial_sums + other * tokens * OUTPUTS + places, stored, cache_modifier=".cg"
                )
            tl.store(result + places, total, stored)
            tl.store(arrived, 0)


@triton.jit(do_not_specialize=["first_row", "count"])
def dequantize_kernel(
    weight: tl.tuple,
    result: tl.tensor,
    first_row: tl.tensor,
    count: tl.tensor,
    ROW_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> None:
    """Writes `count` of the weight's rows in the result's dtype."""
    own = tl.program_id(1).to(tl.int64) * ROW_TILE + tl.arange(0, ROW_TILE)
    rows, first = first_row + tl.minimum(own, count - 1), tl.program_id(0) * INPUT_TILE
    tile = weight_tile(weight, rows, first, INPUT_TILE, result.dtype.element_ty)
    if weight.row_scales is not None:
        tile = tile.to(tl.float32) * tl.load(weight.row_scales + rows)[:, None]
    inputs = first + tl.arange(0, INPUT_TILE)[None, :]
    tl.store(
        result + own[:, None] * weight.inputs + inputs,
        tile,
        (own[:, None] < count) & (inputs < weight.inputs),
    )
