"""Per-layer embeddings, with which a small Gemma 4 gives each layer a further vector for each token."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING

from node_runtime.models.config import ModelConfig
from node_runtime.models.layers.base import Layer
from node_runtime.models.layers.linear import ReplicatedLinear
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.layers.vocabulary import VocabParallelEmbedding
from node_runtime.models.shard import Shard

if TYPE_CHECKING:
    from torch import Tensor

    from node_runtime.models.loader import WeightLoader


class LayerEmbeddings(Layer):
    """Mixes a table's vectors with a projection of the token's ordinary embedding."""

    def __init__(self, config: ModelConfig, shard: Shard, size: int) -> None:
        self._size, self._projection_scale, width = size, config.hidden_size**-0.5, config.layers * size
        table = dataclasses.replace(config, hidden_size=width, embedding_scale=size**0.5)
        self.table = VocabParallelEmbedding(table, shard, "model.embed_tokens_per_layer")
        self.projection = ReplicatedLinear(config.hidden_size, {"model.per_layer_model_projection": width})
        self.norm = RMSNorm(config, "model.per_layer_projection_norm", size)

    def __call__(self, token_ids: Tensor, embedded: Tensor) -> Tensor:
        """Returns [token, layer, feature]."""
        projected = self.projection.gemm(embedded).mul_(self._projection_scale)
        mixed = self.norm.of(projected.view(-1, self._size)).view(len(embedded), -1, self._size)
        return mixed.add_(self.table(token_ids).view_as(mixed)).mul_(0.5**0.5)


class LayerEmbeddingGate(Layer):
    """A small gated MLP, in which the layer's embedding takes the place of the up projection."""

    def __init__(self, config: ModelConfig, size: int, index: int, name: str) -> None:
        self._index, self._activation = index, config.activation
        self.gate = ReplicatedLinear(config.hidden_size, {f"{name}.per_layer_input_gate": size})
        self.projection = ReplicatedLinear(size, {f"{name}.per_layer_projection": config.hidden_size})
        self.norm = RMSNorm(config, f"{name}.post_per_layer_input_norm")

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        self._apply_gate = functools.partial(loader.kernels.apply_gate, self._activation)

    def __call__(self, residual: Tensor, layer_embeddings: Tensor) -> Tensor:
        """The caller applies `norm`, together with the addition."""
        return self.projection.gemm(
            self._apply_gate(self.gate.gemm(residual), layer_embeddings[:, self._index])
        )
