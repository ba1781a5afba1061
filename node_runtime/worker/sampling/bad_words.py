"""Bans the last token of a bad word while the output ends with the word's other tokens.

A step may be launched before the host has the previous token, so the device does the matching. It writes
the result into the bias table, which every platform's sampling kernel reads.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch

from node_runtime.platforms.base import Device
from node_runtime.scheduler.output import SlotLoad


@dataclass(frozen=True, slots=True)
class _Words:
    """One slot's words."""

    prompt_length: int
    # One entry for each token that ends a word: its id, its bias while it is allowed, and its words' count.
    last_tokens: np.ndarray
    own_biases: np.ndarray
    word_counts: np.ndarray
    # One entry a word, in the order of their last tokens: the number of its other tokens.
    prefix_lengths: np.ndarray
    # One entry for each of those other tokens: its id, and how far before the last token it stands.
    prefix_tokens: np.ndarray
    distances: np.ndarray


class BadWords:
    def __init__(self, device: Device, tokens: torch.Tensor, bias: torch.Tensor) -> None:
        self._device = device
        self._tokens = tokens
        self._bias = bias
        self._words: dict[int, _Words] = {}  # by slot

    def load(self, load: SlotLoad, bias: np.ndarray) -> None:
        """`bias` is the slot's row of the bias table."""
        words = sorted((word.token_ids[:] for word in load.sampling.bad_words), key=lambda word: word[-1])
        last_tokens, word_counts = np.unique([word[-1] for word in words], return_counts=True)
        self._words[load.slot] = _Words(
            load.prompt_length,
            last_tokens,
            bias[last_tokens],
            word_counts,
            np.array([len(word) - 1 for word in words]),
            np.array([token for word in words for token in word[:-1]], np.int32),
            np.array([distance for word in words for distance in range(len(word) - 1, 0, -1)], np.int64),
        )

    def forget(self, slot: int) -> None:
        self._words.pop(slot, None)

    def update_bias(self, slots: np.ndarray, positions: np.ndarray, offsets: torch.Tensor | None) -> None:
        """Call it before sampling at these positions plus the offsets. It never waits for the device."""
        if not self._words:
            return
        rows = []
        for slot, position in zip(slots.tolist(), positions.tolist(), strict=True):
            if words := self._words.get(slot):
                rows.append(
                    (
                        np.full(len(words.distances), slot),
                        position - words.distances,
                        np.full(len(words.distances), words.prompt_length),
                        words.prefix_tokens,
                        slot * self._bias.shape[1] + words.last_tokens,
                        words.own_biases,
                        words.word_counts,
                        words.prefix_lengths,
                    )
                )
        if not rows:
            return
        *columns, word_counts, prefix_lengths = map(np.concatenate, zip(*rows, strict=True))
        owners, read, output_starts, expected, bias_places, own_biases = map(self._device.upload, columns)
        if offsets is not None:
            read = read + offsets.index_select(0, owners)
        places = owners * self._tokens.shape[1] + read.clamp(min=0)
        # Only the output counts, so a place in the prompt matches no token.
        differs = (self._tokens.view(-1).index_select(0, places) != expected) | (read < output_starts)
        matches = ~self._any_in_runs(differs, prefix_lengths)
        biases = own_biases.masked_fill(self._any_in_runs(matches, word_counts), -math.inf)
        self._bias.view(-1).index_copy_(0, bias_places, biases)

    def _any_in_runs(self, flags: torch.Tensor, lengths: np.ndarray) -> torch.Tensor:
        """Cuts the flags into runs of these lengths, and says of each run whether one is set."""
        runs = self._device.upload(np.repeat(np.arange(len(lengths)), lengths))
        ones = flags.float()
        return ones.new_zeros(len(lengths)).index_add(0, runs, ones) > 0
