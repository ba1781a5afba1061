"""The ways to run a linear's GEMM. Each has `fit`, which adapts it to a problem or else returns None."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from node_runtime.platforms.cuda import linear_kernels
from node_runtime.platforms.cuda.gemm_tile import RUN
from node_runtime.platforms.cuda.gemm_weight import GemmWeight, has_odd_blocks
from node_runtime.platforms.cuda.pdl import multiprocessors, pdl_options

# cuBLAS gets at most so much of a dequantised weight at a time.
DEQUANTIZED_BYTES = 128 << 20
_DEQUANTIZED_TILE = (16, 256)
_CUBLAS_BLOCK = 128
_WARP = 32
MOST_SPLIT_PROGRAMS = 512

# Hopper's rates a microsecond. One multiprocessor cannot read or unpack much more than its share.
_MEMORY_BYTES = 3e6
_MULTIPROCESSOR_BYTES, _MULTIPROCESSOR_WEIGHTS = 32e3, 36e3
_OVERLAP = 1.25  # its gain from running several programs, which hide each other's waits
_SHARED_BYTES = 228 << 10
_RESERVED_SHARED_BYTES = 2 << 10  # of each program
_LEAST_STAGES, _MOST_STAGES = 3, 8
_MOST_RESIDENT = 5
_LEAST_ROW_BYTES = 128  # of a tile of weights


class Problem(NamedTuple):
    weight: GemmWeight
    tokens: int
    dtype: torch.dtype  # of the result
    state_bytes: int  # of one input


class Operands(NamedTuple):
    """The leading arguments of a kernel."""

    weight: GemmWeight
    states: Tensor
    state_scales: Tensor | None  # if the states are FP8
    bias: Tensor | None
    result: Tensor


class SingleToken(NamedTuple):
    """Streams the weight through plain multiplications, a few rows to a program."""

    outputs: int
    warps: int

    def fit(self, problem: Problem) -> SingleToken | None:
        weight = problem.weight
        inputs, group = weight.inputs.value, weight.group.value
        if weight.kind == "int4":
            suits = math.gcd(inputs, group) % RUN.value == 0
        elif group:
            in_one_block = weight.block_rows.value % self.outputs == 0
            suits = weight.kind == "fp8" and in_one_block and group % linear_kernels.THREAD_INPUTS.value == 0
        else:
            suits = True
        # Short rows get fewer warps.
        most_warps = 1 << ((inputs - 1) // _warp_inputs(weight)).bit_length()
        return self._replace(warps=min(self.warps, most_warps)) if suits else None

    def __call__(self, operands: Operands, arrivals: Tensor) -> None:
        weight, outputs = operands.weight, operands.result.shape[1]
        kernel = (
            linear_kernels.int4_token_kernel if weight.kind == "int4" else linear_kernels.single_token_kernel
        )
        kernel[(-(-outputs // self.outputs),)](
            *(*operands, outputs, self.outputs, self.warps * _warp_inputs(weight)),
            num_warps=self.warps,
            **pdl_options(operands.result),
        )


def _warp_inputs(weight: GemmWeight) -> int:
    return (
        _WARP
        * (linear_kernels.INT4_THREAD_INPUTS if weight.kind == "int4" else linear_kernels.THREAD_INPUTS).value
    )


class Tiled(NamedTuple):
    """On tensor cores, for any shape and dtype. On Hopper, `fit` can choose the last two numbers."""

    tokens: int
    outputs: int
    inputs: int
    warps: int = 4
    stages: int = 0
    parts: int = 0  # at most so many programs share a tile's inputs, equally

    def fit(self, problem: Problem) -> Tiled | None:
        weight, fitted = problem.weight, self
        if has_odd_blocks(weight):
            return None
        tiles = -(-problem.tokens // self.tokens) * -(-len(weight.data) // self.outputs)
        if not self.parts:
            input_tiles = self._input_tiles(weight)
            most = min(max(4, 256 // self.tokens), max(1, MOST_SPLIT_PROGRAMS // tiles))
            splits = (self._replace(parts=count) for count in range(1, most + 1) if input_tiles % count == 0)
            fitted = min(splits, key=lambda split: split._microseconds(weight, tiles))
        if not self.stages:
            fitted = fitted._with_stages(problem, tiles)
        return fitted._replace(parts=math.gcd(fitted.parts, fitted._input_tiles(weight)))

    def _input_tiles(self, weight: GemmWeight) -> int:
        return -(-weight.inputs.value // self.inputs)

    def _resident(self, weight: GemmWeight, tiles: int) -> int:
        """The programs of the busiest multiprocessor."""
        return -(-tiles * self.parts // multiprocessors(weight.data.device))

    def _microseconds(self, weight: GemmWeight, tiles: int) -> float:
        """An estimate. Splitting the inputs evens out the load, but adding up the parts takes time."""
        rate = min(
            _MULTIPROCESSOR_WEIGHTS / (1 + self.tokens / 128), _MULTIPROCESSOR_BYTES / _weight_bytes(weight)
        )
        turns = max(1, self._resident(weight, tiles) / _OVERLAP)
        busiest = turns * self.outputs * weight.inputs.value / self.parts / rate
        adding = 0.8 + self.parts * self.tokens / 80 if self.parts > 1 else 0
        return max(busiest, weight.data.nbytes / _MEMORY_BYTES) + adding

    def _with_stages(self, problem: Problem, tiles: int) -> Tiled:
        """The stages fill a program's share of shared memory.

        All programs then run at once, and none can crowd onto a multiprocessor while another is idle.
        """
        weight_bytes, resident = _weight_bytes(problem.weight), self._resident(problem.weight, tiles)
        room = _SHARED_BYTES // (resident if resident <= _MOST_RESIDENT else 2) - _RESERVED_SHARED_BYTES
        inputs, input_bytes = self.inputs, self.outputs * weight_bytes + self.tokens * problem.state_bytes
        if problem.weight.kind == "fp8" and problem.weight.scales is not None:
            input_bytes += (
                4 * (self.outputs + self.tokens) / min(problem.weight.group.value, _LEAST_ROW_BYTES)
            )
        while inputs * input_bytes * _LEAST_STAGES > room and inputs * weight_bytes > _LEAST_ROW_BYTES:
            inputs //= 2
        stages = min(max(int(room / (inputs * input_bytes)), _LEAST_STAGES), _MOST_STAGES)
        return self._replace(inputs=inputs, stages=stages)

    def __call__(self, operands: Operands, arrivals: Tensor) -> None:
        result = operands.result
        tokens, outputs = result.shape
        split: tuple[Tensor | None, ...] = None, None
        if self.parts > 1:
            split = result.new_empty(self.parts, tokens, outputs, dtype=torch.float32), arrivals
        linear_kernels.tiled_kernel[(-(-tokens // self.tokens), -(-outputs // self.outputs), self.parts)](
            *(*operands, *split, tokens, outputs),
            *(self.tokens, self.outputs, self.inputs, self.stages, self.parts),
            num_stages=self.stages,
            num_warps=self.warps,
            **pdl_options(result),
        )


def _weight_bytes(weight: GemmWeight) -> float:
    return 0.5 if weight.data.dtype == torch.int32 else weight.data.itemsize


class ScaledMm(NamedTuple):
    """torch's FP8 GEMM. With blocks it is cuBLAS's, which reads both sides' scales in fours."""

    def fit(self, problem: Problem) -> ScaledMm | None:
        weight = problem.weight
        suits = weight.data.is_cuda and problem.dtype == torch.bfloat16
        suits &= not any(size % 16 for size in weight.data.shape)
        if suits and weight.scales is not None:
            suits = (
                weight.group.value == weight.block_rows.value == _CUBLAS_BLOCK
                and weight.inputs.value % (4 * _CUBLAS_BLOCK) == problem.tokens % 4 == 0
                and tuple(map(int, str(torch.version.cuda).split("."))) >= (12, 9)
            )
        return self if suits else None

    def __call__(self, operands: Operands, arrivals: Tensor) -> None:
        weight, states, state_scales, bias, result = operands
        assert state_scales is not None
        options: dict[str, Any] = {"out_dtype": result.dtype, "out": result}
        if weight.scales is None:
            assert weight.row_scales is not None
            scales = state_scales[:, None], weight.row_scales[None, :]
            torch._scaled_mm(states, weight.data.t(), *scales, bias, use_fast_accum=True, **options)
            return
        torch._scaled_mm(states, weight.data.t(), state_scales, weight.scales.t(), **options)
        if bias is not None:
            result += bias


class Cublas(NamedTuple):
    """A quantised weight is first dequantised, which takes little time beside a GEMM of many tokens."""

    adds: bool = False  # whether it adds to the result

    def fit(self, problem: Problem) -> Cublas:
        return self

    def __call__(self, operands: Operands, arrivals: Tensor) -> None:
        weight, states, _, bias, result = operands
        if weight.kind == "plain":
            self._multiply(weight.data, states, bias, result)
            return
        (row_tile, input_tile), outputs, inputs = _DEQUANTIZED_TILE, result.shape[1], states.shape[1]
        pieces = -(-outputs * inputs * states.itemsize // DEQUANTIZED_BYTES)
        step = -(-outputs // (256 * pieces)) * 256
        buffer = states.new_empty(min(step, outputs), inputs)
        for first in range(0, outputs, step):
            own, rows = slice(first, first + step), buffer[: outputs - first]
            grid = -(-inputs // input_tile), -(-len(rows) // row_tile)
            linear_kernels.dequantize_kernel[grid](weight, rows, first, len(rows), row_tile, input_tile)
            self._multiply(rows, states, None if bias is None else bias[own], result[:, own])

    def _multiply(self, rows: Tensor, states: Tensor, bias: Tensor | None, result: Tensor) -> None:
        if bias is None:
            result.addmm_(states, rows.t(), beta=int(self.adds))
        else:
            assert not self.adds
            torch.addmm(bias, states, rows.t(), out=result)


Gemm = SingleToken | Tiled | ScaledMm | Cublas
