"""Launches one layer's attention: the KV write, then the decoding rows and the prefilling ones."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import triton

from node_runtime.kv_cache.spec import AttentionSpec
from node_runtime.models.base import AttentionLayer, Model
from node_runtime.models.kv_pool import KVPool
from node_runtime.platforms.cuda.attention_kernels import decode_kernel, join_parts_kernel, prefill_kernel
from node_runtime.platforms.cuda.layer_kernels import rotate_and_store
from node_runtime.platforms.cuda.pdl import is_hopper, pdl_options
from node_runtime.platforms.cuda.step_inputs import EXTRA_PARTS, StepInputs

_SMALLEST_TILE = 16  # of a GEMM in Triton


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None

    def options(self) -> dict[str, int | None]:
        return {
            "QUERY_TILE": self.queries,
            "KEY_TILE": self.keys,
            "num_warps": self.warps,
            "num_stages": self.stages,
            "maxnreg": self.registers,
        }


def choose_tilings(
    group: int, vector_bytes: int, exact: bool, fp8: bool, roomy: bool = False
) -> tuple[Tiling, Tiling]:
    """For decoding and for prefilling. float32 and wide heads need smaller tiles to fit shared memory.

    With `roomy`, 16-bit heads of 256 get tiles that need all of Hopper's.
    """
    least = max(_SMALLEST_TILE, triton.next_power_of_2(group))
    if roomy and vector_bytes == 512 and not (exact or fp8):
        return Tiling(least, 64, 4, 2), Tiling(max(least, 128), 64, 8, 3)
    if exact or vector_bytes > 256:
        return Tiling(least, 32, 4, 1), Tiling(max(least, 32), 32, 4, 1)
    if fp8:
        # Widening takes registers, and is quickest where one warp has a tile to itself.
        return Tiling(least, 32, 1, 5), Tiling(max(least, 128), 128, 8, 3)
    # With so few registers two prefill programs share a multiprocessor, and hide each other's latency.
    return Tiling(least, 64, 4, 2), Tiling(max(least, 128), 64, 8, 3, registers=128)


class PagedAttention:
    def __init__(self, model: Model, kv_pool: KVPool, block_tables: torch.Tensor) -> None:
        """All layers have the same heads, so each one's pages are contiguous."""
        self._model = model
        # By layer: its pages, its cache group, and that group's block table.
        self._caches = {
            layer: (kv_pool.pages(layer), group, block_tables[group])
            for layer, spec, group, _, _ in kv_pool.plan.entries
            if isinstance(spec, AttentionSpec)
        }
        pool, _, block_table = next(iter(self._caches.values()))
        _, _, self._kv_heads, block_size, self._head_dim = pool.shape
        self._query_heads = len(model.shard.query_heads)
        group = self._query_heads // self._kv_heads
        self._dim_tile = max(_SMALLEST_TILE, triton.next_power_of_2(self._head_dim))
        dtype = model.embeddings.dtype
        decode, prefill = choose_tilings(
            group,
            self._dim_tile * dtype.itemsize,
            dtype == torch.float32,
            pool.dtype != dtype,
            roomy=kv_pool.has_states and is_hopper(pool.device),
        )
        self.tile_tokens = prefill.queries // group

        sizes = {
            "KV_HEADS": self._kv_heads,
            "GROUP": group,
            "HEAD_DIM": self._head_dim,
            "DIM_TILE": self._dim_tile,
            "BLOCK_SIZE": block_size,
            "TABLE_WIDTH": block_table.shape[1],
            **pdl_options(pool),
            # Launched early, their long programs would be spread unevenly over a device that is still busy.
            "launch_pdl": False,
        }
        self._decode_options = {**sizes, **decode.options()}
        self._prefill_options = {**sizes, **prefill.options()}
        self._side_stream = torch.cuda.Stream(pool.device) if pool.is_cuda else None
        partial_heads = (len(block_table) + EXTRA_PARTS, self._query_heads)
        self._partials = (
            pool.new_empty(*partial_heads, self._head_dim, dtype=torch.float32),
            pool.new_empty(partial_heads, dtype=torch.float32),
        )

    def __call__(
        self, by_group: Sequence[StepInputs], layer: AttentionLayer, qkv: torch.Tensor
    ) -> torch.Tensor:
        """The cache groups' inputs differ only in `blocks`."""
        pages, group, block_table = self._caches[layer.index]
        model, inputs = self._model, by_group[group]
        shape = inputs.shape
        rope_table = model.rope_table if layer.rope_table is None else layer.rope_table
        rotate_and_store(qkv, pages, inputs, layer, rope_table, model.config.norm_epsilon)
        # The rows of padding tokens stay unwritten. No later operation mixes rows.
        result = qkv.new_empty(shape.tokens, self._query_heads * self._head_dim)
        sources = (qkv, pages, block_table, layer.kv_scales)
        scoring = {
            "WINDOW": layer.window,
            "SOFTCAP": layer.softcap,
            "SCALE": layer.scale or self._head_dim**-0.5,
        }
        with self._side_by_side(bool(shape.decode_rows and shape.prefill_tiles)) as aside:
            if shape.decode_rows:
                with aside:
                    decode_kernel[(shape.parts * self._kv_heads,)](
                        *sources, inputs.parts, result, *self._partials, **scoring, **self._decode_options
                    )
                    join_parts_kernel[(shape.split_rows * self._query_heads,)](
                        inputs.split_rows,
                        result,
                        *self._partials,
                        self._query_heads,
                        self._head_dim,
                        self._dim_tile,
                        num_warps=1,
                        **pdl_options(qkv),
                    )
            if shape.prefill_tiles:
                prefill_kernel[(shape.prefill_tiles * self._kv_heads,)](
                    *sources, inputs.tiles, result, **scoring, **self._prefill_options
                )
        return result

    @contextlib.contextmanager
    def _side_by_side(self, mixed: bool) -> Iterator[contextlib.AbstractContextManager[object]]:
        """Gives a second stream for the decoding rows, which are memory-bound while prefill is not."""
        if not (mixed and self._side_stream and torch.cuda.is_current_stream_capturing()):
            yield contextlib.nullcontext()
            return
        self._side_stream.wait_stream(torch.cuda.current_stream())
        yield torch.cuda.stream(self._side_stream)
        torch.cuda.current_stream().wait_stream(self._side_stream)
