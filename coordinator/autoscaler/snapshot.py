"""Takes a snapshot of the monitor, the registry and the launcher's nodes for the autoscaler's policy."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence

from coordinator.autoscaler.capacity import LauncherCapacity
from coordinator.autoscaler.policy import Pool, Snapshot
from coordinator.autoscaler.rules import OTHER_POOL, Rules
from coordinator.cluster.node_client import NodeClient
from coordinator.cluster.provisioner import Provisioner, WantedNode
from coordinator.observability.counters import POOLS, pool_of
from coordinator.observability.monitor import Monitor

_FIXED_ROLE = "role switches"  # its name in NodeInfo.unsupported


class SnapshotTaker:
    def __init__(self, monitor: Monitor, provisioner: Provisioner | None, rules: Rules) -> None:
        self.capacity = LauncherCapacity(provisioner, rules.after_seconds / 2)
        self._monitor = monitor
        self._registry = monitor.registry
        self._provisioner = provisioner

    def snapshot(self, wanted: Sequence[WantedNode]) -> Snapshot:
        self.capacity.follow([*self._registry.clients, *(each.id for each in wanted)])
        return Snapshot(
            self._monitor.load,
            {name: self._pool(name, wanted) for name in POOLS},
            has_launcher=self._provisioner is not None,
            launcher_waits_for_room=getattr(self._provisioner, "waits_for_room", False),
        )

    def switchable(self, pool: str, wanted: Sequence[WantedNode]) -> list[NodeClient]:
        """Its nodes that could join the other pool, the least busy first."""
        other, clients = OTHER_POOL[pool], self._nodes()
        suits: Mapping[str, tuple[str, ...]] = {each.id: each.suits for each in wanted}
        layouts = {each.layout for each in clients if pool_of(each) == other}

        def fits(client: NodeClient) -> bool:
            if client.id in suits:
                return other in suits[client.id]
            return not layouts or client.layout in layouts

        able = [
            each
            for each in clients
            if each.ready and pool_of(each) == pool and fits(each)
            if _FIXED_ROLE not in each.info.unsupported and not each.load.manual_blocks
        ]
        return sorted(able, key=lambda each: each.load.running + each.waiting)

    def _nodes(self) -> list[NodeClient]:
        """A node's first data-parallel replica stands for it."""
        return [each for each in self._registry.clients.values() if not each.replica]

    def _pool(self, name: str, wanted: Sequence[WantedNode]) -> Pool:
        clients, kept = (
            self._registry.clients,
            [each for each in wanted if each.role == name and not each.failed],
        )
        own = [each for each in self._nodes() if pool_of(each) == name]
        ready, draining = sum(each.ready for each in own), sum(each.draining.is_set() for each in own)
        absent = [each for each in kept if each.id not in clients]
        return Pool(
            ready=ready,
            starting=max(0, len(own) - ready - draining) + len(absent),
            pending=sum(each.pending for each in absent),
            draining=draining,
            failed=sum(each.failed and each.role == name for each in wanted),
            switchable=len(self.switchable(name, wanted)),
            removable=max(0, len(kept) - (name == "decode")),
            has_room=self.capacity.is_likely(name),
            replicas=statistics.fmean([each.layout.data for each in own] or [1]),
        )
