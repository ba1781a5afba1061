"""How requests end, and which of those endings are failures."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from kvrelay_proto.errors import Reason


def _outcomes(*reasons: Reason) -> tuple[str, ...]:
    return tuple(each.name.lower() for each in reasons)


# Every other outcome gave the client an error.
NOT_ERRORS = ("finished", "cancelled")
# The request was invalid or past its team's limits, which says nothing about the cluster's health.
# alerts.yml has the same list.
INVALID = _outcomes(
    Reason.BAD_REQUEST,
    Reason.TOO_LONG,
    Reason.TOO_LARGE,
    Reason.UNKNOWN_MODEL,
    Reason.UNKNOWN_PREFIX,
    Reason.DUPLICATE_REQUEST,
    Reason.RATE_LIMITED,
)
# Limits that work as they should, so the log does not warn of them.
LIMITS = _outcomes(Reason.OVERLOADED, Reason.TIMED_OUT)
# Their series exist from the start, or Prometheus would miss the first increase.
USUAL = (*NOT_ERRORS, *LIMITS, *_outcomes(Reason.INTERNAL_ERROR, Reason.NOT_SERVING, Reason.GAVE_UP))


def errors_among(outcomes: Mapping[str, int]) -> Counter[str]:
    return Counter({name: count for name, count in outcomes.items() if name not in NOT_ERRORS})


def list_outcomes(outcomes: Counter[str]) -> str:
    """Such as "3 timed out, 1 overloaded"."""
    return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in outcomes.most_common())
