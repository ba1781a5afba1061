"""Launches one layer's indexer, which chooses the tokens that sparse attention reads."""

from __future__ import annotations

import torch
import triton
from torch import Tensor

from node_runtime.models.forward_batch import SlotTables
from node_runtime.models.kv_pool import KVPool
from node_runtime.models.latent_config import INNER_EPSILON, IndexerConfig, IndexerLayer
from node_runtime.platforms.cuda.indexer_kernels import score_kernel, store_kernel, top_k_kernel
from node_runtime.platforms.cuda.pdl import pdl_options
from node_runtime.platforms.cuda.step_inputs import StepInputs

# Tokens are taken in slabs that have at most so many scores, or one token's.
MOST_SCORES = 1 << 26
# Contexts are divided until a slab has about so many programs.
_SCORE_PROGRAMS = 1024
_SCORE_COLUMNS = 128  # the heads of the tokens that one program scores for in a prefill
_SCORE_KEYS = 128
_TOP_K_OPTIONS = {"DIGIT_BITS": 8, "KEY_TILE": 4096, "num_warps": 16}
_SMALLEST_TILE = 16  # of a GEMM in Triton


class PagedIndexer:
    """One step's back end, in place of TorchIndexer."""

    # The latest choice: [token, top_k] cache slots. A token with fewer positions has only that many.
    chosen: Tensor | None = None

    def __init__(self, pool: KVPool, tables: SlotTables, inputs: StepInputs, longest: int) -> None:
        """No context of the step is longer than `longest`."""
        self._pool, self._tables, self._inputs, self._longest = pool, tables, inputs, longest

    def choose(self, layer: IndexerLayer, queries: Tensor, keys: Tensor, weights: Tensor) -> None:
        config, inputs, tokens = layer.config, self._inputs, len(keys)
        pages, block_table = self._pool.pages(layer.index), self._tables.blocks[0]
        pairs, slot_tokens = layer.rope_table.shape[-1], self._tables.tokens.shape[1]
        sizes = _sizes(config, pages)
        store_kernel[(tokens,)](
            queries,
            keys,
            pages,
            inputs.positions,
            inputs.blocks,
            layer.rope_table,
            layer.key_norm,
            EPSILON=INNER_EPSILON,
            INTERLEAVED=config.interleaved_rope,
            PAIRS=pairs,
            PAIR_TILE=triton.next_power_of_2(pairs),
            **sizes,
            **pdl_options(keys),
        )

        # The buffer's size does not depend on the contexts, so that a dummy step measures it.
        widest, stride = (-(-length // 16) * 16 for length in (slot_tokens, self._longest))
        scores = keys.new_empty(max(widest, min(tokens * widest, MOST_SCORES)), dtype=torch.float32)
        self.chosen = inputs.positions.new_empty(tokens, config.top_k)
        rows = (block_table, inputs.token_places, inputs.positions)
        options = {"TOP_K": config.top_k, "SLOT_TOKENS": slot_tokens, "TABLE_WIDTH": block_table.shape[1]}
        options |= pdl_options(keys)
        exact = keys.dtype == torch.float32
        shares_keys = inputs.shape.prefill_tiles and not exact
        key_tile, slab = _SCORE_KEYS // (4 if exact else 1), len(scores) // stride
        for first in range(0, tokens, slab):
            count = min(slab, tokens - first)
            # A mixed step's few decoding rows may have much the longest contexts.
            lanes = min(max(_SCORE_PROGRAMS // count, 8 if shares_keys else 1), -(-self._longest // key_tile))
            score_kernel[(count, lanes)](
                queries,
                weights,
                pages,
                *rows,
                scores,
                stride,
                first,
                TOKEN_TILE=max(1, _SCORE_COLUMNS // sizes["HEAD_TILE"]) if shares_keys else 1,
                KEY_TILE=key_tile,
                num_stages=1 if exact else 3,
                **sizes,
                **options,
            )
            top_k_kernel[(count,)](
                *rows,
                self.chosen,
                scores,
                stride,
                first,
                BLOCK_SIZE=pages.shape[1],
                **options,
                **_TOP_K_OPTIONS,
            )


def _sizes(config: IndexerConfig, pages: Tensor) -> dict[str, int]:
    return {
        "HEADS": config.heads,
        "DIM": config.head_dim,
        "HEAD_TILE": max(_SMALLEST_TILE, triton.next_power_of_2(config.heads)),
        "DIM_TILE": max(_SMALLEST_TILE, triton.next_power_of_2(config.head_dim)),
        "BLOCK_SIZE": pages.shape[1],
        "PAGE_STRIDE": pages.stride(0),
    }
