"""A layer's operations in plain torch."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.nn import functional

from node_runtime.models.decoder import Linear
from node_runtime.models.experts import Experts, ExpertWeights, MoEConfig
from node_runtime.platforms.cpu import single_token
from node_runtime.platforms.cpu.experts import CpuExperts
from node_runtime.platforms.cpu.linear import pack_linear
from node_runtime.platforms.cpu.sampler import sample_tokens
from node_runtime.platforms.sampling import LogitAdjustments, SamplingMetadata


def rms_norm(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    # A step of few tokens is bound by the number of calls, and a Python number as an operand costs two.
    length = torch.linalg.vector_norm(states, dim=-1, keepdim=True, dtype=torch.float32)
    scale = torch.addcmul(_as_tensor(epsilon), length, length, value=1 / states.shape[-1]).rsqrt_()
    return (states * scale).to(states.dtype).mul_(weight)


@functools.cache
def _as_tensor(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.float32)


class CpuKernels:
    def pack_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return pack_linear(weight, bias)

    def pack_experts(self, moe: MoEConfig, weights: ExpertWeights, use: Tensor) -> Experts:
        return CpuExperts(self, moe, weights, use)

    def add_norm(self, update: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        if single_token.is_single_token(residual):
            return single_token.add_norm(update, residual, weight, epsilon)
        if update is not None:
            residual += update
        return rms_norm(residual, weight, epsilon)

    def gated_silu(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return functional.silu(gate).mul_(up)

    def sample(
        self, logits: Tensor, metadata: SamplingMetadata, state: LogitAdjustments, tokens: Tensor
    ) -> Tensor:
        return sample_tokens(logits, metadata, state, tokens)
