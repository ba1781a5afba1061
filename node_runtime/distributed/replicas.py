"""What a node's data-parallel replicas tell each other: how many steps to take, and when to drain."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable

# A busy replica asks for this many steps at a time, so that few steps need a message. A step in which no
# replica has tokens runs no layer.
_STEPS_AHEAD = 32


class Replicas:
    """One replica's copy of a state that only grows, so messages may cross or be repeated.

    Each replica tells rank 0, which tells all. Everything here runs on the event loop.
    """

    def __init__(self, own: int, count: int, send: Callable[..., None]) -> None:
        self.draining = False
        self.on_steps_wanted: Callable[[], None] = lambda: None
        self.on_drain: Callable[[], None] = lambda: None
        self._own, self._count, self._send = own, count, send
        self._steps_taken = self._steps_wanted = 0
        self._drained: set[int] = set()
        self._all_drained = asyncio.Event()

    @property
    def owes_step(self) -> bool:
        """Whether another replica may wait for this one's next step."""
        return self._steps_taken < self._steps_wanted

    def count_step(self, has_tokens: bool) -> None:
        self._steps_taken += 1
        if has_tokens and self._steps_wanted - self._steps_taken < _STEPS_AHEAD // 2:
            self._tell(steps_wanted=self._steps_taken + _STEPS_AHEAD)

    def drain(self) -> None:
        self._tell(draining=True)

    async def leave_together(self) -> None:
        """Call once this replica has drained. The others need its experts until they have drained too."""
        self._tell(drained=[self._own])
        await self._all_drained.wait()

    def take(self, steps_wanted: int, draining: bool, drained: Iterable[int]) -> None:
        """Takes another replica's message."""
        if self._merge(steps_wanted, draining, drained) and not self._own:
            self._send_state()

    def _tell(self, steps_wanted: int = 0, draining: bool = False, drained: Iterable[int] = ()) -> None:
        if self._merge(steps_wanted, draining, drained):
            self._send_state()

    def _send_state(self) -> None:
        self._send(self._steps_wanted, self.draining, sorted(self._drained))

    def _merge(self, steps_wanted: int, draining: bool, drained: Iterable[int]) -> bool:
        """Returns whether any of it was new."""
        wants_more, starts_draining = steps_wanted > self._steps_wanted, draining and not self.draining
        newly_drained = set(drained) - self._drained
        self._drained |= newly_drained
        if len(self._drained) == self._count:
            self._all_drained.set()
        if wants_more:
            self._steps_wanted = steps_wanted
            self.on_steps_wanted()
        if starts_draining:
            self.draining = True
            self.on_drain()
        return wants_more or starts_draining or bool(newly_drained)
