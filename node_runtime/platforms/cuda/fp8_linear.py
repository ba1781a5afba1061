"""A layer's FP8 product on CUDA, and the table that chooses its kernel."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from node_runtime.models.fp8 import Fp8Tensor, FusingLinear
from node_runtime.platforms.cuda import fp8_quantize
from node_runtime.platforms.cuda.fp8_gemm import Library, Product, SingleToken, Tiled
from node_runtime.platforms.cuda.pdl import is_hopper

# Most tokens, most outputs, and the product for them. The first row that fits is taken.
_Choices = tuple[tuple[float, float, Product], ...]
_ANY = math.inf
_ON_HOPPER: _Choices = (
    (1, 4096, SingleToken(outputs=4, inputs=1024, warps=2)),
    (1, _ANY, SingleToken(outputs=2, inputs=2048)),
    # Few outputs make few programs, so each needs more bytes on their way.
    (32, 4096, Tiled(tokens=16, outputs=64, inputs=512, stages=5)),
    (64, 4096, Tiled(tokens=32, outputs=64, inputs=512, stages=4)),
    (16, _ANY, Tiled(tokens=16, outputs=64, inputs=256, stages=4)),
    (32, _ANY, Tiled(tokens=32, outputs=64, inputs=256, stages=4)),
    (_ANY, _ANY, Library(fast_sums=True)),
)
# Other cards have less shared memory.
_ELSEWHERE: _Choices = (
    (1, _ANY, SingleToken(outputs=2, inputs=2048)),
    (16, _ANY, Tiled(tokens=16, outputs=64, inputs=256, stages=3)),
    (_ANY, _ANY, Library(fast_sums=True)),
)
_WITHOUT_LIBRARY = Tiled(tokens=64, outputs=128, inputs=128, stages=3)


class Fp8Linear(FusingLinear):
    def __init__(self, weight: Fp8Tensor, bias: Tensor | None) -> None:
        self._weight = weight
        self._bias = bias
        numbers = weight.numbers
        self._choices = [
            (most_tokens, product)
            for most_tokens, most_outputs, product in (
                _ON_HOPPER if is_hopper(numbers.device) else _ELSEWHERE
            )
            if len(numbers) <= most_outputs
        ]
        self._suits_library = numbers.is_cuda and not any(size % 16 for size in numbers.shape)

    def __call__(self, states: Tensor) -> Tensor:
        return self._multiply(fp8_quantize.quantize(states), states.dtype)

    def after_add_norm(
        self, update: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float
    ) -> Tensor:
        return self._multiply(fp8_quantize.add_norm(update, residual, weight, epsilon), residual.dtype)

    def after_gated_silu(self, gate_and_up: Tensor) -> Tensor:
        return self._multiply(fp8_quantize.gated_silu(gate_and_up), gate_and_up.dtype)

    def _multiply(self, states: Fp8Tensor, dtype: torch.dtype) -> Tensor:
        tokens = states.numbers.shape[0]
        product = next(product for most_tokens, product in self._choices if tokens <= most_tokens)
        if isinstance(product, Library) and not (self._suits_library and dtype == torch.bfloat16):
            product = _WITHOUT_LIBRARY
        result = states.numbers.new_empty(tokens, self._weight.numbers.shape[0], dtype=dtype)
        product(states, self._weight, self._bias, result)
        return result
