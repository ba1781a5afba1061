"""Draws tokens on the CPU, by the rules in `sampling.draws`."""

from __future__ import annotations

import numpy as np
import torch

from node_runtime.platforms.sampling import (
    COUNT_UNIT,
    IN_PROMPT,
    IS_STOP,
    LogitAdjustments,
    SamplingMetadata,
    gumbel_noise,
)
from node_runtime.scheduler.output import BAD_LOGITS, NO_TOKEN


def sample_tokens(
    logits: torch.Tensor, metadata: SamplingMetadata, state: LogitAdjustments, tokens: torch.Tensor
) -> torch.Tensor:
    settings = metadata.settings
    scores = logits[: len(metadata)].float().numpy()
    marks = state.marks.numpy()
    # NumPy's argmax takes NaN for the greatest value, so one look at the best score finds any.
    drawn = scores.argmax(axis=1).astype(np.int32)
    best = scores[np.arange(len(metadata)), drawn]
    sound = best < np.inf
    usable = np.isfinite(best)

    # Row by row, because a row fits the cache and each has its own settings.
    plain = (settings["temperature"] == 0) & (settings["adjusted"] == 0) & (settings["mask_row"] < 0)
    with np.errstate(over="ignore", invalid="ignore"):
        for index in np.flatnonzero(sound & ~plain):
            row, draw = scores[index], settings[index]
            if draw["adjusted"]:
                row = _adjust(row, draw, marks[draw["slot"]], state.bias.numpy()[draw["slot"]])
            if draw["mask_row"] >= 0:
                bits = metadata.masks[draw["mask_row"]].view(np.uint8)
                row = np.where(np.unpackbits(bits, count=len(row), bitorder="little"), row, -np.inf)
            drawn[index] = row.argmax()
            usable[index] = np.isfinite(row[drawn[index]])
            if usable[index] and draw["temperature"] > 0:
                drawn[index] = _sample(row, draw)

    tokens.numpy()[settings["slot"], settings["position"]] = np.where(usable, drawn, 0)
    counted = usable & (settings["adjusted"] != 0)
    marks[settings["slot"][counted], drawn[counted]] += COUNT_UNIT
    return torch.from_numpy(np.where(usable, drawn, np.where(sound, NO_TOKEN, BAD_LOGITS).astype(np.int32)))


def _adjust(scores: np.ndarray, draw: np.void, marks: np.ndarray, bias: np.ndarray) -> np.ndarray:
    scores = scores + bias
    marked = np.flatnonzero(marks)
    marks, changed = marks[marked], scores[marked]
    counts = (marks // COUNT_UNIT).astype(np.float32)
    repetition = draw["repetition_penalty"]
    penalised = np.where(changed < 0, changed * repetition, changed / repetition)
    changed = np.where((counts > 0) | (marks & IN_PROMPT != 0), penalised, changed)
    changed -= counts * draw["frequency_penalty"] + (counts > 0) * draw["presence_penalty"]
    if draw["bans_stops"]:
        changed[marks & IS_STOP != 0] = -np.inf
    scores[marked] = changed
    return scores


def _sample(scores: np.ndarray, draw: np.void) -> int:
    floor = np.partition(scores, -draw["top_k"])[-draw["top_k"]] if draw["top_k"] else -np.inf
    candidates = np.flatnonzero(scores >= floor)
    scaled = (scores[candidates] - scores.max()) * (1 / draw["temperature"])
    noisy = scaled + gumbel_noise(draw["key"], candidates)
    noisy[scaled < draw["log_min_p"]] = -np.inf
    winner = noisy.argmax()
    if draw["top_p"] < 1:
        weights = np.exp(scaled)
        nucleus = weights.sum() * draw["top_p"]
        while weights[likelier := scaled > scaled[winner]].sum() >= nucleus:
            winner = np.where(likelier, noisy, -np.inf).argmax()
    return int(candidates[winner])
