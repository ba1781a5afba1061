"""Paged attention in Triton. A tile's rows are the query heads of one KV head, so KV is read once."""

import triton
import triton.language as tl

from node_runtime.platforms.cuda import step_inputs
from node_runtime.platforms.cuda.pdl import pdl_wait

_PART_WORDS = tl.constexpr(step_inputs.PART_WORDS)
_SPLIT_WORDS = tl.constexpr(step_inputs.SPLIT_WORDS)
_TILE_WORDS = tl.constexpr(step_inputs.TILE_WORDS)
_MOST_PARTS = tl.constexpr(step_inputs.EXTRA_PARTS)
_COUNT_UNIT = tl.constexpr(step_inputs.COUNT_UNIT)
_PARTS_AT_A_TIME = tl.constexpr(16)
# A step with few prefill tiles splits their contexts, into at most so many parts in all.
TILE_PARTS = 32
_TILE_PARTS = tl.constexpr(TILE_PARTS)
_SHORTEST_TILE_PART = tl.constexpr(256)
# Finite, so that a row which has seen no position yet gives weights of 0 and not NaN.
_LOWEST = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _prepare(
    queries: tl.tensor, kv_scales: tl.tensor, kv_head: tl.tensor, KV_HEADS: tl.constexpr, SCALE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The queries, and the factors for scores and for the output. They take in an FP8 pool's scales."""
    score_factor, output_factor = SCALE, 1.0
    if kv_scales is not None:
        score_factor *= tl.load(kv_scales + kv_head)
        output_factor = tl.load(kv_scales + KV_HEADS + kv_head)
        if queries.dtype == tl.bfloat16:
            queries = queries.to(tl.float16)  # FP8 widens to this in one instruction
    return queries, score_factor, output_factor


@triton.jit
def _first_softmax(sinks: tl.tensor, heads: tl.tensor, counts_sink: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The peak and the total of a softmax that has seen no position yet. A sink is a score with no value."""
    peak, total = tl.full(heads.shape, _LOWEST, tl.float32), tl.zeros(heads.shape, tl.float32)
    if sinks is not None:
        peak = tl.maximum(peak, tl.load(sinks + heads, counts_sink, _LOWEST) * _LOG2_E)
        total += counts_sink.to(tl.float32)
    return peak, total


@triton.jit
def _attend(
    queries: tl.tensor,
    query_positions: tl.tensor,
    output: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    head_pages: tl.tensor,
    block_row: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    score_factor: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KEY_TILE: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Folds positions `begin` to `end` into a running softmax, whose scores are in base 2.

    Unless MASKED, they must be whole tiles that every query sees.
    """
    scale = _LOG2_E * (SOFTCAP if SOFTCAP > 0 else score_factor)
    values_offset: tl.constexpr = KV_HEADS * BLOCK_SIZE * HEAD_DIM
    dims = tl.arange(0, queries.shape[1])[None, :]
    if MASKED and WINDOW:
        oldest = tl.min(query_positions, 0) + 1 - WINDOW
    for first in range(begin, end, KEY_TILE):
        positions = first + tl.arange(0, KEY_TILE)
        # What lies past the end may be NaN, which a weight of 0 would not hide, so it is never read.
        written = positions < end if MASKED else tl.full([KEY_TILE], True, tl.int1)
        if MASKED and WINDOW:
            written &= positions >= oldest  # an earlier block may have been freed
        readable = written[:, None] & (dims < HEAD_DIM)
        blocks = tl.load(block_row + positions // BLOCK_SIZE, written, 0).to(tl.int64)
        places = head_pages + (blocks * BLOCK_STRIDE + positions % BLOCK_SIZE * HEAD_DIM)[:, None] + dims
        keys = tl.load(places, readable, 0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if SOFTCAP > 0:
            scores = 1 - 2 / (tl.exp(scores * (2 * score_factor / SOFTCAP)) + 1)  # tanh
        if MASKED:
            distances = query_positions[:, None] - positions[None, :]
            visible = written[None, :] & (distances >= 0)
            if WINDOW:
                visible &= distances < WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        values = tl.load(places + values_offset, readable, 0.0).to(queries.dtype)
        output = tl.dot(weights.to(values.dtype), values, output * decay[:, None], input_precision="ieee")
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak
    return output, peak, total


@triton.jit
def _read_tokens(word: tl.tensor, ROW_TOKENS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A decoding row's first token, and how many it has."""
    token, count = tl.load(word), 1
    if ROW_TOKENS > 1:
        token, count = token % _COUNT_UNIT, token // _COUNT_UNIT + 1
    return token.to(tl.int64), count


@triton.jit
def decode_kernel(
    qkv: tl.tensor,
    pages: tl.tensor,
    block_table: tl.tensor,
    kv_scales: tl.tensor,
    sinks: tl.tensor,
    parts: tl.tensor,
    result: tl.tensor,
    partial_outputs: tl.tensor,
    partial_log_totals: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SCALE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    SPLITS: tl.constexpr,
    ROW_TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program attends from one KV head of a row's token, or of its few, over one part of its context.

    Unless it SPLITS, a row's first part is all of it.
    """
    pdl_wait(PDL)
    kv_head, entry = tl.program_id(0) % KV_HEADS, parts + tl.program_id(0) // KV_HEADS * _PART_WORDS
    length, slot = tl.load(entry), tl.load(entry + 2).to(tl.int64)
    token, count = _read_tokens(entry + 1, ROW_TOKENS)
    part, part_count, first_place = tl.load(entry + 3), tl.load(entry + 4), tl.load(entry + 5)
    if not SPLITS:
        length, part_count = tl.where(part == 0, length, 0), 1
    if length == 0:
        return
    oldest = tl.maximum(length - count + 1 - WINDOW, 0) // KEY_TILE * KEY_TILE if WINDOW else 0
    span = tl.cdiv(length - oldest, part_count * KEY_TILE) * KEY_TILE
    begin = oldest + part * span

    members, dims = tl.arange(0, QUERY_TILE), tl.arange(0, DIM_TILE)[None, :]
    later = tl.minimum(members // GROUP, count - 1) if ROW_TOKENS > 1 else 0  # tokens after the first
    heads = kv_head * GROUP + members - later * GROUP
    inside = (members < count * GROUP)[:, None] & (dims < HEAD_DIM)
    sources = qkv + token * TOKEN_STRIDE + (later * TOKEN_STRIDE + heads * HEAD_DIM)[:, None] + dims
    queries = tl.load(sources, inside, 0.0)
    queries, score_factor, output_factor = _prepare(queries, kv_scales, kv_head, KV_HEADS, SCALE)
    peak, total = _first_softmax(sinks, heads, members < tl.where(part == 0, count * GROUP, 0))
    output, peak, total = _attend(
        queries,
        tl.zeros([QUERY_TILE], tl.int32) + length - count + later,
        tl.zeros([QUERY_TILE, DIM_TILE], tl.float32),
        peak,
        total,
        pages + kv_head * BLOCK_SIZE * HEAD_DIM,
        block_table + slot * TABLE_WIDTH,
        begin,
        tl.minimum(begin + span, length),
        score_factor,
        KV_HEADS,
        HEAD_DIM,
        BLOCK_SIZE,
        BLOCK_STRIDE,
        WINDOW,
        SOFTCAP,
        KEY_TILE,
        MASKED=True,
    )
    # A part may be empty.
    total = tl.where(total == 0, 1.0, total)
    output *= (output_factor / total)[:, None]
    vectors = later * GROUP * KV_HEADS + heads
    if part_count == 1:
        tl.store(result + (token * GROUP * KV_HEADS + vectors)[:, None] * HEAD_DIM + dims, output, inside)
    else:
        places = (first_place + part) * ROW_TOKENS * GROUP * KV_HEADS + vectors
        tl.store(partial_outputs + places[:, None] * HEAD_DIM + dims, output, inside)
        tl.store(partial_log_totals + places, peak + tl.log2(total), members < count * GROUP)


@triton.jit
def join_parts_kernel(
    split_rows: tl.tensor,
    result: tl.tensor,
    partial_outputs: tl.tensor,
    partial_log_totals: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    ROW_TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program joins one query head of one token of a row whose context was split."""
    pdl_wait(PDL)
    row_heads: tl.constexpr = ROW_TOKENS * QUERY_HEADS
    head, entry = tl.program_id(0) % row_heads, split_rows + tl.program_id(0) // row_heads * _SPLIT_WORDS
    part_count, first_place = tl.load(entry), tl.load(entry + 2)
    token, count = _read_tokens(entry + 1, ROW_TOKENS)
    if part_count == 0 or head >= count * QUERY_HEADS:
        return
    head_logs = partial_log_totals + first_place * row_heads + head
    every_part, dims = tl.arange(0, _MOST_PARTS), tl.arange(0, DIM_TILE)
    log_totals = tl.load(head_logs + every_part * row_heads, every_part < part_count, float("-inf"))
    peak = tl.max(log_totals)
    joined = tl.zeros([DIM_TILE], tl.float32)
    for first in range(0, part_count, _PARTS_AT_A_TIME):
        parts = first + tl.arange(0, _PARTS_AT_A_TIME)[:, None]
        weights = tl.exp2(tl.load(head_logs + parts * row_heads, parts < part_count, float("-inf")) - peak)
        outputs = partial_outputs + ((first_place + parts) * row_heads + head) * HEAD_DIM + dims[None, :]
        joined += tl.sum(
            tl.load(outputs, (parts < part_count) & (dims < HEAD_DIM)[None, :], 0.0) * weights, 0
        )
    joined /= tl.sum(tl.exp2(log_totals - peak))
    tl.store(result + (token * QUERY_HEADS + head) * HEAD_DIM + dims, joined, dims < HEAD_DIM)


@triton.jit
def _most_tile_parts(tiles: tl.tensor, tile_count: tl.tensor, all_parts: tl.tensor) -> tl.tensor:
    """The step's real tiles, which lead the list, share `all_parts` equally."""
    entries = tl.arange(0, _TILE_PARTS)
    real = tl.sum((tl.load(tiles + entries * _TILE_WORDS, entries < tile_count, 0) > 0).to(tl.int32))
    return tl.maximum(all_parts // tl.maximum(real, 1), 1)


@triton.jit
def tile_parts(entry: tl.tensor, most_parts: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    earlier = tl.minimum(tl.load(entry + 3), WINDOW) if WINDOW else tl.load(entry + 3)
    return tl.minimum(earlier // _SHORTEST_TILE_PART + 1, most_parts)


@triton.jit(do_not_specialize=["tile_count", "all_parts"])
def prefill_kernel(
    qkv: tl.tensor,
    pages: tl.tensor,
    block_table: tl.tensor,
    kv_scales: tl.tensor,
    sinks: tl.tensor,
    tiles: tl.tensor,
    tile_count: tl.tensor,
    all_parts: tl.tensor,
    result: tl.tensor,
    partial_outputs: tl.tensor,
    partial_log_totals: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SCALE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program attends from one KV head of a run of a sequence's tokens, over one part of their context.

    All layers have one list of tiles. A layer that fits fewer tokens in a program takes each tile in pieces.
    """
    pdl_wait(PDL)
    piece_tokens: tl.constexpr = QUERY_TILE // GROUP
    pieces: tl.constexpr = (TILE_TOKENS + piece_tokens - 1) // piece_tokens
    kv_head, piece = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    place, skipped = piece // pieces, piece % pieces * piece_tokens
    most_parts = _most_tile_parts(tiles, tile_count, all_parts)
    if place // most_parts >= tile_count:
        return
    entry, part = tiles + place // most_parts * _TILE_WORDS, place % most_parts
    count = tl.minimum(tl.load(entry) - skipped, piece_tokens)
    part_count = tile_parts(entry, most_parts, WINDOW)
    first_token, slot = tl.load(entry + 1).to(tl.int64) + skipped, tl.load(entry + 2).to(tl.int64)
    first_position = tl.load(entry + 3) + skipped
    if count <= 0 or part >= part_count:
        return
    rows, dims = tl.arange(0, QUERY_TILE), tl.arange(0, DIM_TILE)[None, :]
    tokens, heads = rows // GROUP, kv_head * GROUP + rows % GROUP
    inside = (rows < count * GROUP)[:, None] & (dims < HEAD_DIM)
    sources = qkv + first_token * TOKEN_STRIDE + (tokens * TOKEN_STRIDE + heads * HEAD_DIM)[:, None] + dims
    queries, score_factor, output_factor = _prepare(
        tl.load(sources, inside, 0.0), kv_scales, kv_head, KV_HEADS, SCALE
    )
    positions = first_position + tl.minimum(tokens, count - 1)
    output = tl.zeros([QUERY_TILE, DIM_TILE], tl.float32)
    peak, total = _first_softmax(sinks, heads, rows < tl.where(part == 0, count * GROUP, 0))

    # Three stretches: the window's far edge, the tiles that every query sees, and the diagonal.
    end = first_position + count
    diagonal = (first_position + 1) // KEY_TILE * KEY_TILE
    oldest = tl.maximum(first_position + 1 - WINDOW, 0) // KEY_TILE * KEY_TILE if WINDOW else 0
    shared = tl.minimum(tl.cdiv(tl.maximum(end - WINDOW, 0), KEY_TILE) * KEY_TILE, diagonal) if WINDOW else 0
    span = tl.cdiv(end - oldest, part_count * KEY_TILE) * KEY_TILE
    begin = oldest + part * span
    for stretch in tl.static_range(0 if WINDOW else 1, 3):
        output, peak, total = _attend(
            queries,
            positions,
            output,
            peak,
            total,
            pages + kv_head * BLOCK_SIZE * HEAD_DIM,
            block_table + slot * TABLE_WIDTH,
            tl.maximum(begin, oldest if stretch == 0 else (shared if stretch == 1 else diagonal)),
            tl.minimum(begin + span, shared if stretch == 0 else (diagonal if stretch == 1 else end)),
            score_factor,
            KV_HEADS,
            HEAD_DIM,
            BLOCK_SIZE,
            BLOCK_STRIDE,
            WINDOW,
            SOFTCAP,
            KEY_TILE,
            MASKED=stretch != 1,
        )
    # A query may see nothing of a part.
    total = tl.where(total == 0, 1.0, total)
    output *= (output_factor / total)[:, None]
    vectors = tokens * GROUP * KV_HEADS + heads
    if part_count == 1:
        tl.store(
            result + (first_token * GROUP * KV_HEADS + vectors)[:, None] * HEAD_DIM + dims, output, inside
        )
    else:
        vectors += (place * TILE_TOKENS + skipped) * GROUP * KV_HEADS
        tl.store(partial_outputs + vectors[:, None] * HEAD_DIM + dims, output, inside)
        tl.store(partial_log_totals + vectors, peak + tl.log2(total), rows < count * GROUP)


@triton.jit(do_not_specialize=["tile_count", "all_parts"])
def join_tiles_kernel(
    tiles: tl.tensor,
    tile_count: tl.tensor,
    all_parts: tl.tensor,
    result: tl.tensor,
    partial_outputs: tl.tensor,
    partial_log_totals: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program joins a few query heads of a prefill tile whose context was split."""
    pdl_wait(PDL)
    entry = tiles + tl.program_id(1) * _TILE_WORDS
    most_parts = _most_tile_parts(tiles, tile_count, all_parts)
    real_heads, part_count = tl.load(entry) * QUERY_HEADS, tile_parts(entry, most_parts, WINDOW)
    if tl.program_id(0) * HEAD_TILE >= real_heads or part_count == 1:
        return
    # The axes are [head, part, feature]. Triton gives the warps the first, so each sums its own parts.
    heads = tl.minimum(tl.program_id(0) * HEAD_TILE + tl.arange(0, HEAD_TILE), real_heads - 1)[:, None, None]
    dims = tl.arange(0, DIM_TILE)[None, None, :]
    joined, total = tl.zeros([HEAD_TILE, 1, DIM_TILE], tl.float32), tl.zeros([HEAD_TILE, 1, 1], tl.float32)
    peak = tl.full([HEAD_TILE, 1, 1], _LOWEST, tl.float32)
    for first in range(0, part_count, _PARTS_AT_A_TIME):
        parts = first + tl.arange(0, _PARTS_AT_A_TIME)[None, :, None]
        vectors = (tl.program_id(1) * most_parts + parts) * TILE_TOKENS * QUERY_HEADS + heads
        log_totals = tl.load(partial_log_totals + vectors, parts < part_count, float("-inf"))
        outputs = tl.load(
            partial_outputs + vectors * HEAD_DIM + dims, (parts < part_count) & (dims < HEAD_DIM), 0.0
        )
        new_peak = tl.maximum(peak, tl.max(log_totals, 1, keep_dims=True))
        weights, decay, peak = tl.exp2(log_totals - new_peak), tl.exp2(peak - new_peak), new_peak
        joined = joined * decay + tl.sum(outputs * weights, 1, keep_dims=True)
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
    places = (tl.load(entry + 1).to(tl.int64) * QUERY_HEADS + heads) * HEAD_DIM + dims
    tl.store(result + places, joined / total, dims < HEAD_DIM)
