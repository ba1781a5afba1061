"""Turns a drafter's states into drafts, which it stores in the slots' table of tokens.

A drafter gets the noise and the penalties that the model will get, so the two agree as far as their logits
do. The head and the sampling replay from one graph, and a run of passes over the same rows shares one upload.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from node_runtime.platforms.base import Device
from node_runtime.platforms.cuda.shapes import pad
from node_runtime.platforms.sampling import SAMPLE_WORDS
from node_runtime.worker.sampling.sampler import Sampler
from node_runtime.worker.sampling.shared_tokens import SharedTokens

_NO_SLOTS = np.zeros(0, np.int64)


class DraftSampler:
    def __init__(
        self,
        device: Device,
        sampler: Sampler,
        shared: SharedTokens,
        head: Callable[[Tensor, Tensor], Tensor],
        states: Tensor,
        offsets: Tensor,
    ) -> None:
        """`head` takes states and the drafts before theirs. `states` has room for the largest pass."""
        self._device, self._sampler, self._shared, self._offsets = device, sampler, shared, offsets
        self.head = head
        # The latest pass's. Graphs hold their addresses.
        self.states, self.drafts = states, offsets.new_zeros(len(states))
        self._records = offsets.new_zeros(len(states), SAMPLE_WORDS)
        self._sizes = device.padded_sizes(len(states))
        self._graphs: dict[int, Callable[[], object]] = {}
        self._slots = self._positions = _NO_SLOTS
        self._size, self._is_counted = 0, False
        self._counted: list[tuple[np.ndarray, Tensor]] = []  # drafts, with their slots

    def prepare(self) -> None:
        self._device.upload(
            self._sampler.describe(_NO_SLOTS, _NO_SLOTS, len(self.states)), into=self._records
        )
        for size in reversed(self._sizes):
            run = functools.partial(self._run_graphed, size)
            run()  # a capture cannot compile
            if self._device.uses_graphs and not self._shared.has_collectives:
                self._graphs[size] = self._device.capture(run)

    def plan(self, slots: np.ndarray, positions: np.ndarray) -> None:
        """The next passes draft at these positions, plus the offsets as they are then."""
        self._slots, self._positions = slots, positions
        self._size = size = pad(len(slots), self._sizes) if self._sizes else len(slots)
        self._is_counted = bool(self._sampler.is_adjusted(slots).any())
        self._device.upload(self._sampler.describe(slots, positions, size), into=self._records[:size])

    def sample(self) -> None:
        """Takes the leading rows of `states`."""
        slots, positions, offsets, size = self._slots, self._positions, self._offsets, self._size
        self._sampler.ban_bad_words(slots, positions, offsets)
        if replay := self._graphs.get(size):
            replay()
        else:
            sample = functools.partial(self._sample, self._logits(size), size)
            drafts = self._shared.sample(sample, slots, positions, offsets)
            self.drafts[: len(drafts)].copy_(drafts)
        if self._is_counted:
            self._counted.append((slots, self.drafts[: len(slots)].clone()))

    def uncount(self) -> None:
        """Call it after a step's last pass. Until then, the penalties count the drafts."""
        if self._counted:
            by_pass, drafts = zip(*self._counted, strict=True)
            slots, self._counted = np.concatenate(by_pass), []
            is_counted = self._device.upload(self._sampler.is_adjusted(slots).astype(np.int32)) != 0
            self._sampler.uncount(slots, torch.cat(drafts), is_counted)

    def _run_graphed(self, size: int) -> None:
        self.drafts[:size].copy_(self._sample(self._logits(size), size))

    def _logits(self, size: int) -> Tensor:
        return self.head(self.states[:size], self.drafts[:size])

    def _sample(self, logits: Tensor, size: int) -> Tensor:
        return self._sampler.sample_uploaded(logits, self._records[:size], self._offsets)
