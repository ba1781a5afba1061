"""A layer's operations in plain torch."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional

from node_runtime.devices.cpu.drawing import draw_tokens
from node_runtime.devices.cpu.experts import CpuExperts
from node_runtime.devices.cpu.linear import pack_linear
from node_runtime.models.decoder import Linear
from node_runtime.models.experts import Experts, ExpertWeights, Mixture
from node_runtime.sampling.draws import Draws, SlotScores


def rms_norm(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    exact = states.float()
    scale = exact.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
    return (exact * scale).to(states.dtype).mul_(weight)


class CpuKernels:
    def pack_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return pack_linear(weight, bias)

    def pack_experts(self, mixture: Mixture, weights: ExpertWeights, use: Tensor) -> Experts:
        return CpuExperts(self, mixture, weights, use)

    def add_norm(self, update: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        if update is not None:
            residual += update
        return rms_norm(residual, weight, epsilon)

    def gated_silu(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return functional.silu(gate).mul_(up)

    def draw(self, logits: Tensor, draws: Draws, state: SlotScores, tokens: Tensor) -> Tensor:
        return draw_tokens(logits, draws, state, tokens)
