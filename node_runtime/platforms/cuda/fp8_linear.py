"""FP8 GEMMs on CUDA: three kernels that apply both sides' scales and the bias, and the choice among them."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from node_runtime.models.base import FusingLinear
from node_runtime.models.quantization.fp8 import Fp8Tensor
from node_runtime.platforms.cuda import fp8_quantize
from node_runtime.platforms.cuda.pdl import is_hopper, pdl_options, pdl_wait

# Tensor cores keep fewer bits than float32, so their sums are moved to float32 after this many inputs.
_IMPRECISE_ACC_INPUTS = tl.constexpr(128)
_RUN = tl.constexpr(16)


@triton.jit
def _single_token_kernel(
    states: tl.tensor,
    state_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    outputs = tl.program_id(0).to(tl.int64) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    read = tl.minimum(outputs, OUTPUTS - 1)
    scales = tl.load(weight_scales + read) * tl.load(state_scales)
    # A thread adds up the run that it loads at once. Fewer sums leave registers for more programs.
    runs = tl.zeros([OUTPUT_TILE, INPUT_TILE // _RUN], tl.float32)
    for first in range(0, INPUTS, INPUT_TILE):
        inputs = first + tl.arange(0, INPUT_TILE)[None, :]
        inside = inputs < INPUTS if INPUTS % INPUT_TILE else tl.full([1, INPUT_TILE], True, tl.int1)
        weights = tl.load(
            weight + read[:, None] * INPUTS + inputs, inside, 0.0, eviction_policy="evict_first"
        )
        products = weights.to(tl.float32) * tl.load(states + inputs, inside, 0.0).to(tl.float32)
        runs += tl.sum(tl.reshape(products, [OUTPUT_TILE, INPUT_TILE // _RUN, _RUN]), 2)
    sums = tl.sum(runs, 1) * scales
    if bias is not None:
        sums += tl.load(bias + read).to(tl.float32)
    tl.store(result + outputs, sums, outputs < OUTPUTS)


@triton.jit(do_not_specialize=["tokens"])
def _tiled_kernel(
    states: tl.tensor,
    state_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    tokens: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The weight is the left operand, because tensor cores take 64 rows there but only 8 on the right."""
    pdl_wait(PDL)
    rows = tl.program_id(0).to(tl.int64) * TOKEN_TILE + tl.arange(0, TOKEN_TILE)
    outputs = tl.program_id(1).to(tl.int64) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    read_rows, read_outputs = tl.minimum(rows, tokens - 1), tl.minimum(outputs, OUTPUTS - 1)
    inputs = tl.arange(0, INPUT_TILE)
    weights = weight + read_outputs[:, None] * INPUTS + inputs[None, :]
    vectors = states + read_rows[None, :] * INPUTS + inputs[:, None]
    sums = tl.zeros([OUTPUT_TILE, TOKEN_TILE], tl.float32)
    for first in range(0, INPUTS, INPUT_TILE):
        if INPUTS % INPUT_TILE:
            inside = first + inputs < INPUTS
            left = tl.load(weights + first, inside[None, :], 0.0)
            right = tl.load(vectors + first, inside[:, None], 0.0)
        else:
            left, right = tl.load(weights + first), tl.load(vectors + first)
        sums = tl.dot(left, right, sums, max_num_imprecise_acc=_IMPRECISE_ACC_INPUTS)
    sums *= tl.load(weight_scales + read_outputs)[:, None] * tl.load(state_scales + read_rows)[None, :]
    if bias is not None:
        sums += tl.load(bias + read_outputs).to(tl.float32)[:, None]
    stored = (rows[None, :] < tokens) & (outputs[:, None] < OUTPUTS)
    tl.store(result + rows[None, :] * OUTPUTS + outputs[:, None], sums, stored)


class SingleToken(NamedTuple):
    """Streams the weight through plain multiplications, a few rows to a program."""

    outputs: int
    inputs: int
    warps: int = 4

    def __call__(self, states: Fp8Tensor, weight: Fp8Tensor, bias: Tensor | None, result: Tensor) -> None:
        outputs, inputs = weight.values.shape
        input_tile = min(self.inputs, max(1 << (inputs - 1).bit_length(), _RUN.value))
        # Short rows are taken several at a time, so that a program always has as much to read.
        output_tile = self.outputs * self.inputs // input_tile
        _single_token_kernel[(-(-outputs // output_tile),)](
            *(*states, *weight, bias, result, outputs, inputs, output_tile, input_tile),
            num_warps=self.warps,
            **pdl_options(result),
        )


class Tiled(NamedTuple):
    """On tensor cores, for any shape and any dtype of result."""

    tokens: int
    outputs: int
    inputs: int
    stages: int
    warps: int = 4

    def __call__(self, states: Fp8Tensor, weight: Fp8Tensor, bias: Tensor | None, result: Tensor) -> None:
        (outputs, inputs), tokens = weight.values.shape, len(result)
        _tiled_kernel[(-(-tokens // self.tokens), -(-outputs // self.outputs))](
            *(*states, *weight, bias, result, tokens, outputs, inputs),
            *(self.tokens, self.outputs, self.inputs),
            num_stages=self.stages,
            num_warps=self.warps,
            **pdl_options(result),
        )


class ScaledMm(NamedTuple):
    """torch's GEMM, which needs a bfloat16 result and sizes that are multiples of 16."""

    fast_accum: bool  # whether the tensor cores accumulate all of it

    def __call__(self, states: Fp8Tensor, weight: Fp8Tensor, bias: Tensor | None, result: Tensor) -> None:
        torch._scaled_mm(
            states.values,
            weight.values.t(),
            states.scales[:, None],
            weight.scales[None, :],
            bias,
            out_dtype=result.dtype,
            use_fast_accum=self.fast_accum,
            out=result,
        )


_Gemm = SingleToken | Tiled | ScaledMm

# Most tokens, most outputs, and the GEMM for them. The first row that fits is taken.
_Choices = tuple[tuple[float, float, _Gemm], ...]
_ANY = math.inf
_ON_HOPPER: _Choices = (
    (1, 4096, SingleToken(outputs=4, inputs=1024, warps=2)),
    (1, _ANY, SingleToken(outputs=2, inputs=2048)),
    # Few outputs make few programs, so each needs more loads in flight.
    (32, 4096, Tiled(tokens=16, outputs=64, inputs=512, stages=5)),
    (64, 4096, Tiled(tokens=32, outputs=64, inputs=512, stages=4)),
    (16, _ANY, Tiled(tokens=16, outputs=64, inputs=256, stages=4)),
    (32, _ANY, Tiled(tokens=32, outputs=64, inputs=256, stages=4)),
    (_ANY, _ANY, ScaledMm(fast_accum=True)),
)
# Other cards have less shared memory.
_ELSEWHERE: _Choices = (
    (1, _ANY, SingleToken(outputs=2, inputs=2048)),
    (16, _ANY, Tiled(tokens=16, outputs=64, inputs=256, stages=3)),
    (_ANY, _ANY, ScaledMm(fast_accum=True)),
)
_WITHOUT_SCALED_MM = Tiled(tokens=64, outputs=128, inputs=128, stages=3)


class Fp8Linear(FusingLinear):
    def __init__(self, weight: Fp8Tensor, bias: Tensor | None) -> None:
        self._weight = weight
        self._bias = bias
        values = weight.values
        self._choices = [
            (most_tokens, gemm)
            for most_tokens, most_outputs, gemm in (_ON_HOPPER if is_hopper(values.device) else _ELSEWHERE)
            if len(values) <= most_outputs
        ]
        self._suits_scaled_mm = values.is_cuda and not any(size % 16 for size in values.shape)

    def __call__(self, states: Tensor) -> Tensor:
        return self._multiply(fp8_quantize.quantize(states), states.dtype)

    def after_add_norm(
        self, update: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float
    ) -> Tensor:
        return self._multiply(fp8_quantize.add_norm(update, residual, weight, epsilon), residual.dtype)

    def after_gated_silu(self, gate_and_up: Tensor) -> Tensor:
        return self._multiply(fp8_quantize.gated_silu(gate_and_up), gate_and_up.dtype)

    def _multiply(self, states: Fp8Tensor, dtype: torch.dtype) -> Tensor:
        tokens = states.values.shape[0]
        gemm = next(gemm for most_tokens, gemm in self._choices if tokens <= most_tokens)
        if isinstance(gemm, ScaledMm) and not (self._suits_scaled_mm and dtype == torch.bfloat16):
            gemm = _WITHOUT_SCALED_MM
        result = states.values.new_empty(tokens, self._weight.values.shape[0], dtype=dtype)
        gemm(states, self._weight, self._bias, result)
        return result
