"""What the model runner needs of a drafter that reads the target's hidden states.

A drafter keeps one cache entry for each of the target's positions, in the same pool. After every step of the
target, `write_cache` makes the entries of that step's tokens. Drafting then goes one of two ways.

- Token by token (MTP, EAGLE-3). Entry i is made of the target's state at i and of token i + 1. The first pass
  repeats the last entry in full, and each later pass takes the pass before it in place of the target's state.
- A block at once (DFlash, DSpark). Entry i is made of the target's state alone. One pass runs the newest
  token and a mask token for each draft, which attend to the cache and to each other.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from node_runtime.models.base import ForwardContext
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.config import ModelConfig
from node_runtime.models.layers.attention import SelfAttention
from node_runtime.models.layers.base import Layer

if TYPE_CHECKING:
    from torch import Tensor

    from node_runtime.models.loader import WeightLoader


class Drafter(Layer, ABC):
    """One rank's part. It is built from configurations alone, and `load` runs after the target's.

    Its methods run inside CUDA graphs, so they must not read values on the host.
    """

    # The target's layers whose inputs it reads, side by side. Empty stands for the final hidden state.
    feature_layers: tuple[int, ...] = ()
    uses_target_head = False
    default_drafts = 3
    # For a block drafter: the most drafts of one pass, and the token that stands for each unknown one.
    block_drafts = 0
    mask_token_id = 0
    # Whether a block's first position gives the first draft. If not, each mask's position gives its own.
    drafts_from_anchor = False
    is_causal = True  # whether a block's tokens attend only to those before them

    def __init__(self, config: ModelConfig, target: CausalLM) -> None:
        """`config` describes the drafter's own layers."""
        self.config, self.shard, self.target = config, target.shard, target

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        self.rope_table = loader.rope_table(self.config.rope, self.config.head_dim)

    def fuse(self, features: Tensor) -> Tensor:
        """Turns the target's features into one state a token, of `config.hidden_size`."""
        return features

    @abstractmethod
    def write_cache(self, token_ids: Tensor, states: Tensor, context: ForwardContext) -> None:
        """Takes the results of `fuse`, which it must not change.

        This context's attention only stores keys and values, so nothing after that call needs to run.
        """

    @abstractmethod
    def forward(self, token_ids: Tensor, states: Tensor, context: ForwardContext) -> Tensor:
        """One pass. Returns the states for `logits` and for the next pass. A block ignores `states`."""

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor:
        """Over the target's vocabulary, with minus infinity for the tokens that it lacks."""

    def logits_after(self, states: Tensor, previous_token_ids: Tensor) -> Tensor:
        """For a block, whose pass did not know the draft before each one. A failed draft is negative."""
        return self.logits(states)

    def _store(self, attention: SelfAttention, normed: Tensor, context: ForwardContext) -> None:
        layer = attention.layer
        width = (len(self.shard.query_heads) + 2 * layer.kv_heads) * layer.head_dim  # without any gates
        context.attention(layer, attention.qkv_proj.gemm(normed)[:, :width].contiguous())

    def _sublayers(self) -> list[Layer]:
        listed = [each for value in vars(self).values() if isinstance(value, list) for each in value]
        return [*super()._sublayers(), *listed]
