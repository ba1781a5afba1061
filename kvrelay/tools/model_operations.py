"""Lists the operations in one rank's step, from a model that is built without its weights."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from node_runtime.kv_cache.spec import AttentionSpec, CacheLayer, IndexerSpec, LatentSpec, StateSpec
from node_runtime.models.base import AttentionLayer
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.checkpoint import DummyCheckpoint
from node_runtime.models.drafters.mtp import MtpHead
from node_runtime.models.hybrid_config import RecurrentLayer
from node_runtime.models.kernels import Kernels
from node_runtime.models.latent_config import LatentLayer
from node_runtime.models.layers.attention import SelfAttention
from node_runtime.models.layers.base import Layer
from node_runtime.models.layers.latent_attention import Indexer, LatentAttention
from node_runtime.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from node_runtime.models.layers.moe import FusedMoE
from node_runtime.models.loader import WeightLoader
from node_runtime.models.quantization.schemes import QuantConfig
from node_runtime.models.quantization.unquantized import UnquantizedMethod
from node_runtime.models.registry import FusedArchitecture
from node_runtime.models.shard import Shard


class Gemm(NamedTuple):
    format: str
    outputs: int
    inputs: int
    weight_bytes: int


class Attention(NamedTuple):
    is_latent: bool
    token_bytes: int
    # For one query and one key. Decoding works on the latent vector itself, which takes more.
    prefill_flops: int
    decode_flops: int
    most_tokens: int  # that a query reads, or 0 for all


class Recurrence(NamedTuple):
    state_bytes: int
    token_flops: int


class Expert(NamedTuple):
    """This rank's part of one routed expert."""

    format: str
    weight_bytes: int
    token_flops: int
    width: int  # of its input and its output


@dataclass(slots=True)
class LayerOperations:
    gemms: list[Gemm] = field(default_factory=list)
    attentions: list[Attention] = field(default_factory=list)
    recurrences: list[Recurrence] = field(default_factory=list)
    expert: Expert | None = None
    all_reduces: int = 0  # of the hidden states, with tensor parallelism


class ModelOperations:
    def __init__(self, model: CausalLM, dtype: str, quantization: QuantConfig | None = None) -> None:
        self.model, self.dtype, meta = model, dtype, torch.device("meta")
        self._loader = WeightLoader(
            DummyCheckpoint(meta), Kernels(), getattr(torch, dtype), meta, quantization
        )
        config, head_bytes = model.config, model.head.weight_bytes(self._loader)
        embeddings = self._unquantized(len(model.shard.vocabulary(config.vocab_size)), config.hidden_size)
        # The head is read whole, even if it is the embeddings too.
        self.head = embeddings._replace(weight_bytes=head_bytes or embeddings.weight_bytes)
        self.embedding_bytes = embeddings.weight_bytes
        self.layers = [self._of_layer(layer) for layer in model.layers]

    def mtp_head(self) -> tuple[int, list[CacheLayer]]:
        return mtp_head_sizes(self.model, self._loader)

    def _of_layer(self, outer: Layer) -> LayerOperations:
        found, heads = LayerOperations(), len(self.model.shard.query_heads)
        for layer in outer.walk():
            if isinstance(layer, ColumnParallelLinear | RowParallelLinear):
                size, whole = layer.weight_bytes(self._loader), self._unquantized(*layer.shape)
                name = self._loader.method_for(layer.parts).name
                found.gemms.append(whole if size == whole.weight_bytes else Gemm(name, *layer.shape, size))
                found.all_reduces += isinstance(layer, RowParallelLinear)
            elif isinstance(layer, FusedMoE):
                found.expert = self._expert(layer, found)
                found.all_reduces += not layer.shared  # or else the shared MLP's counts for both
            elif isinstance(layer, SelfAttention):
                (spec,) = layer.layer.cache_specs(self.dtype)
                assert isinstance(spec, AttentionSpec)
                flops = 4 * heads * spec.head_dim
                found.attentions.append(
                    Attention(False, spec.page_bytes(1), flops, flops, layer.layer.window)
                )
            elif isinstance(layer, LatentAttention):
                (spec,), sizes = layer.layer.cache_specs(self.dtype), layer.layer.config
                assert isinstance(spec, LatentSpec)
                found.gemms.append(
                    self._unquantized(heads * (sizes.nope_dim + sizes.value_dim), sizes.kv_rank)
                )
                prefill = 2 * heads * (sizes.nope_dim + sizes.head_dim + sizes.value_dim)
                decode = 2 * heads * (2 * sizes.kv_rank + sizes.head_dim)
                found.attentions.append(Attention(True, spec.page_bytes(1), prefill, decode, spec.top_k))
            elif isinstance(layer, Indexer):
                (spec,) = layer.layer.cache_specs(self.dtype)
                assert isinstance(spec, IndexerSpec)
                flops = 2 * layer.layer.config.heads * spec.dim
                found.attentions.append(Attention(True, spec.page_bytes(1), flops, flops, 0))
        for cached in outer.cache_layers():
            if isinstance(cached, RecurrentLayer):
                size = sum(
                    each.nbytes for each in cached.cache_specs(self.dtype) if isinstance(each, StateSpec)
                )
                # A token decays the state, adds to it and reads it.
                flops = 6 * len(cached.value_heads) * cached.config.key_dim * cached.config.value_dim
                found.recurrences.append(Recurrence(size, flops))
        return found

    def _expert(self, layer: FusedMoE, found: LayerOperations) -> Expert:
        router, (expert, *_) = layer.find_parts(self._loader.checkpoint)
        found.gemms.append(self._unquantized(*router.shape))
        parts = [*expert.gate_and_up, expert.down]
        method, flops = (
            self._loader.method_for(parts),
            sum(2 * len(each.rows) * len(each.columns) for each in parts),
        )
        return Expert(method.name, method.weight_bytes(parts), flops, len(expert.down.rows))

    def _unquantized(self, outputs: int, inputs: int) -> Gemm:
        return Gemm(UnquantizedMethod.name, outputs, inputs, outputs * inputs * self._loader.dtype.itemsize)


def without_weights(architecture: FusedArchitecture, tensor_parallel_size: int, fp8_kv: bool) -> CausalLM:
    """The first rank's part of the model."""
    model = architecture.family(architecture.config, Shard.of(architecture.config, 0, tensor_parallel_size))
    if fp8_kv:
        declare_fp8_cache(model.cache_layers)
    return model


def mtp_head_sizes(model: CausalLM, loader: WeightLoader) -> tuple[int, list[CacheLayer]]:
    """The bytes of its weights on this rank, and its cache layers, which follow the model's."""
    head = MtpHead(model)
    caches = head.cache_layers()
    for index, layer in enumerate(caches, len(model.cache_layers)):
        layer.index = index
    return head.weight_bytes(loader), caches


def declare_fp8_cache(layers: Iterable[CacheLayer]) -> None:
    """For layers without weights. Having scales is what makes a layer's cache FP8."""
    for layer in layers:
        if isinstance(layer, AttentionLayer | LatentLayer):
            layer.kv_scales = torch.empty(0)
