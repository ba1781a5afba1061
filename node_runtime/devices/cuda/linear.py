"""Matrix products: cuBLAS, but for a single token, whose weights a plain kernel streams faster."""

import torch
import triton
import triton.language as tl
from torch.nn import functional

_OUTPUT_TILE = 2
_INPUT_TILE = 2048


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
) -> None:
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


def linear(weight: torch.Tensor, bias: torch.Tensor | None, states: torch.Tensor) -> torch.Tensor:
    if states.shape[0] > 1:
        return functional.linear(states, weight, bias)
    outputs, inputs = weight.shape
    input_tile = min(_INPUT_TILE, triton.next_power_of_2(inputs))
    # Short rows are taken several at a time, so that a program always has as much to read.
    output_tile = _OUTPUT_TILE * _INPUT_TILE // input_tile
    result = states.new_empty(1, outputs)
    _single_token_kernel[(triton.cdiv(outputs, output_tile),)](
        states, weight, bias, result, outputs, inputs, output_tile, input_tile
    )
    return result
