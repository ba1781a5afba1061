"""The recurrent layers' chunked form, on tensor cores, for rows of any lengths.

`chunk_kernel` does all that needs no state, for every chunk at once. `scan_kernel` then takes each row's
chunks in turn with the state in registers, so a state is read and written once however long the row is. With
a chunk's tokens as the rows of Q, K and V, and the state S before it as [key, value]:

    U = corrections (gain V - recall K S)    (in Mamba2, U = V)
    output = read Q S + scores U
    S = decay S + K^T write U

`gain`, `recall`, `read` and `write` are a factor for each token. They hold the decays, and the lengths of the
delta rule's queries and keys, which are therefore never rounded again.
"""

import math

import triton
import triton.language as tl

from node_runtime.platforms.cuda.pdl import pdl_wait
from node_runtime.platforms.cuda.recurrent_kernels import (
    UNIT_LENGTH_EPSILON,
    chunk_number,
    count_rows,
    matrix_places,
    read_rates,
    read_run,
)

FACTORS = 5  # they lie as [chunk, head, factor, token]
_FACTORS = tl.constexpr(FACTORS)
_READ, _WRITE, _DECAY, _RECALL, _GAIN = (tl.constexpr(place) for place in range(FACTORS))
# What decays further is lost in rounding anyway, and would take the digits of the running sum with it.
_LEAST_LOG_DECAY = tl.constexpr(-30.0)
_NEVER = tl.constexpr(-math.inf)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _invert(
    lower: tl.tensor, rows: tl.tensor, columns: tl.tensor, LEVELS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """The inverse of 1 - `lower`, which is strictly lower triangular, by joining ever larger diagonal blocks.

    For the delta rule no number here exceeds 1. The terms of a power series would grow when keys repeat.
    """
    inverse = tl.where(rows == columns, 1.0, tl.where(rows >> 1 == columns >> 1, lower, 0.0))
    lower = lower.to(DTYPE)
    for level in tl.static_range(1, LEVELS):
        rounded = inverse.to(DTYPE)
        half = tl.dot(rounded, lower, input_precision="ieee")
        # What the product adds outside the joined blocks is dropped, and so is what lies within the old ones.
        joined = tl.dot(half.to(DTYPE), rounded, input_precision="ieee")
        inverse = tl.where((rows ^ columns) >> level == 1, joined, inverse)
    return inverse


@triton.jit
def _inverse_lengths(products: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Takes the products of some vectors with each other."""
    return tl.rsqrt(tl.sum(tl.where(rows == columns, products, 0.0), 1) + UNIT_LENGTH_EPSILON)


@triton.jit
def chunk_kernel(
    mixed: tl.tensor,
    rates: tl.tensor,
    decay_rate: tl.tensor,
    step_bias: tl.tensor,
    skip: tl.tensor,
    scores: tl.tensor,
    corrections: tl.tensor,
    factors: tl.tensor,
    runs: tl.tensor,
    RATES_STRIDE: tl.constexpr,
    LEAST_STEP: tl.constexpr,
    MOST_STEP: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_TILE: tl.constexpr,
    LEVELS: tl.constexpr,
    DELTA: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes one head of one chunk of 2**LEVELS tokens. Its matrices are [token, head, token]."""
    pdl_wait(PDL)
    chunk: tl.constexpr = 1 << LEVELS
    all_keys: tl.constexpr = KEY_HEADS * KEY_DIM
    channels: tl.constexpr = 2 * all_keys + HEADS * VALUE_DIM
    head = tl.program_id(0)
    left, token, _, _ = read_run(runs, tl.program_id(1))
    if left == 0:
        return
    tokens, features = tl.arange(0, chunk), tl.arange(0, KEY_TILE)[None, :]
    rows, columns, own = tokens[:, None], tokens[None, :], tokens < left
    vectors = mixed + token * channels + head // (HEADS // KEY_HEADS) * KEY_DIM + (rows * channels + features)
    queries = tl.load(vectors, (rows < left) & (features < KEY_DIM), 0.0)
    keys = tl.load(vectors + all_keys, (rows < left) & (features < KEY_DIM), 0.0)
    token_rates = rates + (token + tokens) * RATES_STRIDE
    log_decays, gains = read_rates(
        token_rates, own, head, decay_rate, step_bias, HEADS, LEAST_STEP, MOST_STEP, DELTA
    )
    log_decays = tl.where(own, tl.maximum(log_decays, _LEAST_LOG_DECAY) * _LOG2_E, 0.0)
    so_far, total = tl.cumsum(log_decays, 0), tl.sum(log_decays, 0)
    # The decay from each column's token to each row's.
    between = tl.exp2(tl.where(rows >= columns, so_far[:, None] - so_far[None, :], _NEVER))

    places = (token * HEADS + head) * chunk + (rows * (HEADS * chunk) + columns)
    token_factors = (
        factors + (chunk_number(runs, tl.program_id(1)) * HEADS + head) * (_FACTORS * chunk) + tokens
    )
    from_start, to_end = tl.exp2(so_far), tl.exp2(tl.minimum(total - so_far, 0.0))
    tl.store(token_factors + _DECAY * chunk, tl.zeros([chunk], tl.float32) + tl.exp2(total))
    if DELTA:
        query_products = tl.dot(queries, tl.trans(queries), input_precision="ieee")
        query_scales = _inverse_lengths(query_products, rows, columns) * KEY_DIM**-0.5
        key_products = tl.dot(keys, tl.trans(keys), input_precision="ieee")
        key_scales = _inverse_lengths(key_products, rows, columns)
        between *= key_scales[None, :]
        products = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        tl.store(scores + places, products * between * query_scales[:, None], rows < left)
        tl.store(token_factors + _READ * chunk, from_start * query_scales)
        tl.store(token_factors + _WRITE * chunk, to_end * key_scales)
        tl.store(token_factors + _RECALL * chunk, from_start * key_scales * gains)
        tl.store(token_factors + _GAIN * chunk, gains)
        # Each u depends on the chunk's earlier ones, which makes a triangular system of equations.
        system = tl.where(rows == columns, 0.0, key_products * between * -(gains * key_scales)[:, None])
        # float16 has three more digits than bfloat16.
        narrow: tl.constexpr = tl.float32 if keys.dtype == tl.float32 else tl.float16
        tl.store(corrections + places, _invert(system, rows, columns, LEVELS, narrow), rows < left)
    else:
        products = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        skips = tl.where(rows == columns, tl.load(skip + head), 0.0)
        tl.store(scores + places, products * between * gains[None, :] + skips, rows < left)
        tl.store(token_factors + _READ * chunk, from_start)
        tl.store(token_factors + _WRITE * chunk, to_end * gains)


@triton.jit(do_not_specialize=["first_page", "pool_blocks"])
def scan_kernel(
    mixed: tl.tensor,
    scores: tl.tensor,
    corrections: tl.tensor,
    factors: tl.tensor,
    output: tl.tensor,
    runs: tl.tensor,
    pool: tl.tensor,
    block_table: tl.tensor,
    first_page: tl.tensor,
    pool_blocks: tl.tensor,
    PAGE: tl.constexpr,
    PLANES: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
    DELTA: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes some rows of one head's matrix through all the tokens of a batch's row.

    The tokens are the rows of each product, so that a thread needs the factors of only two. The grid's second
    axis shares out the batch's rows.
    """
    pdl_wait(PDL)
    tiles: tl.constexpr = (VALUE_DIM + VALUE_TILE - 1) // VALUE_TILE
    all_keys: tl.constexpr = KEY_HEADS * KEY_DIM
    all_values: tl.constexpr = HEADS * VALUE_DIM
    channels: tl.constexpr = 2 * all_keys + all_values
    head, first_feature = tl.program_id(0) // tiles, tl.program_id(0) % tiles * VALUE_TILE
    first_row, features = head * VALUE_DIM + first_feature, tl.arange(0, VALUE_TILE)[:, None]
    columns, tokens = tl.arange(0, KEY_TILE)[None, :], tl.arange(0, CHUNK)
    down, across = tokens[:, None], tokens[None, :]
    rows, own_columns = first_row + features, columns < KEY_DIM
    own_rows = features < (VALUE_DIM - first_feature if VALUE_DIM % VALUE_TILE else VALUE_TILE)
    query_places = down * channels + head // (HEADS // KEY_HEADS) * KEY_DIM + columns
    value_places = down * channels + tl.trans(rows)
    pair_places = (down * HEADS + head) * CHUNK + across
    for index in range(tl.program_id(1), count_rows(runs), tl.num_programs(1)):
        count, first_token, slot, position = read_run(runs, index)
        block_row = block_table + slot.to(tl.int64) * TABLE_WIDTH
        places = matrix_places(
            pool, block_row, first_page, pool_blocks, first_row, own_rows, columns,
            KEY_DIM, VALUE_DIM, VALUE_TILE, PAGE, PLANES,
        )  # fmt: skip
        state = tl.trans(tl.load(places, (tl.where(own_rows, position, 0) > 0) & own_columns, 0.0))
        row_factors = factors + (chunk_number(runs, index) * HEADS + head) * (_FACTORS * CHUNK)
        # With the stages named here, the loads that feed no product are made ahead as well.
        for chunk in tl.range(tl.cdiv(count, CHUNK), num_stages=STAGES):
            token, left = first_token + chunk * CHUNK, count - chunk * CHUNK
            vectors, pairs = mixed + token * channels, token * (HEADS * CHUNK)
            own_factors = row_factors + chunk * (HEADS * _FACTORS * CHUNK)
            own_values = (down < left) & tl.trans(own_rows)
            decay = tl.load(own_factors + _DECAY * CHUNK)
            keys = tl.load(vectors + all_keys + query_places, (down < left) & own_columns, 0.0)
            added = tl.load(vectors + 2 * all_keys + value_places, own_values, 0.0)
            rounded = state.to(keys.dtype)
            if DELTA:
                recalled = tl.dot(keys, rounded, input_precision="ieee")
                recalled *= tl.load(own_factors + _RECALL * CHUNK + tokens)[:, None]
                gains = tl.load(own_factors + _GAIN * CHUNK + tokens)[:, None]
                missing = (added.to(tl.float32) * gains - recalled).to(keys.dtype)
                solution = tl.load(corrections + pairs + pair_places, down < left, 0.0)
                added = tl.dot(solution, missing, input_precision="ieee")

            written = added.to(tl.float32) * tl.load(own_factors + _WRITE * CHUNK + tokens)[:, None]
            written, added = written.to(keys.dtype), added.to(keys.dtype)
            queries = tl.load(vectors + query_places, (down < left) & own_columns, 0.0)
            result = tl.dot(queries, rounded, input_precision="ieee")
            result *= tl.load(own_factors + _READ * CHUNK + tokens)[:, None]
            weights = tl.load(scores + pairs + pair_places, down < left, 0.0)
            result = tl.dot(weights, added, result, input_precision="ieee")
            state = tl.dot(tl.trans(keys), written, state * decay, input_precision="ieee")
            tl.store(output + token * all_values + (down * all_values + tl.trans(rows)), result, own_values)
        # Looking the places up again is cheaper than keeping them in registers.
        places = matrix_places(
            pool, block_row, first_page, pool_blocks, first_row, own_rows, columns,
            KEY_DIM, VALUE_DIM, VALUE_TILE, PAGE, PLANES,
        )  # fmt: skip
        tl.debug_barrier()  # several threads read each number of a tile that is smaller than the program
        tl.store(places, tl.trans(state), own_rows & own_columns)
