"""Batches the dispatcher's output, and counts each batch once the front end has acknowledged it."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable

from coordinator.job import JobEnd, OutputBatch, outcome_of
from coordinator.observability.timeline import Timeline


class OutputQueue:
    def __init__(self) -> None:
        self.batch = OutputBatch()
        self.deliver: Callable[[OutputBatch], None] = lambda batch: None
        # By job id. A job stays until the front end has acknowledged its end, or has aborted it.
        self.timelines: dict[int, Timeline] = {}
        # Each with the time at which it was sent.
        self._unacknowledged: deque[tuple[OutputBatch, float]] = deque()

    def add_end(self, end: JobEnd) -> None:
        if not self.batch.ends:  # a failure may come with no message whose end would flush it
            asyncio.get_running_loop().call_soon(self.flush)
        self.batch.ends.append(end)

    def flush(self) -> None:
        """The front end may reply during this call, so call it only when no attempt is in mid-change."""
        batch = self.batch
        if batch.tokens or batch.ends:
            self._unacknowledged.append((batch, time.monotonic()))
        elif not batch.accepted_job_ids:
            return
        self.batch = OutputBatch()
        self.deliver(batch)

    def acknowledge(self) -> None:
        batch, sent_at = self._unacknowledged.popleft()
        Timeline.note_tokens(self.timelines, batch.tokens, sent_at)
        for end in batch.ends:
            self.end_timeline(end.job_id, outcome_of(end.error) if end.error else "finished")

    def end_timeline(self, job_id: int, outcome: str) -> None:
        if timeline := self.timelines.pop(job_id, None):
            timeline.end(outcome)
