"""Marks name the node's work in a trace. They do nothing unless a profile is being taken."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from node_runtime.scheduler.batch import ScheduledBatch

Mark = AbstractContextManager[None]

UNRECORDED: Mark = nullcontext()


class MarkListener(Protocol):
    def step(self, batch: ScheduledBatch) -> Mark: ...

    def span(self, name: str, details: dict[str, int | str]) -> Mark: ...


class Marks:
    def __init__(self) -> None:
        self.listener: MarkListener | None = None

    def step(self, batch: ScheduledBatch) -> Mark:
        """Wraps the launch of a step, on the device thread."""
        listener = self.listener
        return listener.step(batch) if listener else UNRECORDED

    def span(self, name: str, **details: int | str) -> Mark:
        """Wraps work on any thread."""
        listener = self.listener
        return listener.span(name, details) if listener else UNRECORDED
