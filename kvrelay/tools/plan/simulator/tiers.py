"""Moves a simulated replica's blocks to and from its tiers. The product's own code says which."""

from __future__ import annotations

import functools
from collections.abc import Callable

from coordinator.routing.node_view import NodeView
from kvrelay.tools.plan.simulator.clock import Clock
from kvrelay_common.cost_model.profile import CostProfile
from kvrelay_proto.block_hash import short_key
from node_runtime.kv_cache.block_pool import Entry
from node_runtime.kv_cache.eviction import EvictionOrder
from node_runtime.kv_cache.sequence_kv import ON_DISK, ON_HOST
from node_runtime.kv_cache.tiers import CacheTiers, DiskUse, TierCopy
from node_runtime.scheduler.scheduler import Scheduler

# Bytes a second: of each GPU's bus in each direction, and of a host's drive.
_HOST_RATE, _DISK_RATE = 45e9, 3e9
_DISK_BATCH_BYTES = 64 << 20


class SimulatedDisk:
    """One host's drive, for the replicas of one layout."""

    def __init__(self, limit: int) -> None:
        self.users: list[CacheTiers] = []
        self.busy_until = [0.0, 0.0]  # with writes, and with reads
        self._room = limit
        self._sizes: dict[Entry, int] = {}
        self._order: EvictionOrder[Entry] = EvictionOrder()

    def write(self, entries: dict[Entry, int]) -> None:
        order, changes = self._order, []
        for entry, size in entries.items():
            if entry in self._sizes:
                continue
            self._sizes[entry], self._room = size, self._room - size
            order.note_cached(entry, entry)
            order.add([entry])
            changes.append((entry, True))
            while self._room < 0:
                victim, used_at = order.pop()
                order.note_evicted(victim, used_at, len(self._sizes))
                self._room += self._sizes.pop(victim)
                changes.append((victim, False))
        for tiers in self.users:
            tiers.update_disk(changes)

    def note(self, use: DiskUse) -> None:
        for entry, is_hit in use.tail_first():
            self._order.refresh(entry, is_hit)


class SimulatedTiers:
    def __init__(
        self,
        scheduler: Scheduler,
        view: NodeView,
        profile: CostProfile,
        host_bytes: int,
        disk: SimulatedDisk | None,
        clock: Clock,
    ) -> None:
        self._scheduler, self._view, self._disk, self._clock = scheduler, view, disk, clock
        self._block_bytes = size = profile.block_bytes
        kv_cache = scheduler.kv_cache
        batch_blocks = max(1, _DISK_BATCH_BYTES // size, kv_cache.sizes.state_blocks) if disk else 0
        self._tiers = kv_cache.add_tiers(host_bytes >= size, batch_blocks)
        self._host_blocks = host_bytes // size
        if disk:
            disk.users.append(self._tiers)
        view.host_cache.bytes_per_second = _HOST_RATE * profile.parallel.replica_ranks
        view.disk_cache.bytes_per_second = _DISK_RATE
        self._busy_until = [0.0, 0.0]  # with saves to the host, and with loads

    @property
    def loaded_by(self) -> float:
        """When the loads from the host that have begun will have ended."""
        return self._busy_until[True]

    def start_copies(self, on_copied: Callable[[], None]) -> None:
        """Call it after each turn of scheduling."""
        disk, view, host = self._disk, self._view, self._tiers.host
        if host and host.total < (wanted := min(self._tiers.host_blocks_wanted, self._host_blocks)):
            host.grow(min(2 * wanted, self._host_blocks))
        for copy in self._tiers.take_copies():
            busy_until, index = self._busy_until, view.host_cache
            if disk and copy.tier == ON_DISK:
                busy_until, index = disk.busy_until, view.disk_cache
            seconds, is_load = len(copy.blocks) * self._block_bytes / index.bytes_per_second, bool(copy.kv)
            busy_until[is_load] = max(self._clock.now, busy_until[is_load]) + seconds
            self._clock.at(busy_until[is_load], functools.partial(self._finish, copy, seconds, on_copied))
        if disk:
            for use in self._tiers.take_disk_notes()[0]:
                disk.note(use)

    def report_keys(self) -> None:
        for tier, index in (ON_HOST, self._view.host_cache), (ON_DISK, self._view.disk_cache):
            if changes := self._tiers.take_changes(tier).items():
                index.update(
                    [short_key(key) for key, is_cached in changes if is_cached],
                    [short_key(key) for key, is_cached in changes if not is_cached],
                )

    def _finish(self, copy: TierCopy, seconds: float, on_copied: Callable[[], None]) -> None:
        if self._disk and copy.tier == ON_DISK and not copy.kv:
            blocks_of = self._scheduler.kv_cache.sizes.entry_blocks
            sound = zip(copy.entries, self._tiers.unchanged(copy), strict=True)
            self._disk.write(
                {entry: blocks_of(entry[0]) * self._block_bytes for entry, is_sound in sound if is_sound}
            )
        self._scheduler.finish_copy(copy, seconds)
        on_copied()
