"""Latent attention in Triton: the cache write, and the absorbed and the expanded way to attend.

A layer's pages are [block, token, the latent's features and then the rotated key's], with PAGE_STRIDE
numbers from one block to the next. An FP8 cache has `kv_scales`: the rotated key's, and then the latent's.
"""

import torch
import triton
import triton.language as tl

from node_runtime.platforms.cuda import latent_plan
from node_runtime.platforms.cuda.pdl import pdl_wait

_PART_WORDS = tl.constexpr(latent_plan.PART_WORDS)
_SPLIT_WORDS = tl.constexpr(latent_plan.SPLIT_WORDS)
_RUN_WORDS = tl.constexpr(latent_plan.RUN_WORDS)
_TILE_WORDS = tl.constexpr(latent_plan.TILE_WORDS)
# Finite, so that a query which has seen no position yet gives weights of 0 and not NaN.
_LOWEST = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(1.4426950408889634)
_LARGEST_FP8 = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)


@triton.jit
def rotated(
    vectors: tl.tensor,
    count: tl.constexpr,
    angles: tl.tensor,
    PAIRS: tl.constexpr,
    PAIR_TILE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Reads and turns the pairs of the first `count` in a column of vectors. Returns their two members."""
    pairs, exists = tl.arange(0, PAIR_TILE)[None, :], tl.arange(0, vectors.shape[0])[:, None] < count
    if INTERLEAVED:
        features = tl.arange(0, 2 * PAIR_TILE)[None, :]
        whole = tl.load(vectors + features, exists & (features < 2 * PAIRS), 0.0).to(tl.float32)
        first, second = tl.split(tl.reshape(whole, [vectors.shape[0], PAIR_TILE, 2]))
    else:
        first = tl.load(vectors + pairs, exists & (pairs < PAIRS), 0.0).to(tl.float32)
        second = tl.load(vectors + PAIRS + pairs, exists & (pairs < PAIRS), 0.0).to(tl.float32)
    cosine = tl.load(angles + pairs, pairs < PAIRS, 0.0)
    sine = tl.load(angles + PAIRS + pairs, pairs < PAIRS, 0.0)
    return first * cosine - second * sine, second * cosine + first * sine


@triton.jit
def _stored(numbers: tl.tensor, kv_scales: tl.tensor, which: tl.constexpr) -> tl.tensor:
    if kv_scales is not None:
        # NaN stays, so that sampling still reports it.
        scaled = numbers / tl.load(kv_scales + which)
        numbers = tl.clamp(scaled, -_LARGEST_FP8, _LARGEST_FP8, propagate_nan=tl.PropagateNan.ALL)
    return numbers


@triton.jit
def store_kernel(
    queries: tl.tensor,
    latents: tl.tensor,
    pages: tl.tensor,
    kv_scales: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    rope_table: tl.tensor,
    kv_norm: tl.tensor,
    LATENTS_STRIDE: tl.constexpr,
    EPSILON: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    RANK_TILE: tl.constexpr,
    ROPE_TILE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program turns a token's queries in place, and writes its normed latent and its turned key."""
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    position, block = tl.load(positions + token), tl.load(blocks + token)
    if block < 0:
        return
    angles = rope_table + position.to(tl.int64) * ROPE
    heads, pairs = tl.arange(0, HEAD_TILE)[:, None], tl.arange(0, ROPE_TILE // 2)[None, :]
    features, is_pair = tl.arange(0, RANK_TILE), pairs < ROPE // 2
    source, own = latents + token * LATENTS_STRIDE, queries + (token * HEADS + heads) * (NOPE + ROPE) + NOPE
    latent = tl.load(source + features, features < RANK, 0.0).to(tl.float32)
    gains = tl.load(kv_norm + features, features < RANK, 0.0).to(tl.float32)
    key = source + tl.full([1, 1], RANK, tl.int32)
    key_first, key_second = rotated(key, 1, angles, ROPE // 2, ROPE_TILE // 2, INTERLEAVED)
    first, second = rotated(own, HEADS, angles, ROPE // 2, ROPE_TILE // 2, INTERLEAVED)
    latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + EPSILON) * gains

    target = pages + block.to(tl.int64) * PAGE_STRIDE + position % BLOCK_SIZE * (RANK + ROPE)
    tl.store(target + features, _stored(latent, kv_scales, 1), features < RANK)
    tl.store(target + RANK + pairs, _stored(key_first, kv_scales, 0), is_pair)
    tl.store(target + RANK + ROPE // 2 + pairs, _stored(key_second, kv_scales, 0), is_pair)
    tl.debug_barrier()  # a thread overwrites features that another reads
    tl.store(own + pairs, first, is_pair & (heads < HEADS))
    tl.store(own + ROPE // 2 + pairs, second, is_pair & (heads < HEADS))


@triton.jit(do_not_specialize=["tokens"])
def head_gemm_kernel(
    states: tl.tensor,
    weight: tl.tensor,
    result: tl.tensor,
    tokens: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    WEIGHT_HEAD_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiplies [token, head, input] by [head, input, output]."""
    pdl_wait(PDL)
    outputs = tl.program_id(0) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)[None, :]
    head, inputs = tl.program_id(1), tl.arange(0, INPUT_TILE)
    rows = tl.program_id(2).to(tl.int64) * TOKEN_TILE + tl.arange(0, TOKEN_TILE)[:, None]
    vectors = states + tl.minimum(rows, tokens - 1) * TOKEN_STRIDE + head * HEAD_STRIDE + inputs[None, :]
    weights = weight + head * WEIGHT_HEAD_STRIDE + inputs[:, None] * INPUT_STRIDE + outputs * OUTPUT_STRIDE
    sums = tl.zeros([TOKEN_TILE, OUTPUT_TILE], tl.float32)
    for first in range(0, INPUTS, INPUT_TILE):
        inside = inputs < (INPUTS - first if INPUTS % INPUT_TILE else INPUT_TILE)
        left = tl.load(vectors + first, inside[None, :], 0.0)
        right = tl.load(weights + first * INPUT_STRIDE, inside[:, None] & (outputs < OUTPUTS), 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    tl.store(result + (rows * HEADS + head) * OUTPUTS + outputs, sums, (rows < tokens) & (outputs < OUTPUTS))


@triton.jit
def _columns(rows: tl.tensor, FIRST: tl.constexpr, END: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Loads a tile of features from FIRST on, with zeros from END on."""
    features = FIRST + tl.arange(0, TILE)[None, :]
    return tl.load(rows + features, features < END, 0.0) if FIRST + TILE > END else tl.load(rows + features)


@triton.jit
def absorbed_kernel(
    queries: tl.tensor,
    folded: tl.tensor,
    pages: tl.tensor,
    kv_scales: tl.tensor,
    rows: tl.tensor,
    first_parts: tl.tensor,
    parts: tl.tensor,
    partial_outputs: tl.tensor,
    partial_log_totals: tl.tensor,
    SCALE: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
    SPARSE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    RANK_TILE: tl.constexpr,
    ROPE_TILE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attends to the cached vectors themselves, and replaces each of the `folded` queries by its output.

    Every head of a tile's tokens is a query, and the grid's first axis divides those. Its second divides
    the parts. `rows` is the block table. If SPARSE, it is each token's chosen cache slots instead, and a tile
    is one token.
    """
    pdl_wait(PDL)
    members = tl.program_id(0) * QUERY_TILE + tl.arange(0, QUERY_TILE)
    features, turned = tl.arange(0, RANK_TILE)[None, :], tl.arange(0, ROPE_TILE)[None, :]
    scale, output_factor = SCALE * _LOG2_E, 1.0
    if kv_scales is not None:
        output_factor = tl.load(kv_scales + 1)
        scale, key_factor = scale * output_factor, tl.load(kv_scales) / output_factor

    for part in range(tl.load(first_parts + tl.program_id(1)), tl.load(first_parts + tl.program_id(1) + 1)):
        entry = parts + part * _PART_WORDS
        count, token, slot = tl.load(entry), tl.load(entry + 1).to(tl.int64), tl.load(entry + 2).to(tl.int64)
        position, begin = tl.load(entry + 3), tl.load(entry + 4)
        end, place = tl.load(entry + 5), tl.load(entry + 6)
        row, last = (
            rows + (token if SPARSE else slot) * ROW_WIDTH,
            tl.minimum(position + members // HEADS, end - 1),
        )
        own, is_query = (token * HEADS + members)[:, None], (members < count * HEADS)[:, None]
        plain = tl.load(folded + own * RANK + features, is_query & (features < RANK), 0.0)
        rotary = tl.load(queries + own * (NOPE + ROPE) + NOPE + turned, is_query & (turned < ROPE), 0.0)
        if kv_scales is not None and plain.dtype == tl.bfloat16:
            plain, rotary = plain.to(tl.float16), rotary.to(tl.float16)  # FP8 widens to this at once
        output = tl.zeros([QUERY_TILE, RANK_TILE], tl.float32)
        peak, total = tl.full([QUERY_TILE], _LOWEST, tl.float32), tl.zeros([QUERY_TILE], tl.float32)

        for first in range(begin, end, KEY_TILE):
            keys = first + tl.arange(0, KEY_TILE)
            # What lies past the end may be NaN, which a weight of 0 would not hide, so the last key repeats.
            read = tl.minimum(keys, end - 1)
            if SPARSE:
                read = tl.load(row + read)
            blocks = read // BLOCK_SIZE if SPARSE else tl.load(row + read // BLOCK_SIZE)
            vectors = (pages + (blocks.to(tl.int64) * PAGE_STRIDE + read % BLOCK_SIZE * (RANK + ROPE)))[
                :, None
            ]
            latents = _columns(vectors, 0, RANK, RANK_TILE).to(plain.dtype)
            shared = _columns(vectors, RANK, RANK + ROPE, ROPE_TILE).to(plain.dtype)
            scores = tl.dot(rotary, tl.trans(shared), input_precision="ieee")
            if kv_scales is not None:
                scores *= key_factor
            scores = tl.dot(plain, tl.trans(latents), scores, input_precision="ieee")
            scores = tl.where(keys[None, :] <= last[:, None], scores * scale, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            output = tl.dot(weights.to(plain.dtype), latents, output * decay[:, None], input_precision="ieee")
            peak, total = new_peak, total * decay + tl.sum(weights, 1)

        total = tl.where(total == 0, 1.0, total)  # a part may lie wholly after a query
        output *= (output_factor / total)[:, None]
        if place < 0:
            targets = folded + token * (HEADS * RANK)
        else:
            targets = partial_outputs + place * (TILE_TOKENS * HEADS * RANK)
            own_logs = partial_log_totals + place * (TILE_TOKENS * HEADS) + members
            tl.store(own_logs, peak + tl.log2(total), members < count * HEADS)
        tl.store(targets + members[:, None] * RANK + features, output, is_query & (features < RANK))


@triton.jit
def join_kernel(
    splits: tl.tensor,
    folded: tl.tensor,
    partial_outputs: tl.tensor,
    partial_log_totals: tl.tensor,
    TILE_TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    PART_TILE: tl.constexpr,
    FEATURE_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program joins the parts of some features of one query, in a tile whose context was split."""
    pdl_wait(PDL)
    member, entry = tl.program_id(0), splits + tl.program_id(1) * _SPLIT_WORDS
    count, token = tl.load(entry), tl.load(entry + 1).to(tl.int64)
    first_place, part_count = tl.load(entry + 2), tl.load(entry + 3)
    if member >= count * HEADS:
        return
    # Each row of these keeps a softmax of its own, so that threads meet only after the loop.
    features = tl.program_id(2) * FEATURE_TILE + tl.arange(0, FEATURE_TILE)
    lanes = tl.arange(0, PART_TILE)[:, None]
    joined = tl.zeros([PART_TILE, FEATURE_TILE], tl.float32)
    peak = tl.full([PART_TILE, 1], _LOWEST, tl.float32)
    total = tl.zeros([PART_TILE, 1], tl.float32)
    for first in range(0, part_count, PART_TILE):
        exists = first + lanes < part_count
        places = (first_place + first + lanes) * (TILE_TOKENS * HEADS) + member
        log_totals = tl.load(partial_log_totals + places, exists, float("-inf"))
        outputs = tl.load(partial_outputs + places * RANK + features, exists & (features < RANK), 0.0)
        new_peak = tl.maximum(peak, log_totals)
        weights, decay = tl.exp2(log_totals - new_peak), tl.exp2(peak - new_peak)
        joined, total, peak = joined * decay + outputs * weights, total * decay + weights, new_peak
    shares = tl.exp2(peak - tl.max(peak))
    output = tl.sum(joined * shares, 0) / tl.sum(total * shares)
    tl.store(folded + (token * HEADS + member) * RANK + features, output, features < RANK)


@triton.jit
def gather_kernel(
    pages: tl.tensor,
    kv_scales: tl.tensor,
    block_table: tl.tensor,
    runs: tl.tensor,
    context: tl.tensor,
    TABLE_WIDTH: tl.constexpr,
    RUN_TOKENS: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    FEATURE_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program copies some features of a run of cached vectors, and pads the run with zeros."""
    pdl_wait(PDL)
    entry = runs + tl.program_id(1) * _RUN_WORDS
    count, slot, position = tl.load(entry), tl.load(entry + 1).to(tl.int64), tl.load(entry + 2)
    members = tl.arange(0, RUN_TOKENS)[:, None]
    features = tl.program_id(0) * FEATURE_TILE + tl.arange(0, FEATURE_TILE)[None, :]
    positions, inside = position + members, features < RANK + ROPE
    blocks = tl.load(block_table + slot * TABLE_WIDTH + positions // BLOCK_SIZE, members < count, 0)
    places = blocks.to(tl.int64) * PAGE_STRIDE + positions % BLOCK_SIZE * (RANK + ROPE) + features
    numbers = tl.load(pages + places, (members < count) & inside, 0.0)
    if kv_scales is not None:
        numbers = numbers.to(tl.float32) * tl.where(
            features < RANK, tl.load(kv_scales + 1), tl.load(kv_scales)
        )
    tl.store(context + (tl.program_id(1) * RUN_TOKENS + members) * (RANK + ROPE) + features, numbers, inside)


@triton.jit
def expanded_kernel(
    queries: tl.tensor,
    context: tl.tensor,
    expanded: tl.tensor,
    tiles: tl.tensor,
    result: tl.tensor,
    log_totals: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    NOPE_TILE: tl.constexpr,
    REST_TILE: tl.constexpr,
    ROPE_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program attends from one head of a run of tokens, over the keys that one piece has of their row.

    `expanded` is [position, head, the key's plain features and then the value's]. The key's rotated ones are
    in `context`. Tiles are powers of two, so 192 plain features take NOPE_TILE and REST_TILE.
    """
    pdl_wait(PDL)
    head = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    entry = tiles + tl.program_id(1) * _TILE_WORDS
    count, token, place = tl.load(entry), tl.load(entry + 1).to(tl.int64), tl.load(entry + 2).to(tl.int64)
    position, end, resumes = tl.load(entry + 3), tl.load(entry + 4), tl.load(entry + 5)
    if count == 0:
        return
    members, features = tl.arange(0, QUERY_TILE), tl.arange(0, VALUE_TILE)[None, :]
    rows = (token + tl.minimum(members, count - 1)) * HEADS + head
    own = queries + rows[:, None] * (NOPE + ROPE)
    plain, rotary = _columns(own, 0, NOPE, NOPE_TILE), _columns(own, NOPE, NOPE + ROPE, ROPE_TILE)
    if REST_TILE:
        rest = _columns(own, NOPE_TILE, NOPE, REST_TILE)
    # An earlier piece's normalised output counts as one key, whose score is that piece's log of the total.
    targets = result + rows[:, None] * VALUE + features
    output = tl.load(targets, features < resumes * VALUE, 0.0).to(tl.float32)
    peak = tl.load(log_totals + rows, members < resumes * QUERY_TILE, _LOWEST)
    total = tl.zeros([QUERY_TILE], tl.float32) + resumes

    keys = tl.arange(0, KEY_TILE)
    stride: tl.constexpr = HEADS * (NOPE + VALUE)
    head_keys, shared_keys = (
        expanded + place * stride + head * (NOPE + VALUE),
        context + place * (RANK + ROPE),
    )
    # Two stretches: the tiles that every query sees, and the diagonal.
    diagonal = tl.maximum(tl.minimum(position + 1, end), 0) // KEY_TILE * KEY_TILE
    for masked in tl.static_range(2):
        for first in range(diagonal if masked else 0, end if masked else diagonal, KEY_TILE):
            vectors = head_keys + (first + keys)[:, None] * stride
            shared = _columns(
                shared_keys + (first + keys)[:, None] * (RANK + ROPE), RANK, RANK + ROPE, ROPE_TILE
            )
            scores = tl.dot(plain, tl.trans(_columns(vectors, 0, NOPE, NOPE_TILE)), input_precision="ieee")
            if REST_TILE:
                others = _columns(vectors, NOPE_TILE, NOPE, REST_TILE)
                scores = tl.dot(rest, tl.trans(others), scores, input_precision="ieee")
            scores = tl.dot(rotary, tl.trans(shared), scores, input_precision="ieee")
            if masked:
                last = tl.minimum(position + members, end - 1)
                scores = tl.where((first + keys)[None, :] <= last[:, None], scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * (SCALE * _LOG2_E))
            weights, decay = tl.exp2(scores * (SCALE * _LOG2_E) - new_peak[:, None]), tl.exp2(peak - new_peak)
            values = _columns(vectors, NOPE, NOPE + VALUE, VALUE_TILE)
            output = tl.dot(weights.to(values.dtype), values, output * decay[:, None], input_precision="ieee")
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
    tl.store(targets, output / total[:, None], (members < count)[:, None] & (features < VALUE))
    tl.store(log_totals + rows, peak + tl.log2(total), members < count)
