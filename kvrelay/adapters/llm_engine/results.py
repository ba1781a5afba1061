"""What the engine's calls return."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

IDLE_TOKEN = -1


class Draw(NamedTuple):
    token_id: int
    logits: bytes  # little-endian float32, or empty


class LLMOutputs(NamedTuple):
    """One row for each request given. An idle slot has IDLE_TOKEN, and logits of 0."""

    token_ids: list[int]
    logits: np.ndarray | None  # [rows, vocabulary], if asked for and a row was computed


@dataclass(frozen=True, slots=True)
class LLMModelStatus:
    num_free_blocks: int
    num_total_blocks: int
    block_size: int
    # How many more prompts of the greatest length the free blocks would hold.
    empty_max_prompt_kv: int


@dataclass(frozen=True, slots=True)
class LLMEngineStatus:
    """The counts are sums over the models, and `block_size` is the first model's."""

    empty_max_prompt_kv: int
    num_free_blocks: int
    num_total_blocks: int
    block_size: int


def outputs_of(draws: Sequence[Draw | None]) -> LLMOutputs:
    token_ids = [draw.token_id if draw else IDLE_TOKEN for draw in draws]
    width = max(len(draw.logits) if draw else 0 for draw in draws)
    if not width:
        return LLMOutputs(token_ids, None)
    rows = bytearray().join(draw.logits if draw else bytes(width) for draw in draws)
    return LLMOutputs(token_ids, np.frombuffer(rows, "<f4").reshape(len(draws), -1))
