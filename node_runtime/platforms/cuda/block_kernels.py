"""Copies and zeroes the pool's blocks in one launch. A recurrent state is hundreds of them."""

import torch
import triton
import triton.language as tl

from node_runtime.models.kv_pool import KVPool

_TILE = 4096


@triton.jit(do_not_specialize=["pool_blocks"])
def _fill_blocks_kernel(
    words: tl.tensor,
    blocks: tl.tensor,
    pool_blocks: tl.tensor,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
    COPIES: tl.constexpr,
) -> None:
    """One program fills a part of one page."""
    places = tl.program_id(1) * TILE + tl.arange(0, TILE)
    plane = words + tl.program_id(2).to(tl.int64) * pool_blocks * PAGE + places
    if COPIES:
        pair = blocks + 2 * tl.program_id(0)
        target, content = tl.load(pair + 1), tl.load(plane + tl.load(pair) * PAGE, places < PAGE)
    else:
        target, content = tl.load(blocks + tl.program_id(0)), tl.zeros([TILE], tl.int32)
    tl.store(plane + target * PAGE, content, places < PAGE)


def fill_blocks(pool: KVPool, blocks: torch.Tensor) -> None:
    """`blocks` is int64: the blocks to zero, or [pair, source or target]. No block is both."""
    words = pool.bytes.view(torch.int32)
    planes, pool_blocks, page = words.shape
    _fill_blocks_kernel[(len(blocks), -(-page // _TILE), planes)](
        words, blocks, pool_blocks, page, _TILE, COPIES=blocks.ndim == 2
    )
