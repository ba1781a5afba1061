"""Launches one recurrent layer: the decoding rows' step, the prefilling rows' scan, and the gated norm."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from node_runtime.models.hybrid_config import RecurrentConfig, RecurrentLayer
from node_runtime.models.kv_pool import KVPool
from node_runtime.models.torch_recurrence import TorchGatedDeltaRule, TorchMamba2
from node_runtime.platforms.cuda.pdl import is_hopper, pdl_options
from node_runtime.platforms.cuda.recurrent_kernels import convolution_kernel, gated_norm_kernel, step_kernel
from node_runtime.platforms.cuda.scan_kernels import FACTORS, chunk_kernel, scan_kernel
from node_runtime.platforms.cuda.step_inputs import RUN_WORDS, StateRuns

_SMALLEST_TILE = 16  # of a GEMM in Triton
# The numbers that one program takes.
_STEP_TILE = 1024
_NORM_TILE = 2048
_CHUNK_REGISTERS = 168  # so that three programs fit a multiprocessor
_STEP_CHANNELS, _CHUNK_CHANNELS = 256, 64
# So many of a batch's rows get programs of their own, which fills the device. The others follow in those.
_STEP_LANES, _SCAN_LANES = 16, 4
_LARGEST_STEP = 3e38


class ScanTiling(NamedTuple):
    tokens: int  # of a chunk
    values: int
    warps: int
    stages: int


def choose_scan_tiling(key_dim: int, exact: bool, hopper: bool) -> ScanTiling:
    """A chunk's inputs must fit shared memory once for each stage, and the state must fit the registers."""
    if exact or key_dim > 128:
        return ScanTiling(32, 16 if exact else 32, 4, 1)
    return ScanTiling(64, 64, 4, 3) if hopper else ScanTiling(64, 32, 4, 1)


def working_features(layer: RecurrentLayer) -> int:
    """At most so many 16-bit numbers a token are in use while a layer runs, its projections included."""
    return 2 * (sum(layer.qkv_sizes) + layer.qkv_sizes[2]) + len(layer.value_heads) * 2 * (64 + 2 * FACTORS)


class PagedRecurrence:
    def __init__(self, config: RecurrentConfig, dtype: torch.dtype, pool: KVPool, tables: Tensor) -> None:
        self._pool, self._block_table = pool, tables[-1]  # states are the last cache group
        self._key_tile = _tile(config.key_dim)
        self.tiling = choose_scan_tiling(config.key_dim, dtype == torch.float32, is_hopper(tables.device))
        self._pdl = pdl_options(tables)
        self._histories, self._matrices = pool.bytes.view(dtype), pool.bytes.view(torch.float32)

    def backends(self, runs: StateRuns) -> dict[Any, Callable[..., Tensor]]:
        """For ForwardContext.backends."""
        return {
            TorchGatedDeltaRule: functools.partial(self._run, runs, True),
            TorchMamba2: functools.partial(self._run, runs, False),
        }

    def _run(
        self, runs: StateRuns, delta: bool, layer: RecurrentLayer, qkv: Tensor, rates: Tensor, gate: Tensor
    ) -> Tensor:
        # The rows of padding tokens stay unwritten. No later operation mixes rows.
        mixed, output = qkv.new_empty(qkv.shape), gate.new_empty(gate.shape)
        if len(runs.steps):
            self.convolve(layer, qkv, mixed, runs.steps, 1)
            self.step(layer, delta, mixed, rates, output, runs.steps)
        if len(runs.chunks):
            self.convolve(layer, qkv, mixed, runs.chunks, self.tiling.tokens)
            self.scan(layer, delta, mixed, rates, output, runs.chunks)
        self.gated_norm(layer, delta, output, gate)
        return output

    def convolve(
        self,
        layer: RecurrentLayer,
        qkv: Tensor,
        mixed: Tensor,
        runs: Tensor,
        tokens: int,
        holds_back: bool = False,
    ) -> None:
        channels, history = qkv.shape[1], layer.config.conv_width - 1
        tile = _STEP_CHANNELS if tokens == 1 else _CHUNK_CHANNELS
        convolution_kernel[(-(-channels // tile), len(runs) // RUN_WORDS)](
            qkv,
            layer.conv_weight,
            layer.conv_bias,
            mixed,
            runs,
            *self._state(layer, 0, self._histories),
            QKV_STRIDE=qkv.stride(0),
            CHANNELS=channels,
            HISTORY=history,
            HISTORY_TILE=triton.next_power_of_2(history),
            TOKEN_TILE=tokens,
            CHANNEL_TILE=tile,
            HOLDS_BACK=holds_back,
            **self._pdl,
        )

    def step(
        self,
        layer: RecurrentLayer,
        delta: bool,
        mixed: Tensor,
        rates: Tensor,
        output: Tensor,
        runs: Tensor,
        several: bool = False,
        holds_back: bool = False,
    ) -> None:
        tile = min(_STEP_TILE // self._key_tile, _tile(layer.config.value_dim))
        step_kernel[(_head_tiles(layer, tile), min(len(runs) // RUN_WORDS, _STEP_LANES))](
            mixed,
            rates,
            layer.decay_rate,
            layer.step_bias,
            layer.skip,
            output,
            runs,
            *self._state(layer, 1, self._matrices),
            **_rate_options(layer, rates),
            **self._head_options(layer, delta),
            VALUE_TILE=tile,
            SEVERAL=several,
            HOLDS_BACK=holds_back,
            num_warps=1,  # so that no sum crosses warps
            num_stages=1,
            **self._pdl,
        )

    def _prepare_chunks(
        self, layer: RecurrentLayer, delta: bool, mixed: Tensor, rates: Tensor, runs: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        tokens, heads, chunk = len(mixed), len(layer.value_heads), self.tiling.tokens
        scores, chunks = mixed.new_empty(tokens, heads, chunk), len(runs) // RUN_WORDS
        corrections = torch.empty_like(scores) if delta else None
        prepared = scores, corrections, mixed.new_empty(chunks, heads, FACTORS, chunk, dtype=torch.float32)
        chunk_kernel[(heads, chunks)](
            mixed,
            rates,
            layer.decay_rate,
            layer.step_bias,
            layer.skip,
            *prepared,
            runs,
            **_rate_options(layer, rates),
            **self._head_options(layer, delta),
            LEVELS=chunk.bit_length() - 1,
            maxnreg=_CHUNK_REGISTERS,
            **self._pdl,
        )
        return prepared

    def scan(
        self, layer: RecurrentLayer, delta: bool, mixed: Tensor, rates: Tensor, output: Tensor, runs: Tensor
    ) -> None:
        tiling, prepared = self.tiling, self._prepare_chunks(layer, delta, mixed, rates, runs)
        tile = min(tiling.values, _tile(layer.config.value_dim))
        scan_kernel[(_head_tiles(layer, tile), min(len(runs) // RUN_WORDS, _SCAN_LANES))](
            mixed,
            *prepared,
            output,
            runs,
            *self._state(layer, 1, self._matrices),
            **self._head_options(layer, delta),
            VALUE_TILE=tile,
            CHUNK=tiling.tokens,
            STAGES=tiling.stages,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            # Launched early, its long programs would be spread unevenly over a device that is still busy.
            **self._pdl | {"launch_pdl": False},
        )

    def gated_norm(self, layer: RecurrentLayer, delta: bool, output: Tensor, gate: Tensor) -> None:
        config, (tokens, features) = layer.config, output.shape
        groups = len(layer.value_heads if delta else layer.key_heads)
        size_tile = triton.next_power_of_2(features // groups)
        group_tile = min(max(1, _NORM_TILE // size_tile), triton.next_power_of_2(groups))
        launch = functools.partial(
            gated_norm_kernel[(tokens, -(-groups // group_tile))],
            output,
            gate,
            layer.norm_weight,
            SQUARES_STRIDE=config.key_heads,
            GATE_STRIDE=gate.stride(0),
            EPSILON=layer.norm_epsilon,
            GROUPS=groups,
            SIZE=features // groups,
            WHOLE_SIZE=config.value_dim * (1 if delta else config.value_heads // config.key_heads),
            GROUP_TILE=group_tile,
            SIZE_TILE=size_tile,
            DELTA=delta,
            num_warps=8 if size_tile > _NORM_TILE else 4,
            **self._pdl,
        )
        if not layer.all_reduce:
            launch(None, None)
            return
        squares = output.new_zeros(tokens, config.key_heads, dtype=torch.float32)
        own = squares[:, layer.key_heads.start :]
        launch(own, None)
        layer.all_reduce(squares)
        launch(None, own)

    def _state(self, layer: RecurrentLayer, which: int, numbers: Tensor) -> tuple[Any, ...]:
        """The kernels' arguments from `pool` to TABLE_WIDTH, for one of a layer's cache specs."""
        planes, blocks, page = numbers.shape
        first_page = self._pool.entries[layer.index][which].page
        return numbers, self._block_table, first_page, blocks, page, planes, self._block_table.shape[1]

    def _head_options(self, layer: RecurrentLayer, delta: bool) -> dict[str, int]:
        return {
            "KEY_HEADS": len(layer.key_heads),
            "KEY_DIM": layer.config.key_dim,
            "HEADS": len(layer.value_heads),
            "VALUE_DIM": layer.config.value_dim,
            "KEY_TILE": self._key_tile,
            "DELTA": delta,
        }


def _rate_options(layer: RecurrentLayer, rates: Tensor) -> dict[str, float]:
    least, most = layer.config.step_limits
    return {"RATES_STRIDE": rates.stride(0), "LEAST_STEP": least, "MOST_STEP": min(most, _LARGEST_STEP)}


def _head_tiles(layer: RecurrentLayer, tile: int) -> int:
    return len(layer.value_heads) * -(-layer.config.value_dim // tile)


def _tile(size: int) -> int:
    return max(_SMALLEST_TILE, triton.next_power_of_2(size))
