"""The forward pass, written against the operations that each device supplies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Protocol

from torch import Tensor, embedding

from node_runtime.models.config import ModelConfig
from node_runtime.models.experts import Experts, ExpertWeights, MoEConfig
from node_runtime.models.fp8 import FusingLinear
from node_runtime.models.shard import Shard
from node_runtime.models.vocabulary import SumOverRanks, embed_over_ranks, logits_over_ranks

Linear = Callable[[Tensor], Tensor]


class AddingLinear(ABC):
    """A product that can add itself to the residual, which spares the next norm half of its traffic."""

    @abstractmethod
    def __call__(self, states: Tensor) -> Tensor: ...

    @abstractmethod
    def add_to(self, residual: Tensor, states: Tensor) -> Tensor | None:
        """None if the product has been added, or else the product."""


class LayerKernels(Protocol):
    """Tensors are [token, feature]. A kernel may overwrite its arguments."""

    def pack_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Takes over a weight of [output, input], and keeps it in the form that is fastest here."""

    def pack_experts(self, moe: MoEConfig, weights: ExpertWeights, use: Tensor) -> Experts:
        """Takes over a layer's experts. Each call adds to `use`, which is a Decoder's `expert_use`."""

    def add_norm(self, update: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Adds `update` to `residual` in place, and returns the sum's RMS norm."""

    def gated_silu(self, gate_and_up: Tensor) -> Tensor: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionLayer:
    """All that attention needs to know of a layer."""

    index: int
    window: int
    qk_norm: Tensor | None = None  # [query or key, head_dim]
    rotates: bool = True  # False if queries and keys carry their positions already
    scale: float | None = None  # None for 1 / sqrt(head_dim)
    softcap: float = 0.0  # unless 0, a scaled score s becomes softcap * tanh(s / softcap)
    # For a pool in FP8: float32 [key or value, KV head]. It holds each number divided by its scale.
    kv_scales: Tensor | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class _FusedLayer(AttentionLayer):
    attention_norm: Tensor
    qkv: Linear
    attention_output: Linear
    mlp_norm: Tensor


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertLayer(_FusedLayer):
    experts: Experts


@dataclass(frozen=True, slots=True, kw_only=True)
class Layer(_FusedLayer):
    gate_and_up: Linear
    down: Linear


class Attention(Protocol):
    """One step's attention, which knows the batch and the pool."""

    def __call__(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        """Norms and rotates queries and keys, writes keys and values to the pool, and attends."""


class Model(Protocol):
    """What a device needs of a model: the fused `Decoder`, or a generic one."""

    config: ModelConfig
    shard: Shard
    embeddings: Tensor
    layers_run: int
    expert_use: Tensor | None
    # Whether `forward` may read values on the host, which a graph cannot capture.
    may_wait_for_device: bool

    @property
    def rope_table(self) -> Tensor | None:
        """None if no layer leaves the rotation to attention."""

    @property
    def head(self) -> Linear: ...

    def forward(
        self,
        token_ids: Tensor,
        attention: Attention,
        blocks: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Tensor: ...

    def for_warm_up(self) -> Model:
        """As little of the model as has all the matrix products of a step."""


@dataclass(slots=True)
class Decoder:
    config: ModelConfig
    shard: Shard
    kernels: LayerKernels
    embeddings: Tensor
    rope_table: Tensor
    layers: list[Layer | ExpertLayer]
    final_norm: Tensor
    head: Linear
    layers_run: int = 0  # tells a long step from a stalled one
    # Adds up the ranks' parts of a layer's output, in place. None if this rank has the whole model.
    sum_over_ranks: SumOverRanks | None = None
    # int64 on the device: the runs of a layer with experts, and the distinct experts read in each, summed.
    expert_use: Tensor | None = None
    may_wait_for_device: bool = False

    def forward(
        self,
        token_ids: Tensor,
        attention: Attention,
        blocks: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """Each token's final hidden state, from which `head` computes logits.

        A token whose entry in `blocks` is negative is padding. Only attention needs the positions here.
        """
        kernels, epsilon = self.kernels, self.config.norm_epsilon
        if self.sum_over_ranks:
            own = self.shard.vocabulary(self.config.vocab_size)
            residual = embed_over_ranks(self.embeddings, own, self.sum_over_ranks, token_ids)
        else:
            residual = embedding(self.embeddings, token_ids)
        update = None
        for layer in self.layers:
            qkv = self._after_norm(layer.qkv, update, residual, layer.attention_norm)
            update = self._update(layer.attention_output, attention(layer, qkv), residual)
            if isinstance(layer, ExpertLayer):
                normed = kernels.add_norm(update, residual, layer.mlp_norm, epsilon)
                update = self._summed(layer.experts(normed, blocks))
            else:
                update = self._mlp(layer, update, residual)
            self.layers_run += 1
        return kernels.add_norm(update, residual, self.final_norm, epsilon)

    def join_ranks(self, sum_over_ranks: SumOverRanks) -> None:
        """From now on every rank must call `forward` and `head` alike, and each gets the whole results."""
        total, self.sum_over_ranks = self.config.vocab_size, sum_over_ranks
        self.head = partial(logits_over_ranks, self.head, self.shard.vocabulary(total), total, sum_over_ranks)

    def for_warm_up(self) -> Decoder:
        # A layer's parts count too, since a checkpoint may keep only some of its products in FP8.
        kinds = {tuple(type(getattr(each, part.name)) for part in fields(each)): each for each in self.layers}
        return replace(self, layers=list(kinds.values()))

    def _mlp(self, layer: Layer, update: Tensor | None, residual: Tensor) -> Tensor | None:
        gate_and_up = self._after_norm(layer.gate_and_up, update, residual, layer.mlp_norm)
        if isinstance(layer.down, FusingLinear):
            return self._summed(layer.down.after_gated_silu(gate_and_up))
        return self._update(layer.down, self.kernels.gated_silu(gate_and_up), residual)

    def _update(self, linear: Linear, states: Tensor, residual: Tensor) -> Tensor | None:
        """What the next norm has yet to add to the residual."""
        if isinstance(linear, AddingLinear) and not self.sum_over_ranks:
            return linear.add_to(residual, states)
        return self._summed(linear(states))

    def _summed(self, update: Tensor) -> Tensor:
        if self.sum_over_ranks:
            self.sum_over_ranks(update)
        return update

    def _after_norm(self, linear: Linear, update: Tensor | None, residual: Tensor, weight: Tensor) -> Tensor:
        if isinstance(linear, FusingLinear):
            return linear.after_add_norm(update, residual, weight, self.config.norm_epsilon)
        return linear(self.kernels.add_norm(update, residual, weight, self.config.norm_epsilon))
