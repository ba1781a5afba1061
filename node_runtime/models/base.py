"""The interface between a model and the platform that runs it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from kvrelay_proto.layout import FP8_DTYPE
from node_runtime.kv_cache.spec import CacheSpec, FullAttentionSpec
from node_runtime.models.config import ModelConfig
from node_runtime.models.shard import Shard

if TYPE_CHECKING:
    from torch import Tensor

# A GEMM that is bound to its weight and bias.
Linear = Callable[["Tensor"], "Tensor"]
# A layer's router and experts. It takes the hidden states and ForwardContext.blocks.
Experts = Callable[["Tensor", "Tensor | None"], "Tensor"]
# Sums a tensor over the tensor-parallel ranks, in place.
AllReduce = Callable[["Tensor"], object]


class AddingLinear(ABC):
    """A GEMM that can add its result to the residual, which halves the next norm's memory traffic."""

    @abstractmethod
    def __call__(self, states: Tensor) -> Tensor: ...

    @abstractmethod
    def add_to(self, residual: Tensor, states: Tensor) -> Tensor | None:
        """Returns None if it added the result, and otherwise the result."""


class FusingLinear(ABC):
    """A GEMM that also does the operation before it, in the kernel that quantises its input."""

    @abstractmethod
    def __call__(self, states: Tensor) -> Tensor: ...

    @abstractmethod
    def after_add_norm(
        self, update: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float
    ) -> Tensor: ...

    @abstractmethod
    def after_gated_silu(self, gate_and_up: Tensor) -> Tensor: ...


@dataclass(slots=True, kw_only=True)
class AttentionLayer:
    """All that the attention back end and the KV cache need to know about one layer."""

    index: int
    kv_heads: int  # on this rank
    head_dim: int
    window: int  # as in ModelConfig.windows
    qk_norm: Tensor | None = None  # [query or key, head_dim]
    rotates: bool = True  # False if the model has already applied rope
    scale: float | None = None  # of the attention scores; None means 1 / sqrt(head_dim)
    softcap: float = 0.0  # unless it is 0, a scaled score s becomes softcap * tanh(s / softcap)
    # Set if the KV is stored in FP8, divided by these scales: float32 [key or value, KV head].
    kv_scales: Tensor | None = None

    def cache_spec(self, compute_dtype: str) -> CacheSpec:
        """A layer with a sliding window keeps the blocks behind it too."""
        dtype = compute_dtype if self.kv_scales is None else FP8_DTYPE
        return FullAttentionSpec(self.kv_heads, self.head_dim, dtype)


class AttentionBackend(Protocol):
    """One step's paged attention, which is bound to the batch and the KV pool."""

    def __call__(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        """Norms and rotates the queries and keys, writes the keys and values to the pool, and attends."""


@dataclass(frozen=True, slots=True)
class ForwardContext:
    """Carries a step's batch to the layers. Its tensors have one entry a token."""

    attention: AttentionBackend
    positions: Tensor
    # The block that gets each token's KV, or -1 for a padding token. None if no token is marked so.
    blocks: Tensor | None = None


class Model(Protocol):
    """What a platform needs of a model: a family's CausalLM, or a TransformersModel."""

    config: ModelConfig
    shard: Shard
    attention_layers: list[AttentionLayer]
    embeddings: Tensor  # it has the model's dtype and device
    # It grows during a step, which tells a long step from a stalled one.
    layers_run: int
    # Two int64 counters on the device: runs of an MoE layer, and the distinct experts that each run read.
    expert_use: Tensor | None
    # Whether `forward` may read values on the host, which a graph cannot capture.
    may_wait_for_device: bool

    @property
    def rope_table(self) -> Tensor | None:
        """None if no layer leaves rope to the attention back end."""

    @property
    def head(self) -> Linear:
        """Computes logits from final hidden states."""

    def forward(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        """Returns each token's final hidden state."""

    def for_warm_up(self) -> Model:
        """A copy with as few layers as it takes to run every GEMM of a step."""
