"""Whether the launcher has room for another node. Asking looks at every device, so it is done rarely."""

from __future__ import annotations

import time
from collections.abc import Collection

from coordinator.cluster.provisioner import Provisioner

_ANSWER_SECONDS = 60.0


class LauncherCapacity:
    def __init__(self, provisioner: Provisioner | None, settling_seconds: float) -> None:
        """A node that has left frees its device within `settling_seconds`."""
        self._provisioner = provisioner
        self._settling_seconds = settling_seconds
        self._nodes: frozenset[str] = frozenset()
        self._changed_at = 0.0
        self._answers: dict[str, tuple[bool, float]] = {}  # by pool, with the time

    def follow(self, nodes: Collection[str]) -> None:
        now = time.monotonic()
        if self._nodes != frozenset(nodes):
            self._nodes, self._changed_at, self._answers = frozenset(nodes), now, {}
        self._answers = {
            pool: each for pool, each in self._answers.items() if now - each[1] < _ANSWER_SECONDS
        }

    def is_likely(self, pool: str) -> bool:
        return self._answers[pool][0] if pool in self._answers else self._provisioner is not None

    async def confirm(self, pool: str) -> bool:
        """Asks the launcher if need be. Returns whether the last answer of `is_likely` can be relied on."""
        if pool in self._answers or not self._provisioner:
            return True
        if time.monotonic() - self._changed_at < self._settling_seconds:
            return False
        has_room = await self._provisioner.has_room(pool)
        self._answers[pool] = has_room, time.monotonic()
        return has_room
