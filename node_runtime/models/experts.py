"""A mixture of experts: a router sends each token through a few of a layer's many small MLPs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:  # launchers read a config, and load no torch
    from torch import Tensor

    from node_runtime.models.fp8 import Fp8Tensor


@dataclass(frozen=True, slots=True)
class MoEConfig:
    num_experts: int
    top_k: int
    intermediate_size: int  # of one expert
    renormalize: bool  # whether the shares of a token's chosen experts add up to 1
    layers: tuple[int, ...]  # the others have an ordinary MLP

    def activations(self, hidden_size: int, width: int) -> int:
        """How many 16-bit numbers a layer holds for each token, on one of `width` ranks."""
        return self.top_k * (self.intermediate_size // width + hidden_size) + 4 * self.num_experts


@dataclass(frozen=True, slots=True)
class ExpertWeights:
    """A layer's. Every rank has the whole router, and its own features of every expert."""

    router: Tensor  # [expert, hidden]
    gate_and_up: Tensor | Fp8Tensor  # [expert, gate's features and then up's, hidden]
    down: Tensor | Fp8Tensor  # [expert, hidden, feature]


class Experts(Protocol):
    def __call__(self, states: Tensor, blocks: Tensor | None) -> Tensor:
        """Tokens whose entry in `blocks` is negative are padding, and go to no expert."""
