"""The interface between a model and the platform that runs it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from kvrelay_proto.layout import FP8_DTYPE
from node_runtime.kv_cache.spec import CacheLayer, CacheSpec, FullAttentionSpec, SlidingWindowSpec
from node_runtime.models.config import Activation, ModelConfig
from node_runtime.models.shard import Shard

if TYPE_CHECKING:
    from torch import Tensor

    from node_runtime.models.kv_pool import StepCache

_Backend = TypeVar("_Backend")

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


class ActivatingLinear(ABC):
    """A GEMM of gate and up that can apply the activation itself, which pays only for some sizes."""

    @abstractmethod
    def activates(self, tokens: int) -> bool: ...

    @abstractmethod
    def activated(self, states: Tensor, activation: Activation) -> Tensor: ...


class FusingLinear(ABC):
    """A GEMM that also does the operation before it, in the kernel that quantises its input."""

    @abstractmethod
    def __call__(self, states: Tensor) -> Tensor: ...

    @abstractmethod
    def after_add_norm(
        self,
        update: Tensor | None,
        residual: Tensor,
        weight: Tensor,
        epsilon: float,
        normed: Tensor | None = None,
    ) -> Tensor:
        """`normed` is filled with the norm before it is quantised, for another GEMM that reads it."""

    @abstractmethod
    def after_gated_silu(self, gate_and_up: Tensor) -> Tensor: ...


@dataclass(slots=True, kw_only=True)
class AttentionLayer:
    """All that the attention back end and the KV cache need to know about one layer."""

    index: int
    kv_heads: int  # on this rank
    first_head: int = 0
    total_heads: int = 0  # KV heads of the whole layer; 0 stands for `kv_heads`
    head_dim: int
    window: int  # as in ModelConfig.windows
    qk_norm: Tensor | None = None  # [query or key, head_dim]
    value_norm: bool = False  # whether each value gets an RMS norm, which has no weight
    rotates: bool = True  # False if the model has already applied rope, or has none
    # Replaces the model's. A table that is narrower than a head rotates only its first features.
    rope_table: Tensor | None = None
    scale: float | None = None  # of the attention scores; None means 1 / sqrt(head_dim)
    softcap: float = 0.0  # unless it is 0, a scaled score s becomes softcap * tanh(s / softcap)
    # For each query head, a score that takes part in the softmax and has no value.
    sinks: Tensor | None = None
    # If set, the layer has only queries, and reads the KV of the earlier layer whose `index` it has.
    shares_kv: bool = False
    # Set if the KV is stored in FP8, divided by these scales: float32 [key or value, KV head].
    kv_scales: Tensor | None = None

    def cache_specs(self, compute_dtype: str) -> tuple[CacheSpec, ...]:
        dtype = compute_dtype if self.kv_scales is None else FP8_DTYPE
        heads = {"first_head": self.first_head, "total_heads": self.total_heads}
        if self.window:
            return (SlidingWindowSpec(self.kv_heads, self.head_dim, dtype, self.window, **heads),)
        return (FullAttentionSpec(self.kv_heads, self.head_dim, dtype, **heads),)


class AttentionBackend(Protocol):
    """One step's paged attention, which is bound to the batch and the KV pool."""

    def __call__(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        """Norms and rotates the queries and keys, writes the keys and values to the pool, and attends.

        `qkv` may be the first features of a wider tensor.
        """


@dataclass(frozen=True, slots=True)
class ForwardContext:
    """Carries a step's batch to the layers. Its tensors have one entry a token."""

    attention: AttentionBackend
    positions: Tensor
    # The block that gets each token's KV, or -1 for a padding token. None if no token is marked so.
    blocks: Tensor | None = None
    # What plain torch back ends are built on. It is None inside a graph, where they cannot run.
    cache: StepCache | None = None
    # By the plain torch class whose work they do. A platform enters its kernels here.
    backends: dict[Any, Any] = field(default_factory=dict)

    def backend(self, plain: Callable[[StepCache], _Backend]) -> _Backend:
        """This step's back end for a kind of layer: the platform's, or else `plain`, which is built once."""
        if plain not in self.backends:
            assert self.cache is not None  # a device refuses at start the layers that it cannot run
            self.backends[plain] = plain(self.cache)
        return self.backends[plain]


class Model(Protocol):
    """What a platform needs of a model: a family's CausalLM, or a TransformersModel."""

    config: ModelConfig
    shard: Shard
    attention_layers: list[AttentionLayer]
    embeddings: Tensor  # it has the model's dtype, device and width, but perhaps no rows
    # It grows during a step, which tells a long step from a stalled one.
    layers_run: int
    # Two int64 counters on the device: runs of an MoE layer, and the distinct experts that each run read.
    expert_use: Tensor | None
    # Whether `forward` may read values on the host, which a graph cannot capture.
    may_wait_for_device: bool

    @property
    def cache_layers(self) -> Sequence[CacheLayer]:
        """All that keep something in the pool, in the order of their `index`."""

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
