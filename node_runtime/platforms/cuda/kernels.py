"""The CUDA device's operations, in the shape that the seam asks for."""

from __future__ import annotations

from torch import Tensor

from node_runtime.models.decoder import Linear
from node_runtime.models.experts import Experts, ExpertWeights, MoEConfig
from node_runtime.platforms.base import Device
from node_runtime.platforms.cuda import layer_kernels
from node_runtime.platforms.cuda.experts import TritonExperts
from node_runtime.platforms.cuda.linear import CudaLinear
from node_runtime.platforms.cuda.sampler import sample_tokens
from node_runtime.platforms.sampling import LogitAdjustments, SamplingMetadata


class TritonKernels:
    add_norm = staticmethod(layer_kernels.add_norm)
    gated_silu = staticmethod(layer_kernels.gated_silu)

    def __init__(self, device: Device) -> None:
        self._device = device

    def pack_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return CudaLinear(weight, bias)

    def pack_experts(self, moe: MoEConfig, weights: ExpertWeights, use: Tensor) -> Experts:
        return TritonExperts(moe, weights, use)

    def sample(
        self, logits: Tensor, metadata: SamplingMetadata, state: LogitAdjustments, tokens: Tensor
    ) -> Tensor:
        return sample_tokens(self._device, logits, metadata, state, tokens)
