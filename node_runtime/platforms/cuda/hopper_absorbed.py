"""Absorbed latent attention for Hopper, in Gluon, with FlashMLA's division of work (DeepSeek, 2025).

It reads the same lists as `absorbed_kernel`. The outputs of 64 queries are too many for one warpgroup's
registers, so one warpgroup scores the keys and sums the first half of their features, and hands its weights
to another, which sums the second half. A third gathers the cached vectors, and widens them if they are FP8.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from node_runtime.platforms.cuda import latent_plan
from node_runtime.platforms.cuda.hopper_parts import (
    LOG2_E,
    LOWEST,
    ROWS,
    STAGES,
    SWIZZLED,
    meet,
    new_barriers,
    softmax_step,
    start_load,
)
from node_runtime.platforms.cuda.pdl import pdl_wait

# Shared memory holds the queries and two tiles of keys of this size, and little else.
RANK, ROPE, KEY_TILE = gl.constexpr(512), gl.constexpr(64), gl.constexpr(64)
_HALF = gl.constexpr(256)
_PART_WORDS = gl.constexpr(latent_plan.PART_WORDS)
_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_OUTPUTS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
# Each thread moves 16 bytes of 16-bit numbers at a time, from four rows of a tile.
_VECTORS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _own_parts(first_parts: gl.tensor) -> gl.tuple:
    return gl.load(first_parts + gl.program_id(1)), gl.load(first_parts + gl.program_id(1) + 1)


@gluon.jit
def _columns(SIZE: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    return gl.arange(0, SIZE, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _cache_slots(
    row: gl.tensor, keys: gl.tensor, end: gl.tensor, SPARSE: gl.constexpr, BLOCK_SIZE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """`row` is a sequence's blocks, or if SPARSE a token's cache slots."""
    return gl.load(row + (keys if SPARSE else keys // BLOCK_SIZE), keys < end, 0)


@gluon.jit
def _gather(
    pages: gl.tensor, rows: gl.tensor, first_parts: gl.tensor, parts: gl.tensor,
    latents: gl.shared_memory_descriptor, rotated: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor, empty: gl.shared_memory_descriptor, ROW_WIDTH: gl.constexpr,
    SPARSE: gl.constexpr, BLOCK_SIZE: gl.constexpr, PAGE_STRIDE: gl.constexpr,
) -> None:  # fmt: skip
    members, step = gl.arange(0, KEY_TILE, gl.SliceLayout(1, _VECTORS)), 0
    first_part, end_part = _own_parts(first_parts)
    for part in range(first_part, end_part):
        entry = parts + part * _PART_WORDS
        begin, end = gl.load(entry + 4), gl.load(entry + 5)
        row = rows + gl.load(entry + (1 if SPARSE else 2)).to(gl.int64) * ROW_WIDTH
        found = _cache_slots(row, begin + members, end, SPARSE, BLOCK_SIZE)
        for first in range(begin, end, KEY_TILE):
            keys, stage = first + members, step % STAGES
            blocks, offsets = (
                found // BLOCK_SIZE if SPARSE else found,
                (found if SPARSE else keys) % BLOCK_SIZE,
            )
            vectors = (pages + (blocks.to(gl.int64) * PAGE_STRIDE + offsets * (RANK + ROPE)))[:, None]
            found = _cache_slots(row, keys + KEY_TILE, end, SPARSE, BLOCK_SIZE)
            # What lies past the end may be NaN, which a weight of 0 would not hide, so it is read as zeros.
            written = (keys < end)[:, None]
            own, shared = vectors + _columns(RANK, _VECTORS), vectors + RANK + _columns(ROPE, _VECTORS)
            if pages.dtype.element_ty.is_fp8():
                own, shared = gl.load(own, written, 0.0), gl.load(shared, written, 0.0)
                mbarrier.wait(empty.index(stage), (step // STAGES + 1) % 2)
                latents.index(stage).store(own.to(gl.float16))
                rotated.index(stage).store(shared.to(gl.float16))
                hopper.fence_async_shared()
                meet()
                mbarrier.arrive(full.index(stage))
            else:
                mbarrier.wait(empty.index(stage), (step // STAGES + 1) % 2)
                start_load(latents.index(stage), own, written)
                start_load(rotated.index(stage), shared, written)
                async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
            step += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _store_half(
    output: gl.tensor, factors: gl.tensor, entry: gl.tensor, folded: gl.tensor, partial_outputs: gl.tensor,
    FIRST: gl.constexpr, HEADS: gl.constexpr, QUERIES: gl.constexpr,
) -> None:  # fmt: skip
    count, token, place = gl.load(entry), gl.load(entry + 1).to(gl.int64), gl.load(entry + 6)
    members = gl.program_id(0) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, _OUTPUTS))[:, None]
    targets = folded + token * (HEADS * RANK) if place < 0 else partial_outputs + place * (QUERIES * RANK)
    places = targets + members * RANK + FIRST + _columns(_HALF, _OUTPUTS)
    gl.store(places, (output * factors[:, None]).to(folded.dtype.element_ty), members < count * HEADS)


@gluon.jit
def _score_and_sum(
    queries: gl.tensor, folded: gl.tensor, kv_scales: gl.tensor, first_parts: gl.tensor, parts: gl.tensor,
    partial_outputs: gl.tensor, partial_log_totals: gl.tensor, latents: gl.shared_memory_descriptor,
    rotated: gl.shared_memory_descriptor, full: gl.shared_memory_descriptor,
    empty: gl.shared_memory_descriptor, handed: gl.tuple, handing: gl.shared_memory_descriptor,
    plain: gl.shared_memory_descriptor, rotary: gl.shared_memory_descriptor, SCALE: gl.constexpr,
    TILE_TOKENS: gl.constexpr, HEADS: gl.constexpr, NOPE: gl.constexpr,
) -> None:  # fmt: skip
    weight_buffer, decay_buffer, factor_buffer = handed
    by_output: gl.constexpr = gl.SliceLayout(1, _OUTPUTS)
    members = gl.program_id(0) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, _SCORES))
    scale, output_factor, step = SCALE * LOG2_E, 1.0, 0
    if kv_scales is not None:
        output_factor = gl.load(kv_scales + 1)
        scale, key_factor = scale * output_factor, gl.load(kv_scales) / output_factor
    first_part, end_part = _own_parts(first_parts)
    for part in range(first_part, end_part):
        entry = parts + part * _PART_WORDS
        count, token, position = gl.load(entry), gl.load(entry + 1).to(gl.int64), gl.load(entry + 3)
        begin, end, place = gl.load(entry + 4), gl.load(entry + 5), gl.load(entry + 6)
        rows = gl.program_id(0) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, _VECTORS))[:, None]
        is_query, rows = rows < count * HEADS, token * HEADS + rows
        own = gl.load(folded + rows * RANK + _columns(RANK, _VECTORS), is_query, 0.0)
        turned = gl.load(queries + rows * (NOPE + ROPE) + NOPE + _columns(ROPE, _VECTORS), is_query, 0.0)
        plain.store(own.to(plain.dtype))
        rotary.store(turned.to(plain.dtype))
        hopper.fence_async_shared()
        meet()

        last = gl.minimum(position + members // HEADS, end - 1)
        peak, total = (
            gl.full_like(members, LOWEST, dtype=gl.float32),
            gl.full_like(members, 0, dtype=gl.float32),
        )
        factors, output = total, gl.zeros([ROWS, _HALF], gl.float32, _OUTPUTS)
        for first in range(begin, end, KEY_TILE):
            stage = step % STAGES
            mbarrier.wait(full.index(stage), step // STAGES % 2)
            hopper.fence_async_shared()
            scores = gl.zeros([ROWS, KEY_TILE], gl.float32, _SCORES)
            scores = hopper.warpgroup_mma(
                rotary, rotated.index(stage).permute((1, 0)), scores, use_acc=False, is_async=True
            )
            if kv_scales is not None:
                scores = hopper.warpgroup_mma_wait(0, deps=[scores]) * key_factor
            scores = hopper.warpgroup_mma(plain, latents.index(stage).permute((1, 0)), scores, is_async=True)
            scores = hopper.warpgroup_mma_wait(0, deps=[scores])
            scores = gl.where(_columns(KEY_TILE, _SCORES) <= (last - first)[:, None], scores, float("-inf"))
            scores, decay, peak, total = softmax_step(scores, peak, total, scale)
            weights = scores.to(plain.dtype)
            factors = output_factor / gl.where(total == 0, 1.0, total)  # a part may lie wholly after a query

            mbarrier.wait(handing.index(1), (step + 1) % 2)
            weight_buffer.store(weights)
            decay_buffer.store(decay)
            factor_buffer.store(factors)
            hopper.fence_async_shared()
            meet()
            mbarrier.arrive(handing.index(0))
            output *= gl.convert_layout(decay, by_output)[:, None]
            operand = gl.convert_layout(weights, gl.DotOperandLayout(0, _OUTPUTS, 2))
            output = hopper.warpgroup_mma(operand, latents.index(stage).slice(0, _HALF, dim=1), output)
            meet()
            mbarrier.arrive(empty.index(stage))
            step += 1

        queries_a_tile: gl.constexpr = TILE_TOKENS * HEADS
        _store_half(
            output,
            gl.convert_layout(factors, by_output),
            entry,
            folded,
            partial_outputs,
            0,
            HEADS,
            queries_a_tile,
        )
        log_totals = peak + gl.log2(gl.where(total == 0, 1.0, total))
        gl.store(
            partial_log_totals + place * queries_a_tile + members,
            log_totals,
            (members < count * HEADS) & (place >= 0),
        )


@gluon.jit
def _sum(
    folded: gl.tensor, first_parts: gl.tensor, parts: gl.tensor, partial_outputs: gl.tensor,
    latents: gl.shared_memory_descriptor, empty: gl.shared_memory_descriptor, handed: gl.tuple,
    handing: gl.shared_memory_descriptor, TILE_TOKENS: gl.constexpr, HEADS: gl.constexpr,
) -> None:  # fmt: skip
    weight_buffer, decay_buffer, factor_buffer = handed
    by_output: gl.constexpr = gl.SliceLayout(1, _OUTPUTS)
    step = 0
    first_part, end_part = _own_parts(first_parts)
    for part in range(first_part, end_part):
        entry = parts + part * _PART_WORDS
        factors, output = (
            gl.zeros([ROWS], gl.float32, by_output),
            gl.zeros([ROWS, _HALF], gl.float32, _OUTPUTS),
        )
        for _ in range(gl.load(entry + 4), gl.load(entry + 5), KEY_TILE):
            mbarrier.wait(handing.index(0), step % 2)
            output *= decay_buffer.load(by_output)[:, None]
            factors = factor_buffer.load(by_output)
            output = hopper.warpgroup_mma(
                weight_buffer, latents.index(step % STAGES).slice(_HALF, _HALF, dim=1), output
            )
            meet()
            mbarrier.arrive(empty.index(step % STAGES))
            mbarrier.arrive(handing.index(1))
            step += 1
        _store_half(output, factors, entry, folded, partial_outputs, _HALF, HEADS, TILE_TOKENS * HEADS)


@gluon.jit
def hopper_absorbed_kernel(
    queries: gl.tensor, folded: gl.tensor, pages: gl.tensor, kv_scales: gl.tensor, rows: gl.tensor,
    first_parts: gl.tensor, parts: gl.tensor, partial_outputs: gl.tensor, partial_log_totals: gl.tensor,
    SCALE: gl.constexpr, ROW_WIDTH: gl.constexpr, SPARSE: gl.constexpr, TILE_TOKENS: gl.constexpr,
    HEADS: gl.constexpr, NOPE: gl.constexpr, BLOCK_SIZE: gl.constexpr, PAGE_STRIDE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:  # fmt: skip
    fp8: gl.constexpr = kv_scales is not None
    dtype: gl.constexpr = gl.float16 if fp8 else queries.dtype.element_ty  # FP8 widens to this at once
    latents = gl.allocate_shared_memory(dtype, [STAGES, KEY_TILE, RANK], SWIZZLED)
    rotated = gl.allocate_shared_memory(dtype, [STAGES, KEY_TILE, ROPE], SWIZZLED)
    plain = gl.allocate_shared_memory(dtype, [ROWS, RANK], SWIZZLED)
    rotary = gl.allocate_shared_memory(dtype, [ROWS, ROPE], SWIZZLED)
    # The weights, the factor for all that came before them, and the one that normalises the output.
    handed = (
        gl.allocate_shared_memory(dtype, [ROWS, KEY_TILE], SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [ROWS], _UNSWIZZLED),
        gl.allocate_shared_memory(gl.float32, [ROWS], _UNSWIZZLED),
    )
    # Each thread's asynchronous copies arrive by themselves. `handing` is for written and then for read.
    full, empty, handing = new_barriers(1 if fp8 else 128), new_barriers(2), new_barriers(1)
    pdl_wait(PDL)
    gl.warp_specialize(
        [
            (_score_and_sum, (queries, folded, kv_scales, first_parts, parts, partial_outputs,
                              partial_log_totals, latents, rotated, full, empty, handed, handing, plain,
                              rotary, SCALE, TILE_TOKENS, HEADS, NOPE)),
            (_sum, (folded, first_parts, parts, partial_outputs, latents, empty, handed, handing,
                    TILE_TOKENS, HEADS)),
            (_gather, (pages, rows, first_parts, parts, latents, rotated, full, empty,
                       ROW_WIDTH, SPARSE, BLOCK_SIZE, PAGE_STRIDE)),
        ],
        [4, 4],
        [168, 120 if fp8 else 96],
    )  # fmt: skip
