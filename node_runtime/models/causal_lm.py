"""What every family has around its decoder layers: the embeddings, the final norm and the head."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

from kvrelay_proto.errors import StartupError
from node_runtime.models.base import AttentionLayer, ForwardContext
from node_runtime.models.config import SILU_NAMES, ConfigValues, ModelConfig
from node_runtime.models.layers.decoder_layer import DecoderLayer
from node_runtime.models.layers.moe import FusedMoE
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.layers.stage import NoHead, StageInput, StageOutput
from node_runtime.models.layers.vocabulary import ParallelLMHead, VocabParallelEmbedding
from node_runtime.models.rope import rope_parameters
from node_runtime.models.shard import Shard

if TYPE_CHECKING:
    from torch import Tensor

    from node_runtime.kv_cache.spec import CacheLayer
    from node_runtime.models.feature_tap import FeatureTap
    from node_runtime.models.loader import WeightLoader

_PROGRESS_PARTS = 4
_EMBEDDINGS = "model.embed_tokens"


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
    embed_tokens: VocabParallelEmbedding | StageInput
    final_norm: RMSNorm | StageOutput
    head: ParallelLMHead | NoHead
    embeddings: Tensor  # in a later pipeline stage, where the stage before puts its output
    rope_table: Tensor
    expert_use: Tensor | None
    tap: FeatureTap | None = None  # set if a drafter reads its hidden states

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
        self.embed_tokens = VocabParallelEmbedding(config, shard, _EMBEDDINGS)
        self.layers = [self.decoder_layer(index, f"model.layers.{index}") for index in range(config.layers)]
        self.final_norm = RMSNorm(config, "model.norm")
        self.head = ParallelLMHead(config, shard, "lm_head", self.embed_tokens)
        self.cache_layers = self.cache_layers_of(range(config.layers))
        for index, cache_layer in enumerate(self.cache_layers):
            cache_layer.index = index
        self.attention_layers = [each for each in self.cache_layers if isinstance(each, AttentionLayer)]
        self.layers_run = 0

    def cache_layers_of(self, layers: range) -> list[CacheLayer]:
        return [each for index in layers for each in self.layers[index].cache_layers()]

    def for_stage(self, max_tokens: int) -> CausalLM:
        """This rank's pipeline stage, which shares its layers with this model. Call it before `load`."""
        config, shard = self.config, self.shard
        if len(shard.stages) == 1:
            return self
        if not all(map(self.cache_layers_of, shard.stages)):
            raise StartupError("a pipeline stage would have no layer with a cache. Use fewer stages.")
        stage, own = copy.copy(self), shard.stages[shard.stage]
        stage.layers, stage.cache_layers = self.layers[own.start : own.stop], self.cache_layers_of(own)
        indices = {each.index for each in stage.cache_layers}
        stage.attention_layers = [each for each in self.attention_layers if each.index in indices]
        if own.start:
            stage.embed_tokens = StageInput(max_tokens, config.hidden_size)
        if own.stop < config.layers:
            stage.final_norm, stage.head = StageOutput(), NoHead()
        elif config.tied_embeddings:  # the first stage has them, so this one reads a copy
            stage.head = ParallelLMHead(config, shard, _EMBEDDINGS, None)
        return stage

    def run_idle(self) -> None:
        """Takes part in a step of the other replicas, which need this rank's experts."""
        for layer in self.layers:
            for each in layer.walk():
                if isinstance(each, FusedMoE):
                    each.run_idle()
            self.layers_run += 1

    def forward(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        """With several ranks, all must call `forward` and `head` alike, and each gets the whole result."""
        update, residual = None, self.embed_tokens(token_ids)
        for index, layer in enumerate(self.layers):
            if self.tap:
                self.tap.before_layer(index, update, residual)
            update = layer(update, residual, context)
            self.layers_run += 1
        return self._final_hidden(update, residual)

    def _final_hidden(self, update: Tensor | None, residual: Tensor) -> Tensor:
        if not self.tap:
            return self.final_norm(update, residual)
        self.tap.before_layer(len(self.layers), update, residual)
        self.tap.after_final_norm(hidden := self.final_norm(update, residual))
        return hidden

    def weight_bytes(self, loader: WeightLoader) -> int:
        return sum(layer.weight_bytes(loader) for layer in (self.embed_tokens, *self.layers, self.head))

    def load(self, loader: WeightLoader, positions: int, progress: Callable[[str], None]) -> None:
        config, loader.positions = self.config, positions
        for index in range(config.layers, config.layers + config.mtp_layers):
            loader.checkpoint.skip(f"model.layers.{index}.")
        # These are the largest matrices, so what loading them takes for a while should not come on top.
        for outer in (self.embed_tokens, self.head, self.final_norm):
            outer.load(loader)
            loader.checkpoint.release()
        for part in range(_PROGRESS_PARTS):
            progress(f"loading weights {part + 1}/{_PROGRESS_PARTS}")
            first, last = (len(self.layers) * edge // _PROGRESS_PARTS for edge in (part, part + 1))
            for layer in self.layers[first:last]:
                layer.load(loader)
        table = self.embed_tokens.weight
        self.embeddings = table if table.dtype == loader.dtype else table[:0].to(loader.dtype)
        self.rope_table = loader.rope_table(config.rope, config.head_dim)
        self.expert_use = loader.expert_use if config.moe else None
        self.may_wait_for_device = any(
            each.may_wait_for_device for layer in self.layers for each in layer.walk()
        )

    def for_warm_up(self) -> CausalLM:
        shortened = copy.copy(self)
        shortened.layers = list({layer.kind(): layer for layer in self.layers}.values())
        return shortened
