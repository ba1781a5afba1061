"""A step's batch on the host, and the token and block tables of the batch slots."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

_NO_ROWS = np.zeros(0, np.int64)


@dataclass(frozen=True, slots=True)
class SlotTables:
    tokens: torch.Tensor  # [slot, position] int32
    blocks: torch.Tensor  # [cache group, slot, index] int32
    host_blocks: np.ndarray  # what `blocks` holds once the steps launched so far have run
    # [slot] int32, with speculation. It is added to the positions of the slot's rows as a pass runs.
    offsets: torch.Tensor | None = None


class StepSize(NamedTuple):
    """What replicas that step together must know of each other's steps."""

    tokens: int
    prefill_rows: int
    avoids_graph: int = False  # 1 if the step is quicker outside a graph


class ForwardBatch:
    """A step's sequences, and their tokens laid end to end."""

    def __init__(self, slots: ArrayLike, starts: ArrayLike, counts: ArrayLike) -> None:
        # One entry a row.
        self.slots, self.starts, self.counts = np.array((slots, starts, counts), dtype=np.int64)
        self.ends = self.starts + self.counts
        self.first_tokens = self.counts.cumsum() - self.counts
        # One entry a token.
        self.token_slots = self.slots.repeat(self.counts)
        self.size = len(self.token_slots)
        self.positions = np.arange(self.size) + (self.starts - self.first_tokens).repeat(self.counts)
        # The leading rows that compute one token each.
        self.decode_rows = self.size if self.size == len(self.slots) else int((self.counts > 1).argmax())
        # Set if replicas step together: the most that any of them has.
        self.largest_step: StepSize | None = None
        # Rows whose tokens after the first are drafts. Their states wait for `ForwardPass.advance_states`.
        self.draft_rows = _NO_ROWS
        # For each row, the most by which its slot's offset can move it back.
        self.slack = np.zeros_like(self.slots)
        # Whether every row is a stream's, of a few tokens at most. A device may have shapes for such steps.
        self.has_short_rows = False
        # Whether attention only stores keys and values, and its results are not used.
        self.only_stores = False

    def moved(self, offsets: np.ndarray) -> ForwardBatch:
        """The same rows, at their positions plus their slots' offsets."""
        moved, by_row = copy.copy(self), offsets[self.slots]
        moved.starts, moved.ends = self.starts + by_row, self.ends + by_row
        moved.positions = self.positions + by_row.repeat(self.counts)
        return moved
