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
    # One entry a word: its last token, that token's bias while it is not banned, and its other tokens' count.
    last_tokens: np.ndarray
    own_biases: np.ndarray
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
        words = [word.token_ids[:] for word in load.sampling.bad_words]
        last_tokens = np.array([word[-1] for word in words], np.int64)
        self._words[load.slot] = _Words(
            load.prompt_length,
            last_tokens,
            bias[last_tokens],
            np.array([len(word) - 1 for word in words]),
            np.array([token for word in words for token in word[:-1]], np.int32),
            np.array([distance for word in words for distance in range(len(word) - 1, 0, -1)], np.int64),
        )

    def forget(self, slot: int) -> None:
        self._words.pop(slot, None)

    def update_bias(self, slots: np.ndarray, positions: np.ndarray) -> None:
        """Call it before sampling at these positions. It never waits for the device."""
        if not self._words:
            return
        rows = []
        for slot, position in zip(slots.tolist(), positions.tolist(), strict=True):
            if words := self._words.get(slot):
                read = position - words.distances
                rows.append(
                    (
                        slot * self._tokens.shape[1] + np.maximum(read, 0),
                        # Only the output counts, so a place in the prompt matches no token.
                        np.where(read >= words.prompt_length, words.prefix_tokens, np.int32(-1)),
                        slot * self._bias.shape[1] + words.last_tokens,
                        words.own_biases,
                        words.prefix_lengths,
                    )
                )
        if not rows:
            return
        *columns, prefix_lengths = map(np.concatenate, zip(*rows, strict=True))
        token_places, expected, bias_places, own_biases = map(self._device.upload, columns)
        word_numbers = self._device.upload(np.repeat(np.arange(len(prefix_lengths)), prefix_lengths))
        differs = (self._tokens.view(-1).index_select(0, token_places) != expected).float()
        differences = torch.zeros_like(own_biases).index_add_(0, word_numbers, differs)
        bans = torch.zeros_like(own_biases).masked_fill_(differences == 0, -math.inf)
        # The bans are added, because several words may end with one token.
        self._bias.view(-1).index_copy_(0, bias_places, own_biases).index_add_(0, bias_places, bans)
