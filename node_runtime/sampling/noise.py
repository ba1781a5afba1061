"""Gumbel noise as a pure function of seed, choice, position and token, so that any node draws alike."""

from __future__ import annotations

import numpy as np

# Of MurmurHash3's 32-bit finaliser, which device kernels repeat.
TOKEN_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)
LARGEST_UNIFORM = 1 - 2.0**-24

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def answer_key(seed: int, choice: int) -> np.uint64:
    return _absorb(_absorb(np.array([seed % 2**64], np.uint64), 0), choice)[0]


def draw_keys(answer_keys: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Two 32-bit words for each draw."""
    return _absorb(answer_keys, positions).view(np.uint32).reshape(-1, 2)


def gumbel_noise(key: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
    bits = _scramble(_scramble(token_ids.astype(np.uint32) ^ key[0]) + key[1])
    uniform = np.minimum((bits.astype(np.float32) + 0.5) * 2.0**-32, LARGEST_UNIFORM)
    # The greatest noise comes from uniforms near 0, where float32 is fine enough for rare tokens.
    return -np.log(-np.log1p(-uniform))


def _absorb(keys: np.ndarray, counters: np.ndarray | int) -> np.ndarray:
    """Output number `counters` of the SplitMix64 generators that start at `keys`."""
    state = keys + (np.array(counters, np.uint64, ndmin=1) + np.uint64(1)) * _GOLDEN_RATIO
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return state ^ state >> np.uint64(31)


def _scramble(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ bits >> 16) * np.uint32(TOKEN_MULTIPLIERS[0])
    bits = (bits ^ bits >> 13) * np.uint32(TOKEN_MULTIPLIERS[1])
    return bits ^ bits >> 16
