"""Keeps each slot's sampling state, and describes a step's samples to the device."""

from __future__ import annotations

import math

import numpy as np
import torch

from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.platforms.base import Device
from node_runtime.platforms.sampling import (
    COUNT_UNIT,
    IN_PROMPT,
    IS_STOP,
    SAMPLE_SETTINGS,
    SAMPLE_WORDS,
    LogitAdjustments,
    SamplingMetadata,
    choice_key,
    set_positions,
)
from node_runtime.scheduler.output import SlotLoad
from node_runtime.worker.sampling.bad_words import BadWords

# Settings are clamped to within this factor of 1, so that no product of them overflows float32.
_MAX_FACTOR = 1e15
_NO_MASKS = np.zeros((0, 0), np.int32)


class SampledTokens:
    """A step's tokens, which may still be on their way from the device."""

    def __init__(self, on_device: torch.Tensor, device: Device) -> None:
        self._on_host = device.download(on_device)
        self._wait = device.fence()
        self._tokens: list[int] | None = None

    def all(self) -> list[int]:
        if self._tokens is None:
            self._wait()
            self._tokens = self._on_host.tolist()
        return list(self._tokens)


class Sampler:
    def __init__(self, device: Device, tokens: torch.Tensor, vocab_size: int) -> None:
        slots = len(tokens)
        self._device = device
        self.tokens = tokens
        # As in SlotTables. It is set for the steps that have drafts, or follow some.
        self.offsets: torch.Tensor | None = None
        self._vocab_size = vocab_size
        self._adjustments = LogitAdjustments(
            token_flags=torch.empty(slots, vocab_size, dtype=torch.int32, device=tokens.device),
            bias=torch.empty(slots, vocab_size, dtype=torch.float32, device=tokens.device),
        )
        self._bad_words = BadWords(device, tokens, self._adjustments.bias)
        self._settings = np.zeros(slots, SAMPLE_SETTINGS)

    def load(self, load: SlotLoad, tokens: np.ndarray) -> None:
        """Rebuilds a slot's sampling state from its tokens."""
        slot, spec = load.slot, load.sampling
        stop_token_ids = [token for token in spec.stop_token_ids if token < self._vocab_size]
        first_stop_position = load.prompt_length + spec.min_tokens

        settings = self._settings[slot]
        self._copy_settings(spec, settings)
        settings["slot"], settings["choice_key"] = slot, choice_key(spec.seed, load.choice)
        # With a grammar, the mask bans the stop tokens, because it must allow them if nothing else fits.
        bans_stops = bool(stop_token_ids) and not spec.grammar and len(tokens) < first_stop_position
        penalised = settings["repetition_penalty"] != 1 or spec.presence_penalty or spec.frequency_penalty
        settings["first_stop_position"] = first_stop_position if bans_stops else 0
        biased = spec.logit_bias or spec.allowed_token_ids or spec.bad_words
        settings["adjusted"] = bool(penalised or bans_stops or biased)
        self._bad_words.forget(slot)
        if settings["adjusted"]:
            self._load_adjustments(load, tokens, stop_token_ids)

    def sample(
        self, logits: torch.Tensor, slots: np.ndarray, positions: np.ndarray, masks: dict[int, bytes]
    ) -> torch.Tensor:
        """`masks` is by sample index. It never waits for the device."""
        set_positions(settings := self._settings[slots], positions)
        constrained = np.flatnonzero(settings["mask_row"] >= 0)
        words = np.zeros((len(constrained), math.ceil(self._vocab_size / 32)), np.int32)
        for mask_row, index in enumerate(constrained.tolist()):
            settings["mask_row"][index] = mask_row
            if index in masks:
                words[mask_row] = np.frombuffer(masks[index], np.int32)

        self.ban_bad_words(slots, positions, self.offsets)
        metadata = SamplingMetadata(settings, words, self.offsets)
        return self._device.sample(logits, metadata, self._adjustments, self.tokens)

    def describe(self, slots: np.ndarray, positions: np.ndarray, size: int) -> np.ndarray:
        """The words for `sample_uploaded`, padded to so many samples. They have no grammars."""
        settings = np.zeros(size, SAMPLE_SETTINGS)
        settings[: len(slots)] = self._settings[slots]
        settings["position"][: len(slots)], settings["mask_row"] = positions, -1
        return settings.view(np.int32).reshape(size, SAMPLE_WORDS)

    def sample_uploaded(
        self, logits: torch.Tensor, words: torch.Tensor, offsets: torch.Tensor
    ) -> torch.Tensor:
        """A graph can capture this. Call `ban_bad_words` before it runs."""
        metadata = SamplingMetadata(words, _NO_MASKS, offsets)
        return self._device.sample(logits, metadata, self._adjustments, self.tokens)

    def ban_bad_words(self, slots: np.ndarray, positions: np.ndarray, offsets: torch.Tensor | None) -> None:
        self._bad_words.update_bias(slots, positions, offsets)

    def places(self, slots: np.ndarray, positions: np.ndarray, offsets: torch.Tensor | None) -> torch.Tensor:
        """Where these positions, plus their slots' offsets, lie in the flattened table of tokens."""
        places = slots * self.tokens.shape[1] + positions
        if offsets is None:
            return self._device.upload(places)
        both = self._device.upload(np.array((slots, places)))
        return both[1] + offsets.index_select(0, both[0])

    def is_adjusted(self, slots: np.ndarray) -> np.ndarray:
        """Whether a slot's samples count the tokens before them."""
        return self._settings["adjusted"][slots] != 0

    def uncount(self, slots: np.ndarray, tokens: torch.Tensor, is_undone: torch.Tensor) -> None:
        """Takes back what sampling counted for some of its tokens."""
        places = self._device.upload(slots * self._vocab_size) + tokens.clamp(min=0)
        counted = (is_undone & (tokens >= 0)).int() * -COUNT_UNIT
        self._adjustments.token_flags.view(-1).index_add_(0, places, counted)

    def _copy_settings(self, spec: SamplingSpec, settings: np.void) -> None:
        settings["temperature"] = _clamp(spec.temperature) if spec.temperature > 0 else 0
        settings["top_k"] = spec.top_k if 0 < spec.top_k < self._vocab_size else 0
        settings["top_p"] = _clamp(spec.top_p or 1)
        settings["log_min_p"] = math.log(min(spec.min_p, 1)) if spec.min_p > 0 else -math.inf
        settings["repetition_penalty"] = _clamp(spec.repetition_penalty or 1)
        settings["presence_penalty"] = spec.presence_penalty
        settings["frequency_penalty"] = spec.frequency_penalty
        settings["mask_row"] = 0 if spec.grammar else -1

    def _load_adjustments(self, load: SlotLoad, tokens: np.ndarray, stop_token_ids: list[int]) -> None:
        token_flags = np.bincount(tokens[load.prompt_length :], minlength=self._vocab_size).astype(np.int32)
        token_flags *= COUNT_UNIT
        token_flags[tokens[: load.prompt_length]] |= IN_PROMPT
        token_flags[stop_token_ids] |= IS_STOP
        flagged = np.flatnonzero(token_flags != 0)
        self._fill_row(self._adjustments.token_flags[load.slot], flagged, token_flags[flagged])

        bias = {token: value for token, value in load.sampling.logit_bias.items() if token < self._vocab_size}
        values = np.minimum(np.array(list(bias.values()), np.float32), _MAX_FACTOR)
        token_ids, row = np.array(list(bias), np.int64), self._adjustments.bias[load.slot]
        if not (allowed := load.sampling.allowed_token_ids) and not load.sampling.bad_words:
            self._fill_row(row, token_ids, values)
            return
        whole = np.full(self._vocab_size, -math.inf if allowed else 0, np.float32)
        whole[allowed[:]] = 0
        whole[token_ids] += values
        self._device.upload(whole, into=row)
        if load.sampling.bad_words:
            self._bad_words.load(load, whole)

    def _fill_row(self, row: torch.Tensor, token_ids: np.ndarray, values: np.ndarray) -> None:
        row.zero_()
        if len(token_ids):
            row.index_copy_(0, self._device.upload(token_ids), self._device.upload(values))


def _clamp(factor: float) -> float:
    return min(max(factor, 1 / _MAX_FACTOR), _MAX_FACTOR)
