"""What has lately happened to the cluster, for the dashboard."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass

_KEPT_EVENTS = 100


@dataclass(frozen=True, slots=True)
class Event:
    time: float  # seconds since 1970
    kind: str  # one word, such as "node"
    text: str
    is_fault: bool


class Events:
    def __init__(self) -> None:
        self.newest_first: deque[Event] = deque(maxlen=_KEPT_EVENTS)

    def add(self, kind: str, text: str, is_fault: bool = False, at: float | None = None) -> None:
        self.newest_first.appendleft(Event(at or time.time(), kind, text, is_fault))
