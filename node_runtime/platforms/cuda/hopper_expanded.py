"""Expanded latent attention for Hopper, in Gluon. It does the work of `expanded_kernel`.

As in hopper_prefill.py, a program takes tile after tile: one warp copies with TMA, and two warpgroups each
attend from half of a tile's queries. A key's 192 or 256 features lie in boxes of 64, the rotated ones last.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from node_runtime.platforms.cuda import latent_plan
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
    start_tma_load,
)

_TILE_WORDS = gl.constexpr(latent_plan.TILE_WORDS)


def boxes_of(tensor: torch.Tensor, rows: int) -> TensorDescriptor:
    """For TMA, with all axes but the first as one."""
    return TensorDescriptor.from_tensor(tensor.flatten(1), [rows, BOX_FEATURES.value], SWIZZLED.value)


@gluon.jit
def _turns(tile_count: gl.tensor, HEADS: gl.constexpr) -> gl.tensor:
    return gl.cdiv(tile_count * HEADS, gl.num_programs(0))


@gluon.jit
def _work(
    tiles: gl.tensor, tile_count: gl.tensor, turn: gl.tensor, HEADS: gl.constexpr, TOGETHER: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """This program's head and tile in one turn, and how many keys it reads, which may be none.

    TOGETHER heads at a time go through the tiles, longest first, so every other turn deals in reverse.
    """
    programs = gl.num_programs(0)
    index = turn * programs + gl.where(turn % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))
    entry = tiles + index // TOGETHER % tile_count * _TILE_WORDS
    head = index // (TOGETHER * tile_count) * TOGETHER + index % TOGETHER
    return head, entry, gl.where(head < HEADS, gl.load(entry + 4), 0)


@gluon.jit
def _copy(
    query_boxes: tma.tensor_descriptor, context: tma.tensor_descriptor, expanded: tma.tensor_descriptor,
    tiles: gl.tensor, tile_count: gl.tensor, queries: gl.shared_memory_descriptor,
    keys: gl.shared_memory_descriptor, values: gl.shared_memory_descriptor, barriers: gl.tuple,
    HEADS: gl.constexpr, TOGETHER: gl.constexpr, RANK: gl.constexpr,
) -> None:  # fmt: skip
    """Copies each tile's queries, and then its keys and values from the last backwards."""
    query_full, query_empty, key_full, key_empty, value_full, value_empty = barriers
    BOXES: gl.constexpr = keys.shape[0] // STAGES
    KEY_TILE: gl.constexpr = keys.shape[1]
    VALUE: gl.constexpr = values.shape[2]
    NOPE: gl.constexpr = (BOXES - 1) * BOX_FEATURES
    begun, step = 0, 0
    for turn in range(_turns(tile_count, HEADS)):
        head, entry, end = _work(tiles, tile_count, turn, HEADS, TOGETHER)
        if end > 0:
            token, place = gl.load(entry + 1), gl.load(entry + 2)
            for half in gl.static_range(2):
                mbarrier.wait(query_empty.index(half), (begun + 1) % 2)
                mbarrier.expect(query_full.index(half), BOXES * ROWS * BOX_FEATURES * 2)
                for box in gl.static_range(BOXES):
                    corner = [token + half * ROWS, (head * BOXES + box) * BOX_FEATURES]
                    start_tma_load(
                        query_boxes, corner, query_full.index(half), queries.index(half * BOXES + box)
                    )
            begun += 1
            for back in range(gl.cdiv(end, KEY_TILE)):
                row, column = place + ((end - 1) // KEY_TILE - back) * KEY_TILE, head * (NOPE + VALUE)
                stage, phase = step % STAGES, (step // STAGES + 1) % 2
                mbarrier.wait(key_empty.index(stage), phase)
                mbarrier.expect(key_full.index(stage), BOXES * KEY_TILE * BOX_FEATURES * 2)
                for box in gl.static_range(BOXES - 1):
                    target = keys.index(stage * BOXES + box)
                    start_tma_load(
                        expanded, [row, column + box * BOX_FEATURES], key_full.index(stage), target
                    )
                start_tma_load(
                    context, [row, RANK], key_full.index(stage), keys.index(stage * BOXES + BOXES - 1)
                )
                mbarrier.wait(value_empty.index(stage), phase)
                mbarrier.expect(value_full.index(stage), KEY_TILE * VALUE * 2)
                for feature in gl.static_range(0, VALUE, BOX_FEATURES):
                    part = values.index(stage).slice(feature, BOX_FEATURES, dim=1)
                    start_tma_load(expanded, [row, column + NOPE + feature], value_full.index(stage), part)
                step += 1


@gluon.jit
def _start_scores(
    queries: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor, step: gl.tensor, HALF: gl.constexpr, layout: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    BOXES: gl.constexpr = keys.shape[0] // STAGES
    mbarrier.wait(full.index(step % STAGES), step // STAGES % 2)
    scores = gl.full([ROWS, keys.shape[1]], 0, gl.float32, layout)
    for box in gl.static_range(BOXES):
        own, transposed = (
            queries.index(HALF * BOXES + box),
            keys.index(step % STAGES * BOXES + box).permute((1, 0)),
        )
        scores = hopper.warpgroup_mma(own, transposed, scores, use_acc=box > 0, is_async=True)
    return scores


@gluon.jit
def _start_output(
    weights: gl.tensor, values: gl.shared_memory_descriptor, full: gl.shared_memory_descriptor,
    step: gl.tensor, output: gl.tensor,
) -> gl.tensor:  # fmt: skip
    mbarrier.wait(full.index(step % STAGES), step // STAGES % 2)
    return hopper.warpgroup_mma(weights, values.index(step % STAGES), output, is_async=True)


@gluon.jit
def _up_to(scores: gl.tensor, last: gl.tensor) -> gl.tensor:
    columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    return gl.where(columns <= last[:, None], scores, float("-inf"))


@gluon.jit
def _attend(
    tiles: gl.tensor, tile_count: gl.tensor, result: gl.tensor, log_totals: gl.tensor,
    queries: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor,
    values: gl.shared_memory_descriptor, barriers: gl.tuple, HALF: gl.constexpr, SCALE: gl.constexpr,
    HEADS: gl.constexpr, TOGETHER: gl.constexpr,
) -> None:  # fmt: skip
    """One warpgroup's work on one HALF of each tile's queries."""
    query_full, query_empty, key_full, key_empty, value_full, value_empty = barriers
    KEY_TILE: gl.constexpr = keys.shape[1]
    VALUE: gl.constexpr = values.shape[2]
    score_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEY_TILE, 16])
    output_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, VALUE, 16])
    by_output: gl.constexpr = gl.SliceLayout(1, output_layout)
    members = HALF * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, score_layout))
    begun, step = 0, 0
    for turn in range(_turns(tile_count, HEADS)):
        head, entry, end = _work(tiles, tile_count, turn, HEADS, TOGETHER)
        if end > 0:
            count, position, resumes = gl.load(entry), gl.load(entry + 3), gl.load(entry + 5)
            first_row = gl.load(entry + 1).to(gl.int64) * HEADS + head
            mbarrier.wait(query_full.index(HALF), begun % 2)
            pending_scores = _start_scores(queries, keys, key_full, step, HALF, score_layout)
            last, first = gl.minimum(position + members, end - 1), (end - 1) // KEY_TILE * KEY_TILE
            # An earlier piece's normalised output counts as one key, whose score is its log of the total.
            own_logs = log_totals + first_row + members * HEADS
            peak = gl.load(own_logs, members < resumes * count, LOWEST)
            total = gl.full_like(peak, 0) + resumes
            scores = hopper.warpgroup_mma_wait(0, deps=[pending_scores])
            mbarrier.arrive(key_empty.index(step % STAGES))
            scores, earlier, peak, total = softmax_step(_up_to(scores, last - first), peak, total, SCALE)
            rows = gl.convert_layout(members, by_output)[:, None]
            features = gl.arange(0, VALUE, gl.SliceLayout(0, output_layout))[None, :]
            targets = result + (first_row + rows * HEADS) * VALUE + features
            output = gl.zeros([ROWS, VALUE], gl.float32, output_layout)
            if resumes:
                output = gl.load(targets, rows < count, 0.0) * gl.convert_layout(earlier, by_output)[:, None]

            # Two stretches: the diagonal, and the keys that every query sees.
            diagonal = gl.maximum(gl.minimum(position + 1, end), 0) // KEY_TILE * KEY_TILE
            for unmasked in gl.static_range(2):
                while first - KEY_TILE >= (0 if unmasked else diagonal):
                    first -= KEY_TILE
                    weights = as_operand(scores, keys.dtype, output_layout)
                    pending_scores = _start_scores(queries, keys, key_full, step + 1, HALF, score_layout)
                    pending_output = _start_output(weights, values, value_full, step, output)
                    scores = hopper.warpgroup_mma_wait(1, deps=[pending_scores])
                    mbarrier.arrive(key_empty.index((step + 1) % STAGES))
                    if not unmasked:
                        scores = _up_to(scores, last - first)
                    scores, decay, peak, total = softmax_step(scores, peak, total, SCALE)
                    # This wait is already over. Its loop keeps ptxas from moving the next before the softmax.
                    mbarrier.wait(value_full.index(step % STAGES), step // STAGES % 2)
                    output = hopper.warpgroup_mma_wait(0, deps=[pending_output])
                    mbarrier.arrive(value_empty.index(step % STAGES))
                    output *= gl.convert_layout(decay, by_output)[:, None]
                    step += 1

            mbarrier.arrive(query_empty.index(HALF))
            weights = as_operand(scores, keys.dtype, output_layout)
            output = hopper.warpgroup_mma_wait(
                0, deps=[_start_output(weights, values, value_full, step, output)]
            )
            mbarrier.arrive(value_empty.index(step % STAGES))
            gl.store(
                targets,
                (output * gl.convert_layout(1 / total, by_output)[:, None]).to(keys.dtype),
                rows < count,
            )
            gl.store(own_logs, peak + gl.log2(total), members < count)
            begun, step = begun + 1, step + 1


@gluon.jit(do_not_specialize=["tile_count"])
def hopper_expanded_kernel(
    query_boxes: tma.tensor_descriptor, context: tma.tensor_descriptor, expanded: tma.tensor_descriptor,
    tiles: gl.tensor, tile_count: gl.tensor, result: gl.tensor, log_totals: gl.tensor, SCALE: gl.constexpr,
    HEADS: gl.constexpr, TOGETHER: gl.constexpr, NOPE: gl.constexpr, RANK: gl.constexpr, VALUE: gl.constexpr,
    KEY_TILE: gl.constexpr,
) -> None:  # fmt: skip
    dtype: gl.constexpr = result.dtype.element_ty
    boxes: gl.constexpr = NOPE // BOX_FEATURES + 1
    queries = gl.allocate_shared_memory(dtype, [2 * boxes, ROWS, BOX_FEATURES], SWIZZLED)
    keys = gl.allocate_shared_memory(dtype, [STAGES * boxes, KEY_TILE, BOX_FEATURES], SWIZZLED)
    values = gl.allocate_shared_memory(dtype, [STAGES, KEY_TILE, VALUE], SWIZZLED)
    barriers = (
        new_barriers(1),
        new_barriers(1),
        new_barriers(1),
        new_barriers(2),
        new_barriers(1),
        new_barriers(2),
    )
    hopper.fence_async_shared()
    scale: gl.constexpr = SCALE * LOG2_E
    gl.warp_specialize(
        [
            (_attend, (tiles, tile_count, result, log_totals, queries, keys, values, barriers,
                       gl.constexpr(0), scale, HEADS, TOGETHER)),
            (_attend, (tiles, tile_count, result, log_totals, queries, keys, values, barriers,
                       gl.constexpr(1), scale, HEADS, TOGETHER)),
            (_copy, (query_boxes, context, expanded, tiles, tile_count, queries, keys, values, barriers,
                     HEADS, TOGETHER, RANK)),
        ],
        [4, 1],
        [232, 40],
    )  # fmt: skip
