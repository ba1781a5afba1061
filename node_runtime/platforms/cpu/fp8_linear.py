"""FP8 products on the CPU, which has no such instructions: both sides are widened, and summed in float32."""

from __future__ import annotations

import torch
from torch import Tensor

from node_runtime.models.fp8 import Fp8Tensor, quantize

# A weight is widened in pieces that stay in the cache.
_PIECE_ELEMENTS = 1 << 19
# float16 has an exponent bias of 15, and e4m3 of 7.
_WIDENING_LOSS = 2.0**8


def fp8_linear(weight: Fp8Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
    numbers, scales = quantize(states)
    tokens = numbers.float()
    pieces = weight.numbers.split(max(1, _PIECE_ELEMENTS // weight.numbers.shape[1]))
    sums = torch.cat([tokens @ _widened(piece).t() for piece in pieces], 1)
    sums.mul_(scales[:, None] * _WIDENING_LOSS).mul_(weight.scales)
    return (sums if bias is None else sums.add_(bias)).to(states.dtype)


def _widened(numbers: Tensor) -> Tensor:
    """Finite numbers divided by _WIDENING_LOSS. Moving the bits is much faster than torch's conversion."""
    bits = numbers.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float()
