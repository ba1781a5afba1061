"""An MLP's first GEMM with its activation, for long prompts on Hopper.

It multiplies about as fast as cuBLAS, and saves writing and reading the gate's and up's features.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from node_runtime.models.config import Activation
from node_runtime.platforms.cuda.layer_kernels import activated
from node_runtime.platforms.cuda.pdl import is_hopper, multiprocessors

_TOKEN_TILE, _OUTPUT_TILE, _INPUT_TILE = 128, 128, 64
# So many tiles of tokens take each tile of weights in turn, while it is in the cache.
_BAND = tl.constexpr(16)
# With fewer tiles for each multiprocessor, those that idle at the end would cost more than the fusion saves.
_LEAST_WAVES = 12


@triton.jit(do_not_specialize=["tokens"])
def _gated_gemm_kernel(
    states: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    result: tl.tensor_descriptor,
    tokens: tl.tensor,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> None:
    """A program stays on its multiprocessor. One product gives a tile's gates and its ups."""
    rows, columns = tl.cdiv(tokens, TOKEN_TILE), tl.cdiv(OUTPUTS, OUTPUT_TILE)
    # The store counts tiles for itself, so that the next tile's loads can start before it.
    stored = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), rows * columns, tl.num_programs(0), flatten=True):
        row, column = tl.swizzle2d(tile // columns, tile % columns, rows, columns, _BAND)
        sums = tl.zeros([TOKEN_TILE, 2 * OUTPUT_TILE], tl.float32)
        for first in range(0, INPUTS, INPUT_TILE):
            vectors = states.load([row * TOKEN_TILE, first])
            weights = weight.load([0, column * OUTPUT_TILE, first]).reshape(2 * OUTPUT_TILE, INPUT_TILE)
            sums = tl.dot(vectors, weights.T, sums)
        stored += tl.num_programs(0)
        row, column = tl.swizzle2d(stored // columns, stored % columns, rows, columns, _BAND)
        gate, up = sums.reshape(TOKEN_TILE, 2, OUTPUT_TILE).permute(0, 2, 1).split()
        outputs = activated(gate, up, KIND, LIMIT, SLOPE).to(result.dtype)
        result.store([row * TOKEN_TILE, column * OUTPUT_TILE], outputs)


def suits_gated_gemm(tokens: int, weight: Tensor) -> bool:
    """The tiles fit only 16-bit numbers, and TMA needs rows of whole 16 bytes."""
    outputs, inputs = len(weight) // 2, weight.shape[1]
    fits = is_hopper(weight.device) and weight.itemsize == 2 and not (outputs % 8 or inputs % 8)
    return fits and tokens >= _least_tokens(outputs, weight.device)


def unfused_bytes(outputs: int, max_tokens: int, device: torch.device) -> int:
    """What a step needs for its gates and ups if it is just too small for this kernel, unlike the largest."""
    if not is_hopper(device) or max_tokens < (tokens := _least_tokens(outputs, device)):
        return 0
    return tokens * 2 * outputs * torch.bfloat16.itemsize


def gated_gemm(states: Tensor, weight: Tensor, activation: Activation) -> Tensor:
    """`weight` has the gate's rows, and then up's."""
    (tokens, inputs), outputs = states.shape, len(weight) // 2
    result = states.new_empty(tokens, outputs)
    _gated_gemm_kernel[(multiprocessors(states.device),)](
        TensorDescriptor.from_tensor(states, [_TOKEN_TILE, _INPUT_TILE]),
        TensorDescriptor.from_tensor(weight.view(2, outputs, inputs), [2, _OUTPUT_TILE, _INPUT_TILE]),
        TensorDescriptor.from_tensor(result, [_TOKEN_TILE, _OUTPUT_TILE]),
        tokens, activation.kind, activation.limit, activation.slope, outputs, inputs,
        _TOKEN_TILE, _OUTPUT_TILE, _INPUT_TILE, num_warps=8, num_stages=3,
    )  # fmt: skip
    return result


def _least_tokens(outputs: int, device: torch.device) -> int:
    columns = -(-outputs // _OUTPUT_TILE)
    return _TOKEN_TILE * max(_BAND.value, -(-_LEAST_WAVES * multiprocessors(device) // columns))
