"""Multi-head latent attention (MLA), and the indexer by which it becomes sparse (DSA).

The cache holds one vector a token: a latent, from which kv_b_proj derives every head's key and value, and
then the part of the key that rotates, which all heads share. Ranks divide the heads, and each caches it all.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from node_runtime.kv_cache.spec import CacheLayer
from node_runtime.models.base import ForwardContext
from node_runtime.models.latent_config import INNER_EPSILON, IndexerLayer, LatentConfig, LatentLayer
from node_runtime.models.layers.base import Layer
from node_runtime.models.layers.decoder_layer import ResidualBranch
from node_runtime.models.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.shard import MatrixPart, Shard, VectorPart, features_of

if TYPE_CHECKING:
    from torch import Tensor

    from node_runtime.models.loader import WeightLoader


class LatentAttention(ResidualBranch):
    def __init__(self, config: LatentConfig, shard: Shard, index: int, name: str) -> None:
        hidden, heads, bias = config.hidden_size, config.query_heads, config.attention_bias

        def by_head(size: int) -> tuple[int, range]:
            return heads * size, features_of(shard.query_heads, size)

        self.layer = LatentLayer(config)
        self._query_dim, self._latent_dim = (
            config.nope_dim + config.head_dim,
            config.kv_rank + config.head_dim,
        )
        self.q_norm = self.indexer = None
        down = {f"{name}.kv_a_proj_with_mqa": self._latent_dim}
        if config.query_rank:  # then one GEMM compresses both the queries and the KV
            down[f"{name}.q_a_proj"] = config.query_rank
            self.q_norm = RMSNorm(config, f"{name}.q_a_layernorm", config.query_rank, INNER_EPSILON)
        self.down_proj = ReplicatedLinear(hidden, down, bias=bias)
        queries = {f"{name}.q_b_proj" if config.query_rank else f"{name}.q_proj": by_head(self._query_dim)}
        self.q_proj = ColumnParallelLinear(config.query_rank or hidden, queries, bias=False)
        if config.indexer and index in config.indexer.layers:
            self.indexer = Indexer(config, f"{name}.indexer")

        self.kv_norm_part = VectorPart.whole(f"{name}.kv_a_layernorm.weight", config.kv_rank)
        outputs, own = by_head(config.nope_dim + config.value_dim)
        self._kv_up = MatrixPart(
            f"{name}.kv_b_proj.weight", (outputs, config.kv_rank), own, range(config.kv_rank)
        )
        inputs, own = by_head(config.value_dim)
        self.o_proj = RowParallelLinear(shard, f"{name}.o_proj", (hidden, inputs), own, bias=bias)

    def cache_layers(self) -> list[CacheLayer]:
        return [self.layer, *super().cache_layers()]

    def weight_bytes(self, loader: WeightLoader) -> int:
        return super().weight_bytes(loader) + loader.unquantized.weight_bytes([self._kv_up])

    def load(self, loader: WeightLoader) -> None:
        from node_runtime.models.torch_latent_attention import TorchIndexer, TorchLatentAttention

        super().load(loader)
        layer, config = self.layer, self.layer.config
        layer.kv_norm = loader.read_vector([self.kv_norm_part])
        # It is never quantised, because decoding multiplies by its transpose, one head at a time.
        layer.kv_up = loader.unquantized.read([self._kv_up]).unflatten(
            0, (-1, config.nope_dim + config.value_dim)
        )
        layer.rope_table = loader.rope_table(config.rope, config.head_dim)
        self._attention, self._indexing = TorchLatentAttention, TorchIndexer

    def __call__(
        self, norm: RMSNorm, update: Tensor | None, residual: Tensor, context: ForwardContext
    ) -> Tensor | None:
        states = norm(update, residual)
        down = self.down_proj.gemm(states)
        query_input = self.q_norm.of(down[:, self._latent_dim :]) if self.q_norm else states
        queries = self.q_proj.gemm(query_input).unflatten(1, (-1, self._query_dim))
        chosen = None
        if self.layer.config.indexer:
            indexing = context.backend(self._indexing)
            if self.indexer:
                indexing.choose(self.indexer.layer, *self.indexer.project(states, query_input))
            chosen = indexing.chosen
        attended = context.backend(self._attention)(self.layer, queries, down[:, : self._latent_dim], chosen)
        return self.o_proj(attended, residual)


class Indexer(Layer):
    """Scores every earlier token for each query, with a few small heads that share one cached key.

    Every rank has the whole of it, so all choose the same tokens without an exchange.
    """

    def __init__(self, config: LatentConfig, name: str) -> None:
        assert config.indexer
        self.layer, self._rope = IndexerLayer(config.indexer), (config.rope, config.head_dim)
        heads, head_dim = config.indexer.heads, config.indexer.head_dim
        self.q_proj = ReplicatedLinear(config.query_rank, {f"{name}.wq_b": heads * head_dim})
        self.k_proj = ReplicatedLinear(config.hidden_size, {f"{name}.wk": head_dim})
        # Published FP8 checkpoints leave this one unquantised too.
        self.weights_proj = ReplicatedLinear(
            config.hidden_size, {f"{name}.weights_proj": heads}, quantize=False
        )
        self._key_norm = [VectorPart.whole(f"{name}.k_norm.{each}", head_dim) for each in ("weight", "bias")]

    def cache_layers(self) -> list[CacheLayer]:
        return [self.layer]

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        self.layer.key_norm = loader.read_vector(self._key_norm).view(2, -1)
        self.layer.rope_table = loader.rope_table(*self._rope)

    def project(self, states: Tensor, compressed_queries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's queries, its key, and the weights of its heads."""
        queries = self.q_proj.gemm(compressed_queries).unflatten(1, (self.layer.config.heads, -1))
        return queries, self.k_proj.gemm(states), self.weights_proj.gemm(states)
