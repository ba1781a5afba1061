"""The plain torch form of each operation that layers call. It runs on any device.

A platform subclasses `Kernels`, and replaces the operations for which it has something faster.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from node_runtime.models.base import AllReduce, Linear
from node_runtime.models.config import Activation, MoEConfig
from node_runtime.models.lora_slots import LoraSlots


class ExpertVectors(NamedTuple):
    """The small weights of an MoE layer. MoEConfig says which of them it has."""

    # [expert], in float32.
    router_bias: Tensor | None = None
    choice_bias: Tensor | None = None
    expert_scales: Tensor | None = None
    # [expert, output]. Only the first rank has the second.
    gate_and_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


_NO_VECTORS = ExpertVectors()


class ExpertWeights(NamedTuple):
    """One layer's. The experts' matrices are in the form in which their QuantMethod reads them."""

    router: Tensor  # [expert, hidden]
    gate_and_up: Any  # [expert, gate's features and then up's, hidden]
    down: Any  # [expert, hidden, intermediate]
    vectors: ExpertVectors = _NO_VECTORS


class OutputNorms(NamedTuple):
    """The norms around an addition to the residual, in a family that norms its branches' outputs."""

    weight: Tensor  # of the update's norm
    epsilon: float
    term_weights: tuple[Tensor, ...] = ()  # if the update is a sum of normed terms, one for each
    next_weights: tuple[Tensor, ...] = ()  # of the norms that read the new residual
    factor: Tensor | None = None  # one number, which scales the new residual


class Experts(Protocol):
    """A layer's router and routed experts."""

    def __call__(self, states: Tensor, blocks: Tensor | None, router_states: Tensor | None = None) -> Tensor:
        """`blocks` is ForwardContext.blocks. The router reads `router_states`, or else `states`."""

    def route(self, states: Tensor, blocks: Tensor | None) -> tuple[Tensor, Tensor]:
        """The float32 weights and the numbers of each token's experts. A padding token may get -1."""

    def run(self, states: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """`chosen` numbers the experts that this rank holds, from 0. Any other number is skipped."""


# A kernel takes over the weights, and may repack them. If it returns None, the plain torch form runs.
# This one takes a weight of [output, input] and its bias.
LinearKernel = Callable[[Any, Tensor | None], Linear | None]
# This one takes a layer's weights. Each call of the result adds to the tensor, which is Model.expert_use.
ExpertKernel = Callable[[MoEConfig, ExpertWeights, Tensor], Experts | None]


class Kernels:
    """Tensors are [token, feature]. A kernel may overwrite its arguments."""

    # By the name of a QuantMethod. A format that is not listed runs in its own plain torch form.
    linear_kernels: Mapping[str, LinearKernel] = MappingProxyType({})
    expert_kernels: Mapping[str, ExpertKernel] = MappingProxyType({})
    lora_slots: type[LoraSlots] = LoraSlots

    def fuses_experts(self, moe: MoEConfig) -> bool:
        """Whether `expert_kernels` can run such a layer. If not, plain torch does, outside graphs."""
        return True

    def add_norm(self, update: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Adds `update` to `residual` in place, and returns the RMS norm of the result."""
        if update is not None:
            residual += update
        return rms_norm(residual, weight, epsilon)

    def norm_add(self, updates: Sequence[Tensor], residual: Tensor, norms: OutputNorms) -> Sequence[Tensor]:
        """Adds the normed update to `residual` in place. Returns a norm of that for each next weight."""
        update = updates[0]
        if norms.term_weights:
            terms = zip(updates, norms.term_weights, strict=True)
            update = functools.reduce(Tensor.add_, (self.norm(*term, norms.epsilon) for term in terms))
        residual += self.norm(update, norms.weight, norms.epsilon)
        if norms.factor is not None:
            residual *= norms.factor
        return [self.norm(residual, weight, norms.epsilon) for weight in norms.next_weights]

    def gated_silu(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return functional.silu(gate).mul_(up)

    def activate(self, activation: Activation, inner: Tensor) -> Tensor:
        """`inner` has the gate's features, if the activation has a gate, and then up's."""
        if activation.kind == "silu":
            return self.gated_silu(inner)
        if activation.kind == "relu2":
            return inner.relu_().square_()
        return self.apply_gate(activation, *inner.chunk(2, dim=-1))

    def apply_gate(self, activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
        """A gated activation, of any two views."""
        if activation.kind == "silu":
            return functional.silu(gate).mul_(up)
        if activation.kind == "gelu_tanh":
            return functional.gelu(gate, approximate="tanh").mul_(up)
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return (gate * activation.slope).sigmoid_().mul_(gate).mul_(up.add_(1))

    def norm(self, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """The RMS norm along the last axis, of any view."""
        return rms_norm(states, weight, epsilon)

    def norm_runs(
        self,
        states: Tensor,
        weights: Sequence[Tensor],
        epsilon: float,
        all_reduce: AllReduce | None,
        ranks: int,
    ) -> None:
        """RMS-norms the leading runs of features in place, one for each weight.

        Each rank has an equal part of a run, which it may share with equally many others.
        """
        sizes = [len(weight) for weight in weights]
        runs = states[:, : sum(sizes)].split(sizes, 1)
        squares = torch.stack([run.float().square().mean(1, keepdim=True) for run in runs])
        if all_reduce:
            all_reduce(squares)
        for run, scale, weight in zip(runs, (squares / ranks + epsilon).rsqrt_(), weights, strict=True):
            run.mul_(scale).mul_(weight)

    def overlapped(
        self, states: Tensor, first: Callable[[Tensor], Tensor], second: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Applies two functions that only read `states`. A device may run them at the same time."""
        return first(states), second(states)

    def sigmoid_gate(self, states: Tensor, gate: Tensor) -> Tensor:
        return states.mul_(gate.sigmoid())

    def soft_cap(self, logits: Tensor, scale: float, cap: float) -> None:
        """Each x becomes cap * tanh(scale * x / cap)."""
        logits.mul_(scale / cap).tanh_().mul_(cap)


def rms_norm(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    # A step of few tokens is bound by the number of calls, and a Python number as an operand costs two.
    length = torch.linalg.vector_norm(states, dim=-1, keepdim=True, dtype=torch.float32)
    offset = _as_tensor(epsilon, states.device)
    scale = torch.addcmul(offset, length, length, value=1 / states.shape[-1]).rsqrt_()
    return (states * scale).to(states.dtype).mul_(weight)


@functools.cache
def _as_tensor(number: float, device: torch.device) -> Tensor:
    return torch.full((), number, dtype=torch.float32, device=device)


def route(moe: MoEConfig, logits: Tensor, vectors: ExpertVectors) -> tuple[Tensor, Tensor]:
    """Takes the router's float32 logits. Returns the weights and the numbers of each token's experts."""
    if vectors.router_bias is not None:
        logits = logits + vectors.router_bias
    scores = logits.softmax(-1) if moe.scoring == "softmax" else logits.sigmoid()
    merits = scores if vectors.choice_bias is None else scores + vectors.choice_bias
    if moe.top_groups < moe.groups:
        grouped = merits.unflatten(1, (moe.groups, -1))
        group_merits = grouped.topk(1 if moe.scoring == "softmax" else 2).values.sum(-1)
        best = group_merits.topk(moe.top_groups).indices
        penalties = torch.full_like(group_merits, -torch.inf).scatter_(1, best, 0.0)
        merits = (grouped + penalties[..., None]).flatten(1)
    weights, chosen = merits.topk(moe.top_k)
    if merits is not scores:
        weights = scores.gather(1, chosen)
    if moe.renormalize:
        total = weights.sum(-1, keepdim=True)
        weights /= total if moe.scoring == "softmax" else total + 1e-20  # sigmoids can all round to zero
    if vectors.expert_scales is not None:
        weights *= vectors.expert_scales[chosen]
    return weights if moe.scale == 1 else weights * moe.scale, chosen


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
        vectors: ExpertVectors = _NO_VECTORS,
    ) -> None:
        self._moe, self._use, self._vectors = moe, use, vectors
        self._activate = functools.partial(kernels.activate, moe.activation)
        self._router = router.float()  # rounded router logits would tie far more often
        self._gate_and_up, self._down = gate_and_up, down

    def __call__(self, states: Tensor, blocks: Tensor | None, router_states: Tensor | None = None) -> Tensor:
        return self.run(states, *self.route(states if router_states is None else router_states, blocks))

    def route(self, states: Tensor, blocks: Tensor | None) -> tuple[Tensor, Tensor]:
        """Padding tokens are routed like any others."""
        return route(self._moe, functional.linear(states.float(), self._router), self._vectors)

    def run(self, states: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        top_k = self._moe.top_k
        experts, pairs = chosen.flatten().sort(stable=True)
        numbers, counts = (each.tolist() for each in experts.cpu().unique_consecutive(return_counts=True))
        used = {number for number in numbers if 0 <= number < len(self._down)}
        self._use += torch.tensor([1, len(used)]).to(self._use.device)

        result = torch.zeros_like(states, dtype=torch.float32)
        groups = zip(
            numbers, (pairs // top_k).split(counts), weights.view(-1, 1)[pairs].split(counts), strict=True
        )
        for expert, tokens, token_weights in groups:
            if expert in used:
                inner = self._activate(self._gate_and_up[expert](states[tokens]))
                result.index_add_(0, tokens, self._down[expert](inner) * token_weights)
        return result.to(states.dtype)
