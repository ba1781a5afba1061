"""A prefix's way from one simulated replica's cache to another's, as in the PrefixFetch service."""

from __future__ import annotations

import math
from collections.abc import Callable

from coordinator.cluster.fetch import FETCH_SECONDS
from kvrelay.tools.plan.simulator.clock import Clock
from kvrelay.tools.plan.simulator.replica import SimulatedReplica
from kvrelay_common.cost_model.model import LinkCost
from node_runtime.kv_cache.lease import Lease
from node_runtime.scheduler.sequence import Prefill, Purpose, Sequence, State


class SimulatedFetch:
    def __init__(
        self,
        reader: SimulatedReplica,
        source: SimulatedReplica,
        head: Callable[[Purpose, int], Sequence],
        link: LinkCost,
        clock: Clock,
        on_end: Callable[[int, int], None],
    ) -> None:
        """`head` makes a sequence of the prompt's start. `on_end` gets the tokens gained, and the bytes."""
        self._reader, self._source, self._head = reader, source, head
        self._link, self._clock, self._on_end = link, clock, on_end
        self._lease = Lease(source.kv_cache, math.inf, clock.read)
        self._lent: Sequence | None = None
        self._staging: Sequence | None = None
        self._gained = self._bytes = 0
        self._is_pulling = self._has_ended = False

    def start(self, tokens: int) -> None:
        source, reader, lent = self._source, self._reader, self._head(Purpose.PREFILL, tokens)
        if (hit := source.kv_cache.find_hit(lent, tokens)).tokens:
            lent.shorten_to(hit)
            self._lent, lent.request, lent.watcher = lent, self, self._on_change
            source.scheduler.add(lent)
            if source.scheduler.admit_at_once(lent):
                self._staging = staging = self._head(Purpose.STAGE, len(lent.tokens))
                staging.slots_wanted, staging.watcher = 0, self._on_change
                self._gained = len(staging.tokens) - reader.kv_cache.resumable_tokens(staging)
                reader.scheduler.add(staging)
                self._clock.after(FETCH_SECONDS, self._end)
                source.wake()
                reader.wake()
                return
        self._clock.after(self._link.latency_seconds, self._end)

    def on_prefill(self, replica: SimulatedReplica, prefill: Prefill) -> None:
        """A source that passes over its slow disk computes that part."""

    def _on_change(self, sequence: Sequence) -> None:
        if sequence is self._lent:
            self._lease.follow(sequence)
        staging = self._staging
        if staging and staging.state is State.RESERVED and self._lease.complete and not self._is_pulling:
            self._is_pulling, tokens = True, len(staging.tokens)
            self._bytes = self._reader.view.cache.bytes_moved(staging.computed, tokens, tokens)
            pulled_by = self._reader.pull(self._source, self._bytes / self._link.bytes_per_second)
            # The two calls, and the lease's confirmation.
            self._clock.at(pulled_by + 3 * self._link.latency_seconds, self._confirm)

    def _confirm(self) -> None:
        if self._staging and self._staging.loads:
            self._clock.at(self._reader.loaded_by + self._link.latency_seconds, self._confirm)
        elif self._staging and not self._has_ended:
            self._reader.scheduler.confirm(self._staging)
            self._reader.kv_cache.keep_fetched(self._staging)
            self._end(self._gained)

    def _end(self, gained: int = 0) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        self._lease.end()
        for replica, sequence in (self._source, self._lent), (self._reader, self._staging):
            if sequence:
                replica.scheduler.end(sequence)
                replica.wake()
        self._on_end(gained, self._bytes)
