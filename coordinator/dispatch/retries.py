"""Decides whether, and how soon, a request is tried again after an attempt has failed."""

from __future__ import annotations

from collections.abc import Sequence

from coordinator.cluster.node_client import LOST_CALL_REASONS, NodeClient
from kvrelay_proto.errors import Reason, RelayError

# Both limits count failures in a row, with no progress in between.
# A request that crashes its nodes may crash at most this many.
MAX_NODE_DEATHS = 4
# While the nodes live, failures harm nobody. With their pauses, these take about 25 s.
MAX_FAILED_ATTEMPTS = 30
# After so many deaths, only this many such requests run at a time. One that kills nodes is then soon alone,
# and does not use up its neighbours' tries.
SUSPECTS_AT_ONCE = {2: 16, 3: 1}

# The nodes are alive, but the KV did not arrive. The decode node then computes it.
HAND_OFF_FAILURES = (Reason.LEASE_ENDED, Reason.KV_NOT_FOUND, Reason.LINK_FAILED, Reason.NOT_LINKED)
NODE_FAILURES = (*LOST_CALL_REASONS, Reason.STALE_EPOCH, Reason.WRONG_ROLE)

_FIRST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 1.0


class Failures:
    """A request's failed attempts since it last made progress."""

    def __init__(self) -> None:
        self._nodes: list[Sequence[NodeClient]] = []  # of each attempt
        self._last: RelayError | None = None

    def add(self, error: RelayError, nodes: Sequence[NodeClient]) -> None:
        self._last = error
        self._nodes.append(nodes)

    def clear(self) -> None:
        self._nodes.clear()

    @property
    def pause_seconds(self) -> float:
        return min(_LONGEST_PAUSE_SECONDS, _FIRST_PAUSE_SECONDS * len(self._nodes) ** 2)

    @property
    def deaths(self) -> int:
        """Counted afresh each time, because a node refuses calls a moment before it is known to be lost."""
        dead: set[NodeClient] = set()
        deaths = 0
        for nodes in self._nodes:
            lost = {node for node in nodes if node.lost.is_set() and not node.drained} - dead
            dead |= lost
            deaths += bool(lost)
        return deaths

    def check(self) -> None:
        """Raises if the request has used up its tries."""
        if self.deaths >= MAX_NODE_DEATHS or len(self._nodes) >= MAX_FAILED_ATTEMPTS:
            raise RelayError(
                Reason.GAVE_UP,
                f"gave up after {len(self._nodes)} attempts in a row had failed. The last: {self._last}",
            )
