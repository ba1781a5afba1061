"""What drafters with checkpoints of their own share: Llama's or Qwen3's layers, and a smaller vocabulary."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from kvrelay_proto.errors import StartupError
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.checkpoint import SafetensorsCheckpoint
from node_runtime.models.config import ConfigValues, ModelConfig, read_size
from node_runtime.models.drafters.base import Drafter
from node_runtime.models.layers.linear import ReplicatedLinear
from node_runtime.models.layers.norm import RMSNorm
from node_runtime.models.llama import LlamaForCausalLM
from node_runtime.models.loader import WeightLoader
from node_runtime.models.qwen3 import Qwen3ForCausalLM
from node_runtime.models.shard import Shard

_FAMILIES: dict[str, type[CausalLM]] = {"llama": LlamaForCausalLM, "qwen3": Qwen3ForCausalLM}


class SeparateDrafter(Drafter):
    """`values` is its config.json, in the format of the speculators library."""

    def __init__(
        self, values: ConfigValues, target: CausalLM, feature_layers: Sequence[int], own_head: bool
    ) -> None:
        """Without `own_head`, a drafter of the whole vocabulary uses the target's."""
        family, config = _read_layers(values["transformer_layer_config"])
        super().__init__(config, target)
        _check_fit(config, target.config, feature_layers)
        self.shard = Shard.of(config, target.shard.rank, target.shard.tp_size)
        self.body = family(config, self.shard)  # it makes the layers, and is never loaded
        self.feature_layers = tuple(feature_layers)
        hidden, vocab_size = config.hidden_size, target.config.vocab_size
        self.vocab_size = (
            read_size(values, "draft_vocab_size") if values.get("draft_vocab_size") else vocab_size
        )
        self.fc = ReplicatedLinear(hidden * len(feature_layers), {"fc": hidden})
        self.final_norm = RMSNorm(config, "model.norm")
        self.uses_target_head = self.vocab_size == vocab_size and not own_head
        self.head = None if self.uses_target_head else ReplicatedLinear(hidden, {"lm_head": self.vocab_size})
        self._token_ids: Tensor | None = None  # the target's, for each of its own

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        if self.vocab_size == self.target.config.vocab_size:
            return
        token_ids = torch.arange(self.vocab_size)
        if isinstance(checkpoint := loader.checkpoint, SafetensorsCheckpoint):  # dummy weights have no map
            if checkpoint.shape("d2t") != (self.vocab_size,):
                raise StartupError(f"it has {self.vocab_size} tokens, but no d2t of that length to map them.")
            token_ids += checkpoint.stored("d2t").long()
        if not 0 <= token_ids.min() <= token_ids.max() < self.target.config.vocab_size:
            raise StartupError(
                "its d2t names tokens that the model lacks. Choose one that was trained for it."
            )
        self._token_ids = token_ids.to(loader.device)

    def _embed(self, token_ids: Tensor) -> Tensor:
        """These drafters are trained on the target's embeddings, without its scale."""
        embeddings, scale = self.target.embed_tokens(token_ids), self.target.config.embedding_scale
        return embeddings if scale == 1 else embeddings.div_(scale)

    def _own_logits(self, normed: Tensor) -> Tensor:
        return self.head.gemm(normed) if self.head else self.target.head(normed)

    def _in_target_vocabulary(self, logits: Tensor) -> Tensor:
        if self._token_ids is None:
            return logits
        whole = logits.new_full((len(logits), self.target.config.vocab_size), -torch.inf)
        return whole.index_copy_(1, self._token_ids, logits)


def _read_layers(values: ConfigValues) -> tuple[type[CausalLM], ModelConfig]:
    values = {"model_type": "qwen3", **values}
    if not (family := _FAMILIES.get(values["model_type"])):
        raise StartupError(
            f"its layers are of type {values['model_type']}. Only llama and qwen3 are supported."
        )
    # speculators gives either family a window wherever layer_types names one.
    config = family.read_config(family.config_defaults | values | {"use_sliding_window": False})
    kinds = values.get("layer_types") or [None] * config.layers
    windows = (read_size(values, "sliding_window") if kind == "sliding_attention" else 0 for kind in kinds)
    return family, dataclasses.replace(config, windows=tuple(windows))


def _check_fit(config: ModelConfig, target: ModelConfig, feature_layers: Sequence[int]) -> None:
    advice = "Choose one that was trained for this model."
    for name in ("hidden_size", "vocab_size"):
        if (own := getattr(config, name)) != (wanted := getattr(target, name)):
            raise StartupError(f"its {name} is {own}, and the model's {wanted}. {advice}")
    if len(set(feature_layers) & set(range(target.layers + 1))) < max(1, len(feature_layers)):
        raise StartupError(
            f"it reads the layers {list(feature_layers)}, and the model has {target.layers}. {advice}"
        )
