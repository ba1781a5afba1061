"""Unquantised GEMMs: cuBLAS, except for a few tokens, where our own kernels read the weights faster."""

import torch
import triton
import triton.language as tl
from torch.nn import functional

from node_runtime.models.base import AddingLinear
from node_runtime.platforms.cuda.pdl import is_hopper, pdl_options, pdl_wait

_OUTPUT_TILE = 2
_INPUT_TILE = 2048
_FEW_TOKENS = 32
_FEW_TILES = (64, 256)  # outputs and inputs
# With fewer outputs, too few programs run to keep the memory busy.
_FEW_TOKENS_MIN_OUTPUTS = 4096
# With fewer tokens a norm finds its inputs in the cache, so adding in the GEMM gains nothing.
_LEAST_ADDING_TOKENS = 512


@triton.jit
def _single_token_kernel(
    states: tl.tensor,
    weight: tl.tensor,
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
    rows = weight + tl.minimum(outputs, OUTPUTS - 1)[:, None] * INPUTS
    products = tl.zeros([OUTPUT_TILE, INPUT_TILE], tl.float32)
    for first in range(0, INPUTS, INPUT_TILE):
        inputs = first + tl.arange(0, INPUT_TILE)[None, :]
        inside = inputs < INPUTS if INPUTS % INPUT_TILE else tl.full([1, INPUT_TILE], True, tl.int1)
        # A step reads each weight once, so the cache is better spent on anything else.
        weights = tl.load(rows + inputs, inside, 0.0, eviction_policy="evict_first")
        products += weights.to(tl.float32) * tl.load(states + inputs, inside, 0.0).to(tl.float32)
    sums = tl.sum(products, 1)
    if bias is not None:
        sums += tl.load(bias + outputs, outputs < OUTPUTS, 0.0).to(tl.float32)
    tl.store(result + outputs, sums, outputs < OUTPUTS)


@triton.jit(do_not_specialize=["tokens"])
def _few_tokens_kernel(
    states: tl.tensor,
    weight: tl.tensor,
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
    pdl_wait(PDL)
    outputs = tl.program_id(0).to(tl.int64) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    rows, inputs = tl.arange(0, TOKEN_TILE), tl.arange(0, INPUT_TILE)
    weights = weight + outputs[:, None] * INPUTS + inputs[None, :]
    vectors = states + tl.minimum(rows, tokens - 1)[None, :] * INPUTS + inputs[:, None]
    sums = tl.zeros([OUTPUT_TILE, TOKEN_TILE], tl.float32)
    for first in range(0, INPUTS, INPUT_TILE):
        sums = tl.dot(tl.load(weights + first, eviction_policy="evict_first"), tl.load(vectors + first), sums)
    if bias is not None:
        sums += tl.load(bias + outputs).to(tl.float32)[:, None]
    tl.store(result + rows[None, :] * OUTPUTS + outputs[:, None], sums, rows[None, :] < tokens)


class CudaLinear(AddingLinear):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self._weight, self._bias = weight, bias

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        return linear(self._weight, self._bias, states)

    def add_to(self, residual: torch.Tensor, states: torch.Tensor) -> torch.Tensor | None:
        if self._bias is not None or states.shape[0] < _LEAST_ADDING_TOKENS:
            return self(states)
        residual.addmm_(states, self._weight.t())
        return None


def linear(weight: torch.Tensor, bias: torch.Tensor | None, states: torch.Tensor) -> torch.Tensor:
    if states.shape[0] == 1:
        return _single_token(weight, bias, states)
    if states.shape[0] <= _FEW_TOKENS and _suits_few_tokens(weight):
        return few_tokens(weight, bias, states)
    return functional.linear(states, weight, bias)


def few_tokens(weight: torch.Tensor, bias: torch.Tensor | None, states: torch.Tensor) -> torch.Tensor:
    (outputs, inputs), tokens = weight.shape, states.shape[0]
    result = states.new_empty(tokens, outputs)
    _few_tokens_kernel[(outputs // _FEW_TILES[0],)](
        states.contiguous(),
        weight,
        bias,
        result,
        tokens,
        outputs,
        inputs,
        max(16, triton.next_power_of_2(tokens)),
        *_FEW_TILES,
        num_stages=4,
        **pdl_options(states),
    )
    return result


def _suits_few_tokens(weight: torch.Tensor) -> bool:
    """The tiles were tuned on Hopper, and need its shared memory."""
    return (
        is_hopper(weight.device)
        and weight.itemsize == 2
        and not any(size % tile for size, tile in zip(weight.shape, _FEW_TILES, strict=True))
        and weight.shape[0] >= _FEW_TOKENS_MIN_OUTPUTS
    )


def _single_token(weight: torch.Tensor, bias: torch.Tensor | None, states: torch.Tensor) -> torch.Tensor:
    outputs, inputs = weight.shape
    input_tile = min(_INPUT_TILE, triton.next_power_of_2(inputs))
    # Short rows are taken several at a time, so that a program always has as much to read.
    output_tile = _OUTPUT_TILE * _INPUT_TILE // input_tile
    result = states.new_empty(1, outputs)
    _single_token_kernel[(triton.cdiv(outputs, output_tile),)](
        states, weight, bias, result, outputs, inputs, output_tile, input_tile, **pdl_options(states)
    )
    return result
