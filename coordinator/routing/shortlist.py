"""Picks a pool's best node for a request in one cheap pass, by loads in prompt tokens' worth of time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from coordinator.routing.node_view import NodeView
from coordinator.routing.request import RoutingRequest

# A token that has no block waits for whole answers to end.
MISSING_TOKEN_COST = 8
# A token that is pulled, against one that is computed: its transfer, and a block that is not shared.
_PULLED_TOKEN_COST = 0.25
# With a queue on every node, a token that need not have been computed delays about this many requests.
_BUSY_WORK_PRICE = 10.0


class Candidate(NamedTuple):
    node: NodeView
    cached: int  # leading tokens of the prompt


def price_of_work(nodes: Sequence[NodeView]) -> float:
    """What a second of prefill costs later requests. While nodes stand idle, it is next to nothing."""
    busy_share = len([node for node in nodes if node.prefills]) / len(nodes)
    return _BUSY_WORK_PRICE * busy_share**4


def cheapest(
    nodes: Sequence[NodeView], demand: RoutingRequest, computes: bool, work_price: float = 0.0
) -> Candidate:
    """To compute the prompt, or else to pull it. Equals take turns."""
    keys, tokens = demand.keys, demand.prompt_tokens
    best, best_cost, best_cached = nodes[0], math.inf, 0
    hardware, token_seconds = None, 0.0
    speeds: dict[str, float] = {}
    for node in nodes:
        if node.hardware != hardware:
            hardware = node.hardware
            token_seconds = speeds.setdefault(hardware, node.token_budget.costs.token_seconds)
        weight = node.slowdown if computes else _PULLED_TOKEN_COST
        load = node.stream_load + weight * node.queue_load
        weight += work_price
        # To match the best so far it must have this much cached, which one look-up rules out for most.
        if (needed_tokens := tokens - (best_cost / token_seconds - load) / weight - 1e-6) > 0:
            last = math.ceil(needed_tokens / node.block_size) - 1
            if last >= len(keys) or keys[last] not in node.cached_keys:
                continue
        cached = node.cached_blocks(keys) * node.block_size
        missing = max(0, tokens - cached - node.spare_blocks * node.block_size)
        cost = (load + weight * (tokens - cached) + MISSING_TOKEN_COST * missing) * token_seconds
        if cost < best_cost or (cost == best_cost and node.last_chosen < best.last_chosen):
            best, best_cost, best_cached = node, cost, cached
    return Candidate(best, best_cached)


def most_cached(nodes: Sequence[NodeView], demand: RoutingRequest, more_than: int) -> Candidate | None:
    """The node with the longest cached prefix, if that has over `more_than` tokens."""
    keys, size = demand.keys, nodes[0].block_size
    best, blocks = None, more_than // size
    for node in nodes:
        if blocks >= len(keys):
            break
        if keys[blocks] in node.cached_keys and (found := node.cached_blocks(keys)) > blocks:
            best, blocks = node, found
    return Candidate(best, blocks * size) if best else None
