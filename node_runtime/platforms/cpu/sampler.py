"""Samples tokens on the CPU, by the rules in `platforms.sampling`."""

from __future__ import annotations

import numpy as np
import torch

from node_runtime.platforms.sampling import (
    COUNT_UNIT,
    IN_PROMPT,
    IS_STOP,
    SAMPLE_SETTINGS,
    LogitAdjustments,
    SamplingMetadata,
    gumbel_noise,
    set_positions,
)
from node_runtime.scheduler.output import BAD_LOGITS, NO_TOKEN


def sample_tokens(
    logits: torch.Tensor, metadata: SamplingMetadata, adjustments: LogitAdjustments, tokens: torch.Tensor
) -> torch.Tensor:
    settings = _settings_of(metadata)
    rows = logits[: len(metadata)].float().numpy()
    token_flags = adjustments.token_flags.numpy()
    # NumPy's argmax takes NaN for the greatest value, so checking the best logit finds any NaN.
    sampled = rows.argmax(axis=1).astype(np.int32)
    best = rows[np.arange(len(metadata)), sampled]
    is_valid = best < np.inf
    usable = np.isfinite(best)

    # Row by row, because a row fits the CPU's cache and each has its own settings.
    plain = (settings["temperature"] == 0) & (settings["adjusted"] == 0) & (settings["mask_row"] < 0)
    with np.errstate(over="ignore", invalid="ignore"):
        for index in np.flatnonzero(is_valid & ~plain):
            row, record = rows[index], settings[index]
            if record["adjusted"]:
                row = _adjust(
                    row, record, token_flags[record["slot"]], adjustments.bias.numpy()[record["slot"]]
                )
            if record["mask_row"] >= 0:
                bits = metadata.masks[record["mask_row"]].view(np.uint8)
                row = np.where(np.unpackbits(bits, count=len(row), bitorder="little"), row, -np.inf)
            sampled[index] = row.argmax()
            usable[index] = np.isfinite(row[sampled[index]])
            if usable[index] and record["temperature"] > 0:
                sampled[index] = _sample(row, record)

    stored = settings["position"] > 0
    tokens.numpy()[settings["slot"][stored], settings["position"][stored]] = np.where(usable, sampled, 0)[
        stored
    ]
    counted = usable & (settings["adjusted"] != 0)
    token_flags[settings["slot"][counted], sampled[counted]] += COUNT_UNIT
    return torch.from_numpy(
        np.where(usable, sampled, np.where(is_valid, NO_TOKEN, BAD_LOGITS).astype(np.int32))
    )


def _settings_of(metadata: SamplingMetadata) -> np.ndarray:
    settings = metadata.settings
    if isinstance(settings, torch.Tensor):
        settings = settings.numpy().view(SAMPLE_SETTINGS)[:, 0]
    if metadata.offsets is not None:
        settings, positions = settings.copy(), settings["position"]
        set_positions(settings, positions + metadata.offsets.numpy()[settings["slot"]] * (positions > 0))
    return settings


def _adjust(logits: np.ndarray, record: np.void, token_flags: np.ndarray, bias: np.ndarray) -> np.ndarray:
    logits = logits + bias
    flagged = np.flatnonzero(token_flags)
    token_flags, changed = token_flags[flagged], logits[flagged]
    counts = (token_flags // COUNT_UNIT).astype(np.float32)
    repetition = record["repetition_penalty"]
    penalised = np.where(changed < 0, changed * repetition, changed / repetition)
    changed = np.where((counts > 0) | (token_flags & IN_PROMPT != 0), penalised, changed)
    changed -= counts * record["frequency_penalty"] + (counts > 0) * record["presence_penalty"]
    if record["bans_stops"]:
        changed[token_flags & IS_STOP != 0] = -np.inf
    logits[flagged] = changed
    return logits


def _sample(logits: np.ndarray, record: np.void) -> int:
    floor = np.partition(logits, -record["top_k"])[-record["top_k"]] if record["top_k"] else -np.inf
    candidates = np.flatnonzero(logits >= floor)
    scaled = (logits[candidates] - logits.max()) * (1 / record["temperature"])
    noisy = scaled + gumbel_noise(record["key"], candidates)
    noisy[scaled < record["log_min_p"]] = -np.inf
    winner = noisy.argmax()
    if record["top_p"] < 1:
        weights = np.exp(scaled)
        nucleus = weights.sum() * record["top_p"]
        while weights[likelier := scaled > scaled[winner]].sum() >= nucleus:
            winner = np.where(likelier, noisy, -np.inf).argmax()
    return int(candidates[winner])
