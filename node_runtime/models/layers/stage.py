"""What a pipeline stage has in place of the embeddings, the final norm and the head that it lacks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from node_runtime.models.layers.base import Layer

if TYPE_CHECKING:
    from torch import Tensor

    from node_runtime.models.loader import WeightLoader


class StageInput(Layer):
    """The stage before fills `weight` with each token's residual. Its address is fixed, for the graphs."""

    def __init__(self, max_tokens: int, hidden_size: int) -> None:
        self._shape = max_tokens, hidden_size

    def load(self, loader: WeightLoader) -> None:
        import torch

        self.weight = torch.zeros(self._shape, dtype=loader.dtype, device=loader.device)

    def __call__(self, token_ids: Tensor) -> Tensor:
        return self.weight[: len(token_ids)].clone()


class StageOutput(Layer):
    """Gives the residual, for the next stage."""

    def __call__(self, update: Tensor | None, residual: Tensor) -> Tensor:
        return residual if update is None else residual.add_(update)


class NoHead(Layer):
    """Only a device's warm-up calls it."""

    def __call__(self, hidden: Tensor) -> Tensor:
        return hidden
