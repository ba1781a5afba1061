"""Linears over quantised weights of every format: the ways to run their GEMM, and the choice among them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from node_runtime.models.base import AddingLinear, FusingLinear, Linear
from node_runtime.models.quantization import schemes
from node_runtime.models.quantization.int4 import Int4Weight
from node_runtime.platforms.cuda import fp8_quantize, linear_kernels
from node_runtime.platforms.cuda.fp8_quantize import InputScheme
from node_runtime.platforms.cuda.gemm_tile import RUN
from node_runtime.platforms.cuda.gemm_weight import GemmWeight, input_scheme, repack
from node_runtime.platforms.cuda.pdl import is_hopper, pdl_options

# A large GEMM over unquantised inputs dequantises at most so much of its weight at a time.
DEQUANTIZED_BYTES = 128 << 20
_DEQUANTIZED_TILE = (16, 256)
_WARP = 32
# Split-K is for GEMMs of few tiles.
_MOST_SPLIT_TILES = 512
_CUBLAS_BLOCK = 128


class Operands(NamedTuple):
    weight: GemmWeight
    states: Tensor
    state_scales: Tensor | None  # if the states are FP8
    bias: Tensor | None
    result: Tensor


class SingleToken(NamedTuple):
    """Streams the weight through plain multiplications, a few rows to a program."""

    outputs: int
    warps: int
    prefetch: int = 0  # the inputs of each row that are fetched before the kernel before it ends

    def suits(self, weight: GemmWeight, dtype: torch.dtype) -> bool:
        group = weight.group.value
        if weight.kind == "int4":
            return math.gcd(weight.inputs.value, group) % RUN.value == 0
        in_one_block = (
            weight.block_rows.value % self.outputs == 0 and group % linear_kernels.FP8_LOAD.value == 0
        )
        return weight.kind == "fp8" and (not group or in_one_block)

    def __call__(self, operands: Operands, arrivals: Tensor) -> None:
        weight, outputs = operands.weight, operands.result.shape[1]
        if weight.kind == "int4":
            kernel, run = linear_kernels.int4_token_kernel, linear_kernels.INT4_LOAD
        else:
            kernel, run = linear_kernels.fp8_token_kernel, linear_kernels.FP8_LOAD
        warp_inputs = _WARP * run.value
        warps = min(self.warps, 1 << ((weight.inputs.value - 1) // warp_inputs).bit_length())
        kernel[(-(-outputs // self.outputs),)](
            *(*operands, outputs, self.outputs, warps * warp_inputs, self.prefetch),
            num_warps=warps,
            **pdl_options(operands.result),
        )


class Tiled(NamedTuple):
    """On tensor cores, for any format, shape and dtype."""

    tokens: int
    outputs: int
    inputs: int
    stages: int
    warps: int = 4
    parts: int = 1  # at most so many programs share a tile's inputs
    prefetch: int = 0

    def suits(self, weight: GemmWeight, dtype: torch.dtype) -> bool:
        return True

    def __call__(self, operands: Operands, arrivals: Tensor) -> None:
        result = operands.result
        tokens, outputs = result.shape
        tiles = -(-operands.states.shape[1] // self.inputs)
        parts = next(count for count in range(self.parts, 0, -1) if tiles % count == 0)
        grid = -(-tokens // self.tokens), -(-outputs // self.outputs), parts
        split: tuple[Tensor | None, ...] = None, None
        if parts > 1:
            assert grid[0] * grid[1] <= len(arrivals)
            split = result.new_empty(parts, tokens, outputs, dtype=torch.float32), arrivals
        linear_kernels.tiled_kernel[grid](
            *(*operands, *split, tokens, outputs),
            *(self.tokens, self.outputs, self.inputs, self.stages, parts, self.prefetch),
            num_stages=self.stages,
            num_warps=self.warps,
            **pdl_options(result),
        )


class ScaledMm(NamedTuple):
    """torch's FP8 GEMM. With blocks it is cuBLAS's, which takes the tokens in fours."""

    def suits(self, weight: GemmWeight, dtype: torch.dtype) -> bool:
        values = weight.data
        if not values.is_cuda or dtype != torch.bfloat16 or any(size % 16 for size in values.shape):
            return False
        return weight.scales is None or (
            weight.group.value == weight.block_rows.value == _CUBLAS_BLOCK
            and weight.inputs.value % (4 * _CUBLAS_BLOCK) == 0
            and tuple(map(int, str(torch.version.cuda).split("."))) >= (12, 9)
        )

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


class Dequantized(NamedTuple):
    """cuBLAS on a dequantised copy of the weight, which takes little time beside a GEMM of many tokens."""

    adds: bool = False  # whether it adds to the result

    def suits(self, weight: GemmWeight, dtype: torch.dtype) -> bool:
        return True

    def __call__(self, operands: Operands, arrivals: Tensor) -> None:
        weight, states, _, bias, result = operands
        (row_tile, input_tile), outputs, inputs = _DEQUANTIZED_TILE, result.shape[1], states.shape[1]
        pieces = -(-outputs * inputs * states.itemsize // DEQUANTIZED_BYTES)
        step = -(-outputs // (256 * pieces)) * 256
        buffer = states.new_empty(min(step, outputs), inputs)
        for first in range(0, outputs, step):
            target = result[:, first : first + step]
            rows = buffer[: target.shape[1]]
            grid = -(-inputs // input_tile), -(-len(rows) // row_tile)
            linear_kernels.dequantize_kernel[grid](weight, rows, first, len(rows), row_tile, input_tile)
            target.addmm_(states, rows.t(), beta=int(self.adds))
        if bias is not None:
            result += bias


_Gemm = SingleToken | Tiled | ScaledMm | Dequantized
# Most tokens, most outputs, and the GEMM for them. The first row that fits, and suits the weight, is taken.
_Choices = tuple[tuple[float, float, _Gemm], ...]
_ANY = math.inf
_ROW_FP8: _Choices = (
    (1, 4096, SingleToken(outputs=4, warps=2)),
    (1, _ANY, SingleToken(outputs=2, warps=4)),
    # Few outputs make few programs, so each needs more loads in flight.
    (32, 4096, Tiled(tokens=16, outputs=64, inputs=512, stages=5)),
    (64, 4096, Tiled(tokens=32, outputs=64, inputs=512, stages=4)),
    (16, _ANY, Tiled(tokens=16, outputs=64, inputs=256, stages=4)),
    (32, _ANY, Tiled(tokens=32, outputs=64, inputs=256, stages=4)),
    (_ANY, _ANY, ScaledMm()),
)
_BLOCK_FP8: _Choices = (
    (1, _ANY, SingleToken(outputs=4, warps=2)),
    (16, 8192, Tiled(tokens=16, outputs=64, inputs=256, stages=4, parts=3)),
    (32, 8192, Tiled(tokens=32, outputs=64, inputs=256, stages=4, parts=3)),
    (16, _ANY, Tiled(tokens=16, outputs=64, inputs=256, stages=4)),
    (32, _ANY, Tiled(tokens=32, outputs=64, inputs=256, stages=4)),
    (128, _ANY, Tiled(tokens=64, outputs=64, inputs=128, stages=5)),
    (_ANY, _ANY, ScaledMm()),
)
_WEIGHTS_ONLY: _Choices = (
    (1, _ANY, SingleToken(outputs=8, warps=2)),
    (16, 8192, Tiled(tokens=16, outputs=64, inputs=256, stages=4, parts=4)),
    (32, 8192, Tiled(tokens=32, outputs=64, inputs=256, stages=4, parts=4)),
    (16, _ANY, Tiled(tokens=16, outputs=64, inputs=256, stages=4)),
    (32, _ANY, Tiled(tokens=32, outputs=64, inputs=128, stages=4)),
    (128, _ANY, Tiled(tokens=64, outputs=64, inputs=128, stages=4)),
    (512, _ANY, Tiled(tokens=128, outputs=128, inputs=64, stages=4, warps=8)),
    (_ANY, _ANY, Dequantized()),
)
# These fit the shared memory of other cards, and of float32.
_MODEST: _Choices = (
    (1, _ANY, SingleToken(outputs=4, warps=4)),
    (16, _ANY, Tiled(tokens=16, outputs=64, inputs=128, stages=3)),
)
_GENERAL = Tiled(tokens=64, outputs=128, inputs=64, stages=3)


class _QuantizedGemm:
    def __init__(self, weight: GemmWeight, bias: Tensor | None, tuned: _Choices, otherwise: _Choices) -> None:
        self._weight, self._bias = weight, bias
        self._tuned, self._otherwise = tuned if is_hopper(weight.data.device) else otherwise, otherwise
        self._arrivals = weight.data.new_zeros(_MOST_SPLIT_TILES, dtype=torch.int32)
        self._chosen: dict[tuple[int, torch.dtype], _Gemm] = {}

    def choose(self, tokens: int, dtype: torch.dtype) -> _Gemm:
        if (tokens, dtype) not in self._chosen:
            fitting = (
                gemm
                for most_tokens, most_outputs, gemm in (
                    self._tuned if dtype.itemsize == 2 else self._otherwise
                )
                if tokens <= most_tokens and len(self._weight.data) <= most_outputs
                if gemm.suits(self._weight, dtype)
                if not (isinstance(gemm, ScaledMm) and self._weight.scales is not None and tokens % 4)
            )
            self._chosen[tokens, dtype] = next(fitting, _GENERAL)
        return self._chosen[tokens, dtype]

    def _multiply(self, states: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
        result = states.new_empty(len(states), len(self._weight.data), dtype=dtype)
        self.choose(len(states), dtype)(
            Operands(self._weight, states, scales, self._bias, result), self._arrivals
        )
        return result


class Fp8Linear(_QuantizedGemm, FusingLinear):
    """Both sides are FP8."""

    def __init__(self, weight: GemmWeight, bias: Tensor | None, scheme: InputScheme) -> None:
        if scheme.group:
            super().__init__(weight, bias, _BLOCK_FP8, _MODEST)
        else:
            super().__init__(weight, bias, _ROW_FP8, (*_MODEST, (_ANY, _ANY, ScaledMm())))
        self._scheme = scheme

    def __call__(self, states: Tensor) -> Tensor:
        return self._multiply(*fp8_quantize.quantize(states, self._scheme_for(states)), states.dtype)

    def after_add_norm(
        self, update: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float
    ) -> Tensor:
        states = fp8_quantize.add_norm(update, residual, weight, epsilon, self._scheme_for(residual))
        return self._multiply(*states, residual.dtype)

    def after_gated_silu(self, gate_and_up: Tensor) -> Tensor:
        states = fp8_quantize.gated_silu(gate_and_up, self._scheme_for(gate_and_up))
        return self._multiply(*states, gate_and_up.dtype)

    def _scheme_for(self, states: Tensor) -> InputScheme:
        for_cublas = bool(self._scheme.group) and isinstance(self.choose(len(states), states.dtype), ScaledMm)
        return self._scheme._replace(group_major=for_cublas)


class WeightOnlyLinear(_QuantizedGemm, AddingLinear):
    """The input keeps its dtype."""

    def __init__(self, weight: GemmWeight, bias: Tensor | None, order: Tensor | None = None) -> None:
        """`order` lists the input's features in the order of the weight's columns."""
        otherwise = (*_MODEST, (256, _ANY, _GENERAL), (_ANY, _ANY, Dequantized()))
        super().__init__(weight, bias, _WEIGHTS_ONLY, otherwise)
        self._order = order

    def __call__(self, states: Tensor) -> Tensor:
        return self._multiply(self._ordered(states), None, states.dtype)

    def add_to(self, residual: Tensor, states: Tensor) -> Tensor | None:
        if not isinstance(self.choose(len(states), states.dtype), Dequantized):
            return self(states)
        operands = Operands(self._weight, self._ordered(states), None, self._bias, residual)
        Dequantized(adds=True)(operands, self._arrivals)
        return None

    def _ordered(self, states: Tensor) -> Tensor:
        return states.contiguous() if self._order is None else states.index_select(1, self._order)


def _fp8_linear(weight: Any, bias: Tensor | None) -> Linear:
    if scheme := input_scheme(weight):
        return Fp8Linear(repack(weight), bias, scheme)
    return _weight_only_linear(weight, bias)


def _weight_only_linear(weight: Any, bias: Tensor | None) -> Linear:
    return WeightOnlyLinear(repack(weight), bias, weight.order if isinstance(weight, Int4Weight) else None)


LINEAR_KERNELS = {
    **{each.format: _fp8_linear for each in (schemes.FP8_DYNAMIC, schemes.FP8_STATIC, schemes.FP8_BLOCK)},
    **{
        each.format: _weight_only_linear
        for each in (schemes.FP8_WEIGHTS, schemes.MXFP4, schemes.NVFP4, schemes.INT4)
    },
}
