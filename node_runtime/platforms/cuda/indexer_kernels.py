"""Sparse attention's indexer in Triton: the cache write, every earlier token's score, and the top-k.

The last two take a slab of the step's tokens, from `first_token` on, whose scores fit one buffer.
"""

import triton
import triton.language as tl

from node_runtime.platforms.cuda.latent_kernels import rotated
from node_runtime.platforms.cuda.pdl import pdl_wait


@triton.jit
def store_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    pages: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    rope_table: tl.tensor,
    key_norm: tl.tensor,
    EPSILON: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAIRS: tl.constexpr,
    PAIR_TILE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    DIM_TILE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program turns a token's queries in place, and writes its normed and turned key."""
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    position, block = tl.load(positions + token), tl.load(blocks + token)
    if block < 0:
        return
    features = tl.arange(0, DIM_TILE)
    inside = features < DIM
    key = tl.load(keys + token * DIM + features, inside, 0.0).to(tl.float32)
    key = tl.where(inside, key - tl.sum(key) / DIM, 0.0)
    key *= tl.rsqrt(tl.sum(key * key) / DIM + EPSILON) * tl.load(key_norm + features, inside, 0.0)
    key += tl.load(key_norm + DIM + features, inside, 0.0)
    target = pages + block.to(tl.int64) * PAGE_STRIDE + position % BLOCK_SIZE * DIM
    tl.store(target + features, key, inside)

    # The key is then turned where it lies. Each barrier keeps threads from features that others still use.
    tl.debug_barrier()
    heads, pairs = tl.arange(0, HEAD_TILE)[:, None], tl.arange(0, PAIR_TILE)[None, :]
    own, is_pair = queries + (token * HEADS + heads) * DIM, pairs < PAIRS
    angles = rope_table + position.to(tl.int64) * (2 * PAIRS)
    key_first, key_second = rotated(
        target + tl.zeros([1, 1], tl.int32), 1, angles, PAIRS, PAIR_TILE, INTERLEAVED
    )
    first, second = rotated(own, HEADS, angles, PAIRS, PAIR_TILE, INTERLEAVED)
    tl.debug_barrier()
    tl.store(target + pairs, key_first, is_pair)
    tl.store(target + PAIRS + pairs, key_second, is_pair)
    tl.store(own + pairs, first, is_pair & (heads < HEADS))
    tl.store(own + PAIRS + pairs, second, is_pair & (heads < HEADS))


@triton.jit(do_not_specialize=["first_token"])
def score_kernel(
    queries: tl.tensor,
    weights: tl.tensor,
    pages: tl.tensor,
    block_table: tl.tensor,
    token_places: tl.tensor,
    positions: tl.tensor,
    scores: tl.tensor,
    scores_stride: tl.tensor,
    first_token: tl.tensor,
    TOP_K: tl.constexpr,
    SLOT_TOKENS: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    DIM_TILE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid's first axis is the slab's tokens, and its second divides their contexts.

    Up to TOKEN_TILE neighbours in a row share their reads of keys: the first one's program scores for all.
    """
    pdl_wait(PDL)
    row = tl.program_id(0)
    token = (first_token + row).to(tl.int64)
    place, position = tl.load(token_places + token), tl.load(positions + token)
    follows = tl.load(token_places + token - 1, row > 0, -1) // SLOT_TOKENS == place // SLOT_TOKENS
    if (row > 0) & follows & (position % TOKEN_TILE != 0):
        return
    members = tl.arange(0, TOKEN_TILE)
    may_follow = (row + members < tl.num_programs(0)) & (position % TOKEN_TILE + members < TOKEN_TILE)
    is_member = tl.load(positions + token + members, may_follow, -1) == position + members
    is_member &= tl.load(token_places + token + members, may_follow, -1) == place + members
    count = tl.sum(is_member.to(tl.int32))
    length = position + count
    span = tl.cdiv(length, tl.num_programs(1) * KEY_TILE) * KEY_TILE
    begin = tl.program_id(1) * span
    if (length <= TOP_K) | (begin >= length):  # a padding token's position is 0
        return

    columns, features = tl.arange(0, TOKEN_TILE * HEAD_TILE), tl.arange(0, DIM_TILE)[None, :]
    heads = (token + columns // HEAD_TILE) * HEADS + columns % HEAD_TILE
    is_head = (columns // HEAD_TILE < count) & (columns % HEAD_TILE < HEADS)
    own = tl.trans(
        tl.load(queries + heads[:, None] * DIM + features, is_head[:, None] & (features < DIM), 0.0)
    )
    head_weights = tl.load(weights + heads, is_head, 0.0).to(tl.float32)
    block_row = block_table + (place // SLOT_TOKENS).to(tl.int64) * TABLE_WIDTH
    targets = scores + (row + members)[None, :] * scores_stride
    for first in range(begin, tl.minimum(begin + span, length), KEY_TILE):
        keys = first + tl.arange(0, KEY_TILE)[:, None]
        blocks = tl.load(block_row + keys // BLOCK_SIZE, keys < length, 0).to(tl.int64)
        places = blocks * PAGE_STRIDE + keys % BLOCK_SIZE * DIM + features
        vectors = tl.load(pages + places, (keys < length) & (features < DIM), 0.0)
        by_head = tl.maximum(tl.dot(vectors, own, input_precision="ieee"), 0.0) * head_weights[None, :]
        sums = tl.sum(tl.reshape(by_head, [KEY_TILE, TOKEN_TILE, HEAD_TILE]), 2)
        tl.store(targets + keys, sums, (keys < length) & (members < count)[None, :])


@triton.jit
def _ranks(scores: tl.tensor, keys: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The scores as unsigned integers in the same order. A row is readable up to a multiple of 16."""
    bits = tl.load(scores + keys, keys < tl.cdiv(length, 16) * 16, 0.0).to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) | -(1 << 31))).to(tl.uint32, bitcast=True)


@triton.jit(do_not_specialize=["first_token"])
def top_k_kernel(
    block_table: tl.tensor,
    token_places: tl.tensor,
    positions: tl.tensor,
    chosen: tl.tensor,
    scores: tl.tensor,
    scores_stride: tl.tensor,
    first_token: tl.tensor,
    TOP_K: tl.constexpr,
    SLOT_TOKENS: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIGIT_BITS: tl.constexpr,
    KEY_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program writes the cache slots of one token's best positions, in the order of the positions.

    It finds the least score that is chosen by radix selection. Of equal scores the earliest win, so all ranks
    choose alike. A token that has no more than TOP_K positions gets them all.
    """
    pdl_wait(PDL)
    token = (first_token + tl.program_id(0)).to(tl.int64)
    length = tl.load(positions + token) + 1
    block_row = block_table + (tl.load(token_places + token) // SLOT_TOKENS).to(tl.int64) * TABLE_WIDTH
    own, members = scores + tl.program_id(0) * scores_stride, tl.arange(0, KEY_TILE)

    # All whose leading bits (those in `known`) exceed `least` are chosen, and `wanted` of the `tied` others.
    least, known = tl.zeros([], tl.uint32), tl.zeros([], tl.uint32)
    wanted, tied, shift = tl.minimum(length, TOP_K), length, tl.full([], 32, tl.int32)
    digits = tl.arange(0, 1 << DIGIT_BITS)
    while (tied > wanted) & (shift > 0):
        shift -= DIGIT_BITS
        counts = tl.zeros([1 << DIGIT_BITS], tl.int32)
        for first in range(0, length, KEY_TILE):
            ranks = _ranks(own, first + members, length)
            digit = (ranks >> shift.to(tl.uint32)).to(tl.int32) & ((1 << DIGIT_BITS) - 1)
            counts += tl.histogram(
                digit, 1 << DIGIT_BITS, (first + members < length) & (ranks & known == least)
            )
        cut = tl.max(tl.where(tl.cumsum(counts, reverse=True) >= wanted, digits, 0))
        wanted -= tl.sum(tl.where(digits > cut, counts, 0))
        tied = tl.sum(tl.where(digits == cut, counts, 0))
        least |= cut.to(tl.uint32) << shift.to(tl.uint32)
        known |= tl.full([], (1 << DIGIT_BITS) - 1, tl.uint32) << shift.to(tl.uint32)

    above_before, tied_before = 0, 0
    for first in range(0, length, KEY_TILE):
        keys = first + members
        leading = _ranks(own, keys, length) & known
        is_above, is_tied = (keys < length) & (leading > least), (keys < length) & (leading == least)
        # One scan counts both kinds.
        marks = is_above.to(tl.int32) + (is_tied.to(tl.int32) << 16)
        earlier, in_tile = tl.cumsum(marks) - marks, tl.sum(marks)
        earlier_ties = tied_before + (earlier >> 16)
        is_chosen = is_above | (is_tied & (earlier_ties < wanted))
        blocks = tl.load(block_row + keys // BLOCK_SIZE, keys < length, 0)
        places = above_before + (earlier & 0xFFFF) + tl.minimum(earlier_ties, wanted)
        tl.store(chosen + token * TOP_K + places, blocks * BLOCK_SIZE + keys % BLOCK_SIZE, is_chosen)
        above_before += in_tile & 0xFFFF
        tied_before += in_tile >> 16
