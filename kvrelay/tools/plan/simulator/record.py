"""What a simulation's clients saw, and why those that missed a target did."""

from __future__ import annotations

import enum
import math
from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from kvrelay.tools.loadgen.goodput import ENOUGH
from kvrelay.tools.loadgen.timing import percentiles_ms

# Gaps are counted in bins of 10 microseconds, as there is one for every token.
_BINS_A_SECOND = 100_000


class Cause(enum.Enum):
    """Where a request that missed a target lost most of its time."""

    PROMPT_POOL = "prompt", "first tokens wait for the prompt nodes"
    DECODE_ROOM = "decode", "first tokens wait for KV blocks or batch slots on the decode nodes"
    DECODE_PREFILL = "decode", "first tokens wait for the decode nodes to compute their prompts"
    DECODE_STEPS = "decode", "tokens come too slowly from the decode nodes"
    LINK = "transfer", "streams wait for their KV to cross the link"

    def __init__(self, part: str, symptom: str) -> None:
        self.part, self.symptom = part, symptom


@dataclass(slots=True)
class Record:
    """Counts are of judged requests. Gaps, shares of time and peaks are of the whole run."""

    judged: int
    enough: float = ENOUGH  # the share that must be on target
    on_target: int = 0
    misses: Counter[Cause] = field(default_factory=Counter)
    missed: int = 0
    first_tokens: array[float] = field(default_factory=lambda: array("d"))
    mean_gaps: array[float] = field(default_factory=lambda: array("d"))
    gap_bins: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))
    prompt_tokens: int = 0
    cached_tokens: int = 0
    # Of those, the tokens that came from the "host", the "disk" or a "peer".
    brought_tokens: Counter[str] = field(default_factory=Counter)
    output_tokens: int = 0  # of all requests that ended after the lead-in
    split_requests: int = 0
    seconds: float = 0.0
    lead_in_seconds: float = math.inf
    kv_bytes: int = 0
    preemptions: int = 0
    steps: int = 0
    most_live_requests: int = 0
    # What the run took to simulate, in about milliseconds. Unlike a clock, it is the same on every machine.
    effort: float = 0.0
    # The mean share of time that prompt nodes, and the smaller pool's ports, were at work.
    busy: dict[str, float] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return self.on_target >= self.needed

    @property
    def failed(self) -> bool:
        return self.missed > self.judged - self.needed

    @property
    def needed(self) -> int:
        return math.ceil(round(self.enough * self.judged, 6))

    @property
    def share_on_target(self) -> float:
        """Of a run that was stopped early, it is among the requests that had been judged by then."""
        return self.on_target / (self.on_target + self.missed)

    @property
    def output_rate(self) -> float:
        return self.output_tokens / (self.seconds - self.lead_in_seconds)

    def cached_shares(self) -> dict[str, float]:
        """Of the prompt tokens, by where they were found."""
        brought = {place: self.brought_tokens[place] for place in ("host", "disk", "peer")}
        places = {"pool": max(0, self.cached_tokens - sum(brought.values())), **brought}
        return {place: tokens / self.prompt_tokens for place, tokens in places.items()}

    @property
    def main_cause(self) -> Cause | None:
        return max(self.misses, key=self.misses.__getitem__, default=None)

    def note_gaps(self, seconds: float, count: int) -> None:
        self.gap_bins[int(seconds * _BINS_A_SECOND)] += count

    def latencies_ms(self) -> dict[str, dict[str, float]]:
        return {
            "first_token_ms": percentiles_ms(self.first_tokens),
            "mean_inter_token_ms": percentiles_ms(self.mean_gaps),
            "inter_token_ms": self._gap_percentiles(),
        }

    def _gap_percentiles(self) -> dict[str, float]:
        bins = sorted(each for each, count in self.gap_bins.items() if count)
        if not bins:
            return {}
        up_to = np.cumsum([self.gap_bins[each] for each in bins])
        return {
            name: (bins[int(np.argmax(up_to >= share * up_to[-1]))] + 0.5) * 1000 / _BINS_A_SECOND
            for name, share in {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}.items()
        }
