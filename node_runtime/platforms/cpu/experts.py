"""A layer's experts on the host: one product for each expert that has tokens."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.nn import functional

from node_runtime.models.decoder import LayerKernels, Linear
from node_runtime.models.experts import ExpertWeights, MoEConfig
from node_runtime.models.fp8 import Fp8Tensor
from node_runtime.platforms.cpu.fp8_linear import fp8_linear


class CpuExperts:
    def __init__(self, kernels: LayerKernels, moe: MoEConfig, weights: ExpertWeights, use: Tensor) -> None:
        self._kernels = kernels
        self._moe = moe
        self._use = use
        self._router = weights.router.float()  # rounded scores would tie far more often
        self._gate_and_up = self._pack(weights.gate_and_up)
        self._down = self._pack(weights.down)

    def __call__(self, states: Tensor, blocks: Tensor | None) -> Tensor:
        """Steps on the host have no padding."""
        top_k = self._moe.top_k
        shares, chosen = functional.linear(states.float(), self._router).softmax(-1).topk(top_k)
        if self._moe.renormalize:
            shares /= shares.sum(-1, keepdim=True)
        experts, pairs = chosen.flatten().sort(stable=True)
        used, counts = (each.tolist() for each in experts.unique_consecutive(return_counts=True))
        self._use += torch.tensor([1, len(used)])

        result = torch.zeros_like(states, dtype=torch.float32)
        groups = zip(
            used, (pairs // top_k).split(counts), shares.view(-1, 1)[pairs].split(counts), strict=True
        )
        for expert, tokens, token_shares in groups:
            inner = self._kernels.gated_silu(self._gate_and_up[expert](states[tokens]))
            result.index_add_(0, tokens, self._down[expert](inner) * token_shares)
        return result.to(states.dtype)

    def _pack(self, weights: Tensor | Fp8Tensor) -> list[Linear]:
        if isinstance(weights, Fp8Tensor):
            return [
                functools.partial(fp8_linear, Fp8Tensor(*each), None) for each in zip(*weights, strict=True)
            ]
        return [self._kernels.pack_linear(weight, None) for weight in weights]
