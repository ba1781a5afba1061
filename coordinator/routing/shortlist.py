"""Narrows a large pool to the nodes that could be the best for a request, in about one pass over it.

A node wins by having little load, or by having the request's prefix or adapter. So the list has the least
loaded of all, and the least loaded of those that have each of several lengths of the prefix.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter

from coordinator.routing.cost_estimator import price_of_work
from coordinator.routing.node_view import NodeView
from coordinator.routing.request import RoutingRequest

# Every node of a pool up to this size is weighed.
_EXACT_POOL_SIZE = 64
# A large pool is ranked once in so many decisions. They cannot use up twice as many of its lightest nodes.
_DECISIONS_IN_RANKING = 8
_LIGHTEST = 2 * _DECISIONS_IN_RANKING
# Of the lightest, and of each group of holders.
_LISTED = 2

_by_load = attrgetter("load_order")
_Holders = Callable[[list[NodeView], int], list[NodeView]]


def is_large(nodes: Sequence[NodeView]) -> bool:
    # With windows alone, a node may have a prefix's end without its start, which a search would miss.
    return len(nodes) > _EXACT_POOL_SIZE and bool(nodes[0].cache.full_groups)


class RankedPool:
    """A pool's nodes by load, as they were a few decisions ago."""

    def __init__(self, nodes: Sequence[NodeView]) -> None:
        self.work_price = price_of_work(nodes) if nodes else 0.0
        self._nodes = nodes
        self._size = len(nodes)
        self._decisions_left = _DECISIONS_IN_RANKING
        self._ranked = sorted(nodes, key=_by_load)
        self._tiered = [node for node in self._ranked if node.host_cache.keys or node.disk_cache.keys]
        # A large tier is known by a sample of its keys.
        self._tier_mask = max(
            [each.host_cache.mask | each.disk_cache.mask for each in self._tiered], default=0
        )
        # Loads compare only on the same hardware.
        self._lightest: defaultdict[str, list[NodeView]] = defaultdict(list)
        for node in self._ranked:
            if len(group := self._lightest[node.hardware]) < _LIGHTEST:
                group.append(node)

    def renewed(self, nodes: Sequence[NodeView]) -> RankedPool:
        """Call before each decision. A pool whose members have changed must be another object."""
        self._decisions_left -= 1
        is_fresh = self._decisions_left > 0 and nodes is self._nodes and len(nodes) == self._size
        return self if is_fresh else RankedPool(nodes)

    def shortlist(self, request: RoutingRequest) -> Sequence[NodeView]:
        nodes, keys = self._ranked, request.keys
        if not is_large(nodes):
            return self._nodes
        chosen = [node for group in self._lightest.values() for node in sorted(group, key=_by_load)[:_LISTED]]
        chosen += _holders_by_length(nodes, keys, _in_pool)
        if self._tiered:
            sampled = [key for key in keys if not key & self._tier_mask] if self._tier_mask else keys
            chosen += _holders_by_length(self._tiered, sampled, _in_tier)
        if marks := nodes[0].marked_blocks(0, len(keys) * nodes[0].block_size):
            wanted = set(keys[marks.start : marks.stop : marks.step])
            computing = [node for node in nodes if node.computing and not wanted.isdisjoint(node.computing)]
            chosen += sorted(computing, key=lambda node: -len(wanted.intersection(node.computing)))[:_LISTED]
        if adapter := request.adapter:
            chosen += sorted(nodes, key=lambda node: node.adapters.cost(adapter))[:_LISTED]
        return [*dict.fromkeys(chosen)]


def _holders_by_length(nodes: list[NodeView], keys: Sequence[int], holders_of: _Holders) -> list[NodeView]:
    """A binary search for the longest prefix, which keeps some holders of each length that it finds."""
    chosen: list[NodeView] = []
    low, high, probe = 0, len(keys), 0  # many prompts are new from their first block on
    while low < high:
        if holders := holders_of(nodes, keys[probe]):
            chosen += sorted(holders[:_LIGHTEST], key=_by_load)[:_LISTED]
            if len(holders) <= _LISTED:
                break
            nodes, low = holders, probe + 1
        else:
            high = probe
        probe = (low + high) // 2
    return chosen


def _in_pool(nodes: list[NodeView], key: int) -> list[NodeView]:
    return [node for node in nodes if key in node.cached_keys]


def _in_tier(nodes: list[NodeView], key: int) -> list[NodeView]:
    return [node for node in nodes if key in node.host_cache.keys or key in node.disk_cache.keys]
