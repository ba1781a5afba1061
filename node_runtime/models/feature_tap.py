"""Keeps some of a model's hidden states for a drafter."""

from __future__ import annotations

import torch
from torch import Tensor


class FeatureTap:
    """`features` is [token, feature]. Its address is fixed, for the graphs, and each step overwrites it."""

    def __init__(self, layers: tuple[int, ...], features: Tensor) -> None:
        """It keeps the inputs of these layers side by side, or the final hidden state if there are none."""
        self._features = features
        self._parts = dict(zip(layers, features.chunk(max(1, len(layers)), 1), strict=False))

    def before_layer(self, index: int, update: Tensor | None, residual: Tensor) -> None:
        """The number after the last layer's stands for the final norm."""
        if (part := self._parts.get(index)) is None:
            return
        if update is None:
            part[: len(residual)].copy_(residual)
        else:
            torch.add(residual, update, out=part[: len(residual)])

    def after_final_norm(self, hidden: Tensor) -> None:
        if not self._parts:
            self._features[: len(hidden)].copy_(hidden)
