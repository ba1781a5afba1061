"""Hands grammar masks to the device thread, and decides how long a step waits for them.

A step that is launched ahead runs its forward pass while the workers consume the previous step's tokens.
It waits for their masks only for as long as that does not delay its other rows. A row whose mask is late
samples no token.
"""

from __future__ import annotations

import asyncio
import threading
from collections import deque

from node_runtime.grammar.draft_masks import DraftMasks
from node_runtime.grammar.worker_client import GrammarRow
from node_runtime.scheduler.sequence import Sequence

# Masks may take this share of a step. The rest is for launching the next one.
_SHARE_OF_STEP = 0.7
_MIN_WINDOW_SECONDS = 0.001
# A step in which every row has a grammar waits longer, since it has nothing else to deliver.
_ALL_CONSTRAINED_WINDOWS = 3
_MIN_ALL_CONSTRAINED_SECONDS = 0.005
_RECENT_STEPS = 8


class StepMasks:
    """The masks of one step. The device thread calls it once the forward pass is queued."""

    def __init__(self, wanted: dict[int, tuple[GrammarRow, int]], all_constrained: bool) -> None:
        """`wanted` gives, by sample index, the row and the number of generated tokens before the sample."""
        self.all_constrained = all_constrained
        self.late_samples: list[int] = []
        self.after_drafts: DraftMasks | None = None
        self._wanted = wanted
        self._awaited = list(wanted)
        self._released = threading.Event()

    def __call__(self) -> dict[int, bytes]:
        self._released.wait()
        masks = {}
        for sample_index, (row, position) in self._wanted.items():
            latest, mask = row.latest
            if latest == position:
                masks[sample_index] = mask
            else:
                self.late_samples.append(sample_index)
        return masks

    def move_back(self, rejected: dict[Sequence, int]) -> None:
        """The step before has rejected so many drafts, which this one's positions counted."""
        for sample_index, (row, position) in self._wanted.items():
            self._wanted[sample_index] = row, position - rejected.get(row.sequence, 0)

    def release(self) -> None:
        self._released.set()

    def release_if_complete(self) -> None:
        if self.after_drafts:
            self.after_drafts.release_if_complete()
        while self._awaited:
            row, position = self._wanted[self._awaited[-1]]
            if row.latest[0] != position and row.worker and not row.was_late:
                return
            self._awaited.pop()
        self.release()


class StepsInFlight:
    """The masks of each step in flight, oldest first. A step with no grammar has None."""

    def __init__(self) -> None:
        self._steps: deque[StepMasks | None] = deque()
        self._step_seconds: deque[float] = deque([0.0], _RECENT_STEPS)
        self._deadline: asyncio.TimerHandle | None = None

    @property
    def oldest(self) -> StepMasks | None:
        return self._steps[0]

    @property
    def following(self) -> StepMasks | None:
        """Those of the step that was launched behind the oldest."""
        return self._steps[1] if len(self._steps) > 1 else None

    @property
    def window_seconds(self) -> float:
        """How long a step's masks may take without delaying it."""
        short_step = sorted(self._step_seconds)[len(self._step_seconds) // 4]
        return max(_SHARE_OF_STEP * short_step, _MIN_WINDOW_SECONDS)

    def add(self, masks: StepMasks | None) -> None:
        self._steps.append(masks)
        if masks:
            masks.release_if_complete()
        if len(self._steps) == 1:
            self.start_deadline()

    def finish_oldest(self, seconds: float) -> StepMasks | None:
        self._step_seconds.append(seconds)
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
        return self._steps.popleft()

    def start_deadline(self) -> None:
        """Call it when the oldest step gets the device."""
        if not self._steps or not (masks := self._steps[0]):
            return
        masks.release_if_complete()
        self._deadline = asyncio.get_running_loop().call_later(self.patience(masks), masks.release)

    def patience(self, masks: StepMasks) -> float:
        """The seconds for which a step waits for them."""
        if masks.all_constrained:
            return max(_ALL_CONSTRAINED_WINDOWS * self.window_seconds, _MIN_ALL_CONSTRAINED_SECONDS)
        return self.window_seconds

    def release_complete(self) -> None:
        for masks in filter(None, self._steps):
            masks.release_if_complete()

    def release_all(self) -> None:
        for masks in filter(None, self._steps):
            masks.release()
