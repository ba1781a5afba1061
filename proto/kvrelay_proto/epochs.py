"""An epoch identifies one run of a process, so that messages meant for an earlier run can be refused."""

from __future__ import annotations

import secrets


def new_epoch() -> int:
    """Random, because a clock can be set back and a counter can be lost. Never 0."""
    return secrets.randbits(64) | 1
