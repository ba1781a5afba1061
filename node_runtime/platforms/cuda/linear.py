"""Linears in every weight format, and the GEMM that each takes for a number of tokens."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from node_runtime.models.base import ActivatingLinear, AddingLinear, FusingLinear, Linear
from node_runtime.models.config import Activation
from node_runtime.models.kernels import LinearKernel
from node_runtime.models.quantization import schemes
from node_runtime.models.quantization.int4 import Int4Weight
from node_runtime.platforms.cuda import fp8_quantize
from node_runtime.platforms.cuda.fp8_quantize import InputScheme
from node_runtime.platforms.cuda.gated_gemm import gated_gemm, suits_gated_gemm
from node_runtime.platforms.cuda.gemm_weight import GemmWeight, input_scheme, repack
from node_runtime.platforms.cuda.gemms import (
    MOST_SPLIT_PROGRAMS,
    Cublas,
    Gemm,
    Operands,
    Problem,
    ScaledMm,
    SingleToken,
    Tiled,
)

# With fewer tokens a norm finds its inputs in the cache, so adding in the GEMM gains nothing.
_LEAST_ADDING_TOKENS = 512

# Most tokens, most outputs, and the GEMM for them. The first row that fits is taken.
_Choices = tuple[tuple[float, float, Gemm], ...]
_ANY = math.inf
# These were measured on Hopper, with 16-bit results.
_FEW_TOKENS: _Choices = (
    (16, _ANY, Tiled(tokens=16, outputs=64, inputs=256)),
    (32, _ANY, Tiled(tokens=32, outputs=64, inputs=256)),
)
_UNQUANTIZED: _Choices = (
    (1, _ANY, SingleToken(outputs=2, warps=4)),
    (16, 16384, Tiled(tokens=16, outputs=64, inputs=256)),
    (16, _ANY, Tiled(tokens=16, outputs=64, inputs=256, stages=4, parts=1)),
    (32, 16384, Tiled(tokens=32, outputs=64, inputs=256)),
    (32, 65536, Tiled(tokens=32, outputs=64, inputs=256, stages=4, parts=1)),
    (32, _ANY, Tiled(tokens=32, outputs=64, inputs=256)),
    (_ANY, _ANY, Cublas()),
)
_FEW_FP8_TOKENS: _Choices = (
    (1, _ANY, SingleToken(outputs=4, warps=2)),
    *_FEW_TOKENS,
    (64, 8192, Tiled(tokens=64, outputs=64, inputs=256)),
)
_ROW_FP8: _Choices = (
    *_FEW_FP8_TOKENS,
    (128, 8192, Tiled(tokens=128, outputs=64, inputs=256, parts=1)),
    (_ANY, _ANY, ScaledMm()),
    (_ANY, _ANY, Tiled(tokens=128, outputs=128, inputs=128, warps=8, stages=6, parts=1)),
)
_BLOCK_FP8: _Choices = (
    *_FEW_FP8_TOKENS,
    (64, 16384, Tiled(tokens=64, outputs=128, inputs=128, stages=6, parts=1)),
    (128, 4096, Tiled(tokens=64, outputs=64, inputs=256)),
    (_ANY, _ANY, ScaledMm()),
    (_ANY, _ANY, Tiled(tokens=64, outputs=128, inputs=128, stages=4)),
)
_WEIGHTS_ONLY: _Choices = (
    (1, _ANY, SingleToken(outputs=8, warps=2)),
    *_FEW_TOKENS,
    (128, 8192, Tiled(tokens=64, outputs=64, inputs=256, stages=3)),
    (64, _ANY, Tiled(tokens=64, outputs=128, inputs=256, warps=8, stages=3, parts=1)),
    (256, 4096, Tiled(tokens=128, outputs=128, inputs=128, warps=8, stages=4, parts=2)),
    (256, _ANY, Tiled(tokens=128, outputs=128, inputs=128, warps=8, stages=4, parts=1)),
    (_ANY, _ANY, Cublas()),
)
# These fit the shared memory of other cards, and of float32.
_ONE_TOKEN = (1, _ANY, SingleToken(outputs=4, warps=4))
_NARROW = (16, _ANY, Tiled(tokens=16, outputs=64, inputs=128, stages=3, parts=1))
_WIDE = Tiled(tokens=64, outputs=128, inputs=64, stages=2, parts=1)
_OTHERWISE: dict[_Choices, _Choices] = {
    _UNQUANTIZED: (_ONE_TOKEN, (_ANY, _ANY, Cublas())),
    _ROW_FP8: (_ONE_TOKEN, _NARROW, (_ANY, _ANY, ScaledMm()), (_ANY, _ANY, _WIDE)),
    _BLOCK_FP8: (_ONE_TOKEN, _NARROW, (_ANY, _ANY, _WIDE)),
    _WEIGHTS_ONLY: (_ONE_TOKEN, _NARROW, (256, _ANY, _WIDE), (_ANY, _ANY, Cublas())),
}


class _ChoosingLinear:
    quantizes_states = False

    def __init__(self, weight: GemmWeight, bias: Tensor | None, choices: _Choices) -> None:
        self._weight, self._bias, self._choices = weight, bias, choices
        self._arrivals = weight.data.new_zeros(MOST_SPLIT_PROGRAMS, dtype=torch.int32)
        self._chosen: dict[tuple[int, torch.dtype], Gemm] = {}

    def choose(self, tokens: int, dtype: torch.dtype) -> Gemm:
        if (tokens, dtype) not in self._chosen:
            weight = self._weight
            problem = Problem(weight, tokens, dtype, 1 if self.quantizes_states else dtype.itemsize)
            tuned = weight.on_hopper and dtype.itemsize == 2
            fitted = (
                gemm.fit(problem)
                for most_tokens, most_outputs, gemm in (self._choices if tuned else _OTHERWISE[self._choices])
                if tokens <= most_tokens and len(weight.data) <= most_outputs
            )
            self._chosen[tokens, dtype] = next(gemm for gemm in fitted if gemm is not None)
        return self._chosen[tokens, dtype]

    def _multiply(self, states: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
        result = states.new_empty(len(states), len(self._weight.data), dtype=dtype)
        gemm = self.choose(len(states), dtype)
        gemm(Operands(self._weight, states, scales, self._bias, result), self._arrivals)
        return result


class CudaLinear(_ChoosingLinear, AddingLinear, ActivatingLinear):
    """The input keeps its dtype, whatever the weight's format."""

    def __init__(self, weight: Any, bias: Tensor | None) -> None:
        self.dequantizes = not isinstance(weight, Tensor)
        super().__init__(repack(weight), bias, _WEIGHTS_ONLY if self.dequantizes else _UNQUANTIZED)
        self._order = weight.order if isinstance(weight, Int4Weight) else None

    def __call__(self, states: Tensor) -> Tensor:
        return self._multiply(self._ordered(states), None, states.dtype)

    def add_to(self, residual: Tensor, states: Tensor) -> Tensor | None:
        gains = self._bias is None and len(states) >= _LEAST_ADDING_TOKENS
        if not (gains and isinstance(self.choose(len(states), states.dtype), Cublas)):
            return self(states)
        Cublas(adds=True)(Operands(self._weight, self._ordered(states), None, None, residual), self._arrivals)
        return None

    def activates(self, tokens: int) -> bool:
        return not self.dequantizes and self._bias is None and suits_gated_gemm(tokens, self._weight.data)

    def activated(self, states: Tensor, activation: Activation) -> Tensor:
        return gated_gemm(states.contiguous(), self._weight.data, activation)

    def _ordered(self, states: Tensor) -> Tensor:
        return states.contiguous() if self._order is None else states.index_select(1, self._order)


class Fp8Linear(_ChoosingLinear, FusingLinear):
    """Both sides are FP8."""

    quantizes_states = True

    def __init__(self, weight: Any, bias: Tensor | None, scheme: InputScheme) -> None:
        super().__init__(repack(weight), bias, _BLOCK_FP8 if scheme.group else _ROW_FP8)
        self._scheme = scheme

    def __call__(self, states: Tensor) -> Tensor:
        return self._multiply(*fp8_quantize.quantize(states, self._scheme_for(states)), states.dtype)

    def after_add_norm(
        self,
        update: Tensor | None,
        residual: Tensor,
        weight: Tensor,
        epsilon: float,
        normed: Tensor | None = None,
    ) -> Tensor:
        states = fp8_quantize.add_norm(update, residual, weight, epsilon, self._scheme_for(residual), normed)
        return self._multiply(*states, residual.dtype)

    def after_gated_silu(self, gate_and_up: Tensor) -> Tensor:
        states = fp8_quantize.gated_silu(gate_and_up, self._scheme_for(gate_and_up))
        return self._multiply(*states, gate_and_up.dtype)

    def _scheme_for(self, states: Tensor) -> InputScheme:
        for_cublas = bool(self._scheme.group) and isinstance(self.choose(len(states), states.dtype), ScaledMm)
        return self._scheme._replace(group_major=for_cublas)


def _fp8_linear(weight: Any, bias: Tensor | None) -> Linear:
    scheme = input_scheme(weight)
    return Fp8Linear(weight, bias, scheme) if scheme else CudaLinear(weight, bias)


LINEAR_KERNELS: dict[str, LinearKernel] = {
    **{each.format: _fp8_linear for each in (schemes.FP8_DYNAMIC, schemes.FP8_STATIC, schemes.FP8_BLOCK)},
    **{
        each.format: CudaLinear
        for each in (schemes.UNQUANTIZED, schemes.FP8_WEIGHTS, schemes.MXFP4, schemes.NVFP4, schemes.INT4)
    },
}
