"""Predicts how long a step takes from its shape."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import inf
from typing import NamedTuple

# A cost model's coefficients besides its curve. Only a mixture of experts has the last one.
PRICES = ("row_seconds", "context_seconds", "pair_seconds", "expert_seconds")
# Above this many tokens, GEMM kernels waste part of a tile unless the size is a multiple of the next.
_FINE_TOKENS = 512
_TILE_TOKENS = 128
_ROUNDING = 1e-6


class StepLoad(NamedTuple):
    """The work in one step. A row is one sequence's part of it."""

    tokens: int  # computed, in all rows
    rows: int
    context: int  # earlier tokens whose KV the rows read, as a mean over the layers
    pairs: float = 0.0  # of a query and a key, in the rows of more than one token; also a mean


@dataclass(frozen=True, slots=True)
class ReadLimit:
    """Some layers attend to at most `tokens` of a sequence: a sliding window, or an indexer's top-k."""

    tokens: int
    share: float  # those layers' part of a token's cached bytes


@dataclass(frozen=True, slots=True)
class CostModel:
    """A step takes its GEMMs, read off a curve, plus a price for each row, context token and pair.

    The curve runs straight between its points, and on beyond the last. In a mixture of experts, one
    sequence's tokens may all go to the same experts, so each further row reads experts that the curve omits.
    A recurrent state is read and written once for each row, so its traffic is part of the row's price.
    """

    curve_tokens: tuple[int, ...]
    curve_seconds: tuple[float, ...]
    row_seconds: float = 0.0
    context_seconds: float = 0.0
    pair_seconds: float = 0.0
    # The device pads a step's tokens up to one of these. Empty if it does not pad.
    padded_sizes: tuple[int, ...] = ()
    expert_seconds: float = 0.0  # to read all of those experts
    expert_share: float = 0.0  # of a layer's experts, that one token chooses
    read_limits: tuple[ReadLimit, ...] = ()

    def __post_init__(self) -> None:
        if len(self.curve_tokens) < 2 or len(self.curve_tokens) != len(self.curve_seconds):
            raise ValueError("curve_tokens and curve_seconds must be equally long, with two points or more")
        for name in ("curve_tokens", "padded_sizes"):
            if any(a >= b for a, b in pairwise((0, *getattr(self, name)))):
                raise ValueError(f"{name} must be positive and rising")
        if not all(0 < seconds < inf for seconds in self.curve_seconds):
            raise ValueError("curve_seconds must be positive and finite")
        for name in PRICES:
            if not 0 <= getattr(self, name) < inf:
                raise ValueError(f"{name} must be finite and not negative")
        if not 0 <= self.expert_share <= 1:
            raise ValueError("expert_share must be from 0 to 1")
        if not all(limit.tokens > 0 and limit.share > 0 for limit in self.read_limits):
            raise ValueError("each of read_limits needs positive tokens and a positive share")
        if sum(limit.share for limit in self.read_limits) > 1 + _ROUNDING:
            raise ValueError("the shares of read_limits must add up to at most 1")

    def load(self, starts: Sequence[int], counts: Sequence[int]) -> StepLoad:
        """From a plan's rows, in which those of one token come first."""
        pairs, row = 0.0, len(counts) - 1
        while row >= 0 and counts[row] > 1:
            pairs += self.pairs(starts[row], counts[row])
            row -= 1
        return StepLoad(sum(counts), len(counts), self.total_context(starts), pairs)

    def context(self, length: float) -> float:
        """The tokens that a row reads of a sequence of this length."""
        read = length
        for limit in self.read_limits:
            if length > limit.tokens:
                read -= limit.share * (length - limit.tokens)
        return read

    def total_context(self, lengths: Sequence[int]) -> int:
        if not self.read_limits:
            return sum(lengths)
        read: float = sum(lengths)
        for limit in self.read_limits:
            most = limit.tokens
            read -= limit.share * sum([length - most for length in lengths if length > most])
        return round(read)

    def pairs(self, start: float, count: float) -> float:
        """The pairs of a query and a key in `count` tokens that follow `start` others."""
        pairs = count * (start + count / 2)
        for limit in self.read_limits:
            first, last = max(0, start - limit.tokens), max(0, start + count - limit.tokens)
            pairs -= limit.share * (last * last - first * first) / 2
        return pairs

    def step_seconds(self, tokens: int, rows: int, context: float, pairs: float = 0.0) -> float:
        """The arguments are a StepLoad's."""
        return (
            self.gemm_seconds(self.padded(tokens))
            + self.rows_seconds(rows)
            + context * self.context_seconds
            + pairs * self.pair_seconds
        )

    def rows_seconds(self, rows: int) -> float:
        """What this many rows add to a step, besides their context."""
        if not self.expert_seconds:
            return rows * self.row_seconds
        return rows * self.row_seconds + self.expert_seconds * self.further_experts(rows)

    def further_experts(self, rows: int) -> float:
        """The share of the experts that the first row left unread, and that the others read."""
        return 1 - (1 - self.expert_share) ** max(0, rows - 1)

    def gemm_seconds(self, tokens: float) -> float:
        """The curve itself, without padding."""
        sizes, seconds = self.curve_tokens, self.curve_seconds
        if tokens >= sizes[-1]:
            return seconds[-1] * tokens / sizes[-1]
        upper = bisect_left(sizes, tokens, 1)
        share = max(0.0, tokens - sizes[upper - 1]) / (sizes[upper] - sizes[upper - 1])
        return seconds[upper - 1] + share * (seconds[upper] - seconds[upper - 1])

    def tokens_within(self, seconds: float, token_seconds: float = 0.0) -> float:
        """The most tokens whose GEMMs, with `token_seconds` more for each, take no longer. It may be 0."""
        sizes, curve = self.curve_tokens, self.curve_seconds
        above = curve[-1] + sizes[-1] * token_seconds
        if seconds >= above:
            return sizes[-1] * seconds / above
        for lower in range(len(sizes) - 2, -1, -1):
            below = curve[lower] + sizes[lower] * token_seconds
            if below <= seconds:
                return sizes[lower] + (sizes[lower + 1] - sizes[lower]) * (seconds - below) / (above - below)
            above = below
        return 0.0

    def prefill_seconds(self, start: int, count: int, step_tokens: int) -> float:
        """For `count` tokens after `start` cached ones, alone on the device."""
        if count <= 0:
            return 0.0
        whole, rest = divmod(count, step_tokens)
        steps = whole + (rest > 0)
        context = self.context(start + (steps - 1) * step_tokens / 2)
        return (
            (whole and whole * self.gemm_seconds(step_tokens))
            + (rest and self.gemm_seconds(self.padded(rest)))
            + steps * (self.row_seconds + context * self.context_seconds)
            + self.pairs(start, count) * self.pair_seconds
        )

    def padded(self, tokens: int) -> int:
        sizes = self.padded_sizes
        return sizes[bisect_left(sizes, tokens)] if sizes and tokens <= sizes[-1] else tokens

    def good_size(self, tokens: int) -> int:
        """The largest step of at most `tokens` that wastes nothing on padding or on part of a tile."""
        sizes = self.padded_sizes
        if not sizes or tokens < sizes[0]:
            return tokens
        if tokens >= sizes[-1]:
            return sizes[-1]
        if tokens > _FINE_TOKENS:
            tokens -= tokens % _TILE_TOKENS
        return sizes[max(0, bisect_right(sizes, tokens) - 1)]

    def good_size_from(self, tokens: int) -> int:
        """The smallest such step of at least `tokens`."""
        if self.padded_sizes and tokens > _FINE_TOKENS:
            tokens += -tokens % _TILE_TOKENS
        return self.padded(tokens)

    @property
    def token_seconds(self) -> float:
        """One token's GEMMs, in a large step."""
        return self.curve_seconds[-1] / self.curve_tokens[-1]


@dataclass(frozen=True, slots=True)
class LinkCost:
    """What pulling KV from a peer takes."""

    bytes_per_second: float
    latency_seconds: float = 0.0

    def seconds(self, size: float) -> float:
        return self.latency_seconds + size / self.bytes_per_second
