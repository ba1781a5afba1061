"""A layer's operations in plain torch."""

from __future__ import annotations

import os
import platform

import torch
from torch import Tensor
from torch.nn import functional

from node_runtime.devices.cpu.drawing import draw_tokens
from node_runtime.models.decoder import Linear
from node_runtime.sampling.draws import Draws, SlotScores

# oneDNN picks a weight's layout for a batch size, and this one serves small and large batches well.
_PACKING_BATCH = 64

# oneDNN and its wrapper each keep a compiled kernel for the last 1,024 shapes, and every batch size is a
# new shape: 700 MB in the end. A step needs five. Both read their variable when first used.
for _cache_size in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache_size, "32")


def rms_norm(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    exact = states.float()
    scale = exact.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
    return (exact * scale).to(states.dtype).mul_(weight)


def _can_prepack() -> bool:
    return (
        platform.machine().lower() in ("x86_64", "amd64")
        and torch.backends.mkldnn.is_available()
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
    )


class CpuKernels:
    def pack_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        # In its saved layout, a float32 weight meets a single token on one thread only.
        if weight.dtype == torch.float32:
            if _can_prepack():
                packed = torch.ops.mkldnn._reorder_linear_weight(weight, _PACKING_BATCH)
                multiply = torch.ops.mkldnn._linear_pointwise.default
                return lambda states: multiply(states, packed, bias, "none", [], "")
            weight = weight.t().contiguous().t()
        return lambda states: functional.linear(states, weight, bias)

    def add_norm(self, update: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        if update is not None:
            residual += update
        return rms_norm(residual, weight, epsilon)

    def gated_silu(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return functional.silu(gate).mul_(up)

    def draw(self, logits: Tensor, draws: Draws, state: SlotScores, tokens: Tensor) -> Tensor:
        return draw_tokens(logits, draws, state, tokens)
