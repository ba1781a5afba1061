"""Gives the first rank's samples to the others. It alone samples, so the ranks cannot disagree."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from torch import Tensor

from node_runtime.distributed.group import RankGroup
from node_runtime.worker.sampling.sampler import Sampler


class SharedTokens:
    def __init__(self, ranks: RankGroup | None, sampler: Sampler) -> None:
        self._ranks = ranks if ranks and ranks.divides_layers else None
        self._sampler = sampler

    @property
    def has_collectives(self) -> bool:
        """If so, the head has one too, and sampling stays outside the graphs."""
        return self._ranks is not None

    def sample(
        self, sample: Callable[[], Tensor], slots: np.ndarray, positions: np.ndarray, offsets: Tensor | None
    ) -> Tensor:
        """Calls `sample` on the first rank. The others store its tokens, as sampling would have."""
        if not (ranks := self._ranks):
            return sample()
        if not ranks.is_worker:
            tokens = sample()[: len(slots)]
            ranks.all_reduce(tokens.clone())  # the other ranks add zeros
            return tokens
        places, table = self._sampler.places(slots, positions, offsets), self._sampler.tokens
        tokens = ranks.all_reduce(table.new_zeros(len(slots)))
        table.put_(places, tokens.clamp(min=0))
        return tokens
