"""What every family has around its decoder layers: the embeddings, the final norm and the head."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

from node_runtime.models.base import AttentionLayer, ForwardContext
from node_runtime.models.config import SILU_NAMES, ConfigValues, ModelConfig
from node_runtime.models.layers.decoder_layer import DecoderLayer
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.layers.vocabulary import ParallelLMHead, VocabParallelEmbedding
from node_runtime.models.rope import rope_parameters
from node_runtime.models.shard import Shard

if TYPE_CHECKING:
    from torch import Tensor

    from node_runtime.models.loader import WeightLoader

_PROGRESS_PARTS = 4


class CausalLM(ABC):
    """One rank's part of a model. It is built from the configuration alone, and `load` adds the weights.

    A family is a subclass that defines `config_defaults`, `read_config` and `decoder_layer`.
    """

    # What transformers assumes for a key that config.json leaves out.
    config_defaults: ClassVar[ConfigValues] = {
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }
    may_wait_for_device = False
    embeddings: Tensor
    rope_table: Tensor
    expert_use: Tensor | None

    @classmethod
    def runs(cls, written: ConfigValues) -> bool:
        """Whether it computes what this config.json asks for. If not, the generic path gets the model."""
        rope = rope_parameters(written)
        other_rope = (rope.get("rope_type") or rope.get("type")) in ("dynamic", "longrope", "proportional")
        other_layers = written.get("per_layer_config") or not written.get("is_causal", True)
        return not other_rope and not other_layers and written.get("hidden_act", "silu") in SILU_NAMES

    @classmethod
    @abstractmethod
    def read_config(cls, values: ConfigValues) -> ModelConfig: ...

    @abstractmethod
    def decoder_layer(self, index: int, name: str) -> DecoderLayer:
        """`name` begins the names of the layer's tensors in a checkpoint."""

    def __init__(self, config: ModelConfig, shard: Shard) -> None:
        self.config, self.shard = config, shard
        self.embed_tokens = VocabParallelEmbedding(config, shard, "model.embed_tokens")
        self.layers = [self.decoder_layer(index, f"model.layers.{index}") for index in range(config.layers)]
        self.final_norm = RMSNorm(config, "model.norm")
        self.head = ParallelLMHead(config, shard, "lm_head", self.embed_tokens)
        self.cache_layers = [each for layer in self.layers for each in layer.cache_layers()]
        for index, cache_layer in enumerate(self.cache_layers):
            cache_layer.index = index
        self.attention_layers = [each for each in self.cache_layers if isinstance(each, AttentionLayer)]
        self.layers_run = 0

    def forward(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        """With several ranks, all must call `forward` and `head` alike, and each gets the whole result."""
        update, residual = None, self.embed_tokens(token_ids)
        for layer in self.layers:
            update = layer(update, residual, context)
            self.layers_run += 1
        return self.final_norm(update, residual)

    def weight_bytes(self, loader: WeightLoader) -> int:
        return sum(layer.weight_bytes(loader) for layer in (self.embed_tokens, *self.layers, self.head))

    def load(self, loader: WeightLoader, positions: int, progress: Callable[[str], None]) -> None:
        config, loader.positions = self.config, positions
        for index in range(config.layers, config.layers + config.mtp_layers):
            loader.checkpoint.skip(f"model.layers.{index}.")
        for part in range(_PROGRESS_PARTS):
            progress(f"loading weights {part + 1}/{_PROGRESS_PARTS}")
            first, last = (len(self.layers) * edge // _PROGRESS_PARTS for edge in (part, part + 1))
            for layer in self.layers[first:last]:
                layer.load(loader)
        for outer in (self.embed_tokens, self.head, self.final_norm):
            outer.load(loader)
        self.embeddings = self.embed_tokens.weight
        self.rope_table = loader.rope_table(config.rope, config.head_dim)
        self.expert_use = loader.expert_use if config.moe else None
        self.may_wait_for_device = any(
            each.may_wait_for_device for layer in self.layers for each in layer.walk()
        )

    def for_warm_up(self) -> CausalLM:
        shortened = copy.copy(self)
        shortened.layers = list({layer.kind(): layer for layer in self.layers}.values())
        return shortened
