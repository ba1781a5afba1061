"""The last few minutes, a sample a second."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from coordinator.observability.histogram import Observed, added

SAMPLE_SECONDS = 1.0
# A sample that is longer than this shows that the coordinator itself stood still.
STALL_SECONDS = 3.0
_KEPT_SAMPLES = 900


@dataclass(slots=True)
class Interval:
    """What happened in one stretch of time. Levels are multiplied by `seconds`, so that samples add up."""

    time: float = 0.0  # at its end, in seconds since 1970
    seconds: float = 0.0
    first_tokens: Observed = field(default_factory=dict)
    token_gaps: Observed = field(default_factory=dict)
    # By pool and name: the growth of each total, the seconds that requests spent in each phase,
    # and the levels "waiting", "blocks", "blocks_taken" and "busy" (prompt nodes that have a prefill).
    amounts: dict[tuple[str, str], float] = field(default_factory=dict)
    outcomes: Counter[str] = field(default_factory=Counter)  # of the requests that ended
    serving: bool = True  # at its end

    def rate(self, pool: str, *names: str) -> float:
        """Per second. For a level or a phase, that is its mean."""
        total = sum(self.amounts.get((pool, name), 0.0) for name in names)
        return total / self.seconds if self.seconds else 0.0


class History:
    def __init__(self) -> None:
        self.samples: deque[Interval] = deque(maxlen=_KEPT_SAMPLES)

    def last(self, count: int) -> Interval:
        """The newest samples as one."""
        return merged([self.samples[-place] for place in range(min(count, len(self.samples)), 0, -1)])


def merged(samples: Sequence[Interval]) -> Interval:
    amounts: Counter[tuple[str, str]] = Counter()
    outcomes: Counter[str] = Counter()
    for sample in samples:
        amounts.update(sample.amounts)
        outcomes.update(sample.outcomes)
    return Interval(
        samples[-1].time if samples else 0.0,
        sum(each.seconds for each in samples),
        added(each.first_tokens for each in samples),
        added(each.token_gaps for each in samples),
        dict(amounts),
        outcomes,
        not samples or samples[-1].serving,
    )
