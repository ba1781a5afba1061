"""The inputs of every platform's sampling kernel, and the rules that each follows.

The order is that of transformers: logit bias, the repetition penalty, the frequency and presence
penalties, banned stop tokens and the grammar, then temperature, top-k, top-p and min-p. Of the tokens
that remain, the winner has the greatest logit over the temperature plus Gumbel noise. Tokens with equal
logits are kept or dropped together.

The noise is a pure function of seed, choice, position and token, so every node samples the same tokens.

Top-p needs no sorting. If the winner among all tokens lies in the nucleus, it is the winner of the
nucleus too. If not, the nucleus holds only likelier tokens, and the search repeats among those.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

# Every field is made of 32-bit words, so that a kernel can read a record as a row of a matrix.
SAMPLE_SETTINGS = np.dtype(
    [
        ("slot", np.int32),
        ("position", np.int32),  # of the token being sampled, or 0 in a record that is padding
        ("key", np.uint32, 2),  # for the noise
        ("temperature", np.float32),  # 0 is greedy
        ("top_k", np.int32),  # 0 keeps all
        ("top_p", np.float32),
        ("log_min_p", np.float32),
        ("adjusted", np.int32),  # whether the slot's rows of LogitAdjustments apply
        ("repetition_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("bans_stops", np.int32),
        ("mask_row", np.int32),  # -1 without a grammar
        # From these and the position follow `key` and `bans_stops`.
        ("choice_key", np.uint64),
        ("first_stop_position", np.int32),
    ]
)
SAMPLE_WORDS = SAMPLE_SETTINGS.itemsize // 4

# A token's flags are the sum of these, with one COUNT_UNIT for each time that it was generated.
IN_PROMPT = 1
IS_STOP = 2
COUNT_UNIT = 4

# Rows of float32 logits that exist at once for log probabilities, however long a prompt or large a batch.
LOGPROB_CHUNK_ROWS = 128

# The constants of MurmurHash3's 32-bit finaliser, which the device kernels use too.
TOKEN_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)
LARGEST_UNIFORM = 1 - 2.0**-24

# Those of the SplitMix64 generator: its increment, and the multipliers of its output.
KEY_INCREMENT = 0x9E3779B97F4A7C15
KEY_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


@dataclass(frozen=True, slots=True)
class LogitAdjustments:
    """Each slot's penalty state and logit bias. They are on the device, which has a token before the host."""

    token_flags: torch.Tensor  # [slot, token] int32
    bias: torch.Tensor  # [slot, token] float32


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """One step's samples, in the order of its rows of logits."""

    settings: np.ndarray | torch.Tensor  # of SAMPLE_SETTINGS, or the same on the device as [sample, word]
    masks: np.ndarray  # [mask_row, word] int32: one bit a token, set if the grammar allows it
    offsets: torch.Tensor | None = None  # as in SlotTables

    def __len__(self) -> int:
        return len(self.settings)


def choice_key(seed: int, choice: int) -> np.uint64:
    return _absorb(_absorb(np.array([seed % 2**64], np.uint64), 0), choice)[0]


def sample_keys(choice_keys: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Two 32-bit words for each sample."""
    return _absorb(choice_keys, positions).view(np.uint32).reshape(-1, 2)


def set_positions(settings: np.ndarray, positions: np.ndarray) -> None:
    settings["position"] = positions
    settings["bans_stops"] = positions < settings["first_stop_position"]
    if settings["temperature"].any():
        settings["key"] = sample_keys(settings["choice_key"], positions)


def gumbel_noise(key: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
    bits = _scramble(_scramble(token_ids.astype(np.uint32) ^ key[0]) + key[1])
    uniform = np.minimum((bits.astype(np.float32) + 0.5) * 2.0**-32, LARGEST_UNIFORM)
    # The greatest noise comes from uniforms near 0, where float32 is fine enough for rare tokens.
    return -np.log(-np.log1p(-uniform))


def _absorb(keys: np.ndarray, counters: np.ndarray | int) -> np.ndarray:
    """Output number `counters` of the SplitMix64 generators that start at `keys`."""
    state = keys + (np.array(counters, np.uint64, ndmin=1) + np.uint64(1)) * np.uint64(KEY_INCREMENT)
    state = (state ^ state >> np.uint64(30)) * np.uint64(KEY_MULTIPLIERS[0])
    state = (state ^ state >> np.uint64(27)) * np.uint64(KEY_MULTIPLIERS[1])
    return state ^ state >> np.uint64(31)


def _scramble(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ bits >> 16) * np.uint32(TOKEN_MULTIPLIERS[0])
    bits = (bits ^ bits >> 13) * np.uint32(TOKEN_MULTIPLIERS[1])
    return bits ^ bits >> 16
