"""A layer's operations, as torch_npu's fused operators."""

from __future__ import annotations

import torch_npu
from torch import Tensor
from torch.nn import functional

from kvrelay_proto.errors import StartupError
from node_runtime.models.decoder import Linear
from node_runtime.models.experts import Experts, ExpertWeights, MoEConfig
from node_runtime.platforms.base import Device
from node_runtime.platforms.npu.sampler import sample_tokens
from node_runtime.platforms.sampling import LogitAdjustments, SamplingMetadata

NO_EXPERTS = "mixtures of experts (Mixtral, Qwen3-MoE) do not run on an NPU. Use --device cuda or cpu."


class NpuKernels:
    def __init__(self, device: Device) -> None:
        self._device = device

    def pack_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return lambda states: functional.linear(states, weight, bias)

    def pack_experts(self, moe: MoEConfig, weights: ExpertWeights, use: Tensor) -> Experts:
        raise StartupError(NO_EXPERTS)

    def add_norm(self, update: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        if update is None:
            return torch_npu.npu_rms_norm(residual, weight, epsilon)[0]
        normed, _, total = torch_npu.npu_add_rms_norm(update, residual, weight, epsilon)
        residual.copy_(total)
        return normed

    def gated_silu(self, gate_and_up: Tensor) -> Tensor:
        return torch_npu.npu_swiglu(gate_and_up)

    def sample(
        self, logits: Tensor, metadata: SamplingMetadata, state: LogitAdjustments, tokens: Tensor
    ) -> Tensor:
        return sample_tokens(self._device, logits, metadata, state, tokens)
