"""Prefill attention for Hopper, in Gluon, by the method of FlashAttention-3.

A program stays on its multiprocessor, and takes tile after tile. One warp copies pages with TMA. Two
warpgroups each attend from half of a tile's rows, and compute one softmax while the tensor cores multiply.
Triton's interpreter cannot run Gluon, so only tests/hardware checks its results.
"""

from typing import TypeAlias

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from node_runtime.platforms.cuda import attention_kernels, step_inputs
from node_runtime.platforms.cuda.attention_kernels import tile_parts
from node_runtime.platforms.cuda.hopper_parts import (
    BOX_FEATURES,
    LOG2_E,
    LOWEST,
    ROWS,
    STAGES,
    SWIZZLED,
    as_operand,
    new_barriers,
    softmax_step,
    start_load,
    start_tma_load,
)

_TILE_WORDS = gl.constexpr(step_inputs.TILE_WORDS)
_TILE_PARTS = gl.constexpr(attention_kernels.TILE_PARTS)
_Shared: TypeAlias = gl.shared_memory_descriptor


def describe_pages(pages: torch.Tensor) -> TensorDescriptor:
    """For TMA, with the axes [block, key or value and head, token, feature]."""
    heads = pages.flatten(1, 2)
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)
    return TensorDescriptor.from_tensor(heads, [1, 1, heads.shape[2], BOX_FEATURES.value], layout)


@gluon.jit
def _work(work_list: gl.tuple, turn: gl.tensor, KV_HEADS: gl.constexpr) -> gl.tuple:
    """This program's KV head in one turn, its place in the list, its tile's entry, and that tile's tokens.

    There are no tokens once no work is left. The longest tiles lead, so every other turn deals in reverse.
    """
    tiles, tile_count, most_parts = work_list
    programs = gl.num_programs(0)
    index = turn * programs + gl.where(turn % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))
    tile = index // KV_HEADS // most_parts
    entry = tiles + gl.minimum(tile, tile_count - 1) * _TILE_WORDS
    return index % KV_HEADS, index // KV_HEADS, entry, gl.where(tile < tile_count, gl.load(entry), 0)


@gluon.jit
def _key_range(
    entry: gl.tensor, place: gl.tensor, most_parts: gl.tensor, WINDOW: gl.constexpr, KEY_TILE: gl.constexpr
) -> gl.tuple:
    """Where the first and the last tile of keys of this part begin, and whether the context has that part."""
    first_position, part_count = gl.load(entry + 3), tile_parts(entry, most_parts, WINDOW)
    skipped = gl.maximum(first_position + 1 - WINDOW, 0) // KEY_TILE if WINDOW else 0
    key_tiles, part = gl.cdiv(first_position + gl.load(entry), KEY_TILE) - skipped, place % most_parts
    begin, stop = skipped + key_tiles * part // part_count, skipped + key_tiles * (part + 1) // part_count
    return begin * KEY_TILE, (stop - 1) * KEY_TILE, part < part_count


@gluon.jit
def _copy_tile(
    pages: tma.tensor_descriptor, blocks: gl.tuple, offsets: gl.tuple, head: gl.tensor, ring: gl.tuple,
    step: gl.tensor,
) -> None:  # fmt: skip
    buffers, full, empty = ring
    stage = step % STAGES
    buffer = buffers.index(stage)
    block_size: gl.constexpr = buffer.shape[0] // len(blocks)
    head_dim: gl.constexpr = buffer.shape[1]
    mbarrier.wait(empty.index(stage), (step // STAGES + 1) % 2)
    mbarrier.expect(full.index(stage), len(blocks) * block_size * head_dim * 2)
    for page in gl.static_range(len(blocks)):
        for feature in gl.static_range(0, head_dim, BOX_FEATURES):
            box = buffer.slice(page * block_size, block_size).slice(feature, BOX_FEATURES, dim=1)
            start_tma_load(pages, [blocks[page], head, offsets[page], feature], full.index(stage), box)


@gluon.jit
def _copy_pages(
    pages: tma.tensor_descriptor, block_table: gl.tensor, work_list: gl.tuple, keys: gl.tuple,
    values: gl.tuple, KV_HEADS: gl.constexpr, BLOCK_SIZE: gl.constexpr, TABLE_WIDTH: gl.constexpr,
    WINDOW: gl.constexpr, KEY_TILE: gl.constexpr,
) -> None:  # fmt: skip
    """Copies each tile's keys and values, from its last position backwards.

    What lies past the end or before the window may be NaN, which a weight of 0 would not hide. TMA gives
    zeros for tokens before a page's start, so the last page is shifted until it ends with the last position,
    and a page that must not be read is shifted by all its length.
    """
    turn, step = 0, 0
    kv_head, place, entry, count = _work(work_list, turn, KV_HEADS)
    begin, first, exists = _key_range(entry, place, work_list[2], WINDOW, KEY_TILE)
    while (count > 0) & exists:
        block_row = block_table + gl.load(entry + 2).to(gl.int64) * TABLE_WIDTH
        first_position = gl.load(entry + 3)
        while first >= begin:
            blocks, offsets = (), ()
            for page in gl.static_range(KEY_TILE // BLOCK_SIZE):
                start = first + page * BLOCK_SIZE
                tokens = gl.maximum(gl.minimum(first_position + count - start, BLOCK_SIZE), 0)
                if WINDOW:
                    tokens = gl.where(start + BLOCK_SIZE > first_position + 1 - WINDOW, tokens, 0)
                blocks += (gl.load(block_row + start // BLOCK_SIZE, tokens > 0, 0),)  # type: ignore[assignment]
                offsets += (tokens - BLOCK_SIZE,)  # type: ignore[assignment]
            _copy_tile(pages, blocks, offsets, kv_head, keys, step)
            _copy_tile(pages, blocks, offsets, KV_HEADS + kv_head, values, step)
            first, step = first - KEY_TILE, step + 1
        turn += 1
        kv_head, place, entry, count = _work(work_list, turn, KV_HEADS)
        begin, first, exists = _key_range(entry, place, work_list[2], WINDOW, KEY_TILE)


@gluon.jit
def _row_places(
    base: gl.tensor, kv_head: gl.tensor, entry: gl.tensor, count: gl.tensor, HALF: gl.constexpr,
    TOKEN_STRIDE: gl.constexpr, GROUP: gl.constexpr, HEAD_DIM: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Where a warpgroup's queries or outputs lie, and which of its rows are real."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    rows = HALF * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    dims = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, layout))[None, :]
    first = base + gl.load(entry + 1).to(gl.int64) * TOKEN_STRIDE + kv_head * GROUP * HEAD_DIM
    return first + (rows // GROUP * TOKEN_STRIDE + rows % GROUP * HEAD_DIM + dims), rows < count * GROUP


@gluon.jit
def _start_queries(
    buffers: _Shared, qkv: gl.tensor, work_list: gl.tuple, turn: gl.tensor, HALF: gl.constexpr,
    TOKEN_STRIDE: gl.constexpr, KV_HEADS: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    kv_head, _, entry, count = _work(work_list, turn, KV_HEADS)
    places, inside = _row_places(qkv, kv_head, entry, count, HALF, TOKEN_STRIDE, GROUP, buffers.shape[2])
    start_load(buffers.index(turn % buffers.shape[0]), places, inside)
    async_copy.commit_group()


@gluon.jit
def _masked(scores: gl.tensor, oldest: gl.tensor, newest: gl.tensor, WINDOW: gl.constexpr) -> gl.tensor:
    """Each row sees the columns between its two bounds."""
    columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    visible = columns <= newest[:, None]
    if WINDOW:
        visible &= columns >= oldest[:, None]
    return gl.where(visible, scores, float("-inf"))


@gluon.jit
def _masked_at_end(
    scores: gl.tensor, positions: gl.tensor, end: gl.tensor, BLOCK_SIZE: gl.constexpr, WINDOW: gl.constexpr
) -> gl.tensor:
    """For keys that may hold the last page, whose tokens follow its zeros. The first key's position is 0."""
    last_page, zeros = end // BLOCK_SIZE * BLOCK_SIZE, BLOCK_SIZE - end % BLOCK_SIZE
    columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    scores = gl.where((columns >= last_page) & (columns < last_page + zeros), float("-inf"), scores)
    oldest = positions + 1 - WINDOW
    oldest += gl.where(oldest < last_page, 0, zeros)
    return _masked(scores, oldest, positions + gl.where(positions < last_page, 0, zeros), WINDOW)


@gluon.jit
def _filled(ring: gl.tuple, step: gl.tensor) -> _Shared:
    mbarrier.wait(ring[1].index(step % STAGES), step // STAGES % 2)
    return ring[0].index(step % STAGES)


@gluon.jit
def _release(ring: gl.tuple, step: gl.tensor) -> None:
    mbarrier.arrive(ring[2].index(step % STAGES))


@gluon.jit
def _start_scores(queries: _Shared, keys: _Shared, layout: gl.constexpr) -> hopper.warpgroup_mma_accumulator:
    unused = gl.full([ROWS, keys.shape[0]], 0, gl.float32, layout)
    return hopper.warpgroup_mma(queries, keys.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _attend(
    tensors: gl.tuple, sinks: gl.tensor, work_list: gl.tuple, query_buffers: _Shared, keys: gl.tuple,
    values: gl.tuple, HALF: gl.constexpr, TOKEN_STRIDE: gl.constexpr, KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr, BLOCK_SIZE: gl.constexpr, WINDOW: gl.constexpr, SCALE: gl.constexpr,
    KEY_TILE: gl.constexpr,
) -> None:  # fmt: skip
    """One warpgroup's work on one HALF of each tile's rows."""
    qkv, result, partial_outputs, partial_log_totals = tensors
    query_stages: gl.constexpr = query_buffers.shape[0]
    head_dim: gl.constexpr = query_buffers.shape[2]
    query_heads: gl.constexpr = KV_HEADS * GROUP
    result_stride: gl.constexpr = query_heads * head_dim
    score_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEY_TILE, 16])
    output_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, head_dim, 16])
    by_output: gl.constexpr = gl.SliceLayout(1, output_layout)
    rows, most_parts = HALF * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, score_layout)), work_list[2]

    turn, step = 0, 0
    _start_queries(query_buffers, qkv, work_list, turn, HALF, TOKEN_STRIDE, KV_HEADS, GROUP)
    kv_head, place, entry, count = _work(work_list, turn, KV_HEADS)
    begin, first, exists = _key_range(entry, place, most_parts, WINDOW, KEY_TILE)
    while (count > 0) & exists:
        queries, first_position = query_buffers.index(turn % query_stages), gl.load(entry + 3)
        async_copy.wait_group(0)
        hopper.fence_async_shared()
        pending_scores = _start_scores(queries, _filled(keys, step), score_layout)
        if query_stages > 1:
            _start_queries(query_buffers, qkv, work_list, turn + 1, HALF, TOKEN_STRIDE, KV_HEADS, GROUP)
        positions = first_position + gl.minimum(rows // GROUP, count - 1)
        peak, total = gl.full_like(rows, LOWEST, dtype=gl.float32), gl.full_like(rows, 0, dtype=gl.float32)
        if sinks is not None:
            sink = gl.load(sinks + kv_head * GROUP + rows % GROUP) * LOG2_E
            peak = gl.where(place % most_parts == 0, gl.maximum(peak, sink), peak)
            total += gl.where(place % most_parts == 0, 1.0, 0.0)
        scores = hopper.warpgroup_mma_wait(0, deps=[pending_scores])
        _release(keys, step)
        scores = _masked_at_end(scores, positions - first, first_position + count - first, BLOCK_SIZE, WINDOW)
        weights, decay, peak, total = softmax_step(scores, peak, total, SCALE)
        output = gl.zeros([ROWS, head_dim], gl.float32, output_layout)

        # Three stretches: the diagonal, the keys that every query sees, and the window's far edge.
        diagonal = gl.maximum((first_position + 1) // KEY_TILE * KEY_TILE, begin)
        shared = gl.maximum(first_position + count - WINDOW, begin) if WINDOW else begin
        for stretch in gl.static_range(3 if WINDOW else 2):
            while first - KEY_TILE >= (diagonal if stretch == 0 else (shared if stretch == 1 else begin)):
                first -= KEY_TILE
                operand = as_operand(weights, queries.dtype, output_layout)
                pending_scores = _start_scores(queries, _filled(keys, step + 1), score_layout)
                pending_output = hopper.warpgroup_mma(operand, _filled(values, step), output, is_async=True)
                scores = hopper.warpgroup_mma_wait(1, deps=[pending_scores])
                _release(keys, step + 1)
                if stretch != 1:
                    scores = _masked(scores, positions - first + 1 - WINDOW, positions - first, WINDOW)
                weights, decay, peak, total = softmax_step(scores, peak, total, SCALE)
                # This wait is already over. Its loop keeps ptxas from moving the next one before the softmax.
                _filled(values, step)
                output = hopper.warpgroup_mma_wait(0, deps=[pending_output])
                _release(values, step)
                output *= gl.convert_layout(decay, by_output)[:, None]
                step += 1

        operand = as_operand(weights, queries.dtype, output_layout)
        pending_output = hopper.warpgroup_mma(operand, _filled(values, step), output, is_async=True)
        is_whole = tile_parts(entry, most_parts, WINDOW) == 1
        places, inside = _row_places(result, kv_head, entry, count, HALF, result_stride, GROUP, head_dim)
        turn += 1
        next_head, next_place, entry, next_count = _work(work_list, turn, KV_HEADS)
        begin, first, exists = _key_range(entry, next_place, most_parts, WINDOW, KEY_TILE)
        output = hopper.warpgroup_mma_wait(0, deps=[pending_output])
        _release(values, step)
        total = gl.where(total == 0, 1.0, total)  # a query may see nothing of a part
        output *= gl.convert_layout(1 / total, by_output)[:, None]
        if is_whole:  # the outputs pass through the queries' buffer, to be written in whole rows
            queries.store(output.to(queries.dtype))
            gl.store(places, queries.load(places.type.layout), inside)
        else:
            tokens = place * (2 * ROWS // GROUP) + rows // GROUP
            vectors, is_real = tokens * query_heads + kv_head * GROUP + rows % GROUP, rows < count * GROUP
            gl.store(partial_log_totals + vectors, peak + gl.log2(total), is_real)
            starts = gl.convert_layout(vectors, by_output)[:, None] * head_dim
            dims = gl.arange(0, head_dim, gl.SliceLayout(0, output_layout))[None, :]
            gl.store(partial_outputs + starts + dims, output, gl.convert_layout(is_real, by_output)[:, None])
        kv_head, place, count, step = next_head, next_place, next_count, step + 1
        if query_stages == 1:
            _start_queries(query_buffers, qkv, work_list, turn, HALF, TOKEN_STRIDE, KV_HEADS, GROUP)
    async_copy.wait_group(0)


@gluon.jit
def _new_ring(dtype: gl.constexpr, KEY_TILE: gl.constexpr, HEAD_DIM: gl.constexpr) -> gl.tuple:
    """Buffers for keys or for values, with barriers that say when each is full, and when it is empty."""
    buffers = gl.allocate_shared_memory(dtype, [STAGES, KEY_TILE, HEAD_DIM], SWIZZLED)
    return buffers, new_barriers(1), new_barriers(2)


@gluon.jit(do_not_specialize=["tile_count", "all_parts"])
def hopper_prefill_kernel(
    qkv: gl.tensor, pages: tma.tensor_descriptor, block_table: gl.tensor, sinks: gl.tensor, tiles: gl.tensor,
    tile_count: gl.tensor, all_parts: gl.tensor, result: gl.tensor, partial_outputs: gl.tensor,
    partial_log_totals: gl.tensor, TOKEN_STRIDE: gl.constexpr, KV_HEADS: gl.constexpr, GROUP: gl.constexpr,
    HEAD_DIM: gl.constexpr, BLOCK_SIZE: gl.constexpr, TABLE_WIDTH: gl.constexpr, WINDOW: gl.constexpr,
    SCALE: gl.constexpr, KEY_TILE: gl.constexpr,
) -> None:  # fmt: skip
    """It does the work of `prefill_kernel`. Each of `all_parts` needs a program for each KV head."""
    dtype: gl.constexpr = qkv.dtype.element_ty
    entries = gl.arange(0, _TILE_PARTS, gl.BlockedLayout([1], [32], [4], [0]))
    real = gl.sum((gl.load(tiles + entries * _TILE_WORDS, entries < tile_count, 0) > 0).to(gl.int32), 0)
    work_list = tiles, tile_count, gl.maximum(all_parts // gl.maximum(real, 1), 1)
    keys, values = _new_ring(dtype, KEY_TILE, HEAD_DIM), _new_ring(dtype, KEY_TILE, HEAD_DIM)
    # Where shared memory has room, the next tile's queries arrive during this one.
    query_stages: gl.constexpr = 2 if HEAD_DIM <= 128 else 1
    upper = gl.allocate_shared_memory(dtype, [query_stages, ROWS, HEAD_DIM], SWIZZLED)
    lower = gl.allocate_shared_memory(dtype, [query_stages, ROWS, HEAD_DIM], SWIZZLED)
    hopper.fence_async_shared()
    tensors = qkv, result, partial_outputs, partial_log_totals
    scale: gl.constexpr = SCALE * LOG2_E
    gl.warp_specialize(
        [
            (_attend, (tensors, sinks, work_list, upper, keys, values, gl.constexpr(0), TOKEN_STRIDE,
                       KV_HEADS, GROUP, BLOCK_SIZE, WINDOW, scale, KEY_TILE)),
            (_attend, (tensors, sinks, work_list, lower, keys, values, gl.constexpr(1), TOKEN_STRIDE,
                       KV_HEADS, GROUP, BLOCK_SIZE, WINDOW, scale, KEY_TILE)),
            (_copy_pages, (pages, block_table, work_list, keys, values, KV_HEADS, BLOCK_SIZE, TABLE_WIDTH,
                           WINDOW, KEY_TILE)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )  # fmt: skip
