"""Moves a step's rows to the positions that only the device knows, such as those after rejected drafts.

The host describes each row at the furthest position that it can have. These kernels copy that description,
and add each slot's offset, which is never positive, to every word that depends on a position.
"""

import triton
import triton.language as tl
from torch import Tensor

from node_runtime.models.forward_batch import SlotTables
from node_runtime.platforms.cuda import latent_plan, step_inputs
from node_runtime.platforms.cuda.step_inputs import StepShape

_PART_WORDS = tl.constexpr(step_inputs.PART_WORDS)
_TILE_WORDS = tl.constexpr(step_inputs.TILE_WORDS)
_LATENT_WORDS = tl.constexpr(latent_plan.PART_WORDS)
_WORDS_A_PROGRAM = tl.constexpr(512)


@triton.jit
def _offset(offsets: tl.tensor, slot_word: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(offsets + tl.load(slot_word, wanted, 0), wanted, 0)


@triton.jit(do_not_specialize=["size", "tokens", "stride", "parts_end", "tiles", "tiles_end"])
def _move_step_kernel(
    planned: tl.tensor,
    moved: tl.tensor,
    offsets: tl.tensor,
    block_table: tl.tensor,
    size: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    parts_end: tl.tensor,
    tiles: tl.tensor,
    tiles_end: tl.tensor,
    SLOT_TOKENS: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """The tokens' three sections are `stride` apart, and the parts follow them.

    A recurrent layer asks only whether a position is 0, which no offset changes.
    """
    index = tl.program_id(0) * _WORDS_A_PROGRAM + tl.arange(0, _WORDS_A_PROGRAM)
    word = tl.load(planned + index, index < size, 0)

    section, token = index // stride, index % stride
    is_token = tl.load(planned + 2 * stride + token, (section < 3) & (token < tokens), -1) >= 0
    slot = tl.load(planned + token, is_token, 0) // SLOT_TOKENS
    offset = tl.load(offsets + slot, is_token, 0)
    position = tl.load(planned + stride + token, is_token, 0) + offset
    is_block = is_token & (section == 2)
    block = tl.load(block_table + slot.to(tl.int64) * TABLE_WIDTH + position // BLOCK_SIZE, is_block, 0)

    is_length = (section >= 3) & (index < parts_end) & ((index - 3 * stride) % _PART_WORDS == 0) & (word > 0)
    offset += _offset(offsets, planned + index + 2, is_length)
    is_start = (index >= tiles) & (index < tiles_end) & ((index - tiles) % _TILE_WORDS == 3) & (word > 0)
    offset += _offset(offsets, planned + index - 1, is_start)
    tl.store(moved + index, tl.where(is_block, block, word + offset), index < size)


@triton.jit(do_not_specialize=["size", "parts"])
def _move_latent_kernel(
    planned: tl.tensor, moved: tl.tensor, offsets: tl.tensor, size: tl.tensor, parts: tl.tensor
) -> None:
    """A tile's last part ends sooner. The host has divided its context so that no other part does."""
    index = tl.program_id(0) * _WORDS_A_PROGRAM + tl.arange(0, _WORDS_A_PROGRAM)
    word = tl.load(planned + index, index < size, 0)
    field = tl.maximum(index - parts, 0) % _LATENT_WORDS
    entry, moves = planned + index - field, (index < size) & ((field == 3) | (field == 5))
    position = tl.load(entry + 3, moves, 0) + _offset(offsets, entry + 2, moves)
    end = tl.minimum(word, position + tl.load(entry, moves, 0))
    tl.store(moved + index, tl.where(field == 3, position, tl.where(field == 5, end, word)), index < size)


def move_step(planned: Tensor, shape: StepShape, tables: SlotTables, block_size: int) -> Tensor:
    """Takes the words of StepInputs and StateRuns."""
    moved, (_, positions, _, parts, _, tiles) = planned.new_empty(planned.shape), shape.sections()
    _move_step_kernel[(triton.cdiv(len(planned), _WORDS_A_PROGRAM.value),)](
        planned, moved, tables.offsets, tables.blocks, len(planned), shape.tokens, positions.start,
        parts.stop, tiles.start, tiles.stop, tables.tokens.shape[1], tables.blocks.shape[2], block_size,
    )  # fmt: skip
    return moved


def move_latent_parts(planned: Tensor, moved: Tensor, lists: latent_plan.PartLists, offsets: Tensor) -> None:
    _move_latent_kernel[(triton.cdiv(len(planned), _WORDS_A_PROGRAM.value),)](
        planned, moved, offsets, len(planned), lists.sections()[2].start
    )
