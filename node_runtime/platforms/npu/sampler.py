"""Samples tokens by the rules in `platforms.sampling`, in torch operations that never wait for the device.

The host knows each row's settings, so it picks the rows that need each stage.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from node_runtime.platforms.base import Device
from node_runtime.platforms.sampling import (
    COUNT_UNIT,
    IN_PROMPT,
    IS_STOP,
    LARGEST_UNIFORM,
    TOKEN_MULTIPLIERS,
    LogitAdjustments,
    SamplingMetadata,
)
from node_runtime.scheduler.output import BAD_LOGITS, NO_TOKEN

# Rows whose logits, sorted copy and noise exist at once.
_CHUNK_ROWS = 32
_WORD = 2**32 - 1


def sample_tokens(
    device: Device, logits: Tensor, metadata: SamplingMetadata, adjustments: LogitAdjustments, tokens: Tensor
) -> Tensor:
    settings, logits = metadata.settings, logits[: len(metadata)]
    assert isinstance(settings, np.ndarray)  # only drafters upload them
    is_valid = (logits < math.inf).all(1)  # NaN is not less than anything
    token_ids, usable = _best(logits)

    plain = (settings["temperature"] == 0) & (settings["adjusted"] == 0) & (settings["mask_row"] < 0)
    others = np.flatnonzero(~plain)
    for first in range(0, len(others), _CHUNK_ROWS):
        some = others[first : first + _CHUNK_ROWS]
        index = device.upload(some)
        rows = _Rows(device, settings[some], logits.index_select(0, index).float())
        rows.adjust(adjustments)
        rows.mask(metadata.masks)
        for results, own in zip((token_ids, usable), rows.sample(), strict=True):
            results.index_put_((index,), own)

    usable &= is_valid
    token_ids *= usable
    slots = settings["slot"].astype(np.int64)
    tokens.put_(device.upload(slots * tokens.shape[1] + settings["position"]), token_ids.int())
    if len(adjusted := np.flatnonzero(settings["adjusted"])):
        index = device.upload(adjusted)
        flagged = (device.upload(slots[adjusted]), token_ids[index])
        adjustments.token_flags.index_put_(
            flagged, adjustments.token_flags[flagged] + usable[index].int() * COUNT_UNIT
        )
    return token_ids.int().masked_fill(~usable, NO_TOKEN).masked_fill(~is_valid, BAD_LOGITS)


def _best(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's best token, and whether it can be sampled."""
    best = logits.argmax(1)
    return best, logits.gather(1, best[:, None])[:, 0].isfinite()


class _Rows:
    """Some rows' float32 logits, which each stage changes."""

    def __init__(self, device: Device, settings: np.ndarray, logits: Tensor) -> None:
        self._device = device
        self._settings = settings
        self._logits = logits

    def adjust(self, adjustments: LogitAdjustments) -> None:
        if not len(rows := np.flatnonzero(self._settings["adjusted"])):
            return
        settings, index = self._settings[rows], self._device.upload(rows)
        slots = self._device.upload(settings["slot"].astype(np.int64))
        logits = self._logits.index_select(0, index) + adjustments.bias.index_select(0, slots)
        token_flags = adjustments.token_flags.index_select(0, slots)
        counts = (token_flags // COUNT_UNIT).float()
        repetition = self._column(settings["repetition_penalty"])
        penalised = torch.where(logits < 0, logits * repetition, logits / repetition)
        logits = torch.where((counts > 0) | (token_flags & IN_PROMPT != 0), penalised, logits)
        frequency, presence = (
            self._column(settings[f"{name}_penalty"]) for name in ("frequency", "presence")
        )
        logits -= counts * frequency + (counts > 0) * presence
        banned = (token_flags & IS_STOP != 0) & self._column(settings["bans_stops"] != 0)
        self._logits.index_copy_(0, index, logits.masked_fill_(banned, -math.inf))

    def mask(self, masks: np.ndarray) -> None:
        mask_rows = self._settings["mask_row"]
        if (constrained := mask_rows >= 0).any():
            banned = np.zeros(self._logits.shape, bool)
            bits = masks[mask_rows[constrained]].view(np.uint8)
            banned[constrained] = np.unpackbits(~bits, axis=1, count=banned.shape[1], bitorder="little")
            self._logits.masked_fill_(self._device.upload(banned), -math.inf)

    def sample(self) -> tuple[Tensor, Tensor]:
        best, usable = _best(self._logits)
        temperature = self._settings["temperature"]
        if not (sampled := temperature > 0).any():
            return best, usable
        top = self._logits.gather(1, best[:, None])
        scale = self._column(1 / np.where(sampled, temperature, np.float32(1)))
        scaled = (self._logits - top) * scale
        dropped = scaled < self._column(self._settings["log_min_p"])
        if self._settings["top_k"].any() or (self._settings["top_p"] < 1).any():
            dropped = dropped | (self._logits < self._lowest_kept(top, scale))
        winners = (scaled + self._noise()).masked_fill_(dropped, -math.inf).argmax(1)
        return torch.where(self._device.upload(sampled), winners, best), usable

    def _lowest_kept(self, top: Tensor, scale: Tensor) -> Tensor:
        """The lowest logit that top-k and then top-p keep."""
        vocab_size, top_p = self._logits.shape[1], self._settings["top_p"]
        top_k = np.where(self._settings["top_k"], self._settings["top_k"], vocab_size).astype(np.int64)
        # Logits that tie with the k-th count towards the nucleus, so the total is taken over all.
        most = int(top_k.max())
        ranked = (self._logits.topk(most) if most < vocab_size else self._logits.sort(descending=True)).values
        floor = ranked.gather(1, self._column(top_k - 1))
        if not (top_p < 1).any():
            return floor
        total = (
            ((self._logits - top) * scale).exp().masked_fill_(self._logits < floor, 0).sum(1, keepdim=True)
        )
        weights = ((ranked - top) * scale).exp()
        # Rounding must not cut the tail off a row that has no top-p.
        nucleus = total * self._column(np.where(top_p < 1, top_p, np.float32(np.inf)))
        beyond = (weights.cumsum(1) - weights >= nucleus) | (ranked < floor)
        return ranked.masked_fill(beyond, math.inf).amin(1, keepdim=True)

    def _noise(self) -> Tensor:
        """The same as `gumbel_noise`. torch has no uint32 arithmetic, so the words are int64."""
        first, second = (self._column(word) for word in self._settings["key"].astype(np.int64).T)
        token_ids = torch.arange(self._logits.shape[1], device=self._logits.device)
        bits = _scramble((_scramble(token_ids ^ first) + second) & _WORD)
        uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=LARGEST_UNIFORM)
        return -(-(-uniform).log1p()).log()

    def _column(self, values: np.ndarray) -> Tensor:
        return self._device.upload(values.copy())[:, None]


def _scramble(bits: Tensor) -> Tensor:
    for shift, multiplier in zip((16, 13), TOKEN_MULTIPLIERS, strict=True):
        # The negative multiplier gives the same low word, and a product that cannot overflow.
        bits = (bits ^ bits >> shift) * (multiplier - 2**32) & _WORD
    return bits ^ bits >> 16
