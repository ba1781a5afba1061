"""One tile of a GEMM over a GemmWeight of any format. The linears' and the experts' kernels share it.

The weight is the left operand. Tensor cores take 64 rows there but only 8 on the right, and they take the
left operand from registers, where 4-bit values are unpacked. gemm_weight.py describes the layouts.

Triton keeps the unpacking in registers only if it is made of loads, constants, views and element-wise
operations. One `tl.arange` or scalar in it would send every unpacked tile through shared memory.
"""

import triton
import triton.language as tl

# Tensor cores sum FP8 products in fewer bits than float32 has. Moving the sums out after so many inputs costs
# nothing while a GEMM is memory-bound, which it is up to so many tokens.
_IMPRECISE_INPUTS = tl.constexpr(128)
_MEMORY_BOUND_TOKENS = tl.constexpr(64)
SMALLEST_FP8_DOT = tl.constexpr(32)
_LEFT_ROWS = tl.constexpr(64)
# The inputs whose 4-bit values are reordered together.
RUN = tl.constexpr(64)
# Triton does not swizzle packed words in shared memory. Rows of more words would meet in the same banks.
_SEGMENT_WORDS = tl.constexpr(16)
_FMA_FLOAT16 = tl.constexpr("fma.rn.f16x2 $0, $1, $2, $3;")
_FMA_BFLOAT16 = tl.constexpr("fma.rn.bf16x2 $0, $1, $2, $3;")


@triton.jit
def clamped(rows: tl.tensor, COUNT: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Keeps a tile's rows below COUNT, but only if a tile can be partial.

    Evenly spaced rows share one address. Clamped ones need one each, which delays a program's first load.
    """
    return tl.minimum(rows, COUNT - 1) if COUNT % TILE else rows


@triton.jit
def _load_columns(
    rows: tl.tensor,
    first: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    live: tl.tensor = None,
    TILE: tl.constexpr = 0,
) -> tl.tensor:
    """[row, COUNT] from rows of WIDTH numbers, with zeros past their end and in rows that are not `live`.

    The caller goes through the rows in steps of COUNT, or in whole tiles of TILE.
    """
    columns = first + tl.arange(0, COUNT)[None, :]
    inside = columns < WIDTH if WIDTH % max(COUNT, TILE) else tl.full([1, COUNT], True, tl.int1)
    if live is not None:
        inside &= live[:, None]
    return tl.load(rows[:, None] + columns, inside, 0.0)


@triton.jit
def _side_by_side(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Adds a last axis of four."""
    return tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), [a.shape[0], a.shape[1], 4])


@triton.jit
def _load_words(weight: tl.tuple, rows: tl.tensor, first: tl.tensor, INPUT_TILE: tl.constexpr) -> tl.tensor:
    """[row, word] of a 4-bit weight, with zeros past the end."""
    width: tl.constexpr = (weight.inputs + RUN - 1) // RUN * (RUN // 8)
    count: tl.constexpr = INPUT_TILE // 8
    segment: tl.constexpr = min(count, _SEGMENT_WORDS)
    starts = first // INPUT_TILE * count + tl.arange(0, count // segment)[None, :, None] * segment
    places = starts + tl.arange(0, segment)[None, None, :]
    inside = places < width if width % count else tl.full([1, 1, 1], True, tl.int1)
    return tl.reshape(
        tl.load(weight.data + rows[:, None, None] * width + places, inside, 0), [rows.shape[0], count]
    )


@triton.jit
def _in_input_order(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Takes the four pairs of each word. Returns [row, pair]."""
    rows: tl.constexpr = a.shape[0]
    pairs = tl.reshape(_side_by_side(a, b, c, d), [rows, a.shape[1] // 8, 4, 2, 4])
    return tl.reshape(tl.permute(pairs, [0, 1, 3, 4, 2]), [rows, 4 * a.shape[1]])


@triton.jit
def _load_groups(
    table: tl.tensor, rows: tl.tensor, first: tl.tensor, weight: tl.tuple, INPUT_TILE: tl.constexpr
) -> tl.tensor:
    """[row, group] from a 4-bit weight's scales or zeros, for the inputs from `first` on. Bytes are widened.

    Triton loads nothing smaller than a word ahead of time, so a tile's groups should fill whole words.
    """
    element: tl.constexpr = table.dtype.element_ty
    per_word: tl.constexpr = 32 // element.primitive_bitwidth
    count: tl.constexpr = (INPUT_TILE + weight.group - 1) // weight.group
    width: tl.constexpr = (weight.inputs + weight.group * per_word - 1) // (weight.group * per_word)
    if count < per_word or per_word == 1:
        fields = _load_columns(
            table + rows * (width * per_word), first // weight.group, count, width * per_word
        )
        if per_word == 4:
            fields = fields.to(tl.int32)
    else:
        starts = table.to(tl.pointer_type(tl.int32)) + rows * width
        words = _load_columns(starts, first // INPUT_TILE * (count // per_word), count // per_word, width)
        if per_word == 4:
            fields = _side_by_side(words, words >> 8, words >> 16, words >> 24) & 0xFF
        else:
            fields = tl.join(words, words >> 16).to(tl.int16).to(element, bitcast=True)
        fields = tl.reshape(fields, [rows.shape[0], count])
    return fields


@triton.jit
def _spread(groups: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Repeats each column, so that there are WIDTH."""
    rows: tl.constexpr = groups.shape[0]
    count: tl.constexpr = groups.shape[1]
    return tl.reshape(tl.broadcast_to(groups[:, :, None], [rows, count, WIDTH // count]), [rows, WIDTH])


@triton.jit
def _scale_pairs(pairs: tl.tensor, offsets: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """(pairs + offsets) * scales as [row, input]. A word of each argument holds two numbers.

    They are float16 if DTYPE is, and otherwise bfloat16. `offsets` may be None. The sum is exact.
    """
    if tl.float32 == DTYPE:
        numbers = tl.join(pairs << 16, pairs & -0x10000).to(tl.float32, bitcast=True)
        if offsets is not None:
            numbers += (offsets << 16).to(tl.float32, bitcast=True)[:, :, None]
        numbers *= scales[:, :, None]
    else:
        # Triton would work on the halves one by one.
        fma: tl.constexpr = _FMA_FLOAT16 if tl.float16 == DTYPE else _FMA_BFLOAT16
        ones = tl.full([1, 1], 0x3C003C00 if tl.float16 == DTYPE else 0x3F803F80, tl.int32)
        if offsets is not None:
            pairs = tl.inline_asm_elementwise(fma, "=r,r,r,r", [pairs, ones, offsets], tl.int32, True, 1)
        zeros = tl.zeros([1, 1], tl.int32)
        pairs = tl.inline_asm_elementwise(fma, "=r,r,r,r", [pairs, scales, zeros], tl.int32, True, 1)
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16, tl.int16), True, 1
        )
        numbers = tl.join(low, high).to(DTYPE, bitcast=True)
    return tl.reshape(numbers, [pairs.shape[0], 2 * pairs.shape[1]])


@triton.jit
def _unpack_int4(
    weight: tl.tuple, rows: tl.tensor, first: tl.tensor, INPUT_TILE: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """A value goes into the last bits of 128, or of 1024 in float16, where they count in ones."""
    base: tl.constexpr = 0x64006400 if tl.float16 == DTYPE else 0x43004300
    words = _load_words(weight, rows, first, INPUT_TILE)
    pairs = _in_input_order(words, words >> 4, words >> 8, words >> 12)
    if tl.float32 == DTYPE:
        pairs = pairs & 0x000F000F | base
    else:  # the same in one instruction
        bases = tl.full([1, 1], base, tl.int32)
        pairs = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, 0x000F000F, $2, 0xEA;", "=r,r,r", [pairs, bases], tl.int32, True, 1
        )
    if weight.zeros is None:
        zeros = tl.full([rows.shape[0], 1], 8, tl.int32)
    else:
        zeros = _load_groups(weight.zeros, rows, first, weight, INPUT_TILE).to(tl.int32)
    offsets = zeros * 0x10001 + (base + 0x80008000 - (1 << 32))  # both halves are negative
    scales = _load_groups(weight.scales, rows, first, weight, INPUT_TILE).to(DTYPE)
    if tl.float32 != DTYPE:
        scales = scales.to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001
    return _scale_pairs(pairs, _spread(offsets, INPUT_TILE // 2), _spread(scales, INPUT_TILE // 2), DTYPE)


@triton.jit
def _unpack_fp4(
    weight: tl.tuple, rows: tl.tensor, first: tl.tensor, INPUT_TILE: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """A value's bits go into a bfloat16 that is 2**126 times too small, which its scale makes up for."""
    low = _load_words(weight, rows, first, INPUT_TILE)
    high = low >> 8
    # A product has two copies of a nibble: one with the sign in place, and one with the other bits.
    pairs = _in_input_order(
        (low & 0x000F000F) * 0x1040,
        (low & 0x00F000F0) * 0x104,
        (high & 0x000F000F) * 0x1040,
        (high & 0x00F000F0) * 0x104,
    )
    pairs &= 0x81C081C0 - (1 << 32)
    codes = _load_groups(weight.scales, rows, first, weight, INPUT_TILE)
    if tl.bfloat16 == DTYPE:
        tile = _scale_pairs(pairs, None, _spread(codes * 0x100010 + 0x70007000, INPUT_TILE // 2), DTYPE)
    else:
        scales = (codes << 20 | 0x70000000).to(tl.float32, bitcast=True)
        tile = _scale_pairs(pairs, None, _spread(scales, INPUT_TILE // 2), tl.float32).to(DTYPE)
    return tile


@triton.jit
def block_scales(weight: tl.tuple, rows: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    """The scales of an FP8 weight's blocks at these rows and inputs. An input may lie past the last."""
    width: tl.constexpr = (weight.inputs + weight.group - 1) // weight.group
    blocks = tl.minimum(inputs // weight.group, width - 1)
    return tl.load(weight.scales + rows // weight.block_rows * width + blocks)


@triton.jit
def weight_tile(
    weight: tl.tuple, rows: tl.tensor, first: tl.tensor, INPUT_TILE: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """[row, INPUT_TILE] in DTYPE, with all scales applied but the rows'. Past the last input it is finite."""
    if weight.kind == "int4":
        tile = _unpack_int4(weight, rows, first, INPUT_TILE, DTYPE)
    elif weight.kind == "fp4":
        tile = _unpack_fp4(weight, rows, first, INPUT_TILE, DTYPE)
    else:
        tile = _load_columns(weight.data + rows * weight.inputs, first, INPUT_TILE, weight.inputs)
        if tile.dtype != DTYPE:
            tile = tile.to(tl.float32)  # the direct conversion from FP8 to bfloat16 is slower
            if weight.scales is not None:
                tile *= block_scales(weight, rows[:, None], first + tl.arange(0, INPUT_TILE)[None, :])
            tile = tile.to(DTYPE)
    return tile


@triton.jit
def _wait_for_tensor_cores() -> None:
    """Hopper's tensor cores read unpacked weights from registers while the program goes on.

    Triton 3.6 lets the next turn of a loop overwrite those registers too early, which gives wrong sums.
    """
    tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def _block_sums(
    weight: tl.tuple,
    rows: tl.tensor,
    states: tl.tensor,
    state_scales: tl.tensor,
    columns: tl.tensor,
    live: tl.tensor,
    first_tile: tl.tensor,
    TILES: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    STAGES: tl.constexpr,
    ONE_BLOCK: tl.constexpr,
) -> tl.tensor:
    """Block FP8 takes a product for each block of inputs, and scales it in float32.

    A thread holds two rows of a product but a quarter of its columns. If only the tokens' scales differ, the
    tokens are therefore the left operand, as soon as there are enough of them.
    """
    step: tl.constexpr = min(weight.group, INPUT_TILE)
    width: tl.constexpr = (weight.inputs + weight.group - 1) // weight.group
    tokens_left: tl.constexpr = ONE_BLOCK and state_scales is not None and columns.shape[0] >= _LEFT_ROWS
    if tokens_left:
        sums = tl.zeros([columns.shape[0], rows.shape[0]], tl.float32)
        scale_rows = tl.min(rows) + tl.zeros_like(columns)
    else:
        sums, scale_rows = tl.zeros([rows.shape[0], columns.shape[0]], tl.float32), rows
    for tile in tl.range(TILES, num_stages=STAGES):
        for offset in tl.static_range(0, INPUT_TILE, step):
            first = (first_tile + tile) * INPUT_TILE + offset
            weights = _load_columns(
                weight.data + rows * weight.inputs, first, step, weight.inputs, None, INPUT_TILE
            )
            vectors = _load_columns(
                states + columns * weight.inputs, first, step, weight.inputs, live, INPUT_TILE
            )
            scales = block_scales(weight, scale_rows, first)
            if state_scales is None:
                weights = weights.to(tl.float32).to(vectors.dtype)
                sums += tl.dot(weights, tl.trans(vectors), input_precision="ieee") * scales[:, None]
            else:
                token_scales = tl.load(
                    state_scales + columns * width + tl.minimum(first // weight.group, width - 1), live
                )
                if tokens_left:
                    sums += tl.dot(vectors, tl.trans(weights)) * (scales * token_scales)[:, None]
                else:
                    sums += tl.dot(weights, tl.trans(vectors)) * (scales[:, None] * token_scales[None, :])
    return tl.trans(sums) if tokens_left else sums


@triton.jit
def gemm_tile(
    weight: tl.tuple,
    rows: tl.tensor,
    states: tl.tensor,
    state_scales: tl.tensor,
    columns: tl.tensor,
    live: tl.tensor,
    INPUT_TILE: tl.constexpr,
    STAGES: tl.constexpr,
    part: tl.tensor = 0,
    PARTS: tl.constexpr = 1,
    ONE_BLOCK: tl.constexpr = False,
) -> tl.tensor:
    """The weight's `rows` times the states' rows `columns`, as float32 [row, column] with all scales applied.

    `state_scales` is None unless the states are FP8. Columns that are not `live` are not read, and their
    sums mean nothing. With PARTS, which must divide the tiles of inputs, it sums over one part of them.
    ONE_BLOCK says that all the rows lie in one block of scales.
    """
    # With a length that is not constant, the loop's products would not overlap the unpacking.
    tiles: tl.constexpr = (weight.inputs + INPUT_TILE - 1) // INPUT_TILE // PARTS
    first_tile = part * tiles
    if weight.kind == "fp8" and weight.group >= SMALLEST_FP8_DOT and weight.group & (weight.group - 1) == 0:
        sums = _block_sums(
            weight, rows, states, state_scales, columns, live,
            first_tile, tiles, INPUT_TILE, STAGES, ONE_BLOCK,
        )  # fmt: skip
    else:
        sums = tl.zeros([rows.shape[0], columns.shape[0]], tl.float32)
        # With the stages named here, the loads that feed no product are made ahead as well.
        for tile in tl.range(tiles, num_stages=STAGES):
            first = (first_tile + tile) * INPUT_TILE
            vectors = _load_columns(states + columns * weight.inputs, first, INPUT_TILE, weight.inputs, live)
            weights = weight_tile(weight, rows, first, INPUT_TILE, vectors.dtype)
            if state_scales is not None and columns.shape[0] <= _MEMORY_BOUND_TOKENS:
                sums = tl.dot(
                    weights, tl.trans(vectors), sums, max_num_imprecise_acc=min(_IMPRECISE_INPUTS, INPUT_TILE)
                )
            else:
                sums = tl.dot(weights, tl.trans(vectors), sums, input_precision="ieee")
            if weight.on_hopper and weight.data.dtype.element_ty != vectors.dtype:
                _wait_for_tensor_cores()
        if weight.row_scales is not None:
            sums *= tl.load(weight.row_scales + rows)[:, None]
        if state_scales is not None:
            sums *= tl.load(state_scales + columns, live)[None, :]
    return sums
