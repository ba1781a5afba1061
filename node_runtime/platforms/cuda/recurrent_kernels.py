"""The recurrent layers' convolution, one-token step and gated norm. models/torch_recurrence.py has the maths.

A state lies in pages that its slot's table names, and the kernels update it there. DELTA selects the gated
delta rule, and otherwise a layer is Mamba2. No kernel just before them writes the runs, the tables or the
states, so they follow that chain of loads before `pdl_wait`.
"""

import triton
import triton.language as tl

from node_runtime.platforms.cuda import step_inputs
from node_runtime.platforms.cuda.pdl import pdl_wait

_RUN_WORDS = tl.constexpr(step_inputs.RUN_WORDS)
UNIT_LENGTH_EPSILON = tl.constexpr(1e-6)


@triton.jit
def read_run(runs: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The tokens left in the row, the first of them, the slot, and the first position."""
    entry = runs + index * _RUN_WORDS
    return tl.load(entry), tl.load(entry + 1).to(tl.int64), tl.load(entry + 2), tl.load(entry + 3)


@triton.jit
def count_rows(runs: tl.tensor) -> tl.tensor:
    """So many of the leading runs begin a row."""
    return tl.load(runs + 4)


@triton.jit
def chunk_number(runs: tl.tensor, index: tl.tensor) -> tl.tensor:
    """A row's chunks have consecutive numbers."""
    return tl.load(runs + index * _RUN_WORDS + 5)


@triton.jit
def _pool_indices(
    block_row: tl.tensor,
    first_page: tl.tensor,
    pool_blocks: tl.tensor,
    indices: tl.tensor,
    inside: tl.tensor,
    PAGE: tl.constexpr,
    PLANES: tl.constexpr,
) -> tl.tensor:
    """Where some of a state's numbers or rows lie among the pool's. A page holds PAGE of them."""
    pages = first_page + indices // PAGE
    blocks = tl.load(block_row + pages // PLANES, inside, 0)
    return (pages % PLANES * pool_blocks + blocks).to(tl.int64) * PAGE + indices % PAGE


@triton.jit
def matrix_places(
    pool: tl.tensor,
    block_row: tl.tensor,
    first_page: tl.tensor,
    pool_blocks: tl.tensor,
    first_row: tl.tensor,
    own_rows: tl.tensor,
    columns: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    PAGE: tl.constexpr,
    PLANES: tl.constexpr,
) -> tl.tensor:
    """Pointers to a tile of a layer's matrices, whose rows are numbered through all its heads."""
    down = tl.arange(0, VALUE_TILE)[:, None]
    if PAGE % (VALUE_TILE * KEY_DIM) == 0 and VALUE_DIM % VALUE_TILE == 0:  # the tile lies in one page
        start = _pool_indices(
            block_row, first_page, pool_blocks, first_row, first_row >= 0, PAGE // KEY_DIM, PLANES
        )
        places = pool + start * KEY_DIM + (down * KEY_DIM + columns)
    elif PAGE % KEY_DIM == 0:  # each row does
        rows = first_row + down
        starts = _pool_indices(block_row, first_page, pool_blocks, rows, own_rows, PAGE // KEY_DIM, PLANES)
        places = pool + starts * KEY_DIM + columns
    else:
        indices, inside = (first_row + down) * KEY_DIM + columns, own_rows & (columns < KEY_DIM)
        places = pool + _pool_indices(block_row, first_page, pool_blocks, indices, inside, PAGE, PLANES)
    return places


@triton.jit
def read_rates(
    token_rates: tl.tensor,
    inside: tl.tensor,
    head: tl.tensor,
    decay_rate: tl.tensor,
    step_bias: tl.tensor,
    HEADS: tl.constexpr,
    LEAST_STEP: tl.constexpr,
    MOST_STEP: tl.constexpr,
    DELTA: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A token's log decay, and the gain of what it adds to the state: beta, or Mamba's dt."""
    rate = tl.load(token_rates + (HEADS if DELTA else 0) + head, inside, 0.0).to(tl.float32)
    rate += tl.load(step_bias + head)
    # This is softplus. Most steps are small, and adding them to 1 would round their digits away.
    small = tl.exp(-tl.abs(rate))
    series = small * (1 - small * (0.5 - small / 3))
    gain = tl.maximum(rate, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))
    gain = tl.minimum(tl.maximum(gain, LEAST_STEP), MOST_STEP)
    log_decay = gain * tl.load(decay_rate + head)
    if DELTA:
        gain = 1 / (1 + tl.exp(-tl.load(token_rates + head, inside, 0.0).to(tl.float32)))
    return log_decay, gain


@triton.jit
def _inverse_lengths(vectors: tl.tensor) -> tl.tensor:
    exact = vectors.to(tl.float32)
    return tl.rsqrt(tl.sum(exact * exact, 1) + UNIT_LENGTH_EPSILON)


@triton.jit(do_not_specialize=["first_page", "pool_blocks"])
def convolution_kernel(
    qkv: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mixed: tl.tensor,
    runs: tl.tensor,
    pool: tl.tensor,
    block_table: tl.tensor,
    first_page: tl.tensor,
    pool_blocks: tl.tensor,
    PAGE: tl.constexpr,
    PLANES: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr,
    HISTORY_TILE: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
    CHANNEL_TILE: tl.constexpr,
    HOLDS_BACK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program convolves some channels of one run, and applies SiLU.

    Only a row's first run reads the history, so it also writes the next one, from the row's last inputs.
    If it HOLDS_BACK, it does that only for rows of one token.
    """
    left, token, slot, position = read_run(runs, tl.program_id(1))
    begins_row = tl.program_id(1) < count_rows(runs)
    if left == 0:
        pdl_wait(PDL)
        return
    tokens = tl.arange(0, TOKEN_TILE)[:, None]
    channels = tl.program_id(0) * CHANNEL_TILE + tl.arange(0, CHANNEL_TILE)[None, :]
    own = channels < CHANNELS
    inside, inputs = (tokens < left) & own, qkv + token * QKV_STRIDE + channels
    earliest = tl.where(begins_row, 0, -HISTORY)

    sums = tl.zeros([TOKEN_TILE, CHANNEL_TILE], tl.float32)
    if bias is not None:
        sums += tl.load(bias + channels, own, 0.0)
    block_row, resumes = block_table + slot.to(tl.int64) * TABLE_WIDTH, tl.where(own, position, 0) > 0
    if begins_row:
        for entry in tl.static_range(HISTORY):
            place = pool + _pool_indices(
                block_row, first_page, pool_blocks, channels * HISTORY + entry, own, PAGE, PLANES
            )
            old = tl.load(place, resumes, 0.0).to(tl.float32)
            for old_tap in tl.static_range(entry + 1):
                term = old * tl.load(weight + old_tap * CHANNELS + channels, own, 0.0)
                sums += tl.where(tokens == entry - old_tap, term, 0.0)

    pdl_wait(PDL)
    for tap in tl.static_range(HISTORY + 1):
        sources = tokens + (tap - HISTORY)
        numbers = tl.load(inputs + sources * QKV_STRIDE, inside & (sources >= earliest), 0.0)
        sums += numbers.to(tl.float32) * tl.load(weight + tap * CHANNELS + channels, own, 0.0)

    if begins_row & (left == 1) if HOLDS_BACK else begins_row:
        # A row that is shorter than the history leaves some of the old entries in it.
        entries = tl.arange(0, HISTORY_TILE)[:, None]
        targets, stays = channels * HISTORY + entries, entries + left < HISTORY
        written = own & (entries < HISTORY)
        kept = pool + _pool_indices(
            block_row, first_page, pool_blocks, targets + left, own & stays, PAGE, PLANES
        )
        latest = inputs + (entries + left - HISTORY).to(tl.int64) * QKV_STRIDE
        history = tl.where(
            stays,
            tl.load(kept, resumes & stays, 0.0),
            tl.load(latest, written & (entries + left >= HISTORY), 0.0),
        )
        places = pool + _pool_indices(block_row, first_page, pool_blocks, targets, written, PAGE, PLANES)
        tl.debug_barrier()  # one thread overwrites what another reads
        tl.store(places, history, written)
    tl.store(mixed + token * CHANNELS + (tokens * CHANNELS + channels), sums / (1 + tl.exp(-sums)), inside)


@triton.jit(do_not_specialize=["first_page", "pool_blocks"])
def step_kernel(
    mixed: tl.tensor,
    rates: tl.tensor,
    decay_rate: tl.tensor,
    step_bias: tl.tensor,
    skip: tl.tensor,
    output: tl.tensor,
    runs: tl.tensor,
    pool: tl.tensor,
    block_table: tl.tensor,
    first_page: tl.tensor,
    pool_blocks: tl.tensor,
    PAGE: tl.constexpr,
    PLANES: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    RATES_STRIDE: tl.constexpr,
    LEAST_STEP: tl.constexpr,
    MOST_STEP: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    DELTA: tl.constexpr,
    SEVERAL: tl.constexpr,
    HOLDS_BACK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program advances some rows of one head's matrix by one token, or by SEVERAL in turn.

    It reads and writes them once. If it HOLDS_BACK, it writes them only for rows of one token.
    The grid's second axis shares out the batch's rows, so that a graph's unused rows start no programs.
    """
    tiles: tl.constexpr = (VALUE_DIM + VALUE_TILE - 1) // VALUE_TILE
    all_keys: tl.constexpr = KEY_HEADS * KEY_DIM
    head, first_feature = tl.program_id(0) // tiles, tl.program_id(0) % tiles * VALUE_TILE
    first_row, features = head * VALUE_DIM + first_feature, tl.arange(0, VALUE_TILE)[:, None]
    columns = tl.arange(0, KEY_TILE)[None, :]
    rows, own_columns = first_row + features, columns < KEY_DIM
    own_rows = features < (VALUE_DIM - first_feature if VALUE_DIM % VALUE_TILE else VALUE_TILE)
    key_features = head // (HEADS // KEY_HEADS) * KEY_DIM + columns
    for index in range(tl.program_id(1), count_rows(runs), tl.num_programs(1)):
        left, first_token, slot, position = read_run(runs, index)
        block_row = block_table + slot.to(tl.int64) * TABLE_WIDTH
        places = matrix_places(
            pool, block_row, first_page, pool_blocks, first_row, own_rows, columns,
            KEY_DIM, VALUE_DIM, VALUE_TILE, PAGE, PLANES,
        )  # fmt: skip
        resumes = tl.where(own_rows, position, 0) > 0
        state = tl.load(places, resumes & own_columns, 0.0, eviction_policy="evict_first")
        pdl_wait(PDL)
        for offset in range(left if SEVERAL else 1):
            token = first_token + offset
            vectors = mixed + token * (2 * all_keys + HEADS * VALUE_DIM)
            query = tl.load(vectors + key_features, own_columns, 0.0).to(tl.float32)
            key = tl.load(vectors + all_keys + key_features, own_columns, 0.0).to(tl.float32)
            value = tl.load(vectors + 2 * all_keys + rows, own_rows, 0.0).to(tl.float32)
            token_rates = rates + token * RATES_STRIDE
            log_decay, gain = read_rates(
                token_rates, left > 0, head, decay_rate, step_bias, HEADS, LEAST_STEP, MOST_STEP, DELTA
            )

            state *= tl.exp(log_decay)
            if DELTA:
                query *= _inverse_lengths(query)[:, None] * KEY_DIM**-0.5
                key *= _inverse_lengths(key)[:, None]
                value -= tl.sum(state * key, 1)[:, None]
            state += gain * value * key
            result = tl.sum(state * query, 1)[:, None]
            if not DELTA:
                result += tl.load(skip + head) * value
            tl.store(output + token * (HEADS * VALUE_DIM) + rows, result, own_rows)
        tl.debug_barrier()  # several threads read each number of a tile that is smaller than the program
        if left == 1 if HOLDS_BACK else True:
            tl.store(places, state, own_rows & own_columns)
    pdl_wait(PDL)


@triton.jit
def gated_norm_kernel(
    output: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    own_squares: tl.tensor,
    all_squares: tl.tensor,
    SQUARES_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    EPSILON: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    WHOLE_SIZE: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    DELTA: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program norms and gates some of a token's groups in place. Mamba2 gates before the norm.

    If ranks share a group of WHOLE_SIZE features, one launch only writes `own_squares`, and a second reads
    their sum in `all_squares`.
    """
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * GROUP_TILE + tl.arange(0, GROUP_TILE)[:, None]
    members = tl.arange(0, SIZE_TILE)[None, :]
    features, inside = groups * SIZE + members, (groups < GROUPS) & (members < SIZE)
    places = output + token * (GROUPS * SIZE) + features
    numbers = tl.load(places, inside, 0.0).to(tl.float32)
    gates = tl.load(gate + token * GATE_STRIDE + features, inside, 0.0).to(tl.float32)
    gated = numbers * gates / (1 + tl.exp(-gates))
    if all_squares is not None:
        squares = tl.load(all_squares + token * SQUARES_STRIDE + groups, groups < GROUPS, 0.0)
    elif DELTA:
        squares = tl.sum(numbers * numbers, 1)[:, None]
    else:
        squares = tl.sum(gated * gated, 1)[:, None]
    if own_squares is not None:
        tl.store(own_squares + token * SQUARES_STRIDE + groups, squares, groups < GROUPS)
    else:
        if DELTA:
            gains = tl.load(weight + members, members < SIZE, 0.0)
        else:
            gains = tl.load(weight + features, inside, 0.0)
        tl.store(places, gated * tl.rsqrt(squares / WHOLE_SIZE + EPSILON) * gains, inside)
