"""The plain torch form of each operation that layers call. It runs on any device.

A platform subclasses `Kernels`, and replaces the operations for which it has something faster.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from node_runtime.models.base import Experts, Linear
from node_runtime.models.config import MoEConfig


class ExpertWeights(NamedTuple):
    """One layer's. The experts' matrices are in the form in which their QuantMethod reads them."""

    router: Tensor  # [expert, hidden]
    gate_and_up: Any  # [expert, gate's features and then up's, hidden]
    down: Any  # [expert, hidden, intermediate]


# Takes over a weight of [output, input] and its bias.
LinearKernel = Callable[[Any, Tensor | None], Linear]
# Takes over a layer's weights. Each call of the result adds to the tensor, which is Model.expert_use.
ExpertKernel = Callable[[MoEConfig, ExpertWeights, Tensor], Experts]


class Kernels:
    """Tensors are [token, feature]. A kernel may overwrite its arguments."""

    # By the name of a QuantMethod. A format that is not listed runs in its own plain torch form.
    linear_kernels: Mapping[str, LinearKernel] = MappingProxyType({})
    expert_kernels: Mapping[str, ExpertKernel] = MappingProxyType({})

    def add_norm(self, update: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Adds `update` to `residual` in place, and returns the RMS norm of the result."""
        if update is not None:
            residual += update
        return rms_norm(residual, weight, epsilon)

    def gated_silu(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return functional.silu(gate).mul_(up)


def rms_norm(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    # A step of few tokens is bound by the number of calls, and a Python number as an operand costs two.
    length = torch.linalg.vector_norm(states, dim=-1, keepdim=True, dtype=torch.float32)
    offset = _as_tensor(epsilon, states.device)
    scale = torch.addcmul(offset, length, length, value=1 / states.shape[-1]).rsqrt_()
    return (states * scale).to(states.dtype).mul_(weight)


@functools.cache
def _as_tensor(number: float, device: torch.device) -> Tensor:
    return torch.tensor(number, dtype=torch.float32, device=device)


class TorchExperts:
    """Runs two GEMMs for each expert that has tokens. It reads the routing on the host."""

    def __init__(
        self,
        kernels: Kernels,
        moe: MoEConfig,
        router: Tensor,
        gate_and_up: Sequence[Linear],
        down: Sequence[Linear],
        use: Tensor,
    ) -> None:
        self._kernels, self._moe, self._use = kernels, moe, use
        self._router = router.float()  # rounded router logits would tie far more often
        self._gate_and_up, self._down = gate_and_up, down

    def __call__(self, states: Tensor, blocks: Tensor | None) -> Tensor:
        """Padding tokens are routed like any others."""
        top_k = self._moe.top_k
        weights, chosen = functional.linear(states.float(), self._router).softmax(-1).topk(top_k)
        if self._moe.renormalize:
            weights /= weights.sum(-1, keepdim=True)
        experts, pairs = chosen.flatten().sort(stable=True)
        used, counts = (each.tolist() for each in experts.unique_consecutive(return_counts=True))
        self._use += self._use.new_tensor([1, len(used)])

        result = torch.zeros_like(states, dtype=torch.float32)
        groups = zip(
            used, (pairs // top_k).split(counts), weights.view(-1, 1)[pairs].split(counts), strict=True
        )
        for expert, tokens, token_weights in groups:
            inner = self._kernels.gated_silu(self._gate_and_up[expert](states[tokens]))
            result.index_add_(0, tokens, self._down[expert](inner) * token_weights)
        return result.to(states.dtype)
