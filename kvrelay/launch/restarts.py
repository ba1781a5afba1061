"""When a launcher restarts a process."""

from __future__ import annotations

# A node that has served for this long before it dies is not one that keeps crashing.
STEADY_SECONDS = 30.0
# A node that has been declared dead gets this long to come back before it is replaced.
FROZEN_SECONDS = 20.0

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 30.0
_FIRST_RETRY_SECONDS = 30.0
_LONGEST_RETRY_SECONDS = 300.0


def pause_after(crashes: int) -> float:
    return float(min(_FIRST_PAUSE_SECONDS * 2 ** min(crashes - 1, 16), _LONGEST_PAUSE_SECONDS))


def pause_after_failure(tries: int) -> float:
    """Before a failed node is tried again. What failed it, such as a full device, may have passed."""
    return float(min(_FIRST_RETRY_SECONDS * 2 ** min(tries, 16), _LONGEST_RETRY_SECONDS))
